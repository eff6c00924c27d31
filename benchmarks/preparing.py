"""The host's time to prepare one rank's scattered NIXL read of a long prompt, and to check it."""

import os
import time
from statistics import median

import numpy as np

from benchmarks.measure import Result, Row
from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.checksum import checksum
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.kv.share import WHOLE
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.transports.descriptors import Numbering, pages_of
from kvrelay_worker.transports.nixl_agent import Agent

# 32,768 tokens of Llama 70B on one of four ranks, in a pool that is a quarter larger.
_LAYERS, _PAGE_BYTES, _BLOCKS, _POOL_BLOCKS = 80, 16 << 10, 2048, 2560
_ROUNDS, _READS = 3, 10


def _cache():
    """Its memory is never written, so it takes none."""
    pool = np.empty((_LAYERS, _POOL_BLOCKS, _PAGE_BYTES), np.uint8)
    tensors = (
        CacheTensor.from_strides("t", 0, layer.ctypes.data, layer.shape, layer.strides, 1)
        for layer in pool
    )
    return pool, Cache(tuple(tensors), _POOL_BLOCKS)


def _as_nixl_connector(nixl, remote, pools):
    """It prepares a descriptor for each page, and numbers a read's pages layer by layer."""
    lists = []
    for name, pool in zip(("", remote), pools, strict=True):
        pages = np.tile(np.array([0, _PAGE_BYTES, 0], np.uint64), (_LAYERS * _POOL_BLOCKS, 1))
        pages[:, 0] = pool.ctypes.data + _PAGE_BYTES * np.arange(len(pages))
        lists.append(nixl.prep_xfer_dlist(name, pages, "DRAM"))

    def prepare(plan):
        ours, theirs = (
            np.add.outer(np.arange(_LAYERS) * _POOL_BLOCKS, blocks).ravel().astype(np.int32)
            for (blocks,) in (plan.destination, plan.source)
        )
        return [nixl.make_prepped_xfer("READ", lists[0], ours, lists[1], theirs)]

    return prepare


def run(folder):
    os.environ.update(UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
    (our_pool, ours), (their_pool, theirs) = _cache(), _cache()
    reader, source = Agent(ours, "UCX"), Agent(theirs, "UCX")
    remote, numbering = (
        reader.add_remote(source.metadata()),
        Numbering(ours, WHOLE, pages_of(theirs, WHOLE), 0),
    )

    def check(plan):
        checksum(ours, plan.destination, WHOLE, Check())
        return []

    ways = {
        "kvrelay": lambda plan: list(reader.prepare(remote, numbering, plan)),
        "peer": _as_nixl_connector(reader._agent, remote, (our_pool, their_pool)),
        "check": check,
    }
    draw, rounds_ms = np.random.default_rng(0), {name: [] for name in ways}
    for _ in range(_ROUNDS):
        times_ms = {name: [] for name in ways}
        for _ in range(_READS):
            plan = Plan(
                *((tuple(draw.permutation(_POOL_BLOCKS)[:_BLOCKS].tolist()),) for _ in "ab")
            )
            for name, way in ways.items():
                started_s = time.perf_counter()
                handles = way(plan)
                times_ms[name].append(1000 * (time.perf_counter() - started_s))
                for handle in handles:
                    reader._agent.release_xfer_handle(handle)
        for name in ways:
            rounds_ms[name].append(median(times_ms[name]))
    peer = "NixlConnector's way", rounds_ms["peer"], "ms"
    return Result(
        [
            Row("Preparing the read", rounds_ms["kvrelay"], *peer, at_most=1),
            Row("A sampled check of it, in host memory", rounds_ms["check"], *peer),
        ]
    )

"""Ways to pull scattered pieces between two processes. Each process holds one of these."""

import os
import socket
import threading
import time

import numpy as np

from benchmarks.link import Link
from harness.meddler import MEDDLER_HOST, Meddler
from kvrelay.net.addresses import Address
from kvrelay.net.network import cluster_network
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.transports import Transports
from kvrelay_worker.transports.base import RankSettings
from kvrelay_worker.transports.grants import Grant, Grants

POOL_BYTES, PULL_BYTES = 512 << 20, 256 << 20
_LAYERS = 32
_TOKEN = "for-the-benchmark-alone"
_STREAM_BYTES_PER_S = 50e6


class Mover:
    """A source `serve`s. A reader `connect`s to what that returned, and then `pull`s."""

    is_scattered = True

    def __init__(self, piece_bytes, is_source):
        self.piece_bytes, self.num_blocks = piece_bytes, POOL_BYTES // _LAYERS // piece_bytes
        # Each word holds its own place, so a piece that lands anywhere else shows.
        self.pool = np.arange(POOL_BYTES // 8, dtype=np.int64)
        self.address = self.pool.ctypes.data

    def timed_pull(self, seed):
        draw, count = np.random.default_rng(seed), PULL_BYTES // _LAYERS // self.piece_bytes
        theirs, ours = (draw.permutation(self.num_blocks)[:count] for _ in range(2))
        self.pool.fill(-1)
        started = time.perf_counter()
        self.pull(theirs, ours)
        elapsed_s = time.perf_counter() - started
        words = np.arange(self.piece_bytes // 8)
        pairs = zip(self.pieces(theirs), self.pieces(ours), strict=True)
        for source, place in (
            pairs if self.is_scattered else ((n, n) for n in range(count * _LAYERS))
        ):
            assert (
                self.pool[place * len(words) :][: len(words)] == source * len(words) + words
            ).all()
        return elapsed_s, getattr(self, "check_s", 0)

    def pieces(self, blocks):
        return np.add.outer(np.arange(_LAYERS) * self.num_blocks, blocks).ravel()


class Kvrelay(Mover):
    """As a worker with a cluster token runs it: with TLS, and the default check."""

    def __init__(self, piece_bytes, is_source, name):
        super().__init__(piece_bytes, is_source)
        layer_bytes, shape = POOL_BYTES // _LAYERS, (self.num_blocks, piece_bytes)
        tensors = [
            CacheTensor.from_strides(
                "t", 0, self.address + n * layer_bytes, shape, (piece_bytes, 1), 1
            )
            for n in range(_LAYERS)
        ]
        grants = Grants()
        grants.grant(Grant("h", b"secret", (tuple(range(self.num_blocks)),)))
        self._name, cache = name, Cache(tuple(tensors), self.num_blocks)
        settings = RankSettings(network=cluster_network(_TOKEN))
        self._transports = Transports([name], settings, cache, grants if is_source else None)

    def serve(self):
        return self._transports.registrations[self._name].endpoint

    def connect(self, endpoint):
        self._link = self._transports.by_name[self._name].connect(endpoint)
        self._checker = self._transports.checker(endpoint)

    def pull(self, theirs, ours):
        plan = Plan((tuple(theirs.tolist()),), (tuple(ours.tolist()),))
        self._link.pull_blocks("h", b"secret", plan)
        started = time.perf_counter()
        self._checker.verify("h", b"secret", plan)
        self.check_s = time.perf_counter() - started


class Nixl(Mover):
    """With its descriptors prepared beforehand, as vLLM has them."""

    def __init__(self, piece_bytes, is_source, over_tcp, reader_thread):
        super().__init__(piece_bytes, is_source)
        os.environ.update({"UCX_NET_DEVICES": "lo"} | ({"UCX_TLS": "tcp"} if over_tcp else {}))
        os.environ["NIXL_LOG_LEVEL"] = "ERROR"
        from nixl import nixl_agent, nixl_agent_config

        config = nixl_agent_config(enable_prog_thread=is_source or reader_thread)
        self._agent = nixl_agent(f"agent-{os.getpid()}", config)
        self._agent.register_memory([(self.address, POOL_BYTES, 0, "")], "DRAM")

    def serve(self):
        return self._agent.get_agent_metadata(), self.address

    def connect(self, served):
        def prepared(name, address):
            pieces = [
                (a, self.piece_bytes, 0)
                for a in range(address, address + POOL_BYTES, self.piece_bytes)
            ]
            return self._agent.prep_xfer_dlist(name, self._agent.get_xfer_descs(pieces, "DRAM"))

        self._theirs = prepared(self._agent.add_remote_agent(served[0]), served[1])
        self._ours = prepared("NIXL_INIT_AGENT", self.address)

    def pull(self, theirs, ours):
        agent, places = (
            self._agent,
            [self.pieces(blocks).astype(np.int32) for blocks in (ours, theirs)],
        )
        handle = agent.make_prepped_xfer("READ", self._ours, places[0], self._theirs, places[1])
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        assert state == "DONE"
        agent.release_xfer_handle(handle)


class Mooncake(Mover):
    def __init__(self, piece_bytes, is_source, batch):
        super().__init__(piece_bytes, is_source)
        os.environ.update(
            MC_FORCE_TCP="1",
            MC_TCP_BIND_ADDRESS="127.0.0.1",
            MC_LOG_LEVEL="ERROR",
            MC_TCP_ENABLE_CONNECTION_POOL="1",
            MC_TCP_SLICE_SIZE=str(piece_bytes),
        )
        from mooncake.engine import TransferEngine

        self._engine, self._batch = TransferEngine(), batch
        assert self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self._engine.register_memory(self.address, POOL_BYTES) == 0

    def serve(self):
        return f"127.0.0.1:{self._engine.get_rpc_port()}", self.address

    def connect(self, served):
        self._peer, self._peer_address = served

    def pull(self, theirs, ours):
        sources = (self._peer_address + self.pieces(theirs) * self.piece_bytes).tolist()
        places = (self.address + self.pieces(ours) * self.piece_bytes).tolist()
        for start in range(0, len(places), self._batch):
            part = slice(start, start + self._batch)
            sizes = [self.piece_bytes] * len(places[part])
            assert (
                self._engine.batch_transfer_sync_read(
                    self._peer, places[part], sources[part], sizes
                )
                == 0
            )


class Stream(Mover):
    """One contiguous buffer through one socket."""

    is_scattered = False

    def serve(self):
        listener = socket.create_server(("127.0.0.1", 0))

        def answer():
            connection, _ = listener.accept()
            while connection.recv(1):
                connection.sendall(self.pool[: PULL_BYTES // 8])

        threading.Thread(target=answer, daemon=True).start()
        return listener.getsockname()

    def connect(self, address):
        self._connection = socket.create_connection(address)

    def pull(self, theirs, ours):
        self._connection.sendall(b"1")
        assert self._connection.recv_into(self.pool, PULL_BYTES, socket.MSG_WAITALL) == PULL_BYTES


class KvrelayOnLimitedLink(Kvrelay):
    def serve(self):
        endpoint = super().serve()
        endpoint.address = str(_limit_each_stream(Address.parse(endpoint.address).port))
        return endpoint


class StreamOnLimitedLink(Stream):
    def serve(self):
        return _limit_each_stream(super().serve()[1])


def _limit_each_stream(port):
    Meddler(port).pace = Link(_STREAM_BYTES_PER_S, limits_each_stream=True)
    return Address(MEDDLER_HOST, port)


class Memcpy(Mover):
    is_scattered = False

    def serve(self):
        pass

    def connect(self, served):
        self._source = self.pool[: PULL_BYTES // 8].copy()

    def pull(self, theirs, ours):
        self.pool[: PULL_BYTES // 8] = self._source


_here = []


def make(kind, *arguments):
    _here.append(kind(*arguments))
    return os.getpid()


def call(name, *arguments):
    return getattr(_here[0], name)(*arguments)

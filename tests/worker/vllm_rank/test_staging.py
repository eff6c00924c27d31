"""The tcp transport's path for accelerator memory, on CPU tensors and, if there is one, a GPU."""

import contextlib
import dataclasses
import itertools
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from harness.meddler import MEDDLER_HOST, Meddler
from harness.processes import free_port
from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.checksum import checksum
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.kv.share import WHOLE, Share, Stretch
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.transports import TRANSPORTS
from kvrelay_worker.transports.base import PullError, RankSettings
from kvrelay_worker.transports.connection import Connection
from kvrelay_worker.transports.grants import Grant, Grants
from kvrelay_worker.vllm_rank.ascend_pages import as_stored
from kvrelay_worker.vllm_rank.staging import StagedDevice
from tests.support.caches import ORDERS

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
SECOND_HALF = Share(stretch=Stretch(1, 2, 2))
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def make_cache(order, heads, device, dtype, staged, first_head=0):
    """Returns the logical view, as bytes, and its description. A buffer holds under three pages."""
    sizes = {"L": 3, "B": 12, "H": heads, "N": 16, "C": 64}
    with torch.inference_mode():
        memory = torch.randint(
            255, [sizes[axis] for axis in order], dtype=torch.uint8, device=device
        )
        kv = memory.permute([order.index(axis) for axis in "LBHNC"])
        parts = list(kv.view(dtype))
    tensors = [
        CacheTensor.from_strides("t", 0, p.data_ptr(), p.shape, p.stride(), p.element_size(), 1, 1)
        for p in parts
    ]
    tensors = [dataclasses.replace(t, total_heads=4, first_head=first_head) for t in tensors]
    cache = Cache(tuple(tensors), 12, device)
    if staged:
        cache = dataclasses.replace(cache, device=StagedDevice(tensors, parts, 12, heads * 2500))
    return kv, cache


@contextlib.contextmanager
def linked(name, source, destination, **settings):
    grants = Grants()
    grants.grant(Grant("h", b"secret", (tuple(range(12)),)))
    with (
        contextlib.closing(TRANSPORTS[name](RankSettings(**settings))) as server,
        contextlib.closing(TRANSPORTS[name](RankSettings())) as client,
    ):
        endpoint = server.register(source, grants).endpoint
        client.register(destination, None)
        source.fence()()
        destination.fence()()
        with contextlib.closing(client.connect(endpoint)) as link:
            yield lambda plan: link.pull_blocks("h", b"secret", plan)


def assert_moves_two_of_four_heads(name, order, dtype, theirs, ours):
    (source, source_cache), (kv, cache) = (
        make_cache(order, heads, side[0], dtype, side[1], first_head=4 - heads)
        for heads, side in ((4, theirs), (2, ours))
    )
    expected = kv.cpu().clone()
    expected[:, [9, 1, 2, 0, 5]] = source.cpu()[:, [1, 2, 3, 7, 11], 2:]
    with linked(name, source_cache, cache) as pull:
        pull(Plan(((1, 2, 3, 7, 11),), ((9, 1, 2, 0, 5),), share=SECOND_HALF))
    assert torch.equal(kv.cpu(), expected)
    # A device sums its own pages, so a full check compares only with another device's.
    for check in [Check(phase=12_345)] + [Check(full=True)] * (theirs[1] == ours[1]):
        right = checksum(source_cache, ((1, 2, 3),), SECOND_HALF, check)
        assert checksum(cache, ((9, 1, 2),), WHOLE, check) == right
        assert checksum(cache, ((9, 1, 0),), WHOLE, check) != right


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ORDERS)
def test_staged_and_direct_sides_agree_on_every_byte(order, device):
    staged, direct = (device, True), ("cpu", False)
    sides = [(staged, staged), (staged, direct), (direct, staged)]
    for dtype, pair in itertools.product(
        [torch.float32, torch.bfloat16, torch.float8_e4m3fn], sides
    ):
        assert_moves_two_of_four_heads("tcp", order, dtype, *pair)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ORDERS)
def test_full_check_on_the_device_sees_any_bit_and_brings_no_page_to_the_host(order, device):
    kv, cache = make_cache(order, 2, device, torch.bfloat16, True)
    blocks, draw = ((1, 7, 2, 11, 4),), random.Random(0)
    assert len(cache.device.page_sums(blocks, WHOLE)) == 3 * 5 * 8
    cache.device.send = None

    def check():
        cache.device.fence()()
        return checksum(cache, blocks, WHOLE, Check(full=True))

    right = check()
    with torch.inference_mode():
        for bit in range(96):
            place = draw.randrange(3), draw.choice(blocks[0]), *map(draw.randrange, (2, 16, 64))
            kv[place] ^= 1 << bit % 8
            assert check() != right
            kv[place] ^= 1 << bit % 8
        assert check() == right
        kv[0, 1, 0, 0, 3::4] ^= 0x80  # In a sum of 32 bits, these would cancel out.
        assert check() != right
        kv[0, 1, 0, 0, 3::4] ^= 0x80
        kv[0, 1, 0, [0, 1]] = kv[0, 1, 0, [1, 0]]
        assert check() != right


@pytest.mark.parametrize("device", DEVICES)
def test_more_pulls_than_copy_streams_and_failed_ones_leave_the_pool_whole(device):
    (source, source_cache), (kv, cache) = (
        make_cache("LBHNC", 8, device, torch.half, True) for _ in "ab"
    )
    port = free_port()
    with (
        contextlib.closing(Meddler(port)) as meddler,
        linked("tcp", source_cache, cache, port=port, advertise_host=MEDDLER_HOST) as pull,
    ):
        for _ in range(6):
            with meddler.fault("cut"), pytest.raises(PullError):
                pull(Plan(((1, 2),), ((1, 2),)))
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(pull, (Plan(((block,),), ((11 - block,),)) for block in range(12))))
    assert torch.equal(kv.flip(1), source)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("direction", ["send", "receive"])
def test_silent_peers_that_hold_every_copy_stream_delay_no_other_transfer(device, direction):
    (source, source_cache), (kv, cache) = (
        make_cache("LBHNC", 8, device, torch.half, True) for _ in "ab"
    )
    every = (tuple(range(12)),)
    stalled = source_cache.device.send if direction == "send" else cache.device.receive
    over = threading.Event()

    def silent_peer(part):
        over.wait()
        raise ConnectionError

    with ThreadPoolExecutor(9) as pool, contextlib.ExitStack() as stack:
        stack.callback(over.set)
        for _ in range(8):
            pool.submit(stalled, silent_peer, every, WHOLE)
        time.sleep(0.5)

        def pull_and_check():
            with linked("tcp", source_cache, cache) as pull:
                pull(Plan(every, every))
            return {checksum(c, every, WHOLE, Check(phase=1)) for c in (source_cache, cache)}

        assert len(pool.submit(pull_and_check).result(5)) == 1
    assert torch.equal(kv, source)


def test_failed_pull_returns_only_once_the_device_has_done_its_writes(monkeypatch):
    """As on an accelerator, a write here is only queued until something waits for it."""
    _, cache = make_cache("LBHNC", 8, "cpu", torch.half, True)
    queued, done = [], []

    def fence():
        before = len(queued)
        return lambda: done.append(before)

    monkeypatch.setattr(torch.Tensor, "index_copy_", lambda *write: queued.append(write))
    monkeypatch.setattr(cache.device, "fence", fence)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(bytes(60_000))
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionError):
            cache.device.receive(Connection(ours).receive_raw, (tuple(range(12)),), WHOLE)
    assert max(done) == len(queued) > 0


@pytest.mark.parametrize("device", DEVICES[1:])
def test_nixl_reads_gpu_memory(device):
    assert_moves_two_of_four_heads("nixl", "LBHNC", torch.bfloat16, (device, True), (device, True))


@pytest.mark.parametrize("shape", [(128, 4, 128), (4, 128, 128)])
def test_heads_of_a_c8_cache_are_found_where_vllm_ascend_writes_them(shape):
    parts = list(torch.zeros(3, 2, *shape, dtype=torch.int8).unbind(1))
    for part, head in itertools.product(parts, range(4)):
        part.view(-1, 4, 128 // 32, 128, 32)[:, head] = head
    c8, spec = SimpleNamespace(enable_c8_quant=True), SimpleNamespace(num_kv_heads=4)
    for part in as_stored(parts, spec, c8):
        assert [part[:, head].unique().tolist() for head in range(4)] == [[0], [1], [2], [3]]
    assert as_stored(parts, spec, None) is parts

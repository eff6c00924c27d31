"""A transport in a process of its own, with a cache in one of the layouts that Ascend has."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil

from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.transports import Transports
from kvrelay_worker.transports.base import PullError, RankSettings
from kvrelay_worker.transports.datadist import partners, regions
from kvrelay_worker.transports.datadist.library import Library
from kvrelay_worker.transports.grants import Grant, Grants
from kvrelay_worker.transports.reads import Permission
from tests.support.ascend_caches import ALIGNMENT, AscendCache

DOUBLES = Path(__file__).parents[1] / "doubles/ascend"
DOUBLES_ENVIRONMENT = {"PYTHONPATH": str(DOUBLES), "PATH": f"{DOUBLES}/bin:{os.environ['PATH']}"}
LAYERS = 2
# A layer's buffers. Each lists the pages that one of its rows holds, as (tokens, heads, width).
LAYOUTS = {
    "separate K and V": [[(16, 2, 8)], [(16, 2, 8)]],
    "K and V in one buffer": [[(16, 2, 8), (16, 2, 8)]],
    "MLA": [[(16, 1, 512)], [(16, 1, 64)]],
    "narrow K and V": [[(16, 2, 4)], [(16, 2, 4)]],
}


def initial_buffers(layout, num_blocks, seed):
    """For each buffer, an array of 16-bit numbers with one row for each block."""
    random = np.random.default_rng(seed)
    widths = [sum(np.prod(page) for page in pages) for pages in LAYOUTS[layout] * LAYERS]
    return [random.integers(1 << 15, size=(num_blocks, n), dtype=np.int16) for n in widths]


def describe(layout, num_blocks, addresses, device_type):
    tensors = []
    for pages, address in zip(LAYOUTS[layout] * LAYERS, addresses, strict=True):
        row = int(sum(np.prod(page) for page in pages))
        for tokens, heads, width in pages:
            shape, strides = (num_blocks, tokens, heads, width), (row, heads * width, width, 1)
            tensors.append(
                CacheTensor.from_strides(f"t{len(tensors)}", 0, address, shape, strides, 2)
            )
            address += tokens * heads * width * 2
    return Cache(tuple(tensors), num_blocks, device_type)


class HostBuffer:
    def __init__(self, array):
        padded = np.zeros(array.size + ALIGNMENT, np.int16)
        start = -padded.ctypes.data % ALIGNMENT // 2
        self._array = padded[start : start + array.size].reshape(array.shape)
        self._array[:] = array
        self.address = self._array.ctypes.data

    def read(self):
        return self._array

    def clear(self, blocks):
        self._array[blocks] = 0

    def flip_bit(self, block):
        self._array[block, 77] ^= 4


class TorchBuffer:
    """On an NPU under `--npu`. Otherwise torch's CPU device stands in for one."""

    def __init__(self, array):
        import torch

        if here.on_npu:
            import torch_npu  # noqa: F401

        device = "npu" if here.on_npu else "cpu"
        self._wait = torch.get_device_module(device).synchronize
        padded = torch.zeros(array.nbytes + ALIGNMENT, dtype=torch.uint8, device=device)
        self.bytes = padded[-padded.data_ptr() % ALIGNMENT :][: array.nbytes]
        values = torch.from_numpy(array)
        self._tensor = self.bytes.view(values.dtype).view(array.shape).copy_(values)
        self._wait()
        self.address = self._tensor.data_ptr()

    def read(self):
        return self._tensor.cpu().numpy()

    def clear(self, blocks):
        self._tensor[blocks] = 0
        self._wait()

    def flip_bit(self, block):
        self._tensor[block, 77] ^= 4
        self._wait()


def _move_to_torch(cache, arrays):
    """The cache that lies in these arrays, copied to memory that only torch may touch."""
    from kvrelay_worker.vllm_rank.staging import StagedDevice

    here.buffers = list(map(TorchBuffer, arrays))
    parts = [
        buffer.bytes[offset:]
        for tensor in cache.tensors
        for array, buffer in zip(arrays, here.buffers, strict=True)
        if 0 <= (offset := tensor.address - array.ctypes.data) < array.nbytes
    ]
    tensors = [replace(t, address=p.data_ptr()) for t, p in zip(cache.tensors, parts, strict=True)]
    device = StagedDevice(tensors, parts, cache.num_blocks)
    return Cache(tuple(tensors), cache.num_blocks, "npu", 0, device)


# What the functions below keep, in the rank's own process.
_kept_until_exit = []
here = SimpleNamespace(stack=contextlib.ExitStack())


def _set_up(device, on_npu):
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "") if on_npu else ""
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = (visible or "0,1,2").split(",")[device]
    here.on_npu = on_npu
    if not on_npu:
        sys.path.insert(0, str(DOUBLES))
        os.environ["PATH"] = DOUBLES_ENVIRONMENT["PATH"]


def start(name, layout, num_blocks, seed, settings):
    stop()
    here.buffers = list(map(HostBuffer, initial_buffers(layout, num_blocks, seed)))
    addresses = [buffer.address for buffer in here.buffers]
    cache = describe(layout, num_blocks, addresses, "npu" if "datadist" in name else "cpu")
    if here.on_npu:
        cache = _move_to_torch(cache, read())
    return _start(name, cache, f"handoff {seed}", 1, settings)


def _start(name, cache, handoff_id, num_groups, settings):
    grants = Grants()
    grants.grant(Grant(handoff_id, b"secret", (tuple(range(cache.num_blocks)),) * num_groups))
    here.transports = Transports([name], RankSettings(**settings), cache, grants)
    here.stack.callback(here.transports.close)
    here.transport, here.links = here.transports.by_name[name], {}
    return here.transports.registrations[name]


def start_ascend(arguments, on_device, num_groups=1, settings=(), max_addresses=240):
    """Starts datadist on an AscendCache with these arguments."""
    stop()
    here.ascend = AscendCache(*arguments)
    here.buffers = [SimpleNamespace(read=array.view) for array in here.ascend.buffers]
    cache = here.ascend.describe()
    if on_device:
        cache = _move_to_torch(cache, read())
    with mock.patch.object(regions, "_MAX_ADDRESSES", max_addresses):
        return _start("datadist", cache, "handoff", num_groups, dict(settings))


def pull_and_check(endpoint, plan, delays_s=()):
    """The library's first pulls each start after one of these delays."""
    delays_s, pull_blocks = list(delays_s), Library.pull_blocks

    def late(*arguments):
        time.sleep(delays_s.pop(0) if delays_s else 0)
        return pull_blocks(*arguments)

    with (
        mock.patch.object(Library, "pull_blocks", late),
        contextlib.closing(here.transport.connect(endpoint)) as link,
        contextlib.closing(here.transports.checker(endpoint)) as checker,
    ):
        link.pull_blocks("handoff", b"secret", plan)
        checker.verify("handoff", b"secret", plan)


def count_free_slots():
    return here.transport._slots.pulling._free.qsize()


def stop():
    here.stack.close()


def shut_down():
    """Like a real rank, it keeps its cache until it exits, since a stalled read may yet write."""
    stop()
    _kept_until_exit.append(here.buffers)


def pull(endpoint, seed, *plans):
    """Runs the plans at once, each a pair of block lists, on the link to that start of a peer."""
    if seed not in here.links:
        here.links[seed] = here.transport.connect(endpoint)
        here.stack.callback(here.links[seed].close)

    def run(blocks):
        plan = Plan((tuple(blocks[0]),), (tuple(blocks[1]),))
        here.links[seed].pull_blocks(f"handoff {seed}", b"secret", plan)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, plans))


def freeze(pid):
    process = psutil.Process(pid)
    process.suspend()
    while process.status() != psutil.STATUS_STOPPED:
        time.sleep(0.001)


def pull_and_freeze(endpoint, seed, blocks, pid):
    """Freezes the source once it has allowed the read. Returns whether the pull failed."""
    pull(endpoint, seed)
    link = here.links[seed]
    name = "_take" if hasattr(link, "_take") else "_pull_directly"
    take = getattr(link, name)

    def freeze_and_take(*arguments):
        time.sleep(0.2)  # The source's addresses follow its answer.
        freeze(pid)
        take(*arguments)

    with mock.patch.object(link, name, freeze_and_take):
        return try_pull(endpoint, seed, blocks)


def skip_permissions():
    here.stack.enter_context(mock.patch.object(Permission, "pull_blocks"))


def try_pull(endpoint, seed, blocks):
    """Returns whether the pull failed, and keeps its error."""
    here.error = None
    try:
        pull(endpoint, seed, (blocks, blocks))
    except PullError as error:
        here.error = error
    return here.error is not None


def may_reuse_blocks():
    """What the transport says of the blocks of the last `try_pull`."""
    return getattr(here.error, "has_ended", lambda: True)()


def clear(blocks):
    for buffer in here.buffers:
        buffer.clear(blocks)


def flip_bit(block):
    here.buffers[-1].flip_bit(block)


def count_written(blocks):
    return int(np.any([rows[blocks].any(axis=1) for rows in read()], axis=0).sum())


def shorten_handshakes():
    here.stack.enter_context(mock.patch.object(partners, "LINK_TIMEOUT_MS", 500))


def serve_nixl_reads(serves):
    """If not, the source still allows them."""
    agent = here.transport._agent
    agent.progress = type(agent).progress.__get__(agent) if serves else lambda: None


def set_variable(name, value):
    """Returns the value that it had. None stands for unset."""
    before = os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value
    return before


def verify(endpoint, seed, source, destination):
    with contextlib.closing(here.transports.checker(endpoint)) as checker:
        checker.verify(f"handoff {seed}", b"secret", Plan((source,), (destination,)))


def close_link(seed):
    here.links.pop(seed).close()


def read():
    return [buffer.read() for buffer in here.buffers]


def cpu_seconds_while_asleep(seconds):
    before = time.process_time()
    time.sleep(seconds)
    return time.process_time() - before


def _open_memory(pid):
    Path(f"/proc/{pid}/mem").open("rb").close()


def may_read_each_other(source, destination):
    try:
        destination(_open_memory, source(os.getpid))
    except PermissionError:
        return False
    return True


def run_code(code):
    """For the tests that look inside the doubles."""
    import llm_datadist

    return eval(code, {"lib": llm_datadist, "here": here})


class RankProcess:
    """Starts its process when it is first needed, and again after `kill`."""

    def __init__(self, device, on_npu=False):
        self._arguments = device, on_npu
        self._pool = None

    def __call__(self, function, *arguments):
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(1, context, _set_up, self._arguments)
            self._pid = self._pool.submit(os.getpid).result(120)
        return self._pool.submit(function, *arguments).result(120)

    def signal(self, number):
        os.kill(self._pid, number)

    def kill(self):
        if self._pool:
            self.signal(signal.SIGKILL)
            self._pool.shutdown()
            self._pool = None


class Pair:
    """A source and a destination with a larger pool, and what the destination ought to hold."""

    def __init__(self, name, source, destination, layout, num_blocks=8, port=0, **settings):
        self._name, self._layout, self._num_blocks = name, layout, num_blocks
        self._settings = settings
        self.source, self.destination = source, destination
        self.seed = 0
        self.registration = destination(start, name, layout, num_blocks + 3, 0, settings)
        self.expected = initial_buffers(layout, num_blocks + 3, 0)
        self.start_source(port=port)

    def start_source(self, layout=None, **settings):
        self.seed += 1
        arguments = layout or self._layout, self._num_blocks, self.seed
        settings = self._settings | settings
        self.endpoint = self.source(start, self._name, *arguments, settings).endpoint
        self._held = initial_buffers(*arguments)

    def pull(self, *plans):
        self.destination(pull, self.endpoint, self.seed, *plans)
        for source, destination in plans:
            for expected, held in zip(self.expected, self._held, strict=True):
                expected[list(destination)] = held[list(source)]
        self.assert_nothing_else_was_written()

    def assert_nothing_else_was_written(self):
        for actual, expected in zip(self.destination(read), self.expected, strict=True):
            np.testing.assert_array_equal(actual, expected)

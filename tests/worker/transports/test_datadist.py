"""What the datadist transport does about llm_datadist's gaps and statuses, on a double of it."""

import contextlib
import copy
import dataclasses
import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from harness.processes import eventually
from kvrelay.errors import SetupError
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.net.network import Network
from kvrelay_worker import transports
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.transports.base import (
    PullError,
    RankSettings,
    TransportBroken,
    TransportFailed,
    Unusable,
)
from kvrelay_worker.transports.datadist import DatadistTransport
from kvrelay_worker.transports.datadist.partners import Partners
from kvrelay_worker.transports.datadist.regions import Unfit, find_regions
from kvrelay_worker.transports.threaded_server import ThreadedServer
from tests.support import ranks
from tests.support.caches import ArrayCache, layout_of
from tests.support.ranks import ALIGNMENT

SEPARATE, ONE_BUFFER = "separate K and V", "K and V in one buffer"


class Pair(ranks.Pair):
    def inject(self, call, *statuses):
        self.destination(ranks.run_code, f"lib.faults[{call!r}].extend({statuses!r})")

    def calls(self):
        """The destination's calls into the library since the last time."""
        return self.destination(ranks.run_code, "(list(lib.calls), lib.calls.clear())[0]")

    def links(self):
        """How many links the source and the destination hold."""
        return (
            self.source(ranks.run_code, "len(lib.instance.links)"),
            self.destination(ranks.run_code, "len(lib.instance.links)"),
        )


@pytest.fixture
def pair(rank_processes):
    pair = Pair("datadist", *rank_processes, ONE_BUFFER)
    pair.destination(ranks.run_code, "lib.faults.clear()")
    pair.calls()
    return pair


def cache_of(layout, device_type="npu", num_blocks=8, first=ALIGNMENT):
    count = len(ranks.LAYOUTS[layout]) * ranks.LAYERS
    addresses = [first + index * (1 << 40) for index in range(count)]
    return ranks.describe(layout, num_blocks, addresses, device_type)


def test_link_is_made_at_first_use_and_kept(pair):
    assert pair.links() == (0, 0)
    for block in 1, 2:
        pair.pull(([block], [block]))
    assert (pair.calls(), pair.links()) == (["link", "pull", "pull"], (1, 1))


@pytest.mark.parametrize(("name", "num_links"), [("datadist", 1), ("datadist:hixl", 2)])
def test_ranks_that_pull_from_each_other_at_once_link_once_and_go_on_after_a_failure(
    rank_processes, name, num_links
):
    def both_ways():
        with ThreadPoolExecutor(2) as pool:
            back = pair.registration.endpoint, 0, *[([0], [7])] * 20
            done = pool.submit(pair.source, ranks.pull, *back)
            pair.pull(*[([1], [1])] * 20)
            done.result()
        calls = "(list(lib.calls), lib.calls.clear())[0]"
        return [call for rank in rank_processes for call in rank(ranks.run_code, calls)]

    for _ in range(5):  # Either may have the larger cluster id, and either may be first.
        pair = Pair(name, *rank_processes, ONE_BUFFER)
        for rank in rank_processes:
            rank(ranks.run_code, "lib.calls.clear()")
        assert sorted(both_ways()) == ["link"] * num_links + ["pull"] * 40
        assert (pair.source(ranks.read)[0][7] == pair.expected[0][0]).all()
    pair.inject("pull", "LLM_TIMEOUT")
    with pytest.raises(PullError):
        pair.pull(([1], [1]))
    assert pair.links() == (0, 0)
    assert both_ways().count("link") == num_links


def test_hixl_is_given_the_endpoints_that_vllm_ascend_has_loaded(rank_processes):
    given = '{"version": "1.3", "endpoint_list": []}'
    before = rank_processes[1](ranks.set_variable, "ASCEND_LOCAL_COMM_RES", given)
    try:
        pair = Pair("datadist:hixl", *rank_processes, ONE_BUFFER)
    finally:
        rank_processes[1](ranks.set_variable, "ASCEND_LOCAL_COMM_RES", before)
    options = [rank(ranks.run_code, "lib.instance.options") for rank in rank_processes]
    assert [o["llm.LocalCommRes"] for o in options] == ['{"version": "1.3"}', given]
    assert {o["llm.TransferBackend"] for o in options} == {"hixl"}
    pair.pull(([1], [1]))


def test_rank_is_described_to_the_library_without_a_rank_table(pair):
    options = pair.destination(ranks.run_code, "lib.instance.options")
    (server,) = json.loads(options["llm.LocalCommRes"])["server_list"]
    assert server["device"] == [{"device_id": "5", "device_ip": "192.0.2.5"}]
    assert (options["ge.exec.deviceId"], options["llm.SyncKvCacheWaitTime"]) == ("0", "20000")
    assert pair.registration.device.device_ip == "192.0.2.5"


def test_cluster_id_is_new_at_every_start(pair):
    first = pair.endpoint.datadist.cluster_id
    assert first == pair.source(ranks.run_code, "lib.instance.cluster_id")
    pair.start_source()
    assert pair.endpoint.datadist.cluster_id not in (0, first)


def test_library_alone_would_silently_copy_the_wrong_bytes(rank_processes):
    pair = Pair("datadist", *rank_processes, "narrow K and V")
    pair.start_source(SEPARATE)
    with pytest.raises(PullError, match="has 2048 bytes, not 1024"):
        pair.pull(([2], [2]))
    pair.endpoint.datadist.rows = pair.destination(ranks.run_code, "here.transport._regions.digest")
    pair.destination(ranks.close_link, pair.seed)
    pair.destination(ranks.skip_permissions)
    pair.destination(ranks.pull, pair.endpoint, pair.seed, ([2], [2]))
    held = ranks.initial_buffers(SEPARATE, 8, pair.seed)[0]
    assert (pair.destination(ranks.read)[0][2] == held[1][:128]).all()


def test_worker_that_took_over_an_address_is_not_linked_to(pair):
    pair.endpoint.datadist.cluster_id += 1
    with pytest.raises(PullError, match="another worker"):
        pair.pull(([1], [1]))
    assert pair.calls() == []


RELINK = ["force unlink", "link"]


@pytest.mark.parametrize(
    ("call", "status", "calls"),
    [
        ("link", "LLM_TIMEOUT", ["link", *RELINK, "pull"]),
        ("link", "LLM_ALREADY_LINK", ["link", *RELINK, "pull"]),
        ("link", "LLM_PROCESSING_LINK", ["link", "link", "pull"]),
        ("pull", "LLM_LINK_BUSY", ["link", "pull", "pull"]),
        ("pull", "LLM_NOT_YET_LINK", ["link", "pull", *RELINK, "pull"]),
        ("pull", "LLM_FAILED", ["link", "pull", *RELINK, "pull"]),
    ],
)
def test_status_that_the_same_pull_recovers_from(pair, call, status, calls):
    pair.inject(call, status)
    pair.pull(([1], [1]))
    assert (pair.calls(), pair.links()) == (calls, (1, 1))


@pytest.mark.parametrize(
    ("call", "status"),
    [
        ("pull", "LLM_TIMEOUT"),
        ("pull", "LLM_WAIT_PROCESS_TIMEOUT"),
        ("link", "LLM_LINK_FAILED"),
        ("link", "LLM_FAILED"),
    ],
)
def test_dead_link_is_removed_on_both_sides_and_rebuilt(pair, call, status):
    pair.inject(call, status)
    with pytest.raises(PullError, match=status):
        pair.pull(([1], [1]))
    assert (pair.calls()[-1], pair.links()) == ("force unlink", (0, 0))
    pair.pull(([1], [1]))
    assert pair.calls() == ["link", "pull"]


@pytest.mark.parametrize(
    "name",
    [
        *("PARAM_INVALID", "KV_CACHE_NOT_EXIST", "REPEAT_REQUEST", "FEATURE_NOT_ENABLED"),
        *("CLUSTER_NUM_EXCEED_LIMIT", "EXIST_LINK", "OUT_OF_MEMORY", "DEVICE_MEM_ERROR"),
        *("REQUEST_ALREADY_COMPLETED", "DEVICE_OUT_OF_MEMORY", "PREFIX_ALREADY_EXIST"),
        *("PREFIX_NOT_EXIST", "SEQ_LENOVERLIMIT", "NO_FREE_BLOCK", "BLOCKS_OUT_OF_MEMORY"),
    ],
)
def test_status_that_fails_only_one_pull(pair, name):
    pair.inject("pull", f"LLM_{name}")
    with pytest.raises(PullError, match=name):
        pair.pull(([1], [1]))
    pair.pull(([1], [1]))
    assert pair.calls() == ["link", "pull", *RELINK, "pull"]


def fail_while_frozen(pair):
    """Returns whether the blocks were given back, and how many were written after that."""
    try:
        pid = pair.source(os.getpid)
        assert pair.destination(ranks.pull_and_freeze, pair.endpoint, pair.seed, [2, 3], pid)
        given_back = pair.destination(ranks.may_reuse_blocks)
        pair.destination(ranks.clear, [2, 3])
    finally:
        pair.source.signal(signal.SIGCONT)
    time.sleep(0.5)
    return given_back, pair.destination(ranks.count_written, [2, 3])


@pytest.mark.parametrize("status", ["LLM_PARAM_INVALID", "LLM_FEATURE_NOT_ENABLED"])
def test_pull_that_fails_part_way_is_stopped_whatever_its_status(pair, status):
    pair.pull(([1], [1]))
    pair.inject("pull under way", status)
    assert fail_while_frozen(pair) == (True, 0)


def test_blocks_are_never_given_back_if_the_failed_pulls_link_cannot_be_removed(rank_processes):
    pair = Pair("datadist", *rank_processes, ONE_BUFFER, pull_timeout_s=0.5)
    pair.pull(([1], [1]))
    pair.inject("force unlink", "LLM_UNLINK_FAILED")
    assert not fail_while_frozen(pair)[0]
    eventually(lambda: pair.destination(ranks.count_written, [2, 3]) == 2)
    assert not pair.destination(ranks.may_reuse_blocks)
    with pytest.raises(PullError, match="gave up"):
        pair.pull(([1], [1]))


@pytest.fixture
def mute(pair):
    """The endpoint of a peer that greets a reader, and then leaves the library's handshake open."""
    endpoint = copy.deepcopy(pair.endpoint)
    endpoint.datadist.cluster_id += 1
    serve = Partners(Mock(cluster_id=endpoint.datadist.cluster_id, npu=""), Network()).serve
    with (
        contextlib.closing(ThreadedServer(Address(LOOPBACK, 0), serve)) as greeter,
        socket.create_server((LOOPBACK, 0)) as listener,
    ):
        endpoint.datadist.presence_port = greeter.port
        endpoint.address = f"{LOOPBACK}:{listener.getsockname()[1]}"
        pair.destination(ranks.shorten_handshakes)
        yield endpoint
    pair.destination.kill()


def test_handshake_that_never_ends_holds_up_no_pull_no_other_peer_and_no_shutdown(pair, mute):
    started_s = time.monotonic()
    for _ in range(3):
        with pytest.raises(PullError, match="handshake"):
            pair.destination(ranks.pull, mute, "mute", ([1], [1]), ([2], [2]))
    pair.pull(([1], [1]))
    assert pair.calls() == ["link", "link", "pull"]
    pair.destination(ranks.stop)
    assert time.monotonic() - started_s < 5


@pytest.mark.parametrize("status", ["LLM_SUSPECT_REMOTE_ERROR", "LLM_UNKNOWN_ERROR"])
def test_status_that_gives_up_on_one_peer(pair, status):
    pair.inject("pull", status)
    for _ in range(2):
        with pytest.raises(PullError, match="restart the worker that it pulled"):
            pair.pull(([1], [1]))
    assert pair.calls() == ["link", "pull", "force unlink"]
    pair.start_source()
    pair.pull(([1], [1]))


def test_peer_that_dies_takes_no_other_peers_pulls_with_it(pair):
    pair.pull(([1], [1]))
    pair.source.kill()
    # Linking fails if the death has been noticed by then, and else the call for permission.
    with pytest.raises(PullError) as raised:
        pair.pull(([2], [2]))
    assert raised.type in (TransportFailed, PullError)
    pair.start_source()
    pair.pull(([2], [2]))


def test_ranks_on_one_npu_do_not_try_to_link(pair):
    before = pair.source(ranks.set_variable, "ASCEND_RT_VISIBLE_DEVICES", "1")
    pair.start_source()
    pair.source(ranks.set_variable, "ASCEND_RT_VISIBLE_DEVICES", before)
    with pytest.raises(Unusable, match="same NPU"):
        pair.pull(([1], [1]))
    assert pair.calls() == []


def test_without_npu_smi_the_library_finds_the_device(rank_processes):
    before = [process(ranks.set_variable, "PATH", "") for process in rank_processes]
    try:
        pair = Pair("datadist", *rank_processes, ONE_BUFFER)
    finally:
        for process, path in zip(rank_processes, before, strict=True):
            process(ranks.set_variable, "PATH", path)
    assert pair.destination(ranks.run_code, "lib.instance.options['llm.LocalCommRes']") == ""
    pair.pull(([1], [1]))


def test_library_that_has_stopped_is_not_called_again_and_asks_for_a_restart(pair):
    pair.inject("pull", "LLM_ENGINE_FINALIZED")
    for _ in range(2):
        with pytest.raises(TransportBroken, match="restart this worker"):
            pair.pull(([1], [1]))
        pair.start_source()
    assert pair.calls().count("pull") == 1


def test_closed_link_is_gone_on_both_sides(pair):
    pair.pull(([1], [1]))
    pair.destination(ranks.close_link, pair.seed)
    eventually(lambda: pair.links() == (0, 0))


def test_source_unlinks_a_reader_that_has_died(pair):
    pair.pull(([1], [1]))
    pair.destination.kill()
    eventually(lambda: pair.source(ranks.run_code, "len(lib.instance.links)") == 0)


def test_closing_unlinks_then_unregisters_then_finalizes(pair):
    pair.pull(([1], [1]))
    pair.destination(ranks.stop)
    assert pair.calls()[2:] == ["force unlink", "unregister", "unregister", "finalize"]


@pytest.mark.parametrize("call", ["init", "register"])
def test_library_that_does_not_start_is_reported_and_let_go(pair, rank_processes, call):
    pair.inject(call, "LLM_OUT_OF_MEMORY")
    with pytest.raises(SetupError, match=r"did not start on NPU 5 at 192\.0\.2\.5: LLM_OUT_OF"):
        Pair("datadist", *rank_processes, SEPARATE)
    assert pair.destination(ranks.run_code, "lib.instance is None")


def test_missing_library_says_where_it_comes_from(monkeypatch):
    monkeypatch.setitem(sys.modules, "llm_datadist", None)
    with pytest.raises(SetupError, match=r"needs llm_datadist.*comes with CANN"):
        DatadistTransport(RankSettings(), Mock()).register(cache_of(SEPARATE), None)


def test_npu_chooses_datadist_by_itself(monkeypatch):
    assert transports.choose("auto", cache_of(SEPARATE, "npu"), Network()) == ["datadist", "tcp"]
    assert transports.choose("auto", cache_of(SEPARATE, "cpu"), Network()) == ["local", "tcp"]
    monkeypatch.setenv("ASCEND_LOCAL_COMM_RES", '{"version": "1.3"}')
    assert transports.choose("auto", cache_of(SEPARATE, "npu"), Network())[0] == "datadist:hixl"


@pytest.mark.parametrize(
    ("layout", "expected"),
    [(SEPARATE, [(512, 4)]), (ONE_BUFFER, [(1024, 2)]), ("MLA", [(16384, 2), (2048, 2)])],
)
def test_tensors_that_share_rows_are_registered_once(layout, expected):
    sets = find_regions(cache_of(layout)).sets
    assert [(regions.row_bytes, len(regions.addresses)) for regions in sets] == expected


def test_rows_digest_tells_the_two_dense_layouts_apart_but_not_two_pools():
    separate, one_buffer = cache_of(SEPARATE), cache_of(ONE_BUFFER)
    assert layout_of([separate]) == layout_of([one_buffer])
    assert find_regions(separate).digest != find_regions(one_buffer).digest
    moved = [dataclasses.replace(t, address=(1 << 50) - t.address) for t in separate.tensors]
    regions = find_regions(Cache(tuple(moved), 99, "npu"))
    assert regions.digest == find_regions(separate).digest
    assert regions.sets[0].addresses == tuple(tensor.address for tensor in moved)


def dense(index, address=None, row=64):
    address = address or (index + 1) * ALIGNMENT
    return CacheTensor.from_strides(f"t{index}", 0, address, (8, 64), (row, 1), 2)


@pytest.mark.parametrize(
    ("cache", "cause"),
    [
        (cache_of(SEPARATE, first=4096), "t0 does not start on a 2 MiB boundary"),
        (Cache(tuple(map(dense, range(240))), 8, "npu"), "240 separate tensors"),
        (cache_of("MLA", num_blocks=2_000_000), "limit of 50 GB"),
        (ArrayCache(8, "LHBNC").cache, "a block of layer.0 is not one run of memory"),
        (Cache((dense(0), dense(1, ALIGNMENT + 128, row=256)), 8), "t1 and t0 share a buffer"),
    ],
)
def test_cache_that_the_library_cannot_register_is_told_why(cache, cause):
    with pytest.raises(Unfit, match=cause):
        find_regions(cache)

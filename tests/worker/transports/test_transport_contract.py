"""What every transport must do, between two processes.

`datadist` runs on a double of llm_datadist. With `--npu` it runs alone, on two real NPUs.
"""

import contextlib
import os
import signal
import time

import numpy as np
import psutil
import pytest

from harness.processes import eventually, free_port
from kvrelay_worker.transports import TRANSPORTS
from kvrelay_worker.transports.base import ChecksumMismatch, PullError
from tests.support import ranks

LAYOUTS = ["separate K and V", "K and V in one buffer", "MLA"]
# After a failed pull, datadist asks the peer to unlink, and waits this long for it.
UNLINK_S = 5
# More bytes, in the MLA layout, than a socket's buffers hold.
STALLED = list(range(1, 501))


# `make test-full` installs NIXL.
@pytest.fixture(
    params=[
        pytest.param(n, marks=[pytest.mark.slow] * (n in ("nixl", "datadist:hixl")))
        for n in [*TRANSPORTS, "datadist:hixl"]
    ]
)
def make_pair(request, rank_processes):
    if request.config.getoption("--npu") and request.param != "datadist":
        pytest.skip("only datadist runs on NPUs")

    if request.param == "local" and not ranks.may_read_each_other(*rank_processes):
        pytest.skip("this system does not let one process read another's memory")

    def make(layout=LAYOUTS[0], **options):
        return ranks.Pair(request.param, *rank_processes, layout, **options)

    return make


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pull_writes_the_planned_blocks_and_no_other(make_pair, layout):
    pair = make_pair(layout)
    pair.pull(([1, 2, 3, 7], [10, 0, 1, 5]))
    pair.pull(([0], [5]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pulled_blocks_pass_the_check_and_others_fail_it(make_pair, layout):
    pair = make_pair(layout, verify="sample")
    pair.pull(([1, 2], [5, 3]))
    pair.destination(ranks.verify, pair.endpoint, pair.seed, (1, 2), (5, 3))
    with pytest.raises(ChecksumMismatch):
        pair.destination(ranks.verify, pair.endpoint, pair.seed, (1, 2), (5, 4))


def test_full_check_finds_one_bit(make_pair):
    pair = make_pair(verify="full")
    pair.pull(([1, 2], [5, 3]))
    pair.destination(ranks.verify, pair.endpoint, pair.seed, (1, 2), (5, 3))
    pair.destination(ranks.flip_bit, 3)
    with pytest.raises(ChecksumMismatch):
        pair.destination(ranks.verify, pair.endpoint, pair.seed, (1, 2), (5, 3))


def test_pull_of_no_blocks_succeeds(make_pair):
    make_pair().pull(([], []))


def test_thousands_of_scattered_blocks(make_pair):
    random = np.random.default_rng(0)
    make_pair(num_blocks=2000).pull([random.permutation(2000).tolist() for _ in range(2)])


def test_many_pulls_at_once(make_pair):
    make_pair(num_blocks=32).pull(*(([block], [31 - block]) for block in range(32)))


@pytest.mark.parametrize("layout", ["narrow K and V", "MLA"])
def test_peer_with_other_pages_is_never_read(make_pair, layout):
    pair = make_pair()
    pair.start_source(layout)
    with pytest.raises(PullError):
        pair.pull(([1], [1]))
    pair.assert_nothing_else_was_written()


def test_run_of_blocks_that_leaves_the_peers_pool_is_refused(make_pair):
    pair = make_pair()
    with pytest.raises(PullError):
        pair.pull(([7, 8], [1, 2]))
    pair.pull(([7], [3]))


def test_dead_peer_fails_the_pull_and_its_successor_is_never_taken_for_it(make_pair):
    port = free_port()
    pair = make_pair(port=port, pull_timeout_s=2)
    pair.pull(([1], [1]))
    earlier = pair.endpoint, pair.seed
    pair.source.kill()
    with pytest.raises(PullError):
        pair.pull(([2], [2]))
    pair.start_source(port=port)
    with pytest.raises(PullError):
        pair.destination(ranks.pull, *earlier, ([3], [3]))
    pair.pull(([2, 4], [2, 4]))


def test_idle_transport_does_not_spin(make_pair):
    pair = make_pair()
    pair.pull(([1], [1]))
    for process in pair.source, pair.destination:
        assert process(ranks.cpu_seconds_while_asleep, 0.2) < 0.1


def test_frozen_peer_holds_a_pull_only_until_its_timeout(make_pair, request):
    name, timeout_s = request.node.callspec.params["make_pair"], 0.5
    limit_s = timeout_s + 3 + UNLINK_S * (name == "datadist")
    pair = make_pair(pull_timeout_s=timeout_s)
    pair.pull(([1], [1]))
    source = psutil.Process(pair.source(os.getpid))
    source.suspend()
    try:
        eventually(lambda: source.status() == psutil.STATUS_STOPPED)
        started_s = time.monotonic()
        try:
            pair.pull(([2], [2]))
        except PullError:
            assert time.monotonic() - started_s >= 0.9 * timeout_s
        else:
            # A one-sided read may well succeed without the peer's CPU.
            assert name != "tcp"
        assert time.monotonic() - started_s < limit_s
    finally:
        source.resume()
    pair.pull(([3], [2]))


def test_pulls_behind_a_frozen_peer_share_one_timeout(make_pair, request):
    name, timeout_s = request.node.callspec.params["make_pair"], 1
    pair = make_pair(pull_timeout_s=timeout_s)
    pair.pull(([1], [1]))
    ranks.freeze(pair.source(os.getpid))
    try:
        started_s = time.monotonic()
        with contextlib.suppress(PullError):
            pair.pull(*(([block], [block]) for block in range(8)))
        assert time.monotonic() - started_s < 4 * timeout_s + UNLINK_S * (name == "datadist")
    finally:
        pair.source.signal(signal.SIGCONT)


@pytest.fixture(params=["first read", "later read"])
def stalled(make_pair, rank_processes, request):
    """A pair whose source froze during a pull of STALLED, which has since returned."""
    name = request.node.callspec.params["make_pair"]
    if (name, request.param) == ("datadist", "first read"):
        pytest.skip("datadist's first contact is a handshake, not a read")
    # On one host, UCX would otherwise read without the source.
    before = [process(ranks.set_variable, "UCX_TLS", "tcp") for process in rank_processes]
    pair = make_pair("MLA", num_blocks=len(STALLED) + 1, pull_timeout_s=1)
    for process, value in zip(rank_processes, before, strict=True):
        process(ranks.set_variable, "UCX_TLS", value)
    if request.param == "later read":
        pair.pull(([0], [0]))
    pid = pair.source(os.getpid)
    try:
        failed = pair.destination(ranks.pull_and_freeze, pair.endpoint, pair.seed, STALLED, pid)
        assert failed or name == "local" or request.config.getoption("--npu")
        yield pair
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def test_no_byte_lands_once_the_blocks_may_be_used_again(stalled):
    if given_back := stalled.destination(ranks.may_reuse_blocks):
        stalled.destination(ranks.clear, STALLED)
    stalled.source.signal(signal.SIGCONT)
    if not given_back:
        # No other pull may be needed to end the read.
        eventually(lambda: stalled.destination(ranks.may_reuse_blocks), timeout_s=30)
        stalled.destination(ranks.clear, STALLED)
    stalled.destination(ranks.pull, stalled.endpoint, stalled.seed, ([0], [0]))
    time.sleep(0.3)
    assert stalled.destination(ranks.count_written, STALLED) == 0


def test_closing_the_link_does_not_pass_for_the_end_of_its_read(stalled):
    before = stalled.destination(ranks.may_reuse_blocks)
    stalled.destination(ranks.close_link, stalled.seed)
    assert stalled.destination(ranks.may_reuse_blocks) == before
    stalled.source.signal(signal.SIGCONT)
    eventually(lambda: stalled.destination(ranks.may_reuse_blocks), timeout_s=30)


@pytest.mark.parametrize("make_pair", [pytest.param("nixl", marks=pytest.mark.slow)], indirect=True)
def test_source_that_serves_no_read_ties_up_the_blocks_of_only_one(stalled):
    stalled.source.signal(signal.SIGCONT)
    eventually(lambda: stalled.destination(ranks.may_reuse_blocks), timeout_s=30)
    stalled.source(ranks.serve_nixl_reads, False)
    assert stalled.destination(ranks.try_pull, stalled.endpoint, stalled.seed, [1])
    for _ in range(2):
        with pytest.raises(PullError, match="earlier NIXL read"):
            stalled.destination(ranks.pull, stalled.endpoint, stalled.seed, ([2], [2]))
        stalled.destination(ranks.close_link, stalled.seed)
    assert not stalled.destination(ranks.may_reuse_blocks)
    stalled.source(ranks.serve_nixl_reads, True)
    eventually(lambda: stalled.destination(ranks.may_reuse_blocks), timeout_s=30)
    stalled.destination(ranks.pull, stalled.endpoint, stalled.seed, ([2], [2]))


def test_stalled_read_ends_when_its_source_dies(stalled):
    stalled.source.kill()
    eventually(lambda: stalled.destination(ranks.may_reuse_blocks), timeout_s=30)
    stalled.destination(ranks.clear, STALLED)
    stalled.start_source()
    stalled.destination(ranks.pull, stalled.endpoint, stalled.seed, ([0], [0]))
    assert stalled.destination(ranks.count_written, STALLED) == 0


def test_stalled_read_does_not_hold_up_a_shutdown(stalled):
    started_s = time.monotonic()
    stalled.destination(ranks.shut_down)
    assert time.monotonic() - started_s < 3

"""Handoffs that go wrong, on the shared fleet. Each test leaves it whole."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness.fleet import abandoned_request
from harness.models import story
from harness.processes import eventually, eventually_passes
from kvrelay.net.pipe import NoPipe
from tests.support.answers import assert_same, joined, text_of
from tests.support.prefills import prefill_answer


def test_damaged_block_is_counted_and_never_reaches_the_prefix_cache(fleet, plain, salt):
    with fleet.counting(checksum_mismatch=1), fleet.meddler.fault("damage"):
        answer = fleet.complete(story(60), cache_salt=salt, logprobs=1)
    assert_same(answer, plain.complete(story(60), cache_salt=salt, logprobs=1))
    with fleet.counting(pulls=1, pulled_blocks=1):
        answer = fleet.complete(story(60), cache_salt=salt, logprobs=1)
    assert_same(answer, plain.complete(story(60), cache_salt=salt, logprobs=1))


def test_counting_nothing_fails_on_a_fallback(fleet, salt):
    """Shows that the other tests' `counting()` can fail."""
    with (
        pytest.raises(AssertionError, match="pull_failed"),
        fleet.counting(),
        fleet.meddler.fault("cut"),
    ):
        fleet.complete(story(40), cache_salt=salt, max_tokens=2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 2, "temperature": 1.0, "seed": 1},
        {"n": 2, "temperature": 1.0, "seed": 1, "stream": True},
    ],
    ids=["one choice", "two choices", "two choices streamed"],
)
def test_cut_pull_is_recomputed_and_counted(fleet, plain, salt, options):
    options = options | {"cache_salt": salt, "logprobs": 1}
    with fleet.counting(pull_failed=1), fleet.meddler.fault("cut"):
        answer = fleet.complete(story(60), **options)
    expected = plain.complete(story(60), **options)
    if options.get("stream"):
        answer, expected = joined(answer), joined(expected)
    assert_same(answer["choices"], expected["choices"])
    # Nothing of the broken pull has reached the prefix cache.
    with fleet.counting(pulls=1, pulled_blocks=1):
        answer = fleet.complete(story(60), cache_salt=salt, logprobs=1)
    assert_same(answer, plain.complete(story(60), cache_salt=salt, logprobs=1))


def test_slow_pull_is_visible_and_outlasts_its_lease(fleet, plain, salt):
    with fleet.counting(pulls=1), ThreadPoolExecutor() as pool:
        with fleet.meddler.fault("hold"):
            answer = pool.submit(fleet.complete, story(40), cache_salt=salt)
            assert fleet.meddler.holding.wait(60)
            (handoff,) = eventually(lambda: fleet.document()["handoffs"])
            eventually(lambda: time.time() * 1000 > handoff["deadline_unix_ms"] + 1000)
            (renewed,) = fleet.document()["handoffs"]
            pinned_blocks = fleet.workers()["prefill-1"]["pinned_blocks"]
        assert_same(answer.result(), plain.complete(story(40), cache_salt=salt))
    assert renewed.pop("deadline_unix_ms") > handoff["deadline_unix_ms"]
    assert len(renewed.pop("first_block_ids")) == pinned_blocks
    (served,) = fleet.document()["requests"][:1]
    assert renewed.pop("pinned_at_unix_ms") > served["began_unix_ms"]
    assert renewed == {
        "request_id": served["id"],
        "id": handoff["id"],
        "state": "claimed",
        "owner": "prefill-1",
        "claimant": "decode-1",
        "is_loan": False,
        "tokens": 40,
        "blocks": pinned_blocks,
    }
    assert pinned_blocks == 2


@pytest.mark.parametrize("link", ["resumes", "breaks"])
def test_client_that_leaves_during_a_pull_frees_both_sides(fleet, plain, salt, link):
    with fleet.counting(), fleet.meddler.fault("hold"):
        with abandoned_request(fleet, {"prompt": story(300), "cache_salt": salt}):
            assert fleet.meddler.holding.wait(60)
            eventually(lambda: fleet.workers()["prefill-1"]["pinned_blocks"] > 0)
        eventually(lambda: fleet.workers()["prefill-1"]["pinned_blocks"] == 0)
        if link == "breaks":
            fleet.meddler.cut_all()
    with fleet.counting(pulls=1, pulled_blocks=2):
        answer = fleet.complete(story(40), cache_salt=salt)
    assert text_of(answer) == text_of(plain.complete(story(40), cache_salt=salt))


def test_client_that_leaves_during_prefill_leaves_nothing_pinned(fleet, salt):
    with fleet.counting(), abandoned_request(fleet, {"prompt": story(490), "cache_salt": salt}):
        eventually(lambda: fleet.workers()["prefill-1"]["running_requests"] == 1)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_client_that_leaves_during_decode_stops_the_engine(fleet, salt, stream):
    # Left alone, these choices would take minutes.
    body = {"prompt": story(20), "max_tokens": 480, "n": 32, "ignore_eos": True, "stream": stream}
    with fleet.counting(pulls=1):
        before = fleet.counters()["pulls"]
        with abandoned_request(fleet, body | {"cache_salt": salt}):
            eventually(lambda: fleet.counters()["pulls"] > before, 60)


def test_pin_that_nobody_renews_expires_on_an_idle_engine(fleet, salt):
    worker = fleet.workers()["prefill-1"]
    with fleet.counting(), prefill_answer(worker, token_ids=story(40), cache_salt=salt) as event:
        handoff = event.response.handoff
        eventually(lambda: [h["id"] for h in fleet.document()["handoffs"]] == [handoff.id])
        eventually(lambda: fleet.workers()["prefill-1"]["pinned_blocks"] == 2)
        eventually_passes(fleet.assert_idle)


@pytest.mark.parametrize("token_ids", [[], [10**6], [1] * 600], ids=["none", "unknown", "too many"])
def test_prefill_refuses_what_it_cannot_compute(fleet, token_ids):
    worker = fleet.workers()["prefill-1"]
    with fleet.counting(), prefill_answer(worker, token_ids=token_ids) as event:
        assert event.refusal.http_status == 400


def test_prefill_refuses_a_call_for_its_earlier_incarnation(fleet):
    earlier = fleet.workers()["prefill-1"] | {"incarnation": "earlier"}
    with (
        fleet.counting(),
        pytest.raises(NoPipe, match="has restarted") as raised,
        prefill_answer(earlier, token_ids=[1, 2]),
    ):
        pass
    assert raised.value.refusal == grpc.StatusCode.UNAVAILABLE


def test_handoffs_go_on_while_the_registry_is_down(fleet, plain, salt):
    with fleet.counting(pulls=1):
        fleet.processes["registry"].signal(signal.SIGKILL)
        try:
            eventually(lambda: not fleet.document()["registry_reachable"])
            answer = fleet.complete(story(40), cache_salt=salt)
        finally:
            fleet.start_registry()
        eventually(lambda: fleet.document()["registry_reachable"], 60)
    assert_same(answer, plain.complete(story(40), cache_salt=salt))


def test_workers_restore_their_records_after_redis_is_wiped(fleet, plain, salt):
    def stored(table):
        return fleet.redis.client.hlen(f"kvrelay:v1:{{{table}}}:values")

    with fleet.counting(pulls=1), ThreadPoolExecutor() as pool:
        with fleet.meddler.fault("hold"):
            answer = pool.submit(fleet.complete, story(40), cache_salt=salt)
            assert fleet.meddler.holding.wait(60)
            fleet.redis.client.flushall()
            assert all(fleet.answers("/ready") for _ in range(200))
            eventually(lambda: (stored("workers"), stored("handoffs")) == (2, 1))
        assert_same(answer.result(), plain.complete(story(40), cache_salt=salt))
        eventually(lambda: len(fleet.workers()) == 2)


def test_pulls_reuse_one_connection(fleet, salt):
    with fleet.counting(pulls=3):
        fleet.complete(story(20), cache_salt=salt, max_tokens=2)
        connections = fleet.meddler.connections
        for skip in 1, 2:
            fleet.complete(story(20, skip), cache_salt=salt, max_tokens=2)
    assert fleet.meddler.connections == connections > 0

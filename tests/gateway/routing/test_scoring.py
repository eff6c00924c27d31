"""Routing by cache, queue and room."""

import json

import pytest

from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.routing.body import read_model_and_prefix
from kvrelay_gateway.routing.fleet import Fleet
from kvrelay_worker.frontend.backlog import Backlog
from tests.gateway.routing.test_routing import member
from tests.support.front import PATH, until

NAMES = "d1", "d2", "p1", "p2"


def turn(*texts, **fields):
    messages = [{"role": "user", "content": text * 2000} for text in texts]
    return read_model_and_prefix(json.dumps({"messages": messages, **fields}).encode())[1]


def fleet_with_a_conversation_on_the_second_pair(policy="cache-aware"):
    fleet = Fleet(policy=policy)
    fleet.apply(WatchWorkersResponse(members=map(member, NAMES)))
    fleet.remember(turn("a", "b").hashes, fleet.workers["d2"], "p2")
    return fleet


def chosen(fleet, prefix):
    choice = fleet.choose("m", prefix)
    return choice.decode.worker.id, choice.prefills[0].worker.id


def test_next_turn_finds_its_cache_whatever_its_other_fields():
    fleet = fleet_with_a_conversation_on_the_second_pair()
    assert {chosen(fleet, turn("a", "b", "c", seed=n)) for n in range(3)} == {("d2", "p2")}


@pytest.mark.parametrize(
    "other", [turn("z", "b"), turn("a", "b", cache_salt="s"), turn("a", "b", tools=[1])]
)
def test_another_start_salt_or_tool_finds_none(other):
    assert chosen(fleet_with_a_conversation_on_the_second_pair(), other) == ("d1", "p1")


@pytest.mark.parametrize(
    ("requests", "tokens", "expected"), [(2, 2000, ("d2", "p2")), (6, 6000, ("d1", "p1"))]
)
def test_cache_is_worth_a_short_wait_and_not_a_long_one(requests, tokens, expected):
    fleet = fleet_with_a_conversation_on_the_second_pair()
    fleet.workers["d2"].in_flight, fleet.workers["p2"].tokens_in_flight = requests, tokens
    assert chosen(fleet, turn("a", "b")) == expected


def test_full_decode_worker_and_saturated_prefill_worker_lose_despite_their_cache():
    fleet = fleet_with_a_conversation_on_the_second_pair()
    fleet.workers["d2"].total_tokens, fleet.workers["d2"].free_tokens = 100_000, 2000
    fleet.workers["p2"].saturated = True
    assert chosen(fleet, turn("a", "b")) == ("d1", "p1")


@pytest.mark.parametrize(
    ("policy", "expected"), [("least-loaded", ["d1", "d1"]), ("round-robin", ["d1", "d2"])]
)
def test_other_policies_ignore_the_cache(policy, expected):
    fleet = fleet_with_a_conversation_on_the_second_pair(policy)
    fleet.workers["d2"].in_flight = 1
    assert [chosen(fleet, turn("a", "b"))[0] for _ in range(2)] == expected


def test_memory_is_bounded_by_the_workers_cache_and_over_all_workers(monkeypatch):
    monkeypatch.setattr("kvrelay_gateway.routing.fleet._MAX_REMEMBERED_CHUNKS", 400)
    fleet = fleet_with_a_conversation_on_the_second_pair()
    small, large = fleet.workers["p1"], fleet.workers["p2"]
    small.total_tokens = 640
    for number in range(50):
        for view in small, large:
            fleet.remember(turn(f"{number} ").hashes, fleet.workers["d1"], view.worker.id)
    assert (len(small.prefixes), len(large.prefixes)) == (10, 100)
    assert small.cached_tokens(turn("49 ")) == 640
    assert large.cached_tokens(turn("0 ")) == 0


def test_memory_counts_a_workers_tier():
    fleet = fleet_with_a_conversation_on_the_second_pair()
    view = fleet.workers["p1"]
    view.total_tokens, view.worker.tier_tokens = 640, 6400
    for number in range(50):
        fleet.remember(turn(f"{number} ").hashes, fleet.workers["d1"], "p1")
    assert len(view.prefixes) == 100


def test_backlog_is_saturated_by_its_own_pace():
    now = 0
    backlog = Backlog(10, lambda: now)
    with backlog.holding(10**6):
        assert not backlog.saturated
        now += 1000
    now += 5000  # Idle time is no part of the pace.
    with backlog.holding(9000):
        assert not backlog.saturated
        with backlog.holding(2000):
            assert (backlog.tokens, backlog.saturated) == (11_000, True)


async def test_gateway_learns_who_prefilled_and_says_when_all_are_saturated(front):
    starts = []

    async def app(scope, receive, send):
        starts.append(start := scope["relayed"].start)
        scope["relayed"].prefilled(start.prefill_peers[-1 if len(starts) == 1 else 0].id)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    await front.add_worker("d", app=app)
    fleet = front.gateway.fleet
    prefills = [member("p1"), member("p2")]
    for prefill in prefills:
        prefill.worker.ClearField("identity")
    fleet.workers["d"].worker.transports.append("tcp")
    fleet.apply(WatchWorkersResponse(members=prefills))
    for name in None, None, None, "p2", "p1":
        if name:
            fleet.workers[name].saturated = True
        await front.http.post(PATH, json={"prompt": "word " * 500})
    seen = [(start.prefill_peers[0].id, start.prefill_saturated) for start in starts]
    assert seen[:4] == [("p1", False), ("p2", False), ("p2", False), ("p1", False)]
    assert seen[4][1]
    await until(lambda: not any(view.tokens_in_flight for view in fleet.workers.values()))

"""Routing by cache, queue and room."""

import json

import pytest

from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.routing.body import read_model_and_prefix
from kvrelay_gateway.routing.fleet import Fleet
from kvrelay_gateway.routing.load import RequestLoad
from tests.gateway.routing.test_routing import fleet_of, member
from tests.support.front import PATH, until

NAMES = "d1", "d2", "p1", "p2"


def turn(*texts, **fields):
    messages = [{"role": "user", "content": text * 2000} for text in texts]
    return read_model_and_prefix(json.dumps({"messages": messages, **fields}).encode())[1]


def fleet_with_a_conversation_on_the_second_pair():
    fleet = Fleet()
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


def test_full_decode_worker_loses_despite_its_cache():
    fleet = fleet_with_a_conversation_on_the_second_pair()
    fleet.workers["d2"].total_tokens, fleet.workers["d2"].free_tokens = 100_000, 2000
    assert chosen(fleet, turn("a", "b")) == ("d1", "p2")


def paced(name, queued_tokens=0, tokens_per_s=1000):
    one = member(name, running=int(queued_tokens > 0))
    one.status.queued_tokens = queued_tokens
    one.status.pace.ttft_goal_s = 2
    one.status.pace.prefill_tokens_per_s = one.status.pace.mixed_tokens_per_s = tokens_per_s
    return one


@pytest.mark.parametrize(
    ("prefill_queue", "decode_queue", "decode_rate", "is_in_place"),
    [
        (0, 0, 9000, False),
        (400, 0, 1000, False),
        (5000, 0, 1000, True),
        (5000, 6000, 1000, False),
        (5000, 0, 100, False),
    ],
    ids=["idle", "short queue", "long queue", "both have one", "its streams leave little time"],
)
def test_prompt_is_handed_off_unless_prefill_is_behind_and_decode_is_sooner(
    prefill_queue, decode_queue, decode_rate, is_in_place
):
    fleet = fleet_of(paced("d", decode_queue, decode_rate), paced("p", prefill_queue))
    assert fleet.choose("m", turn("a")).is_prefill_slower == is_in_place


def test_burst_on_a_fleet_that_knows_no_speed_yet_does_not_all_go_to_prefill():
    fleet = fleet_of(paced("d", tokens_per_s=0), paced("p", 5000, tokens_per_s=0))
    assert fleet.choose("m", turn("a")).is_prefill_slower


def test_decode_worker_that_must_hand_off_or_is_attached_never_gets_a_prompt_in_place():
    needy = paced("d")
    needy.worker.needs_prefill_worker = True
    for decode in needy, member("d"):
        assert not fleet_of(decode, paced("p", 10**6)).choose("m", turn("a")).is_prefill_slower


@pytest.mark.parametrize(("queued_tokens", "expected"), [(0, "d2"), (1, "d1")])
def test_slow_worker_is_passed_over_unless_it_is_idle(queued_tokens, expected):
    fleet = fleet_of(paced("d1", 100), paced("d2", queued_tokens, tokens_per_s=10))
    assert fleet.choose("m", turn("a")).decode.worker.id == expected


def test_equal_workers_are_ranked_by_their_queues_whatever_their_streams_leave_just_now():
    shorter, longer = paced("d1", 9000, tokens_per_s=900), paced("d2", 9500)
    shorter.status.pace.mixed_tokens_per_s = 300
    assert fleet_of(shorter, longer).choose("m", turn("a")).decode.worker.id == "d1"


def test_burst_between_two_heartbeats_is_spread_by_its_tokens():
    fleet = fleet_of(paced("d1"), paced("d2"))
    picked = []
    for prefix in turn("long " * 8), turn("x"), turn("y"), turn("z"):
        placement = fleet.choose("m", prefix)
        RequestLoad(fleet, placement)
        picked.append(placement.decode.worker.id)
    assert picked == ["d1", "d2", "d2", "d2"]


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


async def test_gateway_learns_who_prefilled_and_tells_each_requests_age(front):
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
    for _ in range(3):
        await front.http.post(PATH, json={"prompt": "word " * 500})
    assert [start.prefill_peers[0].id for start in starts] == ["p1", "p2", "p2"]
    assert all(start.age_s > 0 for start in starts)
    await until(lambda: not any(view.tokens_in_flight for view in fleet.workers.values()))

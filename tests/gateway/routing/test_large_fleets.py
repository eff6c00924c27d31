"""Routing among many workers, and by several gateways."""

import contextlib
import subprocess
import sys
import tracemalloc
from collections import Counter
from unittest.mock import Mock

import httpx
import pytest

from kvrelay.v1 import fleet_pb2 as pb
from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.routing import ranking, shortlist
from kvrelay_gateway.routing.load import RequestLoad
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_gateway.server import GatewaySettings, open_gateway
from tests.gateway.routing.test_ranking import chosen, turn
from tests.gateway.routing.test_routing import fleet_of, member
from tests.support.front import PATH, until

POOL = 100


@pytest.fixture
def members():
    return {f"{role}{n}": member(f"{role}{n}") for role in "dp" for n in range(POOL)}


def serve(fleet, prefix):
    choice = fleet.choose("m", prefix)
    load = RequestLoad(fleet, choice)
    load.prefilled(choice.prefills[0].worker.id)
    load.ended()
    return choice.decode.worker.id, choice.prefills[0].worker.id


def test_only_a_few_workers_are_scored(members, monkeypatch):
    fleet, ranks = fleet_of(*members.values()), {}
    for name in "for_prefill", "for_decode":
        ranks[name] = Mock(wraps=getattr(ranking, name))
        monkeypatch.setattr(ranking, name, ranks[name])
    for number in range(50):
        serve(fleet, turn("shared", f"{number} "))
    for name, num_others in ("for_prefill", 8), ("for_decode", 4):
        scored = [len(call.args[1]) for call in ranks[name].call_args_list]
        assert (len(scored), min(scored)) == (50, num_others)
        assert max(scored) <= num_others + 6


def test_every_conversation_finds_its_workers_again_though_all_share_a_start(members):
    fleet = fleet_of(*members.values())
    homes = {n: (f"d{n}", f"p{POOL - 1 - n}") for n in range(POOL)}
    for number, (decode, prefill) in homes.items():
        fleet.remember(turn("system", f"{number} ").hashes, fleet.workers[decode], prefill)
    assert {n: chosen(fleet, turn("system", f"{n} ", "more")) for n in homes} == homes


def test_busy_holder_is_named_as_a_lender(members):
    for one in members.values():
        one.worker.lends = True
    fleet = fleet_of(*members.values())
    fleet.remember(turn("a").hashes, fleet.workers["d77"])
    fleet.workers["d77"].in_flight = 100
    assert [view.worker.id for view, _ in fleet.choose("m", turn("a", "b")).lenders] == ["d77"]


def test_load_spreads_evenly(members):
    fleet = fleet_of(*members.values())
    for _ in range(10 * POOL):
        RequestLoad(fleet, fleet.choose("m"))
    assert set(Counter(view.in_flight for view in fleet.views())) <= {9, 10, 11}


def test_only_workers_that_will_do_are_found_among_all(members):
    for name, one in members.items():
        one.worker.max_model_len = 512 if name.startswith("p") and name != "p61" else 8192
    fleet = fleet_of(*members.values())
    for view in fleet.views():
        view.answers = view.worker.id in ("d37", "d38") or view.role == pb.ROLE_PREFILL
    tried = [fleet.workers["d37"]]
    for _ in range(5):
        choice = fleet.choose("m", turn("a"), tried)
        assert (choice.decode.worker.id, choice.prefills[0].worker.id) == ("d38", "p61")


@pytest.mark.parametrize("name", ["d5", "p5"])
def test_holder_that_begins_to_drain_gets_no_more(members, name):
    fleet = fleet_of(*members.values())
    fleet.remember(turn("a").hashes, fleet.workers["d5"], "p5")
    assert chosen(fleet, turn("a")) == ("d5", "p5")
    fleet.apply(WatchWorkersResponse(members=[member(name, state=pb.WORKER_STATE_DRAINING)]))
    assert name not in chosen(fleet, turn("a"))


def test_index_of_holders_is_bounded(monkeypatch):
    monkeypatch.setattr(shortlist, "_MAX_INDEXED_CHUNKS", 10)
    holders = shortlist.Holders()
    for number in range(20):
        holders.note([number], [f"w{number}"])
        holders.note([-1], [f"w{number}"])
    assert (holders.of([0]), holders.of([19]), len(holders.of([-1]))) == ([], ["w19"], 6)


def test_another_process_makes_the_same_hashes():
    call = "Prefix.of([bytes(range(256)) * 3], ('model', b'salt')).hashes"
    code = f"from kvrelay_gateway.routing.prefix import Prefix; print({call})"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == str(Prefix.of([bytes(range(256)) * 3], ("model", b"salt")).hashes)


async def test_next_turn_finds_its_workers_through_another_gateway(front):
    seen = []

    def worker(name):
        async def app(scope, receive, send):
            seen.append((name, prefill := scope["relayed"].start.prefill_peers[0].id))
            scope["relayed"].prefilled(prefill)
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body"})

        return app

    async def ask(gateway, text):
        await http.post(f"http://{gateway.http_address}{PATH}", json={"prompt": text})
        return seen[-1]

    prefills = [member(f"p{n}") for n in range(3)]
    for name in "d0", "d1", "d2":
        described = {"transports": ["tcp"], "identity": prefills[0].worker.identity}
        await front.add_worker(name, app=worker(name), described=described)
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(httpx.AsyncClient(trust_env=False))
        first = front.gateway
        second = await stack.enter_async_context(open_gateway(GatewaySettings([front.registry_at])))
        await until(lambda: len(second.fleet.workers) == 3)
        for gateway in first, second:
            gateway.fleet.apply(WatchWorkersResponse(members=prefills))
        for letter in "abc":  # It now has a stream to each.
            await ask(second, letter * 1000)
        homes = {letter: await ask(first, letter * 1000) for letter in "xyz"}
        for letter in "zxy":
            assert await ask(second, letter * 1000 + " and more") == homes[letter]
    assert len(set(homes.values())) == 3


def test_what_was_remembered_of_a_dead_worker_is_freed():
    fleet = fleet_of(member("d1", state=pb.WORKER_STATE_DRAINING), member("d2", weights="new"))
    view = fleet.workers["d1"]  # As a failed call's traceback keeps it.
    tracemalloc.start()
    try:
        for number in range(1, 2000):
            fleet.remember(range(8 * number, 8 * number + 8), view)
        remembered_bytes, _ = tracemalloc.get_traced_memory()
        fleet.apply(WatchWorkersResponse(removed_ids=["d1"]))
        fleet.forget_unlisted()
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # An emptied dictionary keeps its table.
    assert kept_bytes < remembered_bytes / 3

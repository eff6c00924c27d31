"""`kvrelay role`, with real calls to front ends that have no engine."""

import asyncio
import contextlib
import random
import threading
import time

import pytest

from harness.app_backend import serving
from kvrelay.cli.role import change_role
from kvrelay.errors import SetupError
from kvrelay.fleet.document import fleet_document
from kvrelay.fleet.role_change import role_refusals
from kvrelay.fleet.roles import role_name
from kvrelay.net import rpc
from kvrelay.v1.registry_pb2 import ListHandoffsResponse
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from tests.gateway.routing.test_routing import member


def able(name, model="m", limit=512, flags=(("tool-call-parser", "a"),), **options):
    one = member(name, model, **options)
    one.worker.max_model_len = limit
    one.worker.answer_flags.update(flags)
    return one


class Backend:
    def __init__(self, one):
        self._member, self.status = one, FrontEndStatus(one.status.role, 10)

    def member(self):
        self._member.status.role = self.status.role
        return self._member


class Workers:
    """In the place of a FleetSource."""

    cluster = rpc.OPEN

    def __init__(self, stack):
        self._stack, self.backends, self.after_read = stack, {}, lambda: None

    async def start(self, *members):
        for one in members:
            backend = self.backends[one.worker.id] = Backend(one)
            service = serving(backend)
            _, one.worker.endpoint = await self._stack.enter_async_context(service)

    def read(self):
        members = [backend.member() for backend in self.backends.values()]
        document = fleet_document(members, ListHandoffsResponse())
        self.after_read()
        return document

    def change(self, name, role):
        return asyncio.to_thread(change_role, self, name, role)

    def roles(self):
        return [role_name(backend.status.role) for backend in self.backends.values()]


@pytest.fixture
async def workers():
    async with contextlib.AsyncExitStack() as stack:
        yield Workers(stack)


async def test_roles_can_be_swapped_and_asking_twice_is_no_error(workers):
    await workers.start(able("p"), able("d"))
    for name, role in ("p", "decode"), ("d", "prefill"), ("d", "prefill"):
        assert await workers.change(name, role) == 0
    assert workers.roles() == ["decode", "prefill"]


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (able("p"), "that would leave m without a decode worker"),
        (able("d2", "other"), "that would leave m without a decode worker"),
        (able("d2", limit=256), "no other decode worker of m takes 512 tokens"),
        (able("d2", weights="other"), "it would pair with no worker: identity.weights differs"),
    ],
)
async def test_model_is_never_left_without_a_decode_worker_like_this_one(workers, other, why):
    await workers.start(able("d"), other)
    with pytest.raises(SetupError, match=f"d cannot become a prefill worker: {why}"):
        await workers.change("d", "prefill")
    assert workers.roles()[0] == "decode"


@pytest.mark.parametrize("draining", ["d1", "d2"])
async def test_drain_that_the_fleet_does_not_show_yet_is_respected(workers, monkeypatch, draining):
    monkeypatch.setattr("kvrelay.cli.role._TIMEOUT_S", 1)
    await workers.start(able("d1"), able("d2"))
    workers.backends[draining].status.draining = True
    with pytest.raises(SetupError, match=r"it is draining|it no longer decodes"):
        await workers.change("d1", "prefill")
    assert workers.roles() == ["decode", "decode"]


async def test_two_commands_at_once_cannot_take_the_last_two_decode_workers(workers):
    await workers.start(able("d1"), able("d2"))
    both_have_read = threading.Barrier(2, lambda: setattr(workers, "after_read", lambda: None))
    workers.after_read = both_have_read.wait
    changes = (workers.change(name, "prefill") for name in ("d1", "d2"))
    results = await asyncio.gather(*changes, return_exceptions=True)
    assert sorted(workers.roles()) == ["decode", "prefill"]
    assert sum("without a decode worker" in str(result) for result in results) == 1


def test_worker_whose_settings_cannot_serve_the_other_role_says_why():
    fixed, stock = able("p-fixed"), able("p-stock")
    fixed.worker.why_role_is_fixed, stock.worker.endpoint = "it is attached", ""
    parser = able("p-parser", flags={"tool-call-parser": "b"})
    assert role_refusals([able("d"), able("p"), fixed, stock, parser]) == {
        "d": None,
        "p": None,
        "p-fixed": "it is attached",
        "p-stock": "it is a connector on its own, whose role is its vLLM's kv_role",
        "p-parser": "its --tool-call-parser differs from the decode workers',"
        " and so would its answers",
    }


@pytest.mark.parametrize("seed", range(3))
async def test_no_order_of_commands_leaves_no_decode_worker(workers, monkeypatch, seed):
    """Four operators change roles at random, each going by a view of the fleet that may be old."""
    monkeypatch.setattr("kvrelay.cli.role._SHOW_TIMEOUT_S", 0.2)
    names, draw, changes = ["d1", "d2", "p1"], random.Random(seed), []
    await workers.start(*map(able, names))
    workers.after_read = lambda: time.sleep(draw.uniform(0, 0.02))

    async def operate():
        for _ in range(10):
            with contextlib.suppress(SetupError):
                role = draw.choice(["prefill", "prefill", "decode"])
                changes.append(await workers.change(draw.choice(names), role))
            assert "decode" in workers.roles()

    await asyncio.gather(*(operate() for _ in range(4)))
    assert len(changes) > 10

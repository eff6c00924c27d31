"""Requests that share one real Prefills call."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from harness.app_backend import serving_meddled
from kvrelay.net import rpc
from kvrelay.scheduling.pull_time import PullTimer
from kvrelay.serving_api.limits import MAX_MESSAGE_BYTES
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_PREFILL, Handoff, Member
from kvrelay_worker.frontend.backend import EngineRefusal
from kvrelay_worker.frontend.connector_client import ConnectorClient, _merged
from kvrelay_worker.frontend.peers import prefill_client
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient
from kvrelay_worker.frontend.peers.prefill_stream import PrefillError
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from tests.support.front import until

ERRORS = {"refuse": EngineRefusal(400, "\ud800" * 10**6), "crash": KeyError("a bug")}


class Backend:
    """Pins each prompt under the name of its salt, unless that names an error."""

    def __init__(self):
        self.pins = set()
        self.status = FrontEndStatus(ROLE_PREFILL, 1000)
        self.member, self.silent_s = Member, lambda: 0
        self.connector = ConnectorClient(None, PullTimer())
        self.pulled = self.connector.pulled

    async def prefill(self, request, on_end, early):
        if error := ERRORS.get(name := request.cache_salt):
            raise error
        self.pins.add(name)
        on_end.callback(self.pins.remove, name)
        on_end.enter_context(self.connector.pinning(name))
        return pb.PrefillResponse(handoff=Handoff(id=name))


@pytest.fixture
async def pair():
    backend = Backend()
    async with (
        serving_meddled(backend) as (_, meddler, endpoint),
        contextlib.aclosing(PrefillClient(20, rpc.OPEN)) as client,
    ):
        peer = pb.PrefillPeer(incarnation="1", endpoint=endpoint)

        def ask(name):
            return client.call(peer, {"cache_salt": name}, 20)

        yield SimpleNamespace(ask=ask, backend=backend, client=client, meddler=meddler)


async def test_each_of_many_requests_gets_its_own_answer_and_ends_its_own_pin(pair):
    names = list(map(str, range(200)))
    async with contextlib.AsyncExitStack() as stack:
        answers = await asyncio.gather(*(stack.enter_async_context(pair.ask(n)) for n in names))
        assert [answer.response.handoff.id for answer in answers] == names
        answers[7].release(False)
        answers[8].release(True)
        await until(lambda: pair.backend.pins == set(names) - {"7", "8"})
    await until(lambda: not pair.backend.pins)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("refuse", "prefill_refused"), ("crash", "prefill_failed"), ("x", "prefill_refused")],
    ids=["refused", "a bug", "too large"],
)
async def test_request_that_fails_harms_no_other(pair, name, reason):
    async with pair.ask("held"):
        with pytest.raises(PrefillError) as raised:
            async with pair.ask(name if name in ERRORS else name * MAX_MESSAGE_BYTES):
                pass
        async with pair.ask("next"):
            assert (raised.value.reason, pair.backend.pins) == (reason, {"held", "next"})


async def test_caller_that_dies_releases_all_its_pins(pair):
    async with pair.ask("a"), pair.ask("b"):
        await pair.client.aclose()
        await until(lambda: not pair.backend.pins)


async def test_call_that_has_ended_is_made_again(pair):
    async with pair.ask("a"):
        pair.meddler.cut_all()
        await until(lambda: not pair.backend.pins)
        await asyncio.sleep(0.1)  # For the caller to hear of it too.
    async with pair.ask("b"):
        assert pair.backend.pins == {"b"}


async def test_call_is_kept_while_it_has_a_request_and_closed_when_idle(pair, monkeypatch):
    monkeypatch.setattr(prefill_client, "_MAX_IDLE_S", 0.1)
    async with pair.ask("a"):
        await asyncio.sleep(0.4)
        assert pair.backend.pins == {"a"}
    await until(lambda: not pair.meddler._clients)
    async with pair.ask("b"):
        assert pair.meddler.connections == 2


async def test_closed_request_port_is_named_and_is_no_loss(pair):
    pair.meddler.close()
    with pytest.raises(PrefillError, match="--request-port") as raised:
        async with pair.ask("a"):
            pass
    assert (raised.value.reason, raised.value.is_loss) == ("prefill_unreachable", False)


@pytest.mark.parametrize("was_pulled", [False, True])
async def test_engine_hears_at_once_of_a_pins_end_and_whether_it_was_pulled(pair, was_pulled):
    told = []
    pipe = SimpleNamespace(write=told.append, is_behind=False)
    pouring = asyncio.create_task(pair.backend.connector._outbox.pour(pipe, _merged))
    async with pair.ask("a") as prefilled:
        prefilled.release(was_pulled)
    await until(lambda: told)
    pouring.cancel()
    assert (told[0].pulled_handoff_ids, told[0].cancel_handoff_ids) == (["a"] * was_pulled, ["a"])

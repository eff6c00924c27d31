"""A prompt's course on a decode worker, with real calls to scripted prefill workers."""

import asyncio
import contextlib
from unittest.mock import AsyncMock

import grpc
import pytest

from harness.app_backend import serving
from kvrelay.net import rpc
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, Handoff, Member, WorkerStatus
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_worker.frontend.backend import EngineRefusal
from kvrelay_worker.frontend.dispatcher import Dispatcher, HandoffFailed
from kvrelay_worker.frontend.migration.journal import Journal
from kvrelay_worker.frontend.migration.moves import FreeRoom
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient, PullFailed
from kvrelay_worker.frontend.prompt import PromptParts, RemotePrefill
from kvrelay_worker.frontend.request.admission import NotAdmitted, admit_prompt
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from kvrelay_worker.local_prefill import Policy, PromptFacts
from tests.support.front import until


class ClientError(Exception):
    pass


class Peer:
    """A prefill worker's backend, run by "ok", "token", "hang", "die", "decline" or a status."""

    def __init__(self, script):
        self.script, self.calls, self.pins = script, 0, set()
        self.status = FrontEndStatus(ROLE_PREFILL, 10)
        self.member, self.silent_s = Member, lambda: 0
        self.pulled = lambda handoff_id: None

    async def prefill(self, request, on_end, early):
        self.calls += 1
        self.pins.add(self.calls)
        on_end.callback(self.pins.remove, self.calls)
        if self.script == "die":
            await asyncio.shield(self.server.stop())
        if self.script == "hang":
            await asyncio.Future()
        if isinstance(self.script, int):
            raise EngineRefusal(self.script, "as scripted")
        if self.script == "decline":
            return pb.PrefillResponse(is_declined=True)
        token = 7 if self.script == "token" else None
        return pb.PrefillResponse(handoff=Handoff(id="h"), first_token=token)


class Prompt:
    """It is its own KvSource and Generation, and its outputs say where each came from."""

    def __init__(
        self, num_tokens=100, is_valid=True, failing_pulls=0, past=(), length=9, hold_s=0, pull_s=0
    ):
        self._hold_s, self._pull_s = hold_s, pull_s
        self._num_tokens, self._is_valid, self._failing_pulls = num_tokens, is_valid, failing_pulls
        self.past, self._left = past, length - len(past)
        self.needs_kv, self.source = self._left > 0, None

    async def resume(self):
        for output in self.past:
            yield output

    def facts(self):
        return PromptFacts(self._num_tokens)

    async def is_valid(self):
        return self._is_valid

    @contextlib.asynccontextmanager
    async def prefill_on(self, peer):
        fields, course = {"token_ids": range(self._num_tokens)}, self.course
        async with course.prefills.prefill(peer, fields, course.request.timeline) as prefilled:
            has_token = prefilled.response.HasField("first_token")
            self._left -= has_token
            pull = self._pull if self._left else None
            yield RemotePrefill(pull, "first token" * has_token, self._hold_s)

    async def _pull(self):
        await asyncio.sleep(self._pull_s)
        self._failing_pulls -= 1
        if self._failing_pulls >= 0:
            raise PullFailed("pull_failed")
        self.source = "pulled"

    async def compute(self):
        if not self._is_valid:
            raise ClientError
        self.source = "local"

    async def outputs(self):
        if self.source:
            yield self.source


class Course:
    def __init__(self, stack):
        self._stack = stack
        self.status = FrontEndStatus(ROLE_DECODE, 10)
        self.events = []
        self.min_remote_tokens, self.quick_tokens = 10, 0

    async def start(
        self, prompt, *scripts, recomputes=True, domains=(), why_no_prefill="", **fields
    ):
        self.peers, start = list(map(Peer, scripts)), pb.Start(**fields)
        for name, peer in enumerate(self.peers):
            service = serving(peer)
            peer.server, endpoint = await self._stack.enter_async_context(service)
            start.prefill_peers.add(id=f"p{name}", incarnation=str(name), endpoint=endpoint)
            start.prefill_peers[-1].quick_prompt_tokens = self.quick_tokens
        for peer, domain in zip(start.prefill_peers, domains, strict=False):
            peer.failure_domain = domain
        self.start_message = start
        self.prefills = PrefillClient(0.5 if "hang" in scripts else 20, rpc.OPEN)
        self._stack.push_async_callback(self.prefills.aclose)
        self.request = RelayedRequest(1, start, self.events.append, Journal(), lambda: False)
        on_failure = "recompute" if recomputes else "fail"
        policy = Policy.of(self.min_remote_tokens, on_failure, why_no_prefill)
        self.dispatcher = Dispatcher(self.status, policy, "own")
        return self.serve(prompt)

    def serve(self, prompt):
        prompt.course = self
        arrival = prompt if prompt.past else None
        return self.dispatcher.serve(PromptParts(prompt, prompt, prompt, arrival), self.request)

    async def run(self, prompt, *scripts, **options):
        try:
            return [output async for output in await self.start(prompt, *scripts, **options)]
        finally:
            await self.unpinned()

    async def unpinned(self):
        await until(lambda: not any(peer.pins for peer in self.peers))

    def calls(self):
        return [peer.calls for peer in self.peers]

    def counts(self):
        message = self.status.message()
        return dict(message.fallbacks) | dict(message.local_prefills)


@pytest.fixture
async def course():
    async with contextlib.AsyncExitStack() as stack:
        yield Course(stack)


async def test_first_peer_that_works_is_the_only_one_asked(course):
    assert await course.run(Prompt(), "token", "ok") == ["first token", "pulled"]
    assert (course.calls(), course.counts()) == ([1, 0], {})
    assert [event.prefilled.worker_id for event in course.events] == ["p0"]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (429, "prefill_overloaded"),
        (502, "prefill_unreachable"),
        (500, "prefill_failed"),
        ("hang", "prefill_timeout"),
    ],
)
async def test_peer_that_fails_is_counted_and_the_next_is_tried(course, script, reason):
    assert await course.run(Prompt(), script, "ok") == ["pulled"]
    assert (course.calls(), course.counts()) == ([1, 1], {reason: 1})


@pytest.mark.parametrize(("failing_pulls", "source"), [(1, "pulled"), (2, "local")])
async def test_failed_pull_goes_to_the_next_peer_and_at_last_here(course, failing_pulls, source):
    assert await course.run(Prompt(failing_pulls=failing_pulls), "ok", "ok") == [source]
    assert (course.calls(), course.counts()) == ([1, 1], {})  # The connector counts those.


@pytest.mark.parametrize("recomputes", [True, False])
@pytest.mark.parametrize("scripts", [(), ("token",)])
async def test_invalid_prompt_gets_its_error_before_any_prefill(course, scripts, recomputes):
    outputs = await course.start(Prompt(is_valid=False), *scripts, recomputes=recomputes)
    with pytest.raises(ClientError):
        await anext(outputs)
    assert (sum(course.calls()), course.counts()) == (0, {})


async def test_prompt_that_only_prefill_refuses_is_prefilled_here(course):
    assert await course.run(Prompt(), 400, "ok") == ["local"]
    assert (course.calls(), course.counts()) == ([1, 0], {"prefill_refused": 1})


@pytest.mark.parametrize(
    ("given", "quick_tokens", "num_tokens", "source"),
    [
        (None, 0, 31, "local"),
        (None, 0, 32, "pulled"),
        (None, 300, 299, "local"),
        (None, 300, 300, "pulled"),
        (10, 300, 10, "pulled"),
        (0, 300, 2, "pulled"),
    ],
)
async def test_prompt_that_is_quicker_than_a_handoff_is_computed_here_by_default(
    course, given, quick_tokens, num_tokens, source
):
    course.min_remote_tokens, course.quick_tokens = given, quick_tokens
    assert await course.run(Prompt(num_tokens), "ok") == [source]


async def test_short_prompt_is_computed_here_under_any_policy(course):
    assert await course.run(Prompt(9), "ok", recomputes=False) == ["local"]
    assert (course.calls(), course.counts()) == ([0], {"short_prompt": 1})


@pytest.mark.parametrize(
    ("scripts", "fields", "reason"),
    [
        ((), {}, "in_place"),
        (("ok",), {"prefill_saturated": True}, "prefill_saturated"),
        (("decline",), {}, "prefill_saturated"),
    ],
)
async def test_prompt_is_computed_in_place_with_no_fallback(course, scripts, fields, reason):
    assert await course.run(Prompt(), *scripts, **fields) == ["local"]
    status = course.status.message()
    assert (status.local_prefills, status.fallbacks) == ({reason: 1}, {})


async def test_worker_that_may_not_recompute_waits_for_a_saturated_peer(course):
    assert await course.run(Prompt(), "ok", recomputes=False, prefill_saturated=True) == ["pulled"]


@pytest.mark.parametrize(("hold_s", "is_pulled"), [(0, False), (0.01, False), (20, True)])
async def test_first_token_waits_for_the_pull_no_longer_than_it_may(course, hold_s, is_pulled):
    prompt = Prompt(hold_s=hold_s, pull_s=0.3)
    outputs = await course.start(prompt, "token")
    assert (await anext(outputs), prompt.source == "pulled") == ("first token", is_pulled)
    assert [output async for output in outputs] == ["pulled"]


async def test_held_token_is_sent_once_though_its_pull_fails(course):
    assert await course.run(Prompt(hold_s=20, failing_pulls=1), "token") == ["first token", "local"]


async def test_header_hands_off_even_a_short_prompt_to_a_saturated_peer(course):
    headers = [b"x-kvrelay-handoff", b"always"]
    assert await course.run(Prompt(2), "ok", headers=headers, prefill_saturated=True) == ["pulled"]


async def test_with_no_peer_the_gateways_reason_is_counted(course):
    reason = "no_compatible_prefill_worker"
    assert await course.run(Prompt(), no_peer_reason=reason) == ["local"]
    assert course.counts() == {reason: 1}


@pytest.mark.parametrize(
    ("scripts", "reason"),
    [((), "no_prefill_worker"), ((429,), "prefill_overloaded"), ((400,), "prefill_refused")],
)
async def test_policy_fail_names_the_reason_and_counts_it_once(course, scripts, reason):
    with pytest.raises(HandoffFailed, match=reason):
        await course.run(Prompt(), *scripts, recomputes=False)
    assert course.counts() == {reason: 1}


async def test_answer_of_one_token_is_counted_and_unpinned_even_if_nobody_reads_on(course):
    async with contextlib.aclosing(await course.start(Prompt(length=1), "token")) as outputs:
        assert await anext(outputs) == "first token"
        await course.unpinned()
        assert course.counts() == {"ended_at_first_token": 1}


async def test_client_that_leaves_after_the_first_token_releases_the_pin(course):
    async with contextlib.aclosing(await course.start(prompt := Prompt(), "token")) as outputs:
        await anext(outputs)
        assert course.peers[0].pins
    await course.unpinned()
    assert prompt.source is None


@pytest.mark.parametrize(("length", "rest"), [(2, []), (9, ["pulled"])])
async def test_migrated_stream_begins_with_its_journal(course, length, rest):
    assert await course.run(Prompt(past=["a", "b"], length=length), "ok") == ["a", "b", *rest]
    assert course.calls() == [len(rest)]


async def test_worker_takes_the_calls_of_every_role_that_it_has_had(course):
    await course.start(Prompt(), "ok")
    async with rpc.channel(course.start_message.prefill_peers[0].endpoint) as channel:
        worker = WorkerServiceStub(channel)
        assert await worker.Relay(pb.RelayRequest()).code() == grpc.StatusCode.FAILED_PRECONDITION
        course.peers[0].status.set_role(ROLE_DECODE)
        relay = worker.Relay(pb.RelayRequest())
        assert (await relay.read()).offer.ticket
        relay.cancel()
    outputs = course.serve(Prompt())  # From a gateway that lags.
    assert [output async for output in outputs]
    assert (course.calls(), course.counts()) == ([1], {})


@pytest.mark.parametrize(("recomputes", "calls"), [(True, [3]), (False, [4])])
async def test_peer_whose_pulls_keep_failing_is_avoided_and_named(course, recomputes, calls):
    await course.start(Prompt(), "ok", recomputes=recomputes)
    for _ in range(4):
        with contextlib.suppress(HandoffFailed):
            outputs = course.serve(Prompt(failing_pulls=1))
            assert [output async for output in outputs] == ["local"]
    assert course.status.message().avoided_peers == {"p0": "pull_failed"}
    assert (course.calls(), course.counts()) == (
        calls,
        {"prefill_avoided": 1} if recomputes else {},
    )


@pytest.mark.parametrize(("others", "admitted", "status"), [(0, 10, 400), (6, 4, 0)])
async def test_each_prompt_of_a_batch_counts_against_max_requests(course, others, admitted, status):
    await course.start(Prompt())
    course.status.running_requests = others + 1
    with contextlib.ExitStack() as on_end:
        for _ in range(admitted):
            admit_prompt(course.status, course.request, on_end)
        assert (course.status.running_requests, course.events) == (10, [])
        with pytest.raises(NotAdmitted):
            admit_prompt(course.status, course.request, on_end)
    assert [(e.head.status, e.HasField("overloaded")) for e in course.events[:1]] == [
        (status, not status)
    ]
    assert course.status.running_requests == others + 1


@pytest.mark.parametrize("death", ["die", 502], ids=["the worker dies", "its engine dies"])
@pytest.mark.parametrize(("lost_before", "calls"), [(0, [1, 1, 0]), (1, [1, 0, 0])])
async def test_prompt_that_kills_prefill_workers_gets_two_in_all(course, death, lost_before, calls):
    with pytest.raises(HandoffFailed, match="lost 2 workers") as failed:
        await course.run(prompt := Prompt(), death, death, "ok", lost_workers=lost_before)
    assert (failed.value.status, course.calls(), prompt.source) == (502, calls, None)


async def test_peers_that_were_dead_already_are_not_blamed_on_the_prompt(course):
    outputs = await course.start(Prompt(), "ok", "ok", "ok")
    for peer in course.peers:
        await peer.server.stop()
    assert [output async for output in outputs] == ["local"]
    assert [event.prefilled.lost_workers for event in course.events] == [0]


@pytest.mark.parametrize(("scripts", "reported"), [(["die"], 1), (["die", "ok"], 0)])
async def test_lost_peer_is_reported_unless_another_survives_the_prompt(course, scripts, reported):
    await course.run(Prompt(), *scripts)
    assert [event.prefilled.lost_workers for event in course.events] == [reported]


@pytest.mark.parametrize("domains", [["a", "a"], ["own", "a"]])
async def test_engines_of_one_process_are_one_loss(course, domains):
    assert await course.run(Prompt(), "die", "die", "ok", domains=domains) == ["pulled"]


async def test_prompts_that_stand_by_share_the_free_blocks():
    room = FreeRoom(AsyncMock(return_value=WorkerStatus(total_blocks=60, free_blocks=50)))
    assert [await room.claim(name, 20) for name in "abc"] == [True, True, False]
    room.release("a")
    assert await room.claim("c", 20)


async def test_engine_that_must_not_prefill_hands_every_prompt_off_or_refuses_it(course):
    options = {"why_no_prefill": "some_flag is on", "prefill_saturated": True}
    assert await course.run(Prompt(2), "ok", **options) == ["pulled"]
    assert await course.run(Prompt(1), "ok", **options) == ["local"]  # That is a step of decode.
    failing, whole = Prompt(failing_pulls=1), Prompt()
    whole.facts = lambda: PromptFacts(100, wants_prompt_logprobs=True)
    for prompt, status in (failing, 503), (whole, 400):
        with pytest.raises(HandoffFailed, match="some_flag is on") as failed:
            await course.run(prompt, "ok", **options)
        assert (failed.value.status, prompt.source) == (status, None)

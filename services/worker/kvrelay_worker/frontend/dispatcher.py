"""A prompt's whole course on a decode worker. Start reading at `Dispatcher.serve`."""

import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, aclosing, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Protocol, TypeVar

from kvrelay.fleet.reasons import Fallback, LocalPrefill, Migration
from kvrelay.serving_api.limits import MAX_LOST_WORKERS
from kvrelay.v1.worker_pb2 import Event, PrefillPeer, PrefillResponse
from kvrelay_worker.frontend.loans.borrower import Borrower
from kvrelay_worker.frontend.peers.prefill_client import (
    OnEarly,
    PrefillClient,
    Prefilled,
    PrefillError,
    PullFailed,
)
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from kvrelay_worker.local_prefill import Policy, PromptFacts, local_reason

log = logging.getLogger(__name__)

Output = TypeVar("Output", covariant=True)


class HandoffFailed(Exception):
    """No handoff worked, and this engine may not compute the prompt. The client gets `status`."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class _Failures:
    """What went wrong with the peers that one prompt has tried. Each has been counted."""

    last_reason: str = ""
    # The failure domain of each prefill worker that was lost with the prompt.
    lost: set[str] = field(default_factory=set)


class NoRoom(Exception):
    """This engine has no free blocks for a request that would move to it."""


class NotAdmitted(ValueError):
    """The worker has no room for another of a request's prompts, and has said so already."""


class Prompt(Protocol[Output]):
    """One prompt of a request, with the engine that will answer it: a TokenPrompt or a JsonPrompt.

    `pull` and `prefill_locally` submit it to that engine, and return at the engine's first output.
    If the engine refuses the prompt, they raise its error.
    """

    def resume(self) -> Iterable[Output]:
        """If another worker began the answer, the outputs that it made since the last call."""

    async def copy_ahead(self, loan: Prefilled) -> None:
        """Pulls a loan into the prefix cache, and generates nothing. Raises PullFailed."""

    async def claim_room(self) -> bool:
        """Whether the engine has free blocks for it, beside those that others have claimed."""

    async def take_over(self) -> bool:
        """Like `pull`, for KV that the worker before this one has pinned. False if it got none."""

    def is_finished(self) -> bool:
        """Whether the outputs so far are the whole answer."""

    def facts(self) -> PromptFacts: ...

    async def is_valid(self) -> bool:
        """False if the engine would refuse it."""

    def prefill_fields(self) -> dict[str, Any]:
        """The fields of its PrefillRequest."""

    def pulling_ahead(self) -> AbstractAsyncContextManager[OnEarly]:
        """Wraps one Prefill call. What it yields starts the pull while prefill still runs."""

    def first_output(self, response: PrefillResponse) -> Output | None:
        """If prefill sampled a token, its output. The engine will go on from that token."""

    async def pull(self, prefilled: Prefilled) -> None:
        """Pulls whatever was not pulled ahead. Raises PullFailed."""

    async def prefill_locally(self) -> None: ...

    def outputs(self) -> AsyncGenerator[Output, None]:
        """The engine's outputs, from its first."""

    async def aclose(self) -> None:
        """Stops the engine's work on it. Safe to call twice."""


class Dispatcher:
    def __init__(
        self,
        prefills: PrefillClient,
        borrower: Borrower,
        status: FrontEndStatus,
        policy: Policy,
        failure_domain: str = "",
    ) -> None:
        """`failure_domain` is this worker's own."""
        self._failure_domain = failure_domain
        self._prefills = prefills
        self._borrower = borrower
        self._status = status
        self._policy = policy
        # Prompts that this engine is computing because the prefill workers are saturated.
        self._num_spilled = 0

    def admit(self, request: RelayedRequest, on_end: ExitStack) -> None:
        """Counts a prompt against --max-requests until `on_end` is closed. Raises NotAdmitted."""
        status = self._status
        if request.num_prompts >= status.max_requests:
            limit = f"{status.max_requests}, which is the worker's --max-requests"
            request.fail(HTTPStatus.BAD_REQUEST, f"The request has more prompts than {limit}.")
            raise NotAdmitted
        if request.num_prompts:  # The first one has the request's own place.
            if not status.has_room(has_begun=bool(request.start.journal)):
                request.finish(Event(overloaded=True))
                raise NotAdmitted
            on_end.enter_context(status.running())
        on_end.enter_context(request.counting_prompt())

    async def serve(
        self, prompt: Prompt[Output], request: RelayedRequest
    ) -> AsyncGenerator[Output, None]:
        """Gets the prompt's KV from a peer if that pays, then generates. Raises HandoffFailed."""
        request.timeline.rendered()
        async with aclosing(prompt):
            for output in prompt.resume():
                yield output
            if request.standby.is_waiting and not prompt.is_finished():
                await self._stand_by(prompt, request)
                for output in prompt.resume():
                    yield output
            if prompt.is_finished():
                return
            has_kv = await self._take_over(prompt, request)
            reason = None if has_kv else await self._why_no_handoff(prompt, request)
            peers, failures = [] if has_kv or reason else self._peers(request), _Failures()
            while peers and not has_kv:
                peer, fields = peers.pop(0), self._prefill_fields(prompt, request)
                try:
                    async with (
                        prompt.pulling_ahead() as ahead,
                        self._prefills.prefill(peer, fields, request.timeline, ahead) as prefilled,
                    ):
                        request.prefilled(peer.id)
                        if first := await self._first_output(prompt, prefilled):
                            yield first
                            if prompt.is_finished():
                                return
                            await request.flush()  # The pull would compete with it for the CPU.
                        await prompt.pull(prefilled)
                        self._status.peers.succeeded(peer)
                        has_kv = True
                except PullFailed as error:
                    failures.last_reason = str(error)
                    if failures.last_reason != Fallback.PIN_EXPIRED:  # This engine had no room.
                        self._status.peers.failed(peer, failures.last_reason)
                except PrefillError as error:
                    if error.reason is Fallback.PREFILL_REFUSED:  # It may be the client's error.
                        reason, peers = error.reason, []
                    else:
                        self._note_failure(peer, error, request, failures)
            if not has_kv:
                await self._prefill_locally(prompt, request, reason, failures)
            async with aclosing(prompt.outputs()) as outputs:
                async for output in outputs:
                    yield output

    def local_reason(
        self, prompt: Prompt[Any], request: RelayedRequest, may_spill: bool = False
    ) -> LocalPrefill | None:
        minimum = 0 if request.always_hand_off else self._policy.min_remote_tokens
        return local_reason(prompt.facts(), minimum, may_spill)

    async def _stand_by(self, prompt: Prompt[Any], request: RelayedRequest) -> None:
        """Returns once the old worker has stopped the request, or raises NoRoom.

        A stopped request holds pinned blocks on that worker until it has some here.
        """
        has_copy = await self._borrow(prompt, request, prompt.copy_ahead, must=True)
        if not (has_copy or await prompt.claim_room()):
            raise NoRoom
        await request.stand_by()

    async def _take_over(self, prompt: Prompt[Any], request: RelayedRequest) -> bool:
        if has_kv := await prompt.take_over():
            request.prefilled()
            self._status.count(Migration.MOVED)
        return has_kv

    async def _borrow(
        self,
        prompt: Prompt[Any],
        request: RelayedRequest,
        pull: Callable[[Prefilled], Awaitable[None]],
        must: bool = False,
    ) -> bool:
        lenders, origin = request.start.lenders, request.timeline.origin
        if not lenders or local_reason(facts := prompt.facts()):
            return False
        fields = prompt.prefill_fields()
        return await self._borrower.borrow(lenders, fields, facts.cached_tokens, origin, pull, must)

    def _prefill_fields(self, prompt: Prompt[Any], request: RelayedRequest) -> dict[str, Any]:
        facts = prompt.facts()
        share = facts.cached_tokens / max(1, facts.num_tokens)
        lenders = self._borrower.lenders_with_self(request.start.lenders, share)
        return prompt.prefill_fields() | {"lenders": lenders}

    async def _why_no_handoff(
        self, prompt: Prompt[Any], request: RelayedRequest
    ) -> Fallback | LocalPrefill | None:
        # One at a time, or a burst would make a longer queue here than the one that it avoids.
        may_spill = request.start.prefill_saturated and not self._num_spilled
        if reason := self.local_reason(prompt, request, may_spill):
            return reason
        if not await prompt.is_valid():
            return Fallback.PREFILL_REFUSED  # It is not counted, as the engine will refuse it.
        if not request.start.prefill_peers:
            return request.no_peer_reason
        return None if self._peers(request) else Fallback.PREFILL_AVOIDED

    def _peers(self, request: RelayedRequest) -> list[PrefillPeer]:
        """Best first. One that keeps failing is tried only if the request would otherwise fail."""
        avoids = self._status.peers.avoids
        peers = sorted(request.start.prefill_peers, key=avoids)
        return [peer for peer in peers if not (self._policy.recomputes and avoids(peer))]

    def _note_failure(
        self, peer: PrefillPeer, error: PrefillError, request: RelayedRequest, failures: _Failures
    ) -> None:
        """Raises HandoffFailed if the prompt may be what kills its workers."""
        log.warning("%s did not prefill a prompt: %s", peer.id, error)
        self._status.count(error.reason)
        self._status.peers.failed(peer, error.reason)
        failures.last_reason = error.reason
        domain = peer.failure_domain or peer.id
        if error.is_loss and domain != self._failure_domain:  # That loss is this worker's own.
            failures.lost.add(domain)
        if request.start.lost_workers + len(failures.lost) >= MAX_LOST_WORKERS:
            message = f"The request lost {MAX_LOST_WORKERS} workers, the last while it prefilled."
            raise HandoffFailed(HTTPStatus.BAD_GATEWAY, message)

    async def _first_output(self, prompt: Prompt[Output], prefilled: Prefilled) -> Output | None:
        first = prompt.first_output(prefilled.response)
        # Done here, because vLLM may never resume a generator after its last output.
        if prompt.is_finished():
            prefilled.release()
            self._status.count(LocalPrefill.ENDED_AT_FIRST_TOKEN)
            await prompt.aclose()  # It may be pulling ahead.
        return first

    async def _prefill_locally(
        self,
        prompt: Prompt[Any],
        request: RelayedRequest,
        reason: Fallback | LocalPrefill | None,
        failures: _Failures,
    ) -> None:
        """There is no `reason` if every peer was tried."""
        request.prefilled(lost_workers=len(failures.lost))
        is_fallback = not isinstance(reason, LocalPrefill)
        forbidden = self._policy.why_no_prefill
        if forbidden and not is_fallback and prompt.facts().num_tokens > prompt.facts().tokens_left:
            message = f"The prompt cannot be handed off ({reason}), and {_never(forbidden)}."
            raise HandoffFailed(HTTPStatus.BAD_REQUEST, message)
        is_allowed = self._policy.recomputes or not is_fallback
        # Only this engine can say whether a refusal is the client's error, which is no fallback.
        if is_allowed or reason is Fallback.PREFILL_REFUSED:
            started_s = time.time()
            is_refused = reason is Fallback.PREFILL_REFUSED
            with self._counting_spill(reason):
                if is_refused or not await self._borrow(prompt, request, prompt.pull):
                    await prompt.prefill_locally()
            request.timeline.add("local_prefill", started_s, None, reason or "", is_fallback)
        if reason:
            self._status.count(reason)
        if not is_allowed:
            why = reason or failures.last_reason
            rule = _never(forbidden) if forbidden else "recomputing is turned off"
            message = f"The prompt's handoff failed ({why}), and {rule}."
            raise HandoffFailed(HTTPStatus.SERVICE_UNAVAILABLE, message)

    @contextmanager
    def _counting_spill(self, reason: Fallback | LocalPrefill | None) -> Iterator[None]:
        is_spilled = reason is LocalPrefill.PREFILL_SATURATED
        self._num_spilled += is_spilled
        try:
            yield
        finally:
            self._num_spilled -= is_spilled


def _never(why_no_prefill: str) -> str:
    return f"its decode worker must not compute a prompt, since {why_no_prefill}"

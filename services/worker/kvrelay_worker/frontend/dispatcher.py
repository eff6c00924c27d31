"""A prompt's whole course on a decode worker. Start reading at `Dispatcher.serve`."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from http import HTTPStatus

from kvrelay.fleet.reasons import Fallback, LocalPrefill
from kvrelay.serving_api.limits import MAX_LOST_WORKERS
from kvrelay.v1.worker_pb2 import PrefillPeer
from kvrelay_worker.frontend.peers.prefill_client import Declined, PullFailed
from kvrelay_worker.frontend.peers.prefill_stream import PrefillError
from kvrelay_worker.frontend.planner import ComputeHere, HandOff, Planner, PromptPlan
from kvrelay_worker.frontend.prompt import KvSource, Output, PromptParts
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from kvrelay_worker.local_prefill import Policy

log = logging.getLogger(__name__)


class HandoffFailed(Exception):
    """No handoff worked, and this engine may not compute the prompt. The client gets `status`."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Dispatcher:
    """Takes each prompt of a decode worker from its plan, through its KV, to its outputs."""

    def __init__(self, status: FrontEndStatus, policy: Policy, failure_domain: str = "") -> None:
        """`failure_domain` is this worker's own."""
        self.planner = Planner(policy, status.peers)
        self._status = status
        self._policy = policy
        self._failure_domain = failure_domain

    async def serve(
        self, parts: PromptParts[Output], request: RelayedRequest
    ) -> AsyncGenerator[Output, None]:
        """Resumes, plans, obtains the KV, and generates. Raises HandoffFailed."""
        request.timeline.rendered()
        if parts.arrival:
            async with aclosing(parts.arrival.resume()) as outputs:
                async for output in outputs:
                    yield output

        if not parts.arrival or parts.arrival.needs_kv:
            plan = await self.planner.plan(parts.prompt, request)
            async with aclosing(self._obtain_kv(plan, parts, request)) as outputs:
                async for output in outputs:  # Only a first token, if prefill sampled it.
                    yield output

        async with aclosing(parts.generation.outputs()) as outputs:
            async for output in outputs:
                yield output

    async def _obtain_kv(
        self, plan: PromptPlan, parts: PromptParts[Output], request: RelayedRequest
    ) -> AsyncGenerator[Output, None]:
        """Tries each of the plan's prefill workers. If none works, this engine computes."""
        # The failure domain of each prefill worker that was lost with the prompt.
        lost: set[str] = set()
        last_failure = ""
        for peer in plan.peers if isinstance(plan, HandOff) else ():
            try:
                with self._status.peers.watching(peer):
                    async with aclosing(self._hand_off(parts.kv, peer, request)) as outputs:
                        async for output in outputs:
                            yield output
                return
            except Declined:
                plan = ComputeHere(LocalPrefill.PREFILL_SATURATED)
                break
            except PullFailed as error:  # The connector has counted it.
                last_failure = error.reason
            except PrefillError as error:
                if error.reason is Fallback.PREFILL_REFUSED:  # It may be the client's error.
                    plan = ComputeHere(error.reason)
                    break
                last_failure = error.reason
                self._note_failure(peer, error, request, lost)

        request.prefilled(lost_workers=len(lost))
        if isinstance(plan, ComputeHere):
            await self._compute_here(plan, parts, request)
        elif self._policy.recomputes:
            started_s = time.time()
            times = await parts.kv.compute()
            request.timeline.add_local_prefill(started_s, times, "", is_fallback=True)
        else:
            raise self._cannot_recompute(last_failure)

    async def _hand_off(
        self, kv: KvSource[Output], peer: PrefillPeer, request: RelayedRequest
    ) -> AsyncGenerator[Output, None]:
        """Has one peer prefill the prompt, and pulls it. Raises PrefillError or PullFailed."""
        async with kv.prefill_on(peer) as prefill:
            request.prefilled(peer.id)
            if prefill.pull and not prefill.first_output:
                await prefill.pull()
                return
            if prefill.pull and prefill.first_output:
                async with _pulling(prefill.pull, prefill.hold_s) as finish_pull:
                    yield prefill.first_output
                    await request.flush()  # The pull would compete with it for the CPU.
                    await finish_pull()
                return
        # The pin ends first, because vLLM may never resume a generator after its last output.
        self._status.count(LocalPrefill.ENDED_AT_FIRST_TOKEN)
        assert prefill.first_output
        yield prefill.first_output

    async def _compute_here(
        self, plan: ComputeHere, parts: PromptParts[Output], request: RelayedRequest
    ) -> None:
        """Has this engine compute the prompt. Raises HandoffFailed if the policy forbids that."""
        is_fallback = isinstance(plan.reason, Fallback)
        if self._policy.why_no_prefill and not is_fallback:
            facts = parts.prompt.facts()
            if facts.num_tokens > facts.tokens_left:
                message = f"The prompt cannot be handed off ({plan.reason}), and {self._rule()}."
                raise HandoffFailed(HTTPStatus.BAD_REQUEST, message)
        is_allowed = self._policy.recomputes or not is_fallback
        # Only this engine can say whether a refusal is the client's error, which is no fallback.
        if is_allowed or plan.reason is Fallback.PREFILL_REFUSED:
            started_s = time.time()
            times = await parts.kv.compute()
            request.timeline.add_local_prefill(started_s, times, plan.reason, is_fallback)
        self._status.count(plan.reason)
        if not is_allowed:
            raise self._cannot_recompute(plan.reason)

    def _note_failure(
        self, peer: PrefillPeer, error: PrefillError, request: RelayedRequest, lost: set[str]
    ) -> None:
        """Counts a failed prefill. Raises HandoffFailed if the prompt may kill its workers."""
        log.warning("%s did not prefill a prompt: %s", peer.id, error)
        self._status.count(error.reason)
        domain = peer.failure_domain or peer.id
        # A loss in this worker's own failure domain is counted as the loss of this worker.
        if error.is_loss and domain != self._failure_domain:
            lost.add(domain)
        if request.start.lost_workers + len(lost) >= MAX_LOST_WORKERS:
            message = f"The request lost {MAX_LOST_WORKERS} workers, the last while it prefilled."
            raise HandoffFailed(HTTPStatus.BAD_GATEWAY, message)

    def _cannot_recompute(self, reason: str) -> HandoffFailed:
        message = f"The prompt's handoff failed ({reason}), and {self._rule()}."
        return HandoffFailed(HTTPStatus.SERVICE_UNAVAILABLE, message)

    def _rule(self) -> str:
        """Why this engine does not compute the prompt, for the client."""
        if why := self._policy.why_no_prefill:
            return f"its decode worker must not compute a prompt, since {why}"
        return "recomputing is turned off"


@asynccontextmanager
async def _pulling(
    pull: Callable[[], Awaitable[None]], hold_s: float
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Runs the pull for up to `hold_s` before the block, and gives the block the rest to await."""
    if not hold_s:
        yield pull
        return
    task = asyncio.ensure_future(pull())
    try:
        await asyncio.wait([task], timeout=hold_s)
        yield lambda: task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

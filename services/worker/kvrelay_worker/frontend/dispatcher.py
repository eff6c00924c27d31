"""One prompt's way through a decode worker: a handoff from one peer after another, or else here."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeVar

from kvrelay.reasons import Fallback, LocalPrefill
from kvrelay.v1.control_pb2 import PullOutcome
from kvrelay.v1.worker_pb2 import FirstToken, PrefillPeer
from kvrelay_worker.frontend.connector_client import Control
from kvrelay_worker.frontend.prefill_client import Prefilled, Prefiller, PrefillError
from kvrelay_worker.frontend.relayed_request import Exchange
from kvrelay_worker.frontend.timeline import Timeline
from kvrelay_worker.frontend.worker_status import Tally
from kvrelay_worker.local_prefill import PrefixGuess, Prompt, local_reason
from kvrelay_worker.transfer_params import front_params

log = logging.getLogger(__name__)

Output = TypeVar("Output")

# The connector sends an outcome before the engine's first output, so this wait is rarely one.
_OUTCOME_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Route:
    """What the gateway said about the HTTP request that is being served."""

    peers: Sequence[PrefillPeer]
    no_peer_reason: Fallback
    prefill_saturated: bool
    always_hand_off: bool
    exchange: Exchange
    # The data-parallel engine that the gateway chose.
    engine_index: int


# vLLM's OpenAI layer lies between the relay, which sets this, and `Dispatcher.generate`.
ROUTE: ContextVar[Route] = ContextVar("route")


class Generation(Protocol[Output]):
    """One call of the engine's `generate`, which can be made again."""

    prompt: Prompt

    def first_token_sampling(self) -> dict[str, Any] | None:
        """The fields of a FirstTokenSampling, if prefill's token can begin the stream."""

    def begin_with(self, first: FirstToken) -> Output:
        """Makes it the first output, and from then on a part of the prompt."""

    def is_last(self, output: Output) -> bool: ...

    def start(self, transfer_params: dict[str, Any] | None) -> AsyncGenerator[Output, None]: ...

    def is_error(self, output: Output) -> bool: ...

    def set_cached_tokens(self, output: Output, cached_tokens: int) -> None: ...


class HandoffFailed(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The prompt's handoff failed ({reason}), and recomputing is turned off.")


class _LoadFailed(Exception):
    """The engine gave up on a handoff before any token. The connector has counted it."""


class Dispatcher:
    def __init__(
        self,
        prefiller: Prefiller,
        control: Control,
        tally: Tally,
        guess: PrefixGuess,
        min_remote_tokens: int,
        recomputes: bool,
    ) -> None:
        self._recomputes = recomputes
        self._prefiller = prefiller
        self._control = control
        self.tally = tally
        self._guess = guess
        self._min_remote_tokens = min_remote_tokens

    async def generate(self, generation: Generation[Output]) -> AsyncGenerator[Output, None]:
        """Raises HandoffFailed."""
        route = ROUTE.get()
        route.exchange.timeline.rendered()
        threshold = 0 if route.always_hand_off else self._min_remote_tokens
        reason: Fallback | LocalPrefill | None = local_reason(
            generation.prompt, self._guess, threshold
        )
        if reason is None and threshold and route.prefill_saturated:
            reason = LocalPrefill.PREFILL_SATURATED
        if reason is None and not route.peers:
            reason = route.no_peer_reason
        failure = ""
        for peer in route.peers if reason is None else ():
            try:
                async with aclosing(self._hand_off(route, peer, generation)) as outputs:
                    async for output in outputs:
                        yield output
                return
            except PrefillError as error:
                if error.reason is Fallback.PREFILL_REFUSED:
                    reason = error.reason
                    break
                log.warning("%s did not prefill a prompt: %s", peer.id, error)
                self.tally.count(failure := error.reason)
            except _LoadFailed as error:
                failure = str(error)
        route.exchange.prefilled()
        # Only this engine can say whether a prompt that was refused is the client's error.
        if not (
            self._recomputes
            or isinstance(reason, LocalPrefill)
            or reason is Fallback.PREFILL_REFUSED
        ):
            self._give_up(reason, failure)
        async with aclosing(self._compute_here(generation, reason)) as outputs:
            async for output in outputs:
                yield output

    def _give_up(self, uncounted: Fallback | None, failure: str = "") -> NoReturn:
        if uncounted:
            self.tally.count(uncounted)
        raise HandoffFailed(uncounted or failure)

    async def _compute_here(
        self, generation: Generation[Output], reason: Fallback | LocalPrefill | None
    ) -> AsyncGenerator[Output, None]:
        started_s = time.time()
        async with aclosing(generation.start(None)) as outputs:
            # Counted once the engine has taken the request: a client's error is no fallback.
            first = await anext(outputs)
            if isinstance(reason, Fallback) and not self._recomputes:
                self._give_up(reason)
            is_fallback = not isinstance(reason, LocalPrefill)
            timeline = ROUTE.get().exchange.timeline
            timeline.add("local_prefill", started_s, None, reason or "", failed=is_fallback)
            if reason:
                self.tally.count(reason)
            if not generation.prompt.must_prefill_locally:
                self._guess.remember(generation.prompt)
            yield first
            async for output in outputs:
                yield output

    async def _hand_off(
        self, route: Route, peer: PrefillPeer, generation: Generation[Output]
    ) -> AsyncGenerator[Output, None]:
        """Raises PrefillError or _LoadFailed only before this worker's engine has given a token."""
        prompt = generation.prompt
        async with self._prefiller.prefill(
            peer,
            route.exchange.timeline,
            token_ids=prompt.token_ids,
            cache_salt=prompt.cache_salt,
            priority=prompt.priority,
            adapter=prompt.adapter,
            sampling=generation.first_token_sampling(),
        ) as prefilled:
            route.exchange.prefilled(peer.id)
            if prefilled.response.HasField("first_token"):
                first = generation.begin_with(prefilled.response.first_token)
                generation.set_cached_tokens(first, prefilled.response.cached_tokens)
                if is_last := generation.is_last(first):
                    prefilled.release()
                    self.tally.count(LocalPrefill.ENDED_AT_FIRST_TOKEN)
                yield first
                if is_last:
                    return
                await route.exchange.flush()  # The pull would compete with it for the CPU.
            async with aclosing(self._pull(prefilled, generation)) as outputs:
                async for output in outputs:
                    yield output

    async def _pull(
        self, prefilled: Prefilled, generation: Generation[Output]
    ) -> AsyncGenerator[Output, None]:
        handoff, started_s = prefilled.response.handoff, time.time()
        timeline = ROUTE.get().exchange.timeline
        with self._control.outcome(handoff.id) as ended:
            # An unstreamed request's first output is its last, which is too late to let go.
            ended.add_done_callback(lambda _: prefilled.release())
            ended.add_done_callback(lambda _: _note(timeline, started_s, ended))
            async with aclosing(generation.start(front_params(handoff))) as outputs:
                output = await anext(outputs)
                outcome = await asyncio.wait_for(ended, _OUTCOME_TIMEOUT_S)
                if outcome.failure and generation.is_error(output):
                    raise _LoadFailed(outcome.failure)
                self._guess.remember(generation.prompt)
                # vLLM takes pulled tokens for cache hits, and clients are billed by those.
                cached_tokens = max(outcome.cached_tokens, prefilled.response.cached_tokens)
                generation.set_cached_tokens(output, cached_tokens)
                yield output
                async for output in outputs:
                    generation.set_cached_tokens(output, cached_tokens)
                    yield output


def _note(timeline: Timeline, started_s: float, ended: asyncio.Future[PullOutcome]) -> None:
    if ended.cancelled():
        return
    outcome, now_s = ended.result(), time.time()
    claimed_s, pulling_s = started_s + outcome.claim_ms / 1000, now_s - outcome.pull_ms / 1000
    timeline.add("claim", started_s, claimed_s)
    timeline.add("queue", claimed_s, pulling_s)
    timeline.add(
        "pull", pulling_s, now_s, outcome.failure or outcome.transport, bool(outcome.failure)
    )

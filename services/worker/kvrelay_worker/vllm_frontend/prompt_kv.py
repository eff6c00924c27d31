"""How a decode worker with its own engine obtains a prompt's KV: by a handoff, or by computing."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from vllm.outputs import RequestOutput

from kvrelay.fleet.reasons import Fallback
from kvrelay.scheduling import placement
from kvrelay.v1.worker_pb2 import PrefillPeer, PrefillResponse
from kvrelay_worker.frontend.loans.borrower import Borrower
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient, Prefilled, PullFailed
from kvrelay_worker.frontend.prompt import RemotePrefill
from kvrelay_worker.frontend.pull_ahead import PullAhead
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.request.timeline import EngineTimes
from kvrelay_worker.local_prefill import local_reason
from kvrelay_worker.transfer_params import pull_request
from kvrelay_worker.vllm_frontend import first_token
from kvrelay_worker.vllm_frontend.generation import EngineGeneration
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_frontend.token_prompt import TokenPrompt


class PromptKv:
    """The dispatcher's KvSource. Each way to the KV ends with `generation` started."""

    def __init__(
        self,
        own: OwnEngine,
        prefills: PrefillClient,
        borrower: Borrower,
        request: RelayedRequest,
        prompt: TokenPrompt,
        generation: EngineGeneration,
        must_hand_off: bool,
    ) -> None:
        self._own = own
        self._prefills = prefills
        self._borrower = borrower
        self._lenders = request.start.lenders
        self._timeline = request.timeline
        self._prompt = prompt
        self._generation = generation
        self._must_hand_off = must_hand_off

    @contextlib.asynccontextmanager
    async def prefill_on(self, peer: PrefillPeer) -> AsyncIterator[RemotePrefill[RequestOutput]]:
        facts = self._prompt.facts()
        cached_share = facts.cached_tokens / max(1, facts.num_tokens)
        lenders = self._borrower.lenders_with_self(self._lenders, cached_share)
        fields = self._prompt.prefill_fields()
        fields["lenders"] = lenders
        fields["may_decline"] = not self._must_hand_off
        ahead = PullAhead(self._own.connector, self._start_from, self._generation.abort)
        if self._prompt.stream.is_streamed:
            second_token_s = self._second_token_s(ahead, tokens_to_pull=0)
            fields["age_s"] += placement.prefill_lead_s(second_token_s, self._own.goals)
        async with (
            contextlib.aclosing(ahead),
            self._prefills.prefill(peer, fields, self._timeline, ahead.begin) as prefilled,
        ):
            first_output = self._first_output(prefilled.response)
            if self._prompt.stream.is_finished():
                yield RemotePrefill(None, first_output)
            else:
                pull = functools.partial(self.pull, prefilled, ahead)
                tokens_to_pull = 0 if ahead.has_begun else facts.num_tokens - facts.cached_tokens
                yield RemotePrefill(pull, first_output, self._hold_s(ahead, tokens_to_pull))

    async def compute(self) -> EngineTimes | None:
        if not await self.borrow(self.pull):
            await self._generation.start()
        output = self._generation.first_output
        if not (output and output.metrics and output.metrics.first_token_ts):
            return None
        zero_s = time.time() - time.monotonic()  # vLLM stamps them by the monotonic clock.
        stats = output.metrics
        return EngineTimes(zero_s + stats.scheduled_ts, zero_s + stats.first_token_ts)

    async def pull(self, prefilled: Prefilled, ahead: PullAhead | None = None) -> None:
        """Pulls whatever was not pulled ahead, and waits for an output. Raises PullFailed."""
        generation = self._generation
        time_it = functools.partial(self._timeline.add_pull, time.time())
        outcome = await ahead.finish(prefilled, time_it) if ahead else None
        if outcome is None:
            start = self._start_from(prefilled.response)
            outcome = await self._own.connector.pull(prefilled, start, time_it)
        if outcome.failure and not generation.is_running():
            await generation.abort()
            raise PullFailed(Fallback(outcome.failure))
        generation.cached_tokens = max(outcome.cached_tokens, prefilled.response.cached_tokens)

    async def borrow(
        self, pull: Callable[[Prefilled], Awaitable[None]], must: bool = False
    ) -> bool:
        """Runs `pull` on a loan of the prompt's start. Returns whether it got one."""
        if not self._lenders or self._prompt.is_refused:
            return False
        facts = self._prompt.facts()
        if local_reason(facts):  # What cannot be handed off cannot be borrowed either.
            return False
        fields = self._prompt.prefill_fields()
        origin = self._timeline.origin
        return await self._borrower.borrow(
            self._lenders, fields, facts.cached_tokens, origin, pull, must
        )

    def _hold_s(self, ahead: PullAhead, tokens_to_pull: int) -> float:
        age_s = time.time() - self._prompt.arrived_unix_s
        second_token_s = self._second_token_s(ahead, tokens_to_pull)
        return placement.first_token_hold_s(age_s, second_token_s, self._own.goals)

    def _second_token_s(self, ahead: PullAhead, tokens_to_pull: int) -> float:
        connector = self._own.connector
        pull_s = self._own.pull_timer.pull_s(tokens_to_pull)
        step_s = connector.member.status.pace.longest_step_s
        num_others = connector.num_waiting - ahead.has_begun
        return placement.second_token_s(pull_s, step_s, is_busy=num_others > 0)

    def _start_from(self, response: PrefillResponse) -> Coroutine[Any, Any, None]:
        """Starts the generation with a pull of the response's handoff."""
        pull = pull_request(response.handoff)
        pull.takes_token = response.will_send_token and self._prompt.stream.is_streamed
        if response.copy_is_spare:
            pull.spare_from = self._own.guess.shared_tokens(self._prompt.hashes)
        return self._generation.start(pull)

    def _first_output(self, response: PrefillResponse) -> RequestOutput | None:
        """If prefill sampled a token that the stream takes, adds it and returns its output."""
        prompt = self._prompt
        prompt.prefill_began_s = prompt.prefill_began_s or time.monotonic() - response.compute_s
        if not response.HasField("first_token"):
            return None
        ending = first_token.ending(response.first_token, prompt.checked_params)
        if not (prompt.stream.is_streamed or ending or prompt.stream.ends_at(response.first_token)):
            return None
        output = prompt.stream.blank_output()
        output.num_cache_creation_tokens = 0
        self._own.set_cached_tokens(output, response.cached_tokens)
        return prompt.stream.add_first_token(response.first_token, ending, output)

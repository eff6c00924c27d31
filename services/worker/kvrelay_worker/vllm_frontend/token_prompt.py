"""The dispatcher's Prompt on a worker with its own engine: one call of vLLM's `generate`."""

import contextlib
import copy
import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterator
from typing import Any

from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from kvrelay.v1.worker_pb2 import MediaItem, PrefillResponse
from kvrelay_worker.ascend.decode_only import why_no_prefill
from kvrelay_worker.frontend.peers.prefill_client import OnEarly, Prefilled, PullFailed
from kvrelay_worker.frontend.pull_ahead import PullAhead
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.kv.plan import tokens_left_out
from kvrelay_worker.local_prefill import PromptFacts
from kvrelay_worker.transfer_params import (
    TRANSFER,
    Replay,
    TransferParams,
    has_record,
    new_handoff_id,
    read_record,
    record_params,
    replay_params,
    stop_params,
)
from kvrelay_worker.vllm_frontend import first_token, media
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_frontend.token_stream import TokenStream, has_failed
from kvrelay_worker.vllm_sampling import needs_whole_prompt
from kvrelay_worker.vllm_versions import returns_routed_experts

# The stop reason of an eviction. A client may choose the same word as a stop string.
_EVICTED = "recomputed"


class EngineStopping(Exception):
    """The engine aborted the prompt, which it does only when it shuts down."""


class Evicted(Exception):
    """vllm-ascend's recompute scheduler preempted the prompt, and wants it prefilled anew."""


class Stopped(Exception):
    """The engine ended the prompt early, for another worker to go on with it."""


class TokenPrompt:
    def __init__(
        self,
        own: OwnEngine,
        request: RelayedRequest,
        prompt: Any,
        params: SamplingParams,
        options: dict[str, Any],
        is_beam_step: bool = False,
    ) -> None:
        """`prompt`, `params` and `options` are the arguments that `generate` was called with."""
        self._own, self._engine = own, own.client
        self._connector, self._guess = own.connector, own.guess
        self._departure = request.departure
        self._timeline = request.timeline
        self._options = options
        self._adapter = getattr(options.get("lora_request"), "lora_name", "")
        self._repeats_tokens = params.output_kind is RequestOutputKind.CUMULATIVE
        self._stops_at_evicted = _EVICTED in (params.stop or ())
        self.stream = TokenStream(own.client, request.journal, prompt, params)
        self.resume, self.is_finished = self.stream.resume, self.stream.is_finished
        # When the first prefill worker to answer began to compute it, by the monotonic clock.
        self.prefill_began_s = 0.0
        self._is_beam_step = is_beam_step
        self._running: Any = None
        self._ahead: PullAhead | None = None
        self._first: RequestOutput | None = None
        # As of the prompt's length that they were made for, which a first token changes.
        self._facts = PromptFacts(-1)
        self._hashes: list[int] = []
        # What the engine was last given, and what it has added to the first choice.
        self._submitted: Any = prompt
        self._generated: list[int] = []
        # The id of its pin, if it is stopped in order to move.
        self._stop_id, self._is_stopping = new_handoff_id(), False
        # The prefill worker keeps the prompt's KV, so this engine's copy is evicted first.
        self._is_spare = False
        # None if prefill cannot be given them.
        self._media: list[MediaItem] | None = None
        # Set after a handoff. vLLM takes pulled tokens for cache hits, and clients pay by those.
        self._cached_tokens: int | None = None
        self._token_s: float | None = None
        self._departure.began(self)

    def facts(self) -> PromptFacts:
        prompt, params = self.stream.remaining()
        guess, config = self._guess, self._engine.vllm_config
        token_ids, kind = prompt.get("prompt_token_ids") or (), prompt["type"]
        if self._facts.num_tokens == len(token_ids):
            return self._facts
        left_out = tokens_left_out(self._connector.member.worker.layout)
        if kind == "multimodal":
            self._media = media.pack(prompt, len(token_ids) - left_out)
        self._hashes = self._own.hashes(prompt, self._adapter)
        # A sequence that finds another in the prefix cache still computes their last block.
        shares = bool(guess.max_blocks) and not why_no_prefill(config)
        self._facts = PromptFacts(
            len(token_ids),
            guess.cached_tokens(self._hashes, len(token_ids)),
            tokens_left=max(1, left_out),
            has_embeds=kind == "embeds",
            has_media=kind not in ("token", "embeds") and self._media is None,
            wants_prompt_logprobs=needs_whole_prompt(params) or returns_routed_experts(config),
            # Choices share one pull through the prefix cache.
            has_separate_choices=params.n > 1 and not shares,
            is_beam_step=self._is_beam_step and shares,
        )
        return self._facts

    async def is_valid(self) -> bool:
        """Runs the checks that the engine runs on every request, and submits nothing."""
        options, tasks = self._options, await self._engine.get_supported_tasks()
        try:
            checked = self._engine.input_processor.process_inputs(
                options["request_id"],
                *self.stream.remaining(),
                supported_tasks=tasks,
                lora_request=options.get("lora_request"),
            )
        except Exception:
            return False
        self._checked_params = checked.sampling_params
        return True

    def prefill_fields(self) -> dict[str, Any]:
        prompt, params = self.stream.remaining()
        wants_token = self.stream.is_streamed and self.stream.can_continue
        lends = self._connector.member.worker.lends
        return {
            "token_ids": prompt["prompt_token_ids"],
            "cache_salt": prompt.get("cache_salt"),
            "priority": self._options.get("priority"),
            "adapter": self._adapter,
            "media": self._media,
            "sampling": first_token.sampling_fields(params) if wants_token else None,
            "caller_keeps_s": self._guess.keeps_s() if lends else None,
            # If prefill's token is the last, there is nothing to pull for.
            "pulls_ahead": self._most_tokens(prompt, params) > 1,
        }

    @contextlib.asynccontextmanager
    async def pulling_ahead(self) -> AsyncIterator[OnEarly]:
        def begin(early: PrefillResponse) -> None:
            self._ahead = PullAhead(self._connector, early, self._submit_pull(early))

        try:
            yield begin
        finally:
            await self._drop_ahead()

    def first_output(self, response: PrefillResponse) -> RequestOutput | None:
        self.prefill_began_s = self.prefill_began_s or time.monotonic() - response.compute_s
        if not response.HasField("first_token"):
            return None
        self._token_s = self._timeline.token(self._token_s)
        output = self.stream.blank_output()
        output.num_cache_creation_tokens = 0
        self._set_cached_tokens(output, response.cached_tokens)
        token_id = response.first_token
        ending = first_token.ending(token_id, self._checked_params)
        return self.stream.add_first_token(token_id, ending, output)

    async def pull(self, prefilled: Prefilled) -> None:
        time_it = functools.partial(self._timeline.add_pull, time.time())
        if self._ahead and (outcome := await self._ahead.finish(prefilled, time_it)):
            self._ahead, self._submitted = None, self.stream.remaining()[0]
        else:
            await self._drop_ahead()
            submit = self._submit_pull(prefilled.response)
            outcome = await self._connector.pull(prefilled, submit, time_it)
        if outcome.failure and (self._first is None or has_failed(self._first)):
            await self._abort()
            raise PullFailed(outcome.failure)
        self._cached_tokens = max(outcome.cached_tokens, prefilled.response.cached_tokens)

    async def prefill_locally(self) -> None:
        self._is_spare = False
        await self._submit(*self.stream.remaining(), {})
        if self._first:
            self._own.note_computed(self._first)

    async def copy_ahead(self, loan: Prefilled) -> None:
        """An engine request for the loan's tokens and one more leaves them in the cache."""
        prompt, _ = self.stream.remaining()
        token_ids = prompt["prompt_token_ids"][: loan.response.handoff.num_tokens + 1]
        params = SamplingParams(max_tokens=1, detokenize=False, temperature=0)
        options = self._options | {"request_id": f"copy-{self._stop_id}"}
        await self._own.run(prompt | {"prompt_token_ids": token_ids}, params, options, {}, loan)

    async def claim_room(self) -> bool:
        num_blocks = self._own.most_blocks(self.facts().num_tokens)
        return await self._own.free_room.claim(self, num_blocks)

    async def take_over(self) -> bool:
        if not (handoff := self.stream.handoff()):
            return False
        self._hashes = self._own.hashes(self.stream.remaining()[0], self._adapter)
        try:
            await self.pull(Prefilled(PrefillResponse(handoff=handoff), release=lambda: None))
        except PullFailed:
            return False
        self.stream.migration = None  # The dispatcher counts it now, as it may move again.
        return True

    def can_move(self) -> bool:
        return self.stream.can_move() and self._connector.member.worker.moves_requests

    def stop(self) -> None:
        self._is_stopping = True
        self._connector.stop(self._stop_id)

    async def outputs(self) -> AsyncGenerator[RequestOutput, None]:
        """Raises Stopped."""
        self._own.free_room.release(self)
        self._guess.remember(self._hashes)
        latest = self._first
        while latest is not None:
            has_stopped = self._is_stopping and self._has_stopped(latest)
            for output in self._for_client(latest, has_stopped):
                if output.finished:  # vLLM may never resume a generator after its last output.
                    self._end()
                yield output
            if has_stopped and not self.is_finished():
                self._end(has_stopped=True)
                raise Stopped
            latest = None if self.is_finished() else await self._next_output()

    async def aclose(self) -> None:
        self._own.free_room.release(self)
        self._end()
        await self._drop_ahead()
        await self._abort()

    def _end(self, has_stopped: bool = False) -> None:
        if self._is_stopping:
            (self._connector.forget_stop if has_stopped else self._connector.cancel)(self._stop_id)
        if self._generated:  # A conversation's next turn begins with these too.
            token_ids = [*(self._submitted.get("prompt_token_ids") or ()), *self._generated[:-1]]
            whole = self._submitted | {"prompt_token_ids": token_ids}
            self._guess.remember(hashes := self._own.hashes(whole, self._adapter))
            if self._is_spare:
                self._guess.give_away(hashes)
        self._is_stopping, self._generated = False, []
        self._departure.ended(self, has_stopped)

    def _has_stopped(self, output: RequestOutput) -> bool:
        """To the engine, a stop is a lower `max_tokens`. This tells it from the real limits."""
        (choice,), limit = output.outputs, self._most_tokens(*self.stream.remaining())
        count = len(self._generated) + len(choice.token_ids)
        return bool(choice.finish_reason == "length" and count < limit)

    def _most_tokens(self, prompt: Any, params: SamplingParams) -> int:
        room = self._engine.model_config.max_model_len - len(prompt["prompt_token_ids"])
        return int(min(params.max_tokens or room, room))

    async def _drop_ahead(self) -> None:
        if ahead := self._ahead:
            self._ahead = None
            await ahead.cancel()
            await self._abort()

    async def _abort(self) -> None:
        if self._running:
            await self._running.aclose()

    def _submit_pull(self, response: PrefillResponse) -> Coroutine[Any, Any, None]:
        self._is_spare, takes_token = response.copy_is_spare, response.will_send_token
        spare_from = self._guess.shared_tokens(self._hashes) if self._is_spare else None
        transfer = record_params(response.handoff, spare_from, takes_token)
        # Read now, since prefill's token may join the stream before the coroutine starts.
        return self._submit(*self.stream.remaining(takes_token), transfer)

    async def _submit(self, prompt: Any, params: SamplingParams, transfer: TransferParams) -> None:
        params = copy.copy(params)
        # Masks need a tokenizer. Without one, the Choice can only notice a replay that differs.
        if (sent := self.stream.to_replay()) and self._engine.renderer.tokenizer:
            own = params.structured_outputs
            has_grammar = own is not None and not own.all_constraints_none()
            transfer |= replay_params(Replay(sent, has_grammar))
            params.structured_outputs = own if has_grammar else StructuredOutputsParams(regex="a")
        if self.stream.can_continue:
            transfer |= stop_params(self._stop_id, self._timeline.origin)
        # A client must not choose the peer that this worker dials, so its own are dropped.
        extra = {name: v for name, v in (params.extra_args or {}).items() if name != TRANSFER}
        params.extra_args = extra | {TRANSFER: transfer} if transfer else extra or None
        self._running = self._engine.generate(prompt, params, **self._options)
        self._submitted, self._first = prompt, None
        self._first = await self._next_output()

    async def _next_output(self) -> RequestOutput | None:
        with self._connector.expecting_steps():
            return await anext(self._running, None)

    def _for_client(self, output: RequestOutput, has_stopped: bool) -> Iterator[RequestOutput]:
        if any(choice.finish_reason == "abort" for choice in output.outputs):
            raise EngineStopping
        for choice in output.outputs:
            # An unstreamed output holds all the tokens so far, even if it ends in an eviction.
            if choice.stop_reason == _EVICTED and not (self._stops_at_evicted and choice.token_ids):
                raise Evicted
            if choice.index == 0 and not self._repeats_tokens:
                self._generated += choice.token_ids
        if self.stream.is_streamed:
            self._token_s = self._timeline.token(self._token_s)
        if self._cached_tokens is not None:
            self._set_cached_tokens(output, self._cached_tokens)
        # The record is no client's to see. A request that was just preempted has none.
        reply = output.kv_transfer_params
        if has_record(reply):
            output.kv_transfer_params = None
        if not has_stopped:
            return self.stream.add_output(output)
        return self.stream.add_stop(output, read_record(reply) if has_record(reply) else None)

    def _set_cached_tokens(self, output: RequestOutput, cached_tokens: int) -> None:
        output.num_cached_tokens, size = cached_tokens, self._guess.block_size
        created = getattr(output, "num_cache_creation_tokens", None)
        if self._guess.max_blocks and created is not None:
            in_full_blocks = len(output.prompt_token_ids) // size * size
            output.num_cache_creation_tokens = max(0, in_full_blocks - cached_tokens)

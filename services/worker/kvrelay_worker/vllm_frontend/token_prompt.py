"""The dispatcher's Prompt on a worker with its own engine: one call of vLLM's `generate`."""

import asyncio
import copy
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.protocol import EngineClient
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from kvrelay.prefix_memory import PrefixMemory, chunk_hashes
from kvrelay.tasks import until_first
from kvrelay.v1.control_pb2 import PullOutcome
from kvrelay.v1.worker_pb2 import MediaItem, PrefillResponse
from kvrelay_worker.frontend.connector_client import ConnectorClient
from kvrelay_worker.frontend.dispatcher import PullFailed
from kvrelay_worker.frontend.prefill_client import Prefilled
from kvrelay_worker.frontend.relayed_request import RelayedRequest
from kvrelay_worker.kv.plan import tokens_left_out
from kvrelay_worker.local_prefill import PromptFacts
from kvrelay_worker.transfer_params import (
    TRANSFER,
    Replay,
    TransferParams,
    record_params,
    replay_params,
)
from kvrelay_worker.vllm_frontend import first_token, media
from kvrelay_worker.vllm_frontend.token_stream import TokenStream, has_failed
from kvrelay_worker.vllm_sampling import needs_whole_prompt
from kvrelay_worker.vllm_versions import returns_routed_experts

# The connector sends a pull's outcome before the engine's first output, so there is seldom a wait.
_OUTCOME_TIMEOUT_S = 30.0
# The stop reason of an eviction. A client may choose the same word as a stop string.
_EVICTED = "recomputed"


class EngineStopping(Exception):
    """The engine aborted the prompt, which it does only when it shuts down."""


class Evicted(Exception):
    """vllm-ascend's recompute scheduler preempted the prompt, and wants it prefilled anew."""


class CacheGuess:
    """What one engine probably has in its prefix cache."""

    def __init__(self, config: VllmConfig) -> None:
        cache, self.memory = config.cache_config, PrefixMemory()
        self.block_size: int = cache.block_size
        num_engines = config.parallel_config.data_parallel_size_local
        self.num_blocks: int = cache.num_gpu_blocks // num_engines
        self.max_blocks = self.num_blocks if cache.enable_prefix_caching else 0


class TokenPrompt:
    def __init__(
        self,
        engine: EngineClient,
        connector: ConnectorClient,
        guess: CacheGuess,
        request: RelayedRequest,
        prompt: Any,
        params: SamplingParams,
        options: dict[str, Any],
        is_beam_step: bool = False,
    ) -> None:
        """`prompt`, `params` and `options` are the arguments that `generate` was called with."""
        self._engine = engine
        self._connector = connector
        self._guess = guess
        self._timeline = request.timeline
        self._options = options
        self._adapter = getattr(options.get("lora_request"), "lora_name", "")
        self._is_streamed = params.output_kind is RequestOutputKind.DELTA
        self._stops_at_evicted = _EVICTED in (params.stop or ())
        self._stream = TokenStream(engine, request.journal, prompt, params)
        self.resume, self.is_finished = self._stream.resume, self._stream.is_finished
        self.migration, self.num_past_tokens = self._stream.migration, self._stream.num_past_tokens
        # When the first prefill worker to answer began to compute it, by the monotonic clock.
        self.prefill_began_s = 0.0
        self._is_beam_step = is_beam_step
        self._running: Any = None
        self._first: RequestOutput | None = None
        self._hashes: list[int] = []
        # None if prefill cannot be given them.
        self._media: list[MediaItem] | None = None
        # Set after a handoff. vLLM takes pulled tokens for cache hits, and clients pay by those.
        self._cached_tokens: int | None = None
        self._token_s: float | None = None

    def facts(self) -> PromptFacts:
        prompt, params = self._stream.remaining()
        guess, config = self._guess, self._engine.vllm_config
        token_ids, kind = tuple(prompt.get("prompt_token_ids") or ()), prompt["type"]
        left_out = tokens_left_out(self._connector.member.worker.layout)
        if kind == "multimodal":
            self._media = media.pack(prompt, len(token_ids) - left_out)
        if kind in ("token", "multimodal"):
            namespace = prompt.get("cache_salt"), self._adapter, media.identity(prompt)
            self._hashes = chunk_hashes(token_ids, guess.block_size, namespace)
        # The engine always computes the last token, so its block is never a hit.
        usable = self._hashes[: (len(token_ids) - 1) // guess.block_size]
        return PromptFacts(
            len(token_ids),
            guess.memory.num_known(usable) * guess.block_size,
            tokens_left=max(1, left_out),
            has_embeds=kind == "embeds",
            has_media=kind not in ("token", "embeds") and self._media is None,
            wants_prompt_logprobs=needs_whole_prompt(params) or returns_routed_experts(config),
            # Choices share one pull through the prefix cache.
            has_separate_choices=params.n > 1 and not guess.max_blocks,
            is_beam_step=self._is_beam_step and bool(guess.max_blocks),
        )

    async def is_valid(self) -> bool:
        """Runs the checks that the engine runs on every request, and submits nothing."""
        options, tasks = self._options, await self._engine.get_supported_tasks()
        try:
            checked = self._engine.input_processor.process_inputs(
                options["request_id"],
                *self._stream.remaining(),
                supported_tasks=tasks,
                lora_request=options.get("lora_request"),
            )
        except Exception:
            return False
        self._checked_params = checked.sampling_params
        return True

    def prefill_fields(self) -> dict[str, Any]:
        prompt, params = self._stream.remaining()
        return {
            "token_ids": prompt["prompt_token_ids"],
            "cache_salt": prompt.get("cache_salt"),
            "priority": self._options.get("priority"),
            "adapter": self._adapter,
            "media": self._media,
            "sampling": first_token.sampling_fields(params) if self._stream.can_continue else None,
        }

    def first_output(self, response: PrefillResponse) -> RequestOutput | None:
        self.prefill_began_s = self.prefill_began_s or time.monotonic() - response.compute_s
        if not response.HasField("first_token"):
            return None
        self._token_s = self._timeline.token(self._token_s)
        output = self._stream.blank_output()
        output.num_cache_creation_tokens = 0
        self._set_cached_tokens(output, response.cached_tokens)
        token_id = response.first_token.token_id
        ending = first_token.ending(token_id, self._checked_params)
        return self._stream.add_first_token(token_id, ending, output)

    async def pull(self, prefilled: Prefilled) -> None:
        handoff, started_s = prefilled.response.handoff, time.time()
        with self._connector.outcome(handoff.id) as ended:
            # An unstreamed request's first output is its last, which is too late to let go.
            ended.add_done_callback(lambda _: prefilled.release())
            ended.add_done_callback(lambda _: self._timeline.add_pull(started_s, ended))
            # Not the engine's own error: a read that cannot be cancelled holds that back.
            await until_first(self._submit(record_params(handoff)), _until_failed(ended))
            async with asyncio.timeout(_OUTCOME_TIMEOUT_S):
                outcome = await ended
        if outcome.failure and (self._first is None or has_failed(self._first)):
            await self.aclose()
            raise PullFailed(outcome.failure)
        self._cached_tokens = max(outcome.cached_tokens, prefilled.response.cached_tokens)

    async def prefill_locally(self) -> None:
        await self._submit({})

    async def outputs(self) -> AsyncGenerator[RequestOutput, None]:
        self._guess.memory.remember(self._hashes, self._guess.max_blocks)
        latest = self._first
        while latest is not None:
            for output in self._for_client(latest):
                yield output
            latest = None if self.is_finished() else await self._next_output()

    async def aclose(self) -> None:
        if self._running:
            await self._running.aclose()

    async def _submit(self, transfer: TransferParams) -> None:
        prompt, params = self._stream.remaining()
        params = copy.copy(params)
        # Masks need a tokenizer. Without one, the Choice can only notice a replay that differs.
        if (sent := self._stream.to_replay()) and self._engine.renderer.tokenizer:
            own = params.structured_outputs
            has_grammar = own is not None and not own.all_constraints_none()
            transfer |= replay_params(Replay(sent, has_grammar))
            params.structured_outputs = own if has_grammar else StructuredOutputsParams(regex="a")
        # A client must not choose the peer that this worker dials, so its own are dropped.
        extra = {name: v for name, v in (params.extra_args or {}).items() if name != TRANSFER}
        params.extra_args = extra | {TRANSFER: transfer} if transfer else extra or None
        self._running, self._first = self._engine.generate(prompt, params, **self._options), None
        self._first = await self._next_output()

    async def _next_output(self) -> RequestOutput | None:
        with self._connector.expecting_steps():
            return await anext(self._running, None)

    def _for_client(self, output: RequestOutput) -> Iterator[RequestOutput]:
        if any(choice.finish_reason == "abort" for choice in output.outputs):
            raise EngineStopping
        for choice in output.outputs:
            # An unstreamed output holds all the tokens so far, even if it ends in an eviction.
            if choice.stop_reason == _EVICTED and not (self._stops_at_evicted and choice.token_ids):
                raise Evicted
        if self._is_streamed:
            self._token_s = self._timeline.token(self._token_s)
        if self._cached_tokens is not None:
            self._set_cached_tokens(output, self._cached_tokens)
        return self._stream.add_output(output)

    def _set_cached_tokens(self, output: RequestOutput, cached_tokens: int) -> None:
        output.num_cached_tokens, size = cached_tokens, self._guess.block_size
        created = getattr(output, "num_cache_creation_tokens", None)
        if self._guess.max_blocks and created is not None:
            in_full_blocks = len(output.prompt_token_ids) // size * size
            output.num_cache_creation_tokens = max(0, in_full_blocks - cached_tokens)


async def _until_failed(ended: asyncio.Future[PullOutcome]) -> None:
    if not (await asyncio.shield(ended)).failure:
        await asyncio.Future()

"""Where kvrelay meets `EngineClient.generate`, in each role."""

import asyncio
import copy
import secrets
from collections.abc import Sequence
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, SamplingParams

from kvrelay.errors import SetupError, first_line
from kvrelay.v1.worker_pb2 import FirstToken, FirstTokenSampling
from kvrelay_worker.frontend.backend import Computed, EngineRefusal
from kvrelay_worker.frontend.dispatcher import ROUTE, Dispatcher, HandoffFailed
from kvrelay_worker.frontend.journal import Diverged
from kvrelay_worker.local_prefill import Prompt
from kvrelay_worker.vllm_frontend.continuation import Outputs
from kvrelay_worker.vllm_frontend.migration import StreamedPrompt
from kvrelay_worker.vllm_frontend.token_prompt import TRANSFER, Generation


class PrefillEngine:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._adapters: dict[str, LoRARequest] = {}

    async def load_adapters(self, paths: dict[str, str]) -> None:
        for number, (name, path) in enumerate(paths.items(), 1):
            self._adapters[name] = LoRARequest(name, number, path)
            try:
                await self._engine.add_lora(self._adapters[name])
            except Exception as error:
                raise SetupError(f"cannot load the adapter {name}: {first_line(error)}") from None

    async def compute(
        self,
        engine_index: int,
        prompt: Prompt,
        sampling: FirstTokenSampling | None,
        transfer_params: dict[str, Any],
    ) -> Computed:
        if prompt.adapter and prompt.adapter not in self._adapters:
            raise EngineRefusal(404, f"the adapter {prompt.adapter} is not loaded")
        tokens = {"type": "token", "prompt_token_ids": prompt.token_ids}
        if prompt.cache_salt:
            tokens["cache_salt"] = prompt.cache_salt
        try:
            params = _one_token(sampling)
            params.extra_args = {TRANSFER: transfer_params}
            generation = self._engine.generate(
                tokens,
                params,
                f"prefill-{secrets.token_hex(8)}",
                priority=prompt.priority,
                lora_request=self._adapters.get(prompt.adapter),
                data_parallel_rank=engine_index,
            )
            *_, output = [output async for output in generation]
        except Exception as error:
            if self._engine.errored:
                raise EngineRefusal(502, "its engine has died") from error
            refusal = create_error_response(error).error
            raise EngineRefusal(refusal.code, refusal.message) from error
        first, (choice,) = None, output.outputs
        if sampling is not None and choice.token_ids:
            stops, is_stop_token = choice.finish_reason == "stop", choice.stop_reason is not None
            first = FirstToken(
                token_id=choice.token_ids[0], stops=stops, is_stop_token=is_stop_token
            )
        return Computed(output.kv_transfer_params, output.num_cached_tokens or 0, first)


def _one_token(sampling: FirstTokenSampling | None) -> SamplingParams:
    if sampling is None:  # The token is dropped.
        return SamplingParams(max_tokens=1, detokenize=False, temperature=0)
    fields = {field.name: getattr(sampling, field.name) for field in sampling.DESCRIPTOR.fields}
    for name, kind in ("logit_bias", dict), ("allowed_token_ids", list), ("stop_token_ids", list):
        fields[name] = kind(fields[name]) or None
    return SamplingParams(max_tokens=1, detokenize=False, **fields)


class DecodeEngine:
    """Stands in for the engine before vLLM's OpenAI layer, which has made tokens of the prompt."""

    def __init__(self, engine: EngineClient, dispatchers: Sequence[Dispatcher]) -> None:
        """Takes one dispatcher for each data-parallel engine."""
        self._engine = engine
        self._dispatchers = dispatchers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, **options: Any
    ) -> Outputs:
        route = ROUTE.get()
        dispatcher = self._dispatchers[route.engine_index]
        options["data_parallel_rank"] = route.engine_index

        def submit(prompt: Any, params: SamplingParams) -> Any:
            return self._engine.generate(prompt, params, request_id, **options)

        def run(prompt: Any, params: SamplingParams) -> Outputs:
            generation = Generation(self._engine, submit, prompt, params, options)
            return _watched(
                dispatcher.generate(generation), params.output_kind is RequestOutputKind.DELTA
            )

        # A client must not choose the peer that this worker dials, so its own are dropped.
        params = copy.copy(sampling_params)
        params.extra_args = {
            k: v for k, v in (params.extra_args or {}).items() if k != TRANSFER
        } or None
        if params.output_kind is not RequestOutputKind.DELTA:
            return _reporting_failures(run(prompt, params))
        streamed = StreamedPrompt(self._engine, route.exchange.journal, prompt, params, run)
        return _reporting_failures(streamed.outputs(dispatcher.tally.count))

    async def notify_kv_transfer_request_rejected(self, *args: Any, **kwargs: Any) -> None:
        """vLLM would pass a client's own transfer parameters to the connector here."""


class _Aborted(Exception):
    """The engine is stopping. kvrelay's own aborts come after it has stopped reading."""


async def _watched(outputs: Outputs, is_stream: bool) -> Outputs:
    timeline, token_s = ROUTE.get().exchange.timeline, None
    async with aclosing(outputs):
        async for output in outputs:
            if any(choice.finish_reason == "abort" for choice in output.outputs):
                raise _Aborted
            if is_stream:
                token_s = timeline.token(token_s)
            yield output


async def _reporting_failures(outputs: Outputs) -> Outputs:
    exchange = ROUTE.get().exchange
    try:
        async with aclosing(outputs):
            async for output in outputs:
                yield output
        return
    except HandoffFailed as failure:
        exchange.fail(HTTPStatus.SERVICE_UNAVAILABLE, str(failure))
    except Diverged as why:
        exchange.diverged(why)
    except _Aborted:
        exchange.give_up()
    await asyncio.Future()  # vLLM now sees a disconnect, and cancels the request.

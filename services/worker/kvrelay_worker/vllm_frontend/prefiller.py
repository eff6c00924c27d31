"""Answers Prefill calls on a worker with its own engine: it computes a prompt, or lends one."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNSPECIFIED, Handoff, Role
from kvrelay.v1.worker_pb2 import PrefillRequest, PrefillResponse
from kvrelay_worker.frontend.backend import Early, EngineRefusal
from kvrelay_worker.frontend.loans.borrower import Borrower
from kvrelay_worker.frontend.loans.cache_guess import spare_copy
from kvrelay_worker.frontend.peers.pin_budget import PinBudget
from kvrelay_worker.frontend.peers.prefill_client import Prefilled
from kvrelay_worker.transfer_params import TRANSFER, PinRequest, has_record, pin_params, read_record
from kvrelay_worker.vllm_frontend import first_token, media
from kvrelay_worker.vllm_frontend.interceptor import Interceptor
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_sampling import samples_plainly


class Prefiller:
    """Closing `on_end` ends a call's pin. Both calls raise EngineRefusal."""

    def __init__(
        self, own: OwnEngine, interceptor: Interceptor, borrower: Borrower, budget: PinBudget
    ) -> None:
        self._own, self._interceptor, self._borrower = own, interceptor, borrower
        self._budget = budget

    async def compute(
        self, request: PrefillRequest, on_end: ExitStack, early: Early
    ) -> PrefillResponse:
        await self._budget.reserve(self._own.most_blocks(len(request.token_ids)), on_end)
        spare = self._whose_copy_is_spare(request)

        def began(handoff: Handoff) -> None:
            response = PrefillResponse(handoff=handoff, copy_is_spare=spare == ROLE_DECODE)
            response.is_early, response.will_send_token = True, self._sends_token(request, handoff)
            if not early.done():  # After a failed loan, the prompt is begun a second time.
                early.set_result(response)

        with self._refusing(), self._interceptor.admit(1, len(request.token_ids)):
            output = await self._borrow_and_compute(request, spare == ROLE_PREFILL, on_end, began)
        if not has_record(output.kv_transfer_params):
            raise EngineRefusal(500, "its engine pinned nothing")
        self._own.note_computed(output)
        handoff, stats = read_record(output.kv_transfer_params), output.metrics
        has_token = self._sends_token(request, handoff)
        return PrefillResponse(
            handoff=handoff,
            compute_s=stats.last_token_ts - stats.scheduled_ts if stats else 0,
            cached_tokens=output.num_cached_tokens,
            first_token=first_token.from_output(output) if has_token else None,
            copy_is_spare=spare == ROLE_DECODE,
        )

    async def lend(self, request: PrefillRequest, on_end: ExitStack) -> PrefillResponse:
        own, loan = self._own, on_end.enter_context(ExitStack())
        if not own.connector.member.worker.lends:
            return PrefillResponse()
        if not self._budget.lend(self._own.most_blocks(len(request.token_ids)), loan):
            raise EngineRefusal(429, "its own prompts need the room")
        with self._refusing():
            prompt = _prompt(request)
            hashes = own.hashes(prompt, request.adapter)
            pin = PinRequest(
                origin=request.origin,
                spare_from=own.guess.give_away(hashes) if request.loan.copy_is_spare else None,
                min_cached_tokens=max(1, request.loan.min_tokens),
            )
            loan.callback(own.connector.cancel, pin.handoff_id)
            handoff = await own.connector.loan(pin.handoff_id, self._ask(request, prompt, pin))
        if not handoff:
            return PrefillResponse()
        return PrefillResponse(handoff=handoff, cached_tokens=handoff.num_tokens)

    def _sends_token(self, request: PrefillRequest, handoff: Handoff) -> bool:
        can = samples_plainly(self._own.client.vllm_config) and not handoff.owner.layout.stops_short
        return can and request.HasField("sampling")

    def _whose_copy_is_spare(self, request: PrefillRequest) -> Role.ValueType:
        """Neither's if loans do not pay, since each worker can then use only its own."""
        if not request.HasField("caller_keeps_s") or self._borrower.min_tokens() == math.inf:
            return ROLE_UNSPECIFIED
        return spare_copy(self._own.guess.keeps_s(), request.caller_keeps_s)

    async def _borrow_and_compute(
        self,
        request: PrefillRequest,
        is_spare: bool,
        on_end: ExitStack,
        began: Callable[[Handoff], None],
    ) -> RequestOutput:
        own, prompt, outputs = self._own, _prompt(request), []
        hashes = own.hashes(prompt, request.adapter)
        cached_tokens = own.guess.cached_tokens(hashes, len(request.token_ids))
        own.guess.remember(hashes)
        spare_from = own.guess.give_away(hashes) if is_spare else None
        # A drafter writes its KV of a chunk only after the ranks have reported that chunk.
        is_ahead = request.pulls_ahead and not own.client.vllm_config.speculative_config

        async def compute(loan: Prefilled | None = None) -> None:
            pin = PinRequest(origin=request.origin, spare_from=spare_from, is_pulled_ahead=is_ahead)
            on_end.callback(own.connector.cancel, pin.handoff_id)
            params, options = first_token.sampling_params(request), self._options(request, pin)
            with own.connector.on_announcement(pin.handoff_id, began):
                outputs.append(await own.run(prompt, params, options, pin_params(pin), loan))

        fields = {field.name: getattr(request, field.name) for field in request.DESCRIPTOR.fields}
        if not await self._borrower.borrow(
            request.lenders, fields, cached_tokens, request.origin, compute
        ):
            await compute()
        return outputs[-1]

    async def _ask(self, request: PrefillRequest, prompt: Any, pin: PinRequest) -> None:
        """The engine aborts such a request as it arrives, and that is when the connector pins."""
        engine, options = self._own.client, self._options(request, pin)
        params = SamplingParams(max_tokens=1, extra_args={TRANSFER: pin_params(pin)})
        tasks = await engine.get_supported_tasks()
        core_request = engine.input_processor.process_inputs(
            options.pop("request_id"), prompt, params, supported_tasks=tasks, **options
        )
        core_request.abort_immediately = True
        await engine.engine_core.add_request_async(core_request)

    def _options(self, request: PrefillRequest, pin: PinRequest) -> dict[str, Any]:
        adapter = self._interceptor.adapters.get(request.adapter)
        if request.adapter and not adapter:
            raise EngineRefusal(404, f"the adapter {request.adapter} is not loaded")
        return {
            "request_id": f"prefill-{pin.handoff_id}",
            "priority": request.priority,
            "lora_request": adapter,
            "data_parallel_rank": self._own.index,
        }

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except EngineRefusal:
            raise
        except Exception as error:
            if self._own.client.errored:
                raise EngineRefusal(502, "its engine has died") from error
            refusal = create_error_response(error).error
            raise EngineRefusal(refusal.code, refusal.message) from error


def _prompt(request: PrefillRequest) -> dict[str, Any]:
    prompt: dict[str, Any] = {"type": "token", "prompt_token_ids": list(request.token_ids)}
    if request.cache_salt:
        prompt["cache_salt"] = request.cache_salt
    return prompt | (media.unpack(list(request.media)) if request.media else {})

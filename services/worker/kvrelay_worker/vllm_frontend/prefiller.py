"""Computes a prompt for a decode worker, on a worker with its own engine."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack

from vllm.outputs import RequestOutput

from kvrelay.scheduling.order import QueuedPrompt
from kvrelay.v1.control_pb2 import KvRequest, PinRequest
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNSPECIFIED, Handoff, Role
from kvrelay.v1.worker_pb2 import PrefillRequest, PrefillResponse
from kvrelay_worker.frontend.backend import Early, EngineRefusal
from kvrelay_worker.frontend.loans.borrower import Borrower
from kvrelay_worker.frontend.loans.spare_copies import spare_copy
from kvrelay_worker.frontend.peers.pin_budget import PinBudget
from kvrelay_worker.frontend.peers.prefill_client import Prefilled
from kvrelay_worker.transfer_params import new_handoff_id, read_handoff
from kvrelay_worker.vllm_frontend import first_token
from kvrelay_worker.vllm_frontend.interceptor import Interceptor
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_frontend.peer_prompts import options_of, prompt_of, refusing
from kvrelay_worker.vllm_sampling import samples_plainly


class Prefiller:
    """The prefill worker's front end: it waits for room, borrows, computes and pins."""

    def __init__(
        self, own: OwnEngine, interceptor: Interceptor, borrower: Borrower, budget: PinBudget
    ) -> None:
        self._own = own
        self._interceptor = interceptor
        self._borrower = borrower
        self._budget = budget

    async def compute(
        self, request: PrefillRequest, on_end: ExitStack, early: Early
    ) -> PrefillResponse:
        """Computes the prompt, and pins it until `on_end` is closed. Raises EngineRefusal."""
        arrived_unix_s = time.time() - request.age_s
        queued = QueuedPrompt(
            arrived_unix_s, len(request.token_ids), is_interrupted=request.is_interrupted
        )
        if self._own.heeds_priority:
            queued.priority = request.priority
        num_blocks = self._own.most_blocks(queued.num_tokens)
        if not await self._budget.reserve(queued, num_blocks, on_end, request.may_decline):
            return PrefillResponse(is_declined=True)
        spare = self._whose_copy_is_spare(request)

        def began(handoff: Handoff) -> None:
            response = PrefillResponse(handoff=handoff, copy_is_spare=spare == ROLE_DECODE)
            response.is_early = True
            response.will_send_token = self._sends_token(request, handoff)
            if not early.done():  # After a failed loan, the prompt is begun a second time.
                early.set_result(response)

        with (
            refusing(self._own.client),
            self._interceptor.admit(1, len(request.token_ids)),
            self._budget.computing(),
        ):
            output = await self._borrow_and_compute(
                request, arrived_unix_s, spare == ROLE_PREFILL, on_end, began
            )
        if not (handoff := read_handoff(output.kv_transfer_params)):
            raise EngineRefusal(500, "its engine pinned nothing")
        stats = output.metrics
        has_token = self._sends_token(request, handoff)
        return PrefillResponse(
            handoff=handoff,
            compute_s=stats.last_token_ts - stats.scheduled_ts if stats else 0,
            cached_tokens=output.num_cached_tokens,
            first_token=first_token.from_output(output) if has_token else None,
            copy_is_spare=spare == ROLE_DECODE,
        )

    def _sends_token(self, request: PrefillRequest, handoff: Handoff) -> bool:
        """Whether the response will carry the first token: it was asked for, and will be right."""
        can = samples_plainly(self._own.client.vllm_config) and not handoff.owner.layout.stops_short
        return can and request.HasField("sampling")

    def _whose_copy_is_spare(self, request: PrefillRequest) -> Role.ValueType:
        """The role whose copy of the KV is evicted first. Neither, if loans do not pay."""
        if not request.HasField("caller_keeps_s") or self._borrower.min_tokens() == math.inf:
            return ROLE_UNSPECIFIED
        return spare_copy(self._own.guess.keeps_s(), request.caller_keeps_s)

    async def _borrow_and_compute(
        self,
        request: PrefillRequest,
        arrived_unix_s: float,
        is_spare: bool,
        on_end: ExitStack,
        began: Callable[[Handoff], None],
    ) -> RequestOutput:
        """Computes what no peer lends. `began` gets the handoff if it can be pulled ahead."""
        own = self._own
        prompt = prompt_of(request)
        hashes = own.hashes(prompt, request.adapter)
        cached_tokens = own.guess.cached_tokens(hashes, len(request.token_ids))
        own.guess.remember(hashes)
        spare_from = own.guess.mark_spare(hashes) if is_spare else None
        # A drafter writes its KV of a chunk only after the ranks have reported that chunk.
        is_ahead = request.pulls_ahead and not own.client.vllm_config.speculative_config
        outputs: list[RequestOutput] = []

        async def compute(loan: Prefilled | None = None) -> None:
            pin = PinRequest(
                handoff_id=new_handoff_id(),
                origin=request.origin,
                spare_from=spare_from,
                is_pulled_ahead=is_ahead,
                is_held=True,
            )
            on_end.enter_context(own.connector.pinning(pin.handoff_id))
            params = first_token.sampling_params(request)
            options = options_of(request, pin.handoff_id, self._interceptor, own.index, on_end)
            asked = KvRequest(
                prefill=pin, arrived_unix_s=arrived_unix_s, is_interrupted=request.is_interrupted
            )
            with own.connector.on_announcement(pin.handoff_id, began):
                outputs.append(await own.run(prompt, params, options, asked, loan))

        fields = {field.name: getattr(request, field.name) for field in request.DESCRIPTOR.fields}
        if not await self._borrower.borrow(
            request.lenders, fields, cached_tokens, request.origin, compute
        ):
            await compute()
        return outputs[-1]

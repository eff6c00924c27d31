"""Answers a peer that asks for a loan. `frontend/loans/borrower.py` is the side that asks."""

from contextlib import ExitStack
from typing import Any

from vllm.sampling_params import SamplingParams

from kvrelay.v1.control_pb2 import KvRequest, PinRequest
from kvrelay.v1.worker_pb2 import PrefillRequest, PrefillResponse
from kvrelay_worker.frontend.backend import EngineRefusal
from kvrelay_worker.frontend.peers.pin_budget import PinBudget
from kvrelay_worker.transfer_params import TRANSFER, new_handoff_id, to_params
from kvrelay_worker.vllm_frontend.interceptor import Interceptor
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_frontend.peer_prompts import options_of, prompt_of, refusing
from kvrelay_worker.vllm_patches.front_end import send_aborted


class Lending:
    """The lender's front end: it finds room for a loan, and has its engine pin the blocks."""

    def __init__(self, own: OwnEngine, interceptor: Interceptor, budget: PinBudget) -> None:
        self._own = own
        self._interceptor = interceptor
        self._budget = budget

    async def lend(self, request: PrefillRequest, on_end: ExitStack) -> PrefillResponse:
        """Pins the prompt's cached prefix until `on_end` is closed. Raises EngineRefusal."""
        own = self._own
        if not own.worker.lends:
            return PrefillResponse()
        loan = on_end.enter_context(ExitStack())
        if not self._budget.lend(own.most_blocks(len(request.token_ids)), loan):
            raise EngineRefusal(429, "its own prompts need the room")
        pin = PinRequest(
            handoff_id=new_handoff_id(),
            origin=request.origin,
            min_cached_tokens=max(1, request.loan.min_tokens),
            is_held=True,
        )
        with refusing(own.client):
            prompt = prompt_of(request)
            if request.loan.copy_is_spare:
                pin.spare_from = own.guess.mark_spare(own.hashes(prompt, request.adapter))
            options = options_of(request, pin.handoff_id, self._interceptor, own.index, loan)
            loan.enter_context(own.connector.pinning(pin.handoff_id))
            handoff = await own.connector.loan(pin.handoff_id, self._ask(prompt, options, pin))
        if not handoff:
            return PrefillResponse()
        return PrefillResponse(handoff=handoff, cached_tokens=handoff.num_tokens)

    async def _ask(self, prompt: Any, options: dict[str, Any], pin: PinRequest) -> None:
        """Asks the engine for the loan, by a request that it aborts and pins as it arrives."""
        engine = self._own.client
        params = SamplingParams(max_tokens=1, extra_args={TRANSFER: to_params(KvRequest(loan=pin))})
        tasks = await engine.get_supported_tasks()
        core_request = engine.input_processor.process_inputs(
            options.pop("request_id"), prompt, params, supported_tasks=tasks, **options
        )
        await send_aborted(engine, core_request)

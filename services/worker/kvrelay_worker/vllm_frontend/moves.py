"""The old worker's part in moving one prompt. See `frontend/migration/moves.py` for the rest."""

from vllm.outputs import RequestOutput

from kvrelay.v1.control_pb2 import PinRequest
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.transfer_params import new_handoff_id
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_frontend.token_prompt import TokenPrompt


class Stopped(Exception):
    """The engine ended the prompt early, for another worker to go on with it."""


class Stopper:
    """Ends a prompt's generation at its next token, when its request is to move."""

    def __init__(self, own: OwnEngine, request: RelayedRequest, prompt: TokenPrompt) -> None:
        # What the engine is to pin if it is stopped.
        self.pin = PinRequest(handoff_id=new_handoff_id(), origin=request.timeline.origin)
        self._own = own
        self._prompt = prompt
        self._departure = request.departure
        self._is_stopping = False
        self._departure.began(self)

    def can_move(self) -> bool:
        return self._prompt.stream.can_move() and self._own.worker.moves_requests

    def stop(self) -> None:
        self._is_stopping = True
        self._own.connector.stop(self.pin.handoff_id)

    def has_stopped(self, output: RequestOutput, num_earlier_tokens: int) -> bool:
        """Whether `stop` ended this output, and not a real limit. The engine reports both alike."""
        if not self._is_stopping:
            return False
        (choice,) = output.outputs
        num_tokens = num_earlier_tokens + len(choice.token_ids)
        return bool(choice.finish_reason == "length" and num_tokens < self._prompt.most_tokens())

    def end(self, has_stopped: bool) -> None:
        """Leaves the pin to the new worker if the prompt has stopped, and else cancels it.

        Call it once the journal has all of the prompt's tokens. Safe to call twice.
        """
        if self._is_stopping and has_stopped:
            self._own.connector.forget_stop(self.pin.handoff_id)
        elif self._is_stopping:
            self._own.connector.cancel(self.pin.handoff_id)
        self._is_stopping = False
        self._departure.ended(self, has_stopped)

"""The engine's part in a move: it stops a running request, which then ends like a prefill."""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay.v1.control_pb2 import PinRequest
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_worker.engine.pins import digest_of, new_pin
from kvrelay_worker.handoff.mailbox import Mailbox
from kvrelay_worker.handoff.owner import Owner, Pin
from kvrelay_worker.kv.plan import tokens_left_out
from kvrelay_worker.vllm_patches.scheduler import end_with_next_token

# No call holds a stopped request's pin, so this is how long it lasts if the move is given up.
_LEASE_S = 5.0


class Moves:
    """Stops running requests and pins their KV. Called on the scheduler's thread."""

    def __init__(self, worker: Worker, mailbox: Mailbox, owner: Owner) -> None:
        self._worker = worker
        self._mailbox = mailbox
        self._owner = owner
        # Both by handoff id: the requests that may be stopped, and the pins of those that were.
        self._stoppable: dict[str, tuple[Request, PinRequest]] = {}
        self._stopping: dict[str, Pin] = {}

    def expect(self, request: Request, asked: PinRequest) -> None:
        """Notes a request that the front end may later want stopped."""
        self._stoppable[asked.handoff_id] = request, asked

    def scheduled(self, step: SchedulerOutput) -> None:
        """Makes this step the last of each request that the front end wants stopped."""
        for handoff_id in filter(self._stoppable.__contains__, self._mailbox.wanted_stops):
            request, asked = self._stoppable[handoff_id]
            if request.request_id in step.num_scheduled_tokens:
                del self._stoppable[handoff_id]
                end_with_next_token(request)
                pin = new_pin(self._worker, request, asked, 0)  # `finished` sets its length.
                self._stopping[handoff_id] = pin
                pin.lease_s = _LEASE_S
                self._owner.expect(pin)

    def finished(self, request: Request, asked: PinRequest) -> int | None:
        """If the request was stopped, completes its pin and returns how many tokens have KV."""
        self._stoppable.pop(asked.handoff_id, None)
        if not (pin := self._stopping.pop(asked.handoff_id, None)):
            return None
        num_tokens: int = request.num_tokens - 1  # The latest has been sampled, and has no KV.
        pin.num_tokens = min(request.num_tokens, num_tokens + tokens_left_out(self._worker.layout))
        pin.digest = digest_of(self._worker, request, pin.num_tokens)
        return num_tokens

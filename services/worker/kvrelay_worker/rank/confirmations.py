"""Gets an owner's word that pulled blocks were still pinned. Runs on a rank's pull threads."""

import threading
from concurrent.futures import Future
from typing import Any

import grpc

from kvrelay.fleet.reasons import Fallback
from kvrelay.v1.owner_pb2 import ConfirmPullsRequest, FinishedPull
from kvrelay_worker.transports.base import PeerSilent, PullError


class NotConfirmed(PullError):
    """The pin has ended, or the owner could not be asked."""

    reason = Fallback.NOT_CONFIRMED


class OwnerSilent(NotConfirmed, PeerSilent):
    """The owner did not answer in time."""


class Confirmations:
    """Makes one call to an owner at a time. The pulls that end meanwhile share the next.

    A call costs more CPU than a short prompt's copy does.
    """

    def __init__(self, owner: Any, timeout_s: float) -> None:
        self._owner = owner
        self._timeout_s = timeout_s
        self._calling = threading.Lock()
        # Any thread appends. Only the one that is calling removes.
        self._waiting: list[tuple[FinishedPull, Future[bool]]] = []

    def confirm(self, pull: FinishedPull) -> None:
        """Returns once the owner has confirmed the pull. Raises NotConfirmed."""
        answer: Future[bool] = Future()
        self._waiting.append((pull, answer))
        with self._calling:
            if not answer.done():
                self._call()
        if not answer.result(timeout=0):
            raise NotConfirmed("it did not confirm the pull: the blocks are no longer pinned")

    def _call(self) -> None:
        request = ConfirmPullsRequest(pulls=[pull for pull, _ in self._waiting])
        try:
            response = self._owner.ConfirmPulls(request, timeout=self._timeout_s)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                # Those that came meanwhile fail too, or they would wait out a second timeout.
                for answer in self._take(len(self._waiting)):
                    answer.set_exception(OwnerSilent("it did not confirm the pull in time"))
            else:
                cause = f"it did not confirm the pull: {error.details()}"
                for answer in self._take(len(request.pulls)):
                    answer.set_exception(NotConfirmed(cause))
        else:
            answers = self._take(len(request.pulls))
            for answer, is_confirmed in zip(answers, response.are_confirmed, strict=True):
                answer.set_result(is_confirmed)

    def _take(self, count: int) -> list[Future[bool]]:
        return [self._waiting.pop(0)[1] for _ in range(count)]

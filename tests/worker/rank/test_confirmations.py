"""Pulls that end together share a call, and each gets its own answer."""

import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness.processes import eventually
from kvrelay.v1.owner_pb2 import ConfirmPullsResponse, FinishedPull
from kvrelay_worker.rank.confirmations import Confirmations, NotConfirmed, OwnerSilent


class Failure(grpc.RpcError):
    def __init__(self, code):
        self.code, self.details = lambda: code, lambda: code.name


class Owner:
    """Each call waits for its fate: an error, or None to confirm all but the ended pin."""

    def __init__(self):
        self.calls, self.fates = [], queue.SimpleQueue()

    def ConfirmPulls(self, request, timeout):
        self.calls.append([pull.handoff_id for pull in request.pulls])
        if error := self.fates.get(timeout=5):
            raise error
        return ConfirmPullsResponse(are_confirmed=[name != "ended" for name in self.calls[-1]])


@pytest.mark.parametrize(
    ("first_fate", "outcomes", "num_calls"),
    [
        (None, [None, None, NotConfirmed, None], 2),
        (Failure(grpc.StatusCode.UNAVAILABLE), [NotConfirmed, None, NotConfirmed, None], 2),
        (Failure(grpc.StatusCode.DEADLINE_EXCEEDED), [OwnerSilent] * 4, 1),
    ],
    ids=["answered", "lost", "silent"],
)
def test_pulls_that_end_during_a_call_share_the_next(first_fate, outcomes, num_calls):
    owner = Owner()
    confirmations = Confirmations(owner, timeout_s=1)
    pulls = []
    with ThreadPoolExecutor(4) as threads:
        for name in "first", "second", "ended", "fourth":
            pulls.append(threads.submit(confirmations.confirm, FinishedPull(handoff_id=name)))
            eventually(lambda: owner.calls and len(confirmations._waiting) == len(pulls))
        owner.fates.put(first_fate)
        owner.fates.put(None)

    assert [pull.exception() and type(pull.exception()) for pull in pulls] == outcomes
    assert owner.calls == [["first"], ["second", "ended", "fourth"]][:num_calls]

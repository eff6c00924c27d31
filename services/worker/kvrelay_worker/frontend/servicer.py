from typing import Any

import grpc

from kvrelay import rpc
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer
from kvrelay_worker.frontend.worker_status import Tally


class Servicer(WorkerServiceServicer):
    """What WorkerService does in both roles. Each overrides its own call."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    async def Relay(self, requests: Any, context: rpc.Context) -> None:  # type: ignore[override]
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this is a prefill worker")

    async def Prefill(self, request: Any, context: rpc.Context) -> None:  # type: ignore[override]
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this is a decode worker")

    async def Drain(self, request: pb.DrainRequest, context: rpc.Context) -> pb.DrainResponse:
        self._tally.draining = True
        return pb.DrainResponse()

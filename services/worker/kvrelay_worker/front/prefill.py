"""WorkerService on a prefill worker."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from kvrelay import rpc
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer
from kvrelay_worker.connector.handles import prefill_params, read_front_handle
from kvrelay_worker.front.control import Control
from kvrelay_worker.front.policy import Prompt
from kvrelay_worker.front.tally import Tally


@dataclass(frozen=True)
class Computed:
    transfer_params: dict[str, Any] | None
    cached_tokens: int


class EngineRefusal(Exception):
    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.code = grpc.StatusCode.INTERNAL
        if http_status in (429, 503):
            self.code = grpc.StatusCode.UNAVAILABLE
        elif http_status < 500:
            self.code = grpc.StatusCode.INVALID_ARGUMENT


# Computes a prompt under these transfer parameters. Raises EngineRefusal.
Compute = Callable[[Prompt, dict[str, Any]], Awaitable[Computed]]


class PrefillServicer(WorkerServiceServicer):
    async def Relay(self, requests: object, context: rpc.Context) -> None:  # type: ignore[override]
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this is a prefill worker")


class PrefillService(PrefillServicer):
    def __init__(self, compute: Compute, control: Control, tally: Tally) -> None:
        self._compute = compute
        self._control = control
        self._tally = tally

    async def Prefill(  # type: ignore[override]
        self, request: pb.PrefillRequest, context: rpc.Context
    ) -> None:
        # The registry can tell others of this worker before the connector has told its front end.
        if self._control.member.worker.incarnation not in ("", request.incarnation):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker has restarted")
        prompt = Prompt(
            list(request.token_ids), request.cache_salt, request.priority, request.adapter
        )
        ticket = secrets.token_hex(16)
        try:
            with self._tally.running():
                computed = await self._compute(prompt, prefill_params(ticket))
            handle = read_front_handle(computed.transfer_params)
            if handle is None:
                raise EngineRefusal(500, "the engine pinned nothing")
            await context.write(
                pb.PrefillResponse(handoff=handle.carried, cached_tokens=computed.cached_tokens)
            )
            await asyncio.Future()  # The call holds the pin until its caller ends it.
        except EngineRefusal as refusal:
            await context.abort(refusal.code, str(refusal))
        finally:
            self._control.release(ticket)

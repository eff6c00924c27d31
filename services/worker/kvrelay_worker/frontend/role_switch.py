"""Answers the calls that change a worker's role, or keep it from changing."""

import asyncio
import logging
import time
from collections.abc import Collection

import grpc

from kvrelay.fleet import roles
from kvrelay.net import rpc
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL
from kvrelay_worker.frontend.backend import Backend
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest

log = logging.getLogger(__name__)

_MAX_WAIT_S = 10.0
_CHECK_INTERVAL_S = 0.05
_CODES = grpc.StatusCode


class RoleSwitch:
    """Serves the SetRole and KeepDecoding calls of one worker."""

    def __init__(self, backend: Backend, requests: Collection[RelayedRequest]) -> None:
        """`requests` is a live view of the clients' requests on this worker."""
        self._backend = backend
        self._status = backend.status
        self._requests = requests
        self._num_keep_decoding_calls = 0

    async def set_role(self, asked: pb.SetRoleRequest, context: rpc.Context) -> pb.SetRoleResponse:
        """Changes the role, and waits a while for requests that must leave to move away."""
        worker = self._backend.member().worker
        status = self._status
        if asked.role not in (ROLE_PREFILL, ROLE_DECODE):
            await context.abort(_CODES.INVALID_ARGUMENT, "the role must be prefill or decode")
        if worker.incarnation != asked.incarnation:
            await context.abort(_CODES.UNAVAILABLE, "the worker has restarted")
        if asked.role != status.role:
            why_not = "it is draining" if status.draining else worker.why_role_is_fixed
            if why_not:
                await context.abort(_CODES.FAILED_PRECONDITION, why_not)
            if self._num_keep_decoding_calls:
                await context.abort(_CODES.ABORTED, "another change of role relies on it")
            status.set_role(asked.role)
            log.info("its role is now %s", roles.role_name(asked.role))
        deadline = time.monotonic() + _MAX_WAIT_S
        while status.is_leaving and time.monotonic() < deadline and self._any_can_move():
            await asyncio.sleep(_CHECK_INTERVAL_S)
        left = sum(not request.over.is_set() for request in self._requests)
        return pb.SetRoleResponse(requests_left=left if status.is_leaving else 0)

    async def keep_decoding(self, context: rpc.Context) -> None:
        """Refuses every change of role for as long as the caller keeps this call open."""
        if self._status.is_leaving:
            await context.abort(_CODES.ABORTED, "it no longer decodes")
        self._num_keep_decoding_calls += 1
        try:
            await context.write(pb.KeepDecodingResponse())
            await asyncio.Future()  # Until the caller ends the call.
        finally:
            self._num_keep_decoding_calls -= 1

    def _any_can_move(self) -> bool:
        return any(request.can_move() for request in self._requests)

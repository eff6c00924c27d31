"""The thread in the scheduler's process that makes every network call for it."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future

from kvrelay import rpc
from kvrelay.addresses import Address, parse_addresses
from kvrelay.discovery.membership import Membership
from kvrelay.discovery.replicas import open_replicas
from kvrelay.network import PRIVATE
from kvrelay.tasks import until_first
from kvrelay.v1 import control_pb2
from kvrelay.v1.control_pb2_grpc import add_ControlServiceServicer_to_server
from kvrelay.v1.fleet_pb2 import ROLE_PREFILL, Member, Worker, WorkerStatus
from kvrelay_worker.handoff.embedded_registry import embedded_registry
from kvrelay_worker.handoff.lookup import Claimant
from kvrelay_worker.handoff.publisher import Owner
from kvrelay_worker.handoff.worker_mode import ControlService
from kvrelay_worker.settings import ConnectorSettings

log = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 5.0


class Agent:
    side: Owner | Claimant

    def __init__(
        self, settings: ConnectorSettings, worker: Worker, engine_status: Callable[[], WorkerStatus]
    ) -> None:
        """Returns once the agent listens, or raises what kept it from that."""
        self._settings = settings
        self._worker = worker
        self._engine_status = engine_status
        self._started: Future[None] = Future()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="kvrelay-agent", daemon=True)
        self._thread.start()
        self._started.result()

    def stop(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join(_STOP_TIMEOUT_S)

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except Exception as error:
            if not self._started.done():
                self._started.set_exception(error)
                return
            log.exception("the connector's agent failed, so the engine must stop")
            _stop_process()

    async def _serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        settings, network = self._settings, self._settings.network()
        async with contextlib.AsyncExitStack() as stack:
            if settings.hosts_registry:
                await stack.enter_async_context(
                    embedded_registry(Address.parse(settings.registry), network)
                )
            replicas = open_replicas(parse_addresses(settings.registry), network)
            membership = Membership(await stack.enter_async_context(replicas))
            stack.push_async_callback(membership.leave)  # A stop may cut its own attempt short.
            if self._worker.role == ROLE_PREFILL:
                self.side = Owner(
                    settings, self._worker, membership, self._engine_status().total_blocks
                )
                await self.side.start()
            else:
                self.side = Claimant(self._worker, membership, network, settings.has_front_end)
            if settings.has_front_end:
                stack.push_async_callback((await self._start_control(membership)).stop)
                presence = _follow_front_end()
            else:
                presence = membership.keep(self._describe)
            self._started.set_result(None)
            await until_first(self.side.run(), presence, self._stopping.wait())

    async def _start_control(self, membership: Membership) -> rpc.Server:
        if isinstance(self.side, Owner):
            control = ControlService(membership, self._describe, self.side.pins.release_tickets)
        else:
            control = ControlService(membership, self._describe, lambda tickets: None)
            self.side.on_ended = control.send_outcome
        server = rpc.Server(
            control_pb2.DESCRIPTOR, add_ControlServiceServicer_to_server, control, PRIVATE
        )
        await server.start_unix(str(self._settings.control_socket))
        return server

    def _describe(self) -> Member:
        member = Member(worker=self._worker, status=self._engine_status())
        member.status.MergeFrom(self.side.status())
        return member


async def _follow_front_end() -> None:
    """vLLM's engine outlives a front end that is killed, and would hold its memory for good."""
    parent = multiprocessing.parent_process()
    while parent is None or parent.is_alive():
        await asyncio.sleep(1)
    log.error("the front end has died, so the engine must stop")
    _stop_process()
    await asyncio.Future()


def _stop_process() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    last_resort = threading.Timer(_STOP_TIMEOUT_S, os._exit, [1])
    last_resort.daemon = True
    last_resort.start()

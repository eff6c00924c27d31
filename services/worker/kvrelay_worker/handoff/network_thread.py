"""The thread that makes the connector's network calls, so that none blocks vLLM's scheduler."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack

import uvloop

from kvrelay.discovery.membership import Membership
from kvrelay.discovery.replicas import open_replicas
from kvrelay.net.addresses import parse_addresses
from kvrelay.tasks import until_first
from kvrelay.v1.fleet_pb2 import Member, Worker, WorkerStatus
from kvrelay_worker.handoff.lookup import Lookup
from kvrelay_worker.handoff.mailbox import Mailbox
from kvrelay_worker.handoff.mode import Mode
from kvrelay_worker.handoff.publisher import Publisher
from kvrelay_worker.settings import ConnectorSettings

log = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 5.0


class NetworkThread:
    """An event loop in the engine's process, which runs the Publisher, the Lookup and the Mode."""

    publisher: Publisher
    lookup: Lookup

    def __init__(
        self,
        settings: ConnectorSettings,
        mode: Mode,
        mailbox: Mailbox,
        worker: Worker,
        engine_status: Callable[[], WorkerStatus],
        wake_engine: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns once the thread listens, or raises what kept it from that."""
        self._settings = settings
        self._mode = mode
        self._mailbox = mailbox
        self._worker = worker
        self._engine_status = engine_status
        self._wake_engine = wake_engine
        self._started: Future[None] = Future()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="kvrelay-network", daemon=True)
        self._thread.start()
        self._started.result()

    def stop(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join(_STOP_TIMEOUT_S)

    def _run(self) -> None:
        try:
            uvloop.run(self._serve())
        except Exception as error:
            if not self._started.done():
                self._started.set_exception(error)
                return
            log.exception("the engine must stop: %s", error)
            os.kill(os.getpid(), signal.SIGTERM)
            last_resort = threading.Timer(_STOP_TIMEOUT_S, os._exit, [1])
            last_resort.daemon = True
            last_resort.start()

    async def _serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        settings = self._settings
        mode = self._mode
        worker = self._worker
        async with AsyncExitStack() as stack:
            addresses = parse_addresses(settings.registry)
            network = settings.network()
            replicas = await stack.enter_async_context(open_replicas(addresses, network))
            membership = Membership(replicas)
            total_blocks = self._engine_status().total_blocks
            self.publisher = Publisher(settings, worker, replicas, mode, total_blocks)
            self.lookup = Lookup(
                worker, membership, network, mode, self._mailbox, self._wake_engine
            )
            await mode.start(stack, membership, self.publisher.owner, self._describe)
            stack.push_async_callback(membership.leave)  # A stop may cut its own attempt short.
            stack.push_async_callback(self.lookup.aclose)
            if settings.owns_handoffs:
                await self.publisher.start()
                stack.push_async_callback(self.publisher.aclose)
            self._started.set_result(None)
            await until_first(self.publisher.expire_pins(), mode.run(), self._stopping.wait())

    def _describe(self) -> Member:
        member = Member(worker=self._worker, status=self._engine_status())
        member.status.MergeFrom(self.lookup.claimant.counters())
        member.status.pinned_blocks = self.publisher.owner.pinned_blocks()
        return member

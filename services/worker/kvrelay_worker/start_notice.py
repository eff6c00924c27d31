"""Lists a worker as starting while it loads, and stops it if the registry refuses its token.

Loading blocks the worker's own process, which vLLM may also fork, and gRPC does not survive a
fork. So a small child process does this.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from kvrelay.discovery.credentials import why_refused
from kvrelay.discovery.membership import Membership, Unwelcome
from kvrelay.discovery.replicas import open_replicas
from kvrelay.errors import SetupError
from kvrelay.fleet.document import STARTING_SUFFIX
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.fleet.roles import ROLES_BY_NAME
from kvrelay.net.addresses import parse_addresses
from kvrelay.tasks import until_first
from kvrelay.v1.fleet_pb2 import WORKER_STATE_STARTING, Member, Worker, WorkerStatus
from kvrelay_worker.settings import WorkerSettings

_POLL_S = 0.1
_CHECK_INTERVAL_S = 2.0
_EXIT_TIMEOUT_S = 1.0


class StartNotice:
    """The worker's end of the line to that child."""

    def __init__(self, line: Connection, child: BaseProcess) -> None:
        self._line = line
        self._child = child

    def withdraw(self) -> None:
        """Waits for the child to leave the registry and to end."""
        with contextlib.suppress(OSError):  # The child has ended.
            self._line.send_bytes(b"")
        self._child.join(_EXIT_TIMEOUT_S)
        self._child.kill()
        self._child.join()

    @contextlib.asynccontextmanager
    async def until(self, has_joined: Callable[[], bool]) -> AsyncIterator[None]:
        """Withdraws the notice once the worker itself is listed."""

        async def watch() -> None:
            while not has_joined():
                await asyncio.sleep(_POLL_S)
            await asyncio.to_thread(self.withdraw)

        task = asyncio.create_task(watch())
        try:
            yield
        finally:
            task.cancel()


@contextlib.contextmanager
def starting(settings: WorkerSettings, model: str) -> Iterator[StartNotice]:
    """Enter it before any thread or gRPC call. A refusal ends the block with a SetupError."""
    worker = Worker(
        id=settings.connector.worker_id + STARTING_SUFFIX,
        incarnation=secrets.token_hex(8),
        protocol_version=PROTOCOL_VERSION,
        models=[model],
        hostname=socket.gethostname(),
        pid=os.getpid(),
    )
    status = WorkerStatus(state=WORKER_STATE_STARTING, role=ROLES_BY_NAME[settings.role])
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    member = Member(worker=worker, status=status)
    child = context.Process(target=_run, args=(settings, member, theirs, ours))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    child.start()
    notice = StartNotice(ours, child)
    try:
        yield notice
    finally:
        refusal = ours.recv_bytes().decode() if ours.poll() else ""
        notice.withdraw()
        if refusal:
            raise SetupError(refusal)


def _run(settings: WorkerSettings, member: Member, line: Connection, other: Connection) -> None:
    other.close()  # So that the line ends if the worker dies.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    logging.disable()  # The worker itself says what it thinks of the registry.
    try:
        asyncio.run(_stay_listed(settings, member, line))
    except Unwelcome as refusal:
        if not line.poll():
            line.send_bytes(str(refusal).encode())
            os.kill(member.worker.pid, signal.SIGTERM)


async def _stay_listed(settings: WorkerSettings, member: Member, line: Connection) -> None:
    network = settings.connector.network()
    addresses = parse_addresses(settings.connector.registry)

    async def until_withdrawn() -> None:
        while not line.poll():
            await asyncio.sleep(_POLL_S)

    async def check_credentials(membership: Membership) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            if not (membership.reachable or membership.has_joined):
                causes = [await asyncio.to_thread(why_refused, a, network) for a in addresses]
                if all(causes):
                    raise Unwelcome(causes[0])
                await asyncio.sleep(_CHECK_INTERVAL_S)

    async with open_replicas(addresses, network) as replicas:
        membership = Membership(replicas)
        listed = membership.keep(lambda: member)
        await until_first(listed, check_credentials(membership), until_withdrawn())

"""The gateway's end of WorkerService.Relay: many HTTP exchanges on one stream to a worker."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from kvrelay import rpc
from kvrelay.network import Network
from kvrelay.openai_api import Headers
from kvrelay.outbox import Outbox
from kvrelay.tasks import until_first
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub

# The most that the gateway buffers for one response.
WINDOW_BYTES = 64 << 10
_SILENCE_CHECKS = 10

# Passes a part of a body on without waiting, or else returns False.
Shortcut = Callable[[bytes], bool]


class WorkerLost(Exception):
    pass


class Unreached(WorkerLost):
    """The worker never had the request."""


class Overloaded(Unreached):
    pass


class Exchange:
    """One response as it arrives. Close it in every case."""

    def __init__(
        self,
        exchange_id: int,
        link: "Link",
        on_prefilled: Callable[[str], None],
        on_close: Callable[[], None],
    ) -> None:
        self.status = 0
        self.headers: Headers = []
        self._on_close = on_close
        # What it adds to its stream's journal. None once some of the body came without one.
        self.journal: bytearray | None = bytearray()
        self._id = exchange_id
        self._link = link
        self._on_prefilled = on_prefilled
        self._parts: list[bytes] = []
        self._shortcut: Shortcut | None = None
        self._ended = False
        self.stages: Sequence[pb.Stage] = ()
        self._error: WorkerLost | None = None
        self._arrived = asyncio.Event()
        self._uncredited_bytes = 0

    @property
    def finished(self) -> bool:
        """Whether `read` has returned the whole body."""
        return self._ended and not self._parts

    async def started(self) -> None:
        """Waits for the status and headers. Raises WorkerLost."""
        while not self.status:
            await self._wait()

    async def read(self, shortcut: Shortcut | None = None) -> bytes:
        """Returns all of the body that has come since the last call. Raises WorkerLost."""
        try:
            self._shortcut = shortcut
            while not self._parts and not self._ended:
                await self._wait()
        finally:
            self._shortcut = None
        data = b"".join(self._parts)
        self._parts.clear()
        self._credit(len(data))
        return data

    async def read_all(self) -> bytes:
        parts = []
        while not self.finished:
            parts.append(await self.read())
        return b"".join(parts)

    def close(self) -> None:
        if self._link.forget(self._id):
            self._on_close()
            if not self._ended:
                self._link.send(pb.Command(exchange_id=self._id, cancel=True))

    def deliver(self, event: pb.Event) -> None:
        if (body := event.body) and (journal := event.journal) and self.journal is not None:
            # Such an event, one of a stream's chunks, has nothing else in it.
            self.journal += journal
            if self._shortcut and not self._parts and self._shortcut(body):
                self._credit(len(body))
                return
        elif body and not body.startswith(b":"):  # A comment only keeps the connection open.
            self.journal = None
        if event.prefilled:
            self._on_prefilled(event.prefilled_by)
        if event.status:
            self.status = event.status
            self.headers = [(header.name, header.value) for header in event.headers]
        if body:
            self._parts.append(body)
        if event.end:
            self._ended, self.stages = True, event.stages
        if event.broken:
            self.fail(WorkerLost("it gave up on the response"))
        if event.overloaded:
            self.fail(Overloaded("it is full"))
        self._arrived.set()

    def fail(self, error: WorkerLost) -> None:
        self._error = error
        self._arrived.set()

    def _credit(self, size_bytes: int) -> None:
        self._uncredited_bytes += size_bytes
        if self._uncredited_bytes >= WINDOW_BYTES // 2 and not self._ended:
            self._link.send(pb.Command(exchange_id=self._id, credit_bytes=self._uncredited_bytes))
            self._uncredited_bytes = 0

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._arrived.clear()
        await self._arrived.wait()


class Link:
    """One Relay call. Once it has ended, the gateway makes a new link."""

    def __init__(self, endpoint: str, network: Network, on_answer: Callable[[], None]) -> None:
        self.ended = False
        self._endpoint = endpoint
        self._network = network
        self._on_answer = on_answer
        self._messages = 0
        self._ids = itertools.count(1)
        self._exchanges: dict[int, Exchange] = {}
        self._outbox: Outbox[pb.Command] = Outbox(pb.Command.ByteSize)
        self._retiring = False
        self._retired = asyncio.Event()

    def open(
        self, start: pb.Start, on_prefilled: Callable[[str], None], on_close: Callable[[], None]
    ) -> Exchange:
        exchange_id = next(self._ids)
        exchange = self._exchanges[exchange_id] = Exchange(
            exchange_id, self, on_prefilled, on_close
        )
        self.send(pb.Command(exchange_id=exchange_id, start=start))
        return exchange

    def send(self, command: pb.Command) -> None:
        self._outbox.put(command)

    def forget(self, exchange_id: int) -> bool:
        known = self._exchanges.pop(exchange_id, None) is not None
        if self._retiring and not self._exchanges:
            self._retired.set()
        return known

    def retire(self) -> None:
        """Ends the call after its last exchange: a worker can outlive its registry record."""
        self._retiring = True
        if not self._exchanges:
            self._retired.set()

    async def run(self) -> None:
        cause = "its connection ended"
        try:
            async with rpc.channel(self._endpoint, self._network) as channel:
                call = WorkerServiceStub(channel).Relay()
                await until_first(
                    self._write(call),
                    self._read(call),
                    self._expect_messages(),
                    self._retired.wait(),
                )
        except TimeoutError:
            cause = f"it was silent for {self._network.peer_timeout_s:g} s"
        except grpc.aio.AioRpcError as error:
            cause = f"its connection ended with {error.code().name}"
        except asyncio.InvalidStateError:
            pass  # A write met a call that had just ended.
        finally:
            self.ended = True
            for exchange in self._exchanges.values():
                exchange.fail((WorkerLost if self._messages else Unreached)(cause))

    async def _expect_messages(self) -> None:
        """Counts checks and not seconds, so that a pause of this process blames no worker."""
        silent_checks = 0
        while silent_checks < _SILENCE_CHECKS:
            before = self._messages
            await asyncio.sleep(self._network.peer_timeout_s / (_SILENCE_CHECKS + 1))
            silent_checks = silent_checks + 1 if self._messages == before else 0
        raise TimeoutError

    async def _write(self, call: Any) -> None:
        while True:
            await call.write(pb.RelayRequest(commands=await self._outbox.take()))

    async def _read(self, call: Any) -> None:
        async for response in call:
            if not self._messages:
                self._on_answer()
            self._messages += 1
            for event in response.events:
                if exchange := self._exchanges.get(event.exchange_id):
                    exchange.deliver(event)

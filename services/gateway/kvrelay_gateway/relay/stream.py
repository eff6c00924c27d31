"""The gateway's end of WorkerService.Relay, which worker.proto specifies."""

import asyncio
import itertools
from typing import Any

import grpc

from kvrelay import rpc
from kvrelay.network import Network
from kvrelay.outbox import Outbox
from kvrelay.tasks import until_first
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_gateway.relay.exchange import Exchange, Unreached, WorkerLost
from kvrelay_gateway.routing.load import RequestLoad
from kvrelay_gateway.routing.worker_view import WorkerView

_SILENCE_CHECKS = 10


class RelayStream:
    """One Relay call, which carries all of this gateway's exchanges with one decode worker."""

    def __init__(self, view: WorkerView, network: Network) -> None:
        self.ended = False
        self._view = view
        self._network = network
        self._messages = 0
        self._ids = itertools.count(1)
        self._exchanges: dict[int, Exchange] = {}
        self._outbox: Outbox[pb.Command] = Outbox(pb.Command.ByteSize)
        self._retiring = False
        self._retired = asyncio.Event()

    def open(self, start: pb.Start, load: RequestLoad) -> Exchange:
        exchange_id = next(self._ids)
        self._exchanges[exchange_id] = Exchange(exchange_id, self._outbox.put, self._forget, load)
        self._outbox.put(pb.Command(exchange_id=exchange_id, start=start))
        return self._exchanges[exchange_id]

    def retire(self) -> None:
        """Ends the call after its last exchange. From now on, it tells nothing of the worker."""
        self._retiring, self._view.answers = True, None
        if not self._exchanges:
            self._retired.set()

    async def run(self) -> None:
        """Makes the call. When it ends, every exchange that is still on it fails."""
        cause = "its connection ended"
        try:
            async with rpc.channel(self._view.worker.endpoint, self._network) as channel:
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
        if not self._retiring:
            self._view.answers = False

    def _forget(self, exchange_id: int) -> None:
        del self._exchanges[exchange_id]
        if self._retiring and not self._exchanges:
            self._retired.set()

    async def _expect_messages(self) -> None:
        """Times out on silence. It counts checks, so a pause of this process blames no worker."""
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
            if not self._messages and not self._retiring:
                self._view.answers = True
            self._messages += 1
            for event in response.events:
                if exchange := self._exchanges.get(event.exchange_id):
                    exchange.deliver(event)

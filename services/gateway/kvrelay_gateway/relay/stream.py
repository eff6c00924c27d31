"""The gateway's end of WorkerService.Relay, which worker.proto specifies."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from functools import partial

from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.net.outbox import Outbox
from kvrelay.net.pipe import NoPipe, Pipe, dial
from kvrelay.tasks import until_first
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_gateway.relay.exchange import Disconnected, Exchange, Unreached, WorkerLost
from kvrelay_gateway.relay.start import UnsentStart
from kvrelay_gateway.routing.load import RequestLoad
from kvrelay_gateway.routing.worker_view import WorkerView

log = logging.getLogger(__name__)

_CHECKS_PER_TIMEOUT = 10


class RelayStream:
    """One Relay call, which carries all of this gateway's exchanges with one decode worker."""

    def __init__(
        self, view: WorkerView, network: Network, on_worker_event: Callable[[pb.Event], None]
    ) -> None:
        """`on_worker_event` takes the events that belong to no exchange."""
        self.ended = False
        self._on_worker_event = on_worker_event
        self._view = view
        self._network = network
        # Set at the worker's first heartbeat, which is a message with no events. No request is sent
        # before it, so none is blamed if the call ends sooner.
        self._connected = asyncio.Event()
        # Whether the engine has shown a sign of life since the last check, and for how many not.
        self._saw_life = False
        self._silent_checks = 0
        self._check_s = network.peer_timeout_s / (_CHECKS_PER_TIMEOUT + 1)
        self._ids = itertools.count(1)
        self._exchanges: dict[int, Exchange] = {}
        # A request waits here, so that its body is not copied early, nor kept if its client leaves.
        self._unsent: dict[int, UnsentStart] = {}
        # An int stands for that exchange's start. A method here would make a cycle, and keep a dead
        # worker's state until the collector's next full run.
        self._outbox: Outbox[pb.Command | int] = Outbox(partial(_size_bytes, self._unsent))
        self._retiring = False
        self._retired = asyncio.Event()

    def open(self, start: UnsentStart, load: RequestLoad) -> Exchange:
        """Queues a request for the worker, and returns the exchange for its response."""
        exchange_id = next(self._ids)
        self._exchanges[exchange_id] = Exchange(
            exchange_id, self._view.worker, self._outbox.put, self._forget, load
        )
        self._unsent[exchange_id] = start
        self._outbox.put(exchange_id)
        return self._exchanges[exchange_id]

    def tell_of_successors(self) -> None:
        for exchange in self._exchanges.values():
            exchange.tell_of_successor()

    def retire(self) -> None:
        """Ends the call after its last exchange. It no longer affects the worker's health."""
        self._update_view(answers=None)
        self._retiring = True
        if not self._exchanges:
            self._retired.set()

    async def run(self) -> None:
        """Makes the call. When it ends, every exchange that is still on it fails."""
        kind: type[WorkerLost] = Disconnected
        cause = "its connection ended"
        try:
            await until_first(self._call(), self._expect_signs_of_life(), self._retired.wait())
        except TimeoutError:
            kind = WorkerLost
            cause = f"it was silent for {self._max_silence_s():g} s"
        finally:
            self.ended = True
            if not self._connected.is_set():
                kind = Unreached
            for exchange in self._exchanges.values():
                exchange.fail(kind(cause, self._silent_checks * self._check_s))
        self._update_view(answers=False)

    async def _call(self) -> None:
        endpoint = self._view.worker.endpoint
        async with rpc.channel(endpoint, self._network) as channel:
            call = WorkerServiceStub(channel).Relay(pb.RelayRequest())
            try:
                async with dial(call, endpoint, self._network, pb.Events) as pipe:
                    await until_first(self._write(pipe), pipe.read(self._take))
            except NoPipe as error:
                if not error.refusal and self._view.answers is not False:
                    log.warning("cannot send requests to %s: %s", self._view.id, str(error))

    def _forget(self, exchange_id: int) -> None:
        del self._exchanges[exchange_id]
        self._unsent.pop(exchange_id, None)
        if self._retiring and not self._exchanges:
            self._retired.set()

    def _update_view(self, answers: bool | None, busy: bool = False) -> None:
        if not self._retiring:
            self._view.answers = answers
            self._view.busy = busy

    def _max_silence_s(self) -> float:
        """How long the worker may be silent: the peer timeout, or longer if it asks for that.

        Such a worker ends the call itself if it hangs, and pings find it if it is frozen.
        """
        return max(self._network.peer_timeout_s, self._view.worker.max_silence_ms / 1000)

    async def _expect_signs_of_life(self) -> None:
        """Times out on silence. It counts checks, so a pause of this process blames no worker."""
        max_checks = _CHECKS_PER_TIMEOUT * self._max_silence_s() / self._network.peer_timeout_s
        while self._silent_checks < max_checks:
            if self._silent_checks >= _CHECKS_PER_TIMEOUT:
                self._update_view(self._view.answers, busy=True)
            self._saw_life = False
            await asyncio.sleep(self._check_s)
            if not self._saw_life:
                self._silent_checks += 1
        raise TimeoutError

    def _note_life(self) -> None:
        self._saw_life = True
        self._silent_checks = 0
        if not self._connected.is_set():
            self._view.connections += 1
        self._connected.set()
        self._update_view(answers=True)

    async def _write(self, pipe: Pipe[pb.Events]) -> None:
        await self._connected.wait()
        await self._outbox.pour(pipe, self._message)

    def _message(self, items: list[pb.Command | int]) -> pb.Commands:
        message = pb.Commands()
        for item in items:
            if isinstance(item, pb.Command):
                message.commands.append(item)
            elif unsent := self._unsent.pop(item, None):
                unsent.write_to(message.commands.add(exchange_id=item).start)
        return message

    def _take(self, message: pb.Events) -> None:
        events = message.events
        if not events:
            self._note_life()
        for event in events:
            if exchange := self._exchanges.get(event.exchange_id):
                exchange.deliver(event)
            elif not event.exchange_id:
                self._on_worker_event(event)


def _size_bytes(unsent: dict[int, UnsentStart], item: pb.Command | int) -> int:
    start = unsent.get(item) if isinstance(item, int) else None
    return start.size_bytes() if start else 0

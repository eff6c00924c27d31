"""One client's HTTP request as a gateway relayed it, and the way back for its response."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from kvrelay.fleet.reasons import Fallback
from kvrelay.net.outbox import let_it_leave
from kvrelay.serving_api import openai_api
from kvrelay.tasks import is_set_within
from kvrelay.v1.worker_pb2 import Command, Event, PromptUsage, Start
from kvrelay_worker.frontend.migration.journal import Diverged, Journal
from kvrelay_worker.frontend.migration.moves import Departure, Standby
from kvrelay_worker.frontend.request.timeline import Timeline

# A client that reads nothing for this long loses its place. If it reads again, its stream moves.
_STALL_S = 120.0
# Turns of the event loop in which vLLM's layer makes an event of an output, and writes it.
_TURNS_TO_WRITE = 6
_REASONS = {reason.value: reason for reason in Fallback}


class RelayedRequest:
    """The worker's end of an exchange: it obeys the gateway's commands, and sends it events."""

    def __init__(
        self,
        exchange_id: int,
        start: Start,
        emit: Callable[[Event], None],
        journal: Journal,
        engine_is_dead: Callable[[], bool],
    ) -> None:
        self.start = start
        self.began_s = time.monotonic()
        # When it reached its gateway, by this machine's clock.
        self.arrived_unix_s = time.time() - start.age_s
        # Its answer goes to vLLM's store, and is still made after its client has left.
        self.is_background = False
        self.headers = openai_api.paired(start.headers)
        self.always_hand_off = (openai_api.HANDOFF_HEADER, b"always") in self.headers
        self.no_peer_reason = _REASONS.get(start.no_peer_reason, Fallback.NO_PREFILL_WORKER)
        # It has twice the worker's --max-requests: its stream has begun, or it outranks others.
        self.may_overfill = bool(start.journal)
        self.journal = journal
        self.departure = Departure(self._moved)
        self.standby = Standby(journal, start.stands_by)
        self.timeline = Timeline(start.origin)
        # The response's HTTP status. 0 until it has one.
        self.status = 0
        # Set once the response is whole or given up, or the client has left.
        self.over = asyncio.Event()
        # Closed once the backend is done with the request.
        self.on_end = contextlib.ExitStack()
        # How many of its prompts are being served now.
        self.num_prompts = 0
        # Called once, with the prefill worker's id, when the first prompt no longer waits for one.
        self.on_prefilled: Callable[[str], None] | None = None
        self._id = exchange_id
        self._emit = emit
        self._engine_is_dead = engine_is_dead
        self._is_stream = False
        self._told_prefilled: tuple[str, int] | None = None
        # How much more the gateway will take before its client has read some.
        self._window_bytes = start.window_bytes
        self._window_changed = asyncio.Event()

    @contextlib.contextmanager
    def counting_prompt(self) -> Iterator[None]:
        self.num_prompts += 1
        try:
            yield
        finally:
            self.num_prompts -= 1

    def prefilled(self, worker_id: str = "", lost_workers: int = 0) -> None:
        """Tells the gateway that the request no longer waits for a prefill worker."""
        if self._told_prefilled == (worker_id, lost_workers):  # By another of its prompts.
            return
        self._told_prefilled = worker_id, lost_workers
        news = Event.Prefilled(worker_id=worker_id, lost_workers=lost_workers)
        self._emit(Event(exchange_id=self._id, prefilled=news))
        if self.on_prefilled and not self.over.is_set():
            self.on_prefilled(worker_id)
            self.on_prefilled = None

    def can_move(self) -> bool:
        is_ours = not (self.over.is_set() or self.standby.is_waiting or self.is_background)
        return is_ours and self.departure.is_possible()

    def ask_to_move(self) -> None:
        """Asks the gateway to move the request to another decode worker."""
        leaving = Event.Leaving(journal=self.journal.take_notes())
        self._emit(Event(exchange_id=self._id, leaving=leaving))

    async def stand_by(self) -> None:
        """Tells the gateway that this worker can take the request over, and waits until it has."""
        if self.standby.is_waiting:
            self._emit(Event(exchange_id=self._id, ready=Event.Ready()))
            await self.standby.wait()

    def report_usage(self, usage: PromptUsage) -> bool:
        """Sends a prompt's usage to the gateway, and returns whether it did.

        The gateway soon forgets a background request, so that one's usage is sent only at its end.
        """
        if self.is_background and not all(usage.finish_reasons):
            return False
        self._emit(Event(exchange_id=0 if self.is_background else self._id, usage=usage))
        return True

    def respond(self, status: int, headers: openai_api.Headers) -> None:
        """Sends the response's status and headers."""
        if self._may_send():
            self._is_stream = openai_api.is_event_stream(headers)
            is_full = status == HTTPStatus.SERVICE_UNAVAILABLE  # vLLM's word for a full queue.
            self._send_head(status, headers, try_another=is_full)

    async def write(self, body: bytes, is_last: bool = False) -> None:
        """Sends the next part of the body, waiting while the gateway's window is full.

        A stream's part must be one whole event, so that no client is left with half of one.
        """
        if not self._may_send():
            return
        if self.standby.is_waiting and (is_last or not self._is_stream):
            self.give_up(is_evicted=True)  # Only the old worker may end the response now.
        elif self.standby.is_waiting and not self.journal.is_sent(body):
            self.standby.held_events.append(body)
        elif self._is_stream:
            while self.standby.held_events and not self.standby.is_waiting:
                await self._write_event(self.standby.held_events.popleft())
            await self._write_event(body)
        else:
            size = self.start.window_bytes or len(body) + 1
            for offset in range(0, len(body), size):
                await self._until_window_opens()
                self._send_part(body[offset : offset + size], b"")
        if is_last:
            self.end()
            await let_it_leave()  # The client need not wait for metrics and logs.

    async def flush(self) -> None:
        """Lets what has been written so far reach the socket."""
        await let_it_leave(_TURNS_TO_WRITE)

    def end(self) -> None:
        """Tells the gateway that the response is whole."""
        self.timeline.close()
        self._finish(Event(end=Event.End(stages=self.timeline.stages)))

    def give_up(self, is_evicted: bool = False) -> None:
        """Has the gateway send the request again. An eviction is not counted as a lost worker."""
        self._finish(Event(gave_up=Event.GaveUp(is_evicted=is_evicted)))

    def refuse_as_overloaded(self) -> None:
        """Has the gateway try another worker."""
        self._finish(Event(overloaded=Event.Overloaded()))

    def fail(self, status: HTTPStatus, message: str) -> None:
        """Answers with an error, or ends a response that has begun with an error event."""
        if self.over.is_set():
            return
        body = Event.Body(data=openai_api.error_body(status, message))
        if self.status:
            body.data = openai_api.last_events(self.start.path, body.data)
            body.error_status = status
        else:
            self._send_head(status, [(b"content-type", b"application/json")], try_another=False)
        self._emit(Event(exchange_id=self._id, body=body))
        self.end()

    def diverged(self, why: Diverged) -> None:
        """Fails a migrated stream whose start this worker could not reproduce."""
        lost = "The decode worker was lost mid-answer, and the next could not retrace it"
        self.fail(HTTPStatus.BAD_GATEWAY, f"{lost}: {why}.")

    def obey(self, command: Command) -> None:
        if command.cancel:
            self.cancel()
        elif command.stop:
            self.departure.stop()
        elif command.HasField("go_on"):
            self.standby.go_on(command.go_on)
        else:
            self.credit(command.credit_bytes)

    def cancel(self) -> None:
        self.timeline.close()
        self.over.set()
        self._window_changed.set()

    def credit(self, size_bytes: int) -> None:
        """Widens the flow-control window, since the client has read this much more."""
        self._window_bytes += size_bytes
        self._window_changed.set()

    def _may_send(self) -> bool:
        if self._engine_is_dead():
            self.give_up()  # vLLM is about to report that as this request's error.
        return not self.over.is_set()

    async def _write_event(self, event: bytes) -> None:
        # Wait before `pass_event` takes the journal's notes, or a move meanwhile would miss them.
        if self._window_bytes <= 0:
            await self._until_window_opens()
        try:
            event, journal = self.journal.pass_event(event)
        except Diverged as why:
            self.diverged(why)
            return
        if event:
            self._send_part(event, journal)
        else:
            await asyncio.sleep(0)  # Dropping a long stream's events must not hold up the others.

    async def _until_window_opens(self) -> None:
        """Waits for the client to read, which holds up no other request. Gives up on a stall."""
        while self._window_bytes <= 0 and not self.over.is_set():
            self._window_changed.clear()
            if not await is_set_within(self._window_changed, _STALL_S):
                self.give_up(is_evicted=True)

    def _send_head(self, status: int, headers: openai_api.Headers, try_another: bool) -> None:
        self.status = status
        head = Event.Head(status=status, try_another=try_another)
        head.headers.extend(openai_api.flattened(headers))
        self._emit(Event(exchange_id=self._id, head=head))

    def _send_part(self, part: bytes, journal: bytes) -> None:
        if not self.over.is_set():
            self._window_bytes -= len(part)
            event = Event(exchange_id=self._id)
            body = event.body  # Filled in place, which saves a message and a copy.
            body.data = part
            body.journal = journal
            body.error_status = self.journal.error_status
            self._emit(event)

    def _moved(self) -> None:
        self._finish(Event(moved=Event.Moved(journal=self.journal.take_notes())))

    def _finish(self, last: Event) -> None:
        if not self.over.is_set():
            self.cancel()
            last.exchange_id = self._id
            self._emit(last)

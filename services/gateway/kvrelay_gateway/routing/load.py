"""Counts this gateway's requests in its workers' load, sooner than their heartbeats would."""

from kvrelay_gateway.routing.fleet import Fleet, Placement


class RequestLoad:
    """Counts one request in the load of its chosen workers, from now until it leaves them."""

    def __init__(self, fleet: Fleet, placement: Placement) -> None:
        self._fleet = fleet
        self._placement = placement
        placement.decode.in_flight += 1
        # The prefill worker in whose queue it counts. None once it is prefilled, or if it has none.
        self._queued_on = (
            None if placement.is_prefill_slower else next(iter(placement.prefills), None)
        )
        view = self._queued_on or placement.decode
        self._tokens = placement.prefix.num_tokens - view.cached_tokens(placement.prefix)
        if self._queued_on:
            view.in_flight += 1
            view.tokens_in_flight += self._tokens
        else:
            view.note_in_place(self._tokens, fleet.now_s())

    def prefilled(self, worker_id: str) -> None:
        """Notes that the decode worker and this prefill worker have the prompt cached now."""
        placement = self._placement
        self._fleet.remember(placement.prefix.hashes, placement.decode, worker_id)
        self._fleet.conversations.note(placement.prefix.conversation, placement.decode.version)
        self._dequeue()

    def ended(self) -> None:
        self._placement.decode.in_flight -= 1
        self._dequeue()

    def _dequeue(self) -> None:
        if view := self._queued_on:
            self._queued_on = None
            view.in_flight -= 1
            view.tokens_in_flight -= self._tokens

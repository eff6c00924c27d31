from kvrelay_gateway.routing.fleet import Choice, Fleet


class RequestLoad:
    """Counts one request in the load of its chosen workers, from now until it leaves them."""

    def __init__(self, fleet: Fleet, choice: Choice) -> None:
        self._fleet, self._choice = fleet, choice
        choice.decode.in_flight += 1
        self._queued_at = next(iter(choice.prefills), None)
        if view := self._queued_at:
            self._tokens = choice.prefix.num_tokens - view.cached_tokens(choice.prefix)
            view.in_flight += 1
            view.tokens_in_flight += self._tokens

    def prefilled(self, worker_id: str) -> None:
        """Notes that the decode worker and this prefill worker have the prompt cached now."""
        self._fleet.remember(self._choice.prefix.hashes, self._choice.decode, worker_id)
        self._dequeue()

    def ended(self) -> None:
        self._choice.decode.in_flight -= 1
        self._dequeue()

    def _dequeue(self) -> None:
        if view := self._queued_at:
            self._queued_at = None
            view.in_flight -= 1
            view.tokens_in_flight -= self._tokens

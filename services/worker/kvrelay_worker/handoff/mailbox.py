"""What an engine and its front end tell each other apart from requests and outputs. No I/O."""

from collections.abc import Callable

from kvrelay.v1.control_pb2 import PullOutcome
from kvrelay.v1.fleet_pb2 import Handoff

# How a pull ended, or the record of a handoff that no output carries.
News = PullOutcome | Handoff


class Mailbox:
    """State that the scheduler shares with its front end. Any thread may use it.

    `worker_mode.py` connects it to the front end, if there is one.
    """

    def __init__(self) -> None:
        # How many steps the engine has begun, which shows that it has not hung.
        self.steps = 0
        # The handoff ids of the requests to stop now. Replaced whole at each change.
        self.wanted_stops: frozenset[str] = frozenset()
        self._readers: list[Callable[[News], object]] = []

    def subscribe(self, reader: Callable[[News], object]) -> None:
        """Has `reader` called with all that is sent, on the sender's thread. It must not block."""
        self._readers.append(reader)

    def send(self, news: News) -> None:
        for reader in self._readers:
            reader(news)

"""Learns which transport is faster to one peer, from the pulls themselves. No I/O."""

from collections import defaultdict, deque
from collections.abc import Sequence

# A smaller pull's time is mostly its round trips.
_MIN_TIMED_BYTES = 8 << 20
# `tcp` is not expected to pass this, so a transport that does is not compared with it.
_FAST_BYTES_PER_S = 4e9
# A pull may also wait for a step or a link, so a transport counts at the best of several.
_TRIALS = 3
_KEPT = 16


class TransportSpeeds:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._rates: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def note(self, name: str, size_bytes: int, seconds: float) -> None:
        if size_bytes >= _MIN_TIMED_BYTES and seconds > 0:
            self._rates[name].append(size_bytes / seconds)

    def best_first(self, names: Sequence[str]) -> list[str]:
        """The transports, which come in the expected order, with the one to use now in front."""
        best = {}
        for name in names:
            rates = self._rates[name].copy()
            # `local` is one copy in the kernel, which `tcp` needs at least.
            if len(rates) < _TRIALS or max(rates) >= _FAST_BYTES_PER_S or name == "local":
                break
            best[name] = max(rates)
        else:
            name = max(best, key=best.__getitem__)
        return [name, *(other for other in names if other != name)]

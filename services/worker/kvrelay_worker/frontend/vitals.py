from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Vitals:
    """What a front end knows of its engine's health."""

    is_dead: Callable[[], bool] = lambda: False
    # How long it has not answered. A busy engine answers, from a thread of its own.
    silent_s: Callable[[], float] = lambda: 0

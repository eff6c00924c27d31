"""The prompts that each model has been sent of late, put together from heartbeats. No I/O."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvrelay.fleet.prompt_sizes import PromptSizes, unpack_sizes
from kvrelay.replay.trace import Arrival
from kvrelay.telemetry.metrics import model_of
from kvrelay.v1.fleet_pb2 import Member

DEFAULT_WINDOW_S = 120
MAX_WINDOW_S = 3600
# For each model. In a busier fleet, these cover less than the window.
_MAX_KEPT = 20_000
# For a running prompt, while no answer has ended that could tell better.
_GUESSED_ANSWER_TOKENS = 256
_MAX_CHOICES = 16


@dataclass(slots=True)
class _Heard:
    """What has been heard from one incarnation of a worker."""

    num_ended: int = 0
    # Adding this to the worker's time gives the reader's. It is the least lag seen so far.
    offset_s: float = math.inf


class RecentLoad:
    def __init__(self) -> None:
        self._heard: dict[str, _Heard] = defaultdict(_Heard)
        # For each model, with when each was heard of.
        self._ended: dict[str, deque[tuple[float, Arrival]]] = defaultdict(
            lambda: deque(maxlen=_MAX_KEPT)
        )

    def hear(self, members: Iterable[Member], now_s: float) -> None:
        """Takes workers' statuses, which may be ones that it has had before."""
        for member in members:
            prompts = member.status.prompts
            if not prompts.changed_unix_s:
                continue
            heard = self._heard[member.worker.incarnation]
            heard.offset_s = min(heard.offset_s, now_s - prompts.changed_unix_s)
            if (num_new := prompts.num_ended - heard.num_ended) > 0:
                heard.num_ended = prompts.num_ended
                ended = self._ended[model_of(member.worker)]
                for sizes in unpack_sizes(prompts.ended, num_new):
                    ended.extend((now_s, one) for one in _arrivals(sizes, heard.offset_s))

    def forget(self, members: Iterable[Member], now_s: float) -> None:
        """Drops what is too old, and the workers that are not among `members`."""
        for incarnation in self._heard.keys() - {m.worker.incarnation for m in members}:
            del self._heard[incarnation]
        for model, ended in list(self._ended.items()):
            while ended and now_s - ended[0][0] > MAX_WINDOW_S:
                ended.popleft()
            if not ended:
                del self._ended[model]

    def arrivals(self, model: str, members: Iterable[Member], since_s: float) -> list[Arrival]:
        """The model's prompts that have waited or run since then, in the order of arrival.

        Those that still run are taken to end as others have.
        """
        newest_first = reversed(self._ended.get(model, ()))
        ended = [one for _, one in itertools.takewhile(lambda e: e[0] >= since_s, newest_first)]
        running = [
            one
            for member in members
            if model_of(member.worker) == model and member.worker.incarnation in self._heard
            for sizes in unpack_sizes(member.status.prompts.running)
            for one in _arrivals(sizes, self._heard[member.worker.incarnation].offset_s)
        ]
        examples = itertools.cycle(ended or [Arrival(0, 1, _GUESSED_ANSWER_TOKENS)])
        return sorted([*ended, *map(_ending_like, running, examples)])


def _arrivals(sizes: PromptSizes, offset_s: float) -> Iterator[Arrival]:
    """One for each choice. All but the first find the prompt cached."""
    prompt_tokens = max(1, sizes.prompt_tokens)
    at_s = sizes.arrived_unix_s + offset_s
    for choice in range(min(sizes.num_choices, _MAX_CHOICES)):
        cached_tokens = prompt_tokens if choice else sizes.cached_tokens
        yield Arrival(at_s, prompt_tokens, sizes.answer_tokens, cached_tokens)


def _ending_like(running: Arrival, example: Arrival) -> Arrival:
    cached_tokens = running.prompt_tokens * example.cached_tokens // example.prompt_tokens
    return running._replace(
        answer_tokens=min(running.answer_tokens or example.answer_tokens, example.answer_tokens),
        cached_tokens=max(running.cached_tokens, cached_tokens),
    )

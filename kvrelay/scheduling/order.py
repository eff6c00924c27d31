"""The order in which prompts are computed, so that as many as possible meet their deadlines.

When a burst makes some late, it is best that those be the longest, since setting one long prompt
aside saves many short ones. That is Moore and Hodgson's rule for the fewest late jobs.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.step_time import StepTime


@dataclass(eq=False, slots=True)
class QueuedPrompt:
    # When its request reached the fleet.
    arrived_s: float
    num_tokens: int
    # Those that are cached or have been computed.
    done_tokens: int = 0
    # As in vLLM, lower goes first.
    priority: int = 0
    # It has blocks, and a seat in the batch.
    has_begun: bool = False
    # Its client has had tokens, and now waits for its KV to be computed again.
    is_interrupted: bool = False
    # This engine will generate its answer too.
    will_stream: bool = True
    # The engine cannot compute fewer of its tokens at once.
    min_chunk: int = 1


def serving_order(
    prompts: Iterable[QueuedPrompt],
    goals: Goals,
    model: StepTime,
    now_s: float,
    start_s: float,
    share: float,
) -> Iterator[QueuedPrompt]:
    """By priority; then the interrupted and the overdue, those in time, and those set aside.

    Their computation starts at `start_s`, and gets that `share` of the engine's time.
    """
    oldest_first = sorted(prompts, key=attrgetter("priority", "arrived_s"))
    for _, equals in itertools.groupby(oldest_first, attrgetter("priority")):
        pressing: list[QueuedPrompt] = []
        late: list[QueuedPrompt] = []
        hopeful: list[QueuedPrompt] = []
        for prompt in equals:
            waited_s = now_s - prompt.arrived_s
            if prompt.is_interrupted or waited_s >= goals.overdue_s:
                pressing.append(prompt)
            else:
                (late if waited_s >= goals.ttft_s else hopeful).append(prompt)
        yield from pressing
        times_s = [model.prompt_s(p.done_tokens, p.num_tokens) / share for p in hopeful]
        deadlines_s = [prompt.arrived_s + goals.ttft_s for prompt in hopeful]
        set_aside = _longest_to_set_aside(times_s, deadlines_s, start_s)
        yield from (prompt for index, prompt in enumerate(hopeful) if index not in set_aside)
        yield from late
        yield from (hopeful[index] for index in sorted(set_aside))


def _longest_to_set_aside(
    times_s: list[float], deadlines_s: list[float], start_s: float
) -> set[int]:
    """Walks the prompts by deadline. When one would end late, the longest so far is left out."""
    set_aside = set()
    longest_first: list[tuple[float, int]] = []
    end_s = start_s
    for index, (time_s, deadline_s) in enumerate(zip(times_s, deadlines_s, strict=True)):
        heapq.heappush(longest_first, (-time_s, index))
        end_s += time_s
        if end_s > deadline_s:
            _, longest = heapq.heappop(longest_first)
            end_s -= times_s[longest]
            set_aside.add(longest)
    return set_aside

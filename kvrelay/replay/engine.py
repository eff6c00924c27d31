"""One modelled engine. It never preempts, and nothing between its steps takes any time."""

import functools
import heapq
import itertools
import math
import random
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.replay.cache import PrefixCache
from kvrelay.replay.clock import Clock
from kvrelay.replay.trace import MOONCAKE_BLOCK_TOKENS, Arrival
from kvrelay.scheduling.goals import gaps_meet_goal
from kvrelay.scheduling.order import QueuedPrompt
from kvrelay.scheduling.step_planner import StepPlan, Streams
from kvrelay.scheduling.step_time import StepShape, attention_pairs

# Prompts are admitted up to this share of the cache. The rest is for answers to grow into.
_CACHE_SHARE = 0.9
# Steps with only streams are taken up to this many at a time, which makes a replay quick.
_MAX_REPEATS = 64
# That needs each of them to be on one side of the gap goal, by this many deviations.
_SURE_DEVIATIONS = 4


@dataclass(frozen=True)
class Hardware:
    """What one engine can do."""

    step_s: Callable[[StepShape], float]
    cache_tokens: int
    max_step_tokens: int
    max_sequences: int
    # How long it takes to pull so many tokens.
    pull_s: Callable[[int], float]
    # The relative deviation of a step's time.
    noise: float = 0
    # The size of the blocks that arrivals name.
    block_tokens: int = MOONCAKE_BLOCK_TOKENS


class Planner(Protocol):
    """An engine's scheduler: kvrelay's StepPlanner, or one to compare it with."""

    def note_arrival(self, num_tokens: int) -> None: ...

    def note_handoff(self, now_s: float) -> None: ...

    def plan(
        self, prompts: Collection[QueuedPrompt], streams: Streams, now_s: float, start_s: float
    ) -> StepPlan: ...

    def learn(self, shape: StepShape, seconds: float, plan: StepPlan) -> None: ...


@dataclass(eq=False, slots=True)
class Request:
    arrival: Arrival
    # The engines that compute its prompt and its answer, which may be one.
    prefiller: "Engine"
    decoder: "Engine"
    # Those of its prompt that are borrowed, and those that were computed in the end.
    borrowed_tokens: int = 0
    computed_tokens: int = 0
    # Its prefill is due this long before its first token.
    lead_s: float = 0
    first_token_s: float = 0
    # The first token waits for the second until this time.
    held_until_s: float = 0
    # Its first step as a stream, and whether the gap to that step's token was over the goal.
    first_step: int = 0
    is_first_gap_slow: bool = False
    met_gap_goal: bool = True
    # The blocks that its answer takes in the decoder's prefix cache.
    answer_blocks: tuple[Hashable, ...] = ()

    @property
    def ttft_s(self) -> float:
        return self.first_token_s - self.arrival.at_s

    @property
    def was_handed_off(self) -> bool:
        return self.prefiller is not self.decoder


class Fleet(Protocol):
    """What an engine needs of the replay around it."""

    clock: Clock
    # The gap goal that requests are judged by.
    itl_s: float
    random: random.Random

    def prefilled(self, request: Request, last_chunk: int) -> None: ...

    def released(self, engine: "Engine", request: Request) -> None: ...


@dataclass(slots=True)
class _Steps:
    """The step that an engine is taking, or several that are alike."""

    began_s: float
    step_s: float
    shape: StepShape
    plan: StepPlan
    count: int = 1


@dataclass(eq=False)
class Engine:
    planner: Planner
    hardware: Hardware
    is_prefill: bool = False
    fleet: Fleet = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.cache = PrefixCache(self.hardware.cache_tokens // self.hardware.block_tokens)
        self.num_requests = 0
        # Those that it has yet to compute.
        self.queued_tokens = 0
        self._prompts: dict[QueuedPrompt, Request] = {}
        self._num_begun = 0
        # Handed to it, and pulled as soon as it has room.
        self._joining: list[Request] = []
        # Its streams, as a heap by the number of steps after which each ends.
        self._streams: list[tuple[int, int, Request]] = []
        self._numbers = itertools.count()
        self._context_tokens = 0
        self._used_tokens = 0
        self._steps: _Steps | None = None
        self._num_steps = 0
        # Of its steps so far, how many were over the gap goal; and how many as each stream began.
        self._num_slow = 0
        self._slow_before: dict[Request, int] = {}

    @property
    def streams(self) -> Streams:
        return Streams(len(self._streams), self._context_tokens, len(self._streams))

    @property
    def step_s(self) -> float:
        """How long the step takes that it is in. 0 if it is idle."""
        return self._steps.step_s if self._steps else 0

    def prompt_blocks(self, arrival: Arrival) -> tuple[int, ...]:
        """Those that can be hits. The last token's never is."""
        return arrival.blocks[: (arrival.prompt_tokens - 1) // self.hardware.block_tokens]

    def cached_tokens(self, arrival: Arrival) -> int:
        if not arrival.blocks:
            return min(arrival.cached_tokens, arrival.prompt_tokens - 1)
        return self.cache.num_cached(self.prompt_blocks(arrival)) * self.hardware.block_tokens

    def compute(self, request: Request) -> None:
        """Queues the request's prompt."""
        arrival = request.arrival
        prompt = QueuedPrompt(
            arrival.at_s - request.lead_s,
            arrival.prompt_tokens,
            will_stream=request.decoder is self,
        )
        self._prompts[prompt] = request
        self.queued_tokens += prompt.num_tokens
        self._skip_cached(prompt)
        self._wake()

    def receive(self, request: Request) -> None:
        """Takes a request whose KV has been pulled."""
        self.planner.note_handoff(self.fleet.clock.now_s)
        self._joining.append(request)
        self._wake()

    def unpin(self, request: Request) -> None:
        self._release(request, request.arrival.prompt_tokens)
        self.fleet.clock.at(self.fleet.clock.now_s, self._wake)

    def _wake(self) -> None:
        """Has it plan afresh after the step that it is in."""
        if not (steps := self._steps):
            self._begin_step()
        elif steps.count > 1:
            begun = math.ceil((self.fleet.clock.now_s - steps.began_s) / steps.step_s)
            steps.count = min(steps.count, max(1, begun))
            self._end_in_time(steps)

    def _begin_step(self) -> None:
        now_s = self.fleet.clock.now_s
        joined = self._join() if self._joining else []
        plan = self._plan() if self._prompts else StepPlan()
        if not (self._streams or plan.chunks):
            return
        pairs = sum(attention_pairs(p.done_tokens, chunk) for p, chunk in plan.chunks.items())
        shape = StepShape(
            len(self._streams), self._context_tokens, sum(plan.chunks.values()), pairs
        )
        steps = _Steps(now_s, self.hardware.step_s(shape), shape, plan)
        is_sure = abs(self.fleet.itl_s / steps.step_s - 1) > _SURE_DEVIATIONS * self.hardware.noise
        if is_sure and not (self._prompts or joined):
            steps.count = min(_MAX_REPEATS, self._streams[0][0] - self._num_steps)
        noise = self.hardware.noise / math.sqrt(steps.count)
        steps.step_s *= self.fleet.random.lognormvariate(0, noise)
        for request in joined:
            second_token_s = now_s + steps.step_s
            sent_s = max(request.first_token_s, min(request.held_until_s, second_token_s))
            request.first_token_s = sent_s
            request.is_first_gap_slow = second_token_s - sent_s > self.fleet.itl_s
            # That gap is more than this step, so the step does not count again.
            self._slow_before[request] += steps.step_s > self.fleet.itl_s
        self._steps = steps
        self._end_in_time(steps)

    def _end_in_time(self, steps: _Steps) -> None:
        end_s = steps.began_s + steps.count * steps.step_s
        self.fleet.clock.at(end_s, functools.partial(self._end_steps, steps))

    def _plan(self) -> StepPlan:
        """Plans a step. As in vLLM, a prompt that has no room keeps all later ones waiting."""
        now_s = self.fleet.clock.now_s
        plan = self.planner.plan(self._prompts, self.streams, now_s, now_s)
        for prompt in plan.chunks:
            if prompt.has_begun:
                continue
            if not self._has_room(prompt.num_tokens):
                begun = [other for other in self._prompts if other.has_begun]
                return self.planner.plan(begun, self.streams, now_s, now_s)
            has_changed = self._skip_cached(prompt)
            prompt.has_begun = True
            self._num_begun += 1
            self._hold(self._prompts[prompt])
            if has_changed:
                return self._plan()
        return plan

    def _skip_cached(self, prompt: QueuedPrompt) -> bool:
        """Looks a prompt up that has not begun, and returns whether its hit has changed."""
        request = self._prompts[prompt]
        more = (
            max(request.borrowed_tokens, self.cached_tokens(request.arrival)) - prompt.done_tokens
        )
        prompt.done_tokens += more
        self.queued_tokens -= more
        request.computed_tokens = prompt.num_tokens - prompt.done_tokens
        return bool(more)

    def _has_room(self, num_tokens: int) -> bool:
        has_seat = len(self._streams) + self._num_begun < self.hardware.max_sequences
        fits = self._used_tokens + num_tokens <= _CACHE_SHARE * self.hardware.cache_tokens
        return has_seat and (fits or not self._used_tokens)

    def _hold(self, request: Request) -> None:
        self._used_tokens += request.arrival.prompt_tokens
        if request.arrival.blocks:
            self.cache.hold(self.prompt_blocks(request.arrival))

    def _release(self, request: Request, num_tokens: int) -> None:
        self._used_tokens -= num_tokens
        if request.arrival.blocks:
            answer = request.answer_blocks if request.decoder is self else ()
            self.cache.release((*self.prompt_blocks(request.arrival), *answer))
        self.fleet.released(self, request)

    def _join(self) -> list[Request]:
        """Makes streams of the pulled requests that it has room for."""
        joined = []
        for request in list(self._joining):
            if self._has_room(request.arrival.prompt_tokens):
                self._joining.remove(request)
                self._hold(request)
                request.prefiller.unpin(request)
                self._start_stream(request)
                joined.append(request)
        return joined

    def _start_stream(self, request: Request) -> None:
        arrival = request.arrival
        if arrival.blocks:
            num_blocks = arrival.answer_tokens // self.hardware.block_tokens + 1
            unknown = ((request, number) for number in range(num_blocks))
            request.answer_blocks = arrival.answer_blocks or tuple(unknown)
            self.cache.hold(request.answer_blocks)
        request.first_step = self._num_steps
        self._slow_before[request] = self._num_slow
        self._context_tokens += arrival.prompt_tokens
        last_step = self._num_steps + arrival.answer_tokens - 1
        heapq.heappush(self._streams, (last_step, next(self._numbers), request))

    def _end_steps(self, steps: _Steps) -> None:
        if steps is not self._steps:  # They were cut short, and have ended already.
            return
        self.planner.learn(steps.shape, steps.step_s, steps.plan)
        self._num_steps += steps.count
        self._num_slow += steps.count * (steps.step_s > self.fleet.itl_s)
        self._context_tokens += steps.count * steps.shape.streams
        self._used_tokens += steps.count * steps.shape.streams
        while self._streams and self._streams[0][0] <= self._num_steps:
            self._end_stream(heapq.heappop(self._streams)[2])
        for prompt, chunk in steps.plan.chunks.items():
            prompt.done_tokens += chunk
            self.queued_tokens -= chunk
            if prompt.done_tokens == prompt.num_tokens:
                self._end_prompt(self._prompts.pop(prompt), chunk)
        self._steps = None
        self._begin_step()

    def _end_prompt(self, request: Request, last_chunk: int) -> None:
        self._num_begun -= 1
        request.first_token_s = self.fleet.clock.now_s
        self.num_requests -= request.was_handed_off
        self.fleet.prefilled(request, last_chunk)
        if request.arrival.answer_tokens <= 1:
            request.decoder.num_requests -= 1
            self._release(request, request.arrival.prompt_tokens)
        elif not request.was_handed_off:
            self._start_stream(request)

    def _end_stream(self, request: Request) -> None:
        num_gaps = self._num_steps - request.first_step
        num_slow = self._num_slow - self._slow_before.pop(request) + request.is_first_gap_slow
        request.met_gap_goal = gaps_meet_goal(num_gaps, num_slow)
        self.num_requests -= 1
        self._context_tokens -= request.arrival.prompt_tokens + num_gaps
        self._release(request, request.arrival.prompt_tokens + num_gaps)

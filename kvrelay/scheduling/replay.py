"""Replays a trace through a fleet of modelled engines, in virtual time.

The engines have no prefix cache and never preempt, and nothing outside them takes any time.
"""

import heapq
import itertools
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvrelay.scheduling import placement
from kvrelay.scheduling.goals import Goals, gaps_meet_goal
from kvrelay.scheduling.order import QueuedPrompt
from kvrelay.scheduling.step_planner import StepLimits, StepPlan, StepPlanner, Streams
from kvrelay.scheduling.step_time import StepShape, attention_pairs

# Prompts are admitted up to this share of the cache. The rest is for answers to grow into.
_CACHE_SHARE = 0.9
# How often a worker's queue and pace reach the gateway.
_REPORT_INTERVAL_S = 0.3


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    answer_tokens: int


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


class Planner(Protocol):
    """An engine's scheduler: kvrelay's StepPlanner, or one to compare it with."""

    def note_arrival(self, num_tokens: int) -> None: ...

    def plan(
        self, prompts: Collection[QueuedPrompt], streams: Streams, now_s: float, start_s: float
    ) -> StepPlan: ...

    def learn(self, shape: StepShape, seconds: float, plan: StepPlan) -> None: ...


@dataclass(eq=False, slots=True)
class Request:
    arrival: Arrival
    decoder: "Engine"
    first_token_s: float = 0
    # The first token waits for the second until this time.
    held_until_s: float = 0
    # Its first step as a stream, and whether the gap to that step's token was over the goal.
    first_step: int = 0
    is_first_gap_slow: bool = False
    met_gap_goal: bool = True
    was_handed_off: bool = False

    @property
    def ttft_s(self) -> float:
        return self.first_token_s - self.arrival.at_s


@dataclass(eq=False)
class Engine:
    planner: Planner
    is_prefill: bool = False
    # What a router can know: the requests and the prompt tokens that it has, and its pace.
    num_requests: int = 0
    queued_tokens: int = 0
    reported_tokens: int = 0
    reported_rate: float = 0
    reported_ttft_goal_s: float = 0
    prompts: dict[QueuedPrompt, Request] = field(default_factory=dict)
    # Handed to it, each with the time at which its KV is there, and the engine that pins that.
    joining: list[tuple[float, Request, "Engine"]] = field(default_factory=list)
    num_streams: int = 0
    num_begun: int = 0
    context_tokens: int = 0
    cached_tokens: int = 0
    # Its streams, by the number of steps after which each ends.
    endings: dict[int, list[Request]] = field(default_factory=dict)
    # For each count of steps, how many of those took longer than the gap goal.
    slow_steps: list[int] = field(default_factory=lambda: [0])
    is_stepping: bool = False

    @property
    def streams(self) -> Streams:
        return Streams(self.num_streams, self.context_tokens, self.num_streams)


class Replay:
    """kvrelay's fleet. A subclass that overrides `route` and `hand_off` is another stack."""

    def __init__(self, engines: Sequence[Engine], hardware: Hardware, goals: Goals) -> None:
        """`goals` are those that requests are judged by."""
        self.engines = engines
        self.decoders = [engine for engine in engines if not engine.is_prefill]
        self.prefillers = [engine for engine in engines if engine.is_prefill]
        self.now_s = 0.0
        self._hardware = hardware
        self._goals = goals
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._random = random.Random(0)
        self._reported_s = 0.0

    @classmethod
    def of_kvrelay(
        cls, num_prefill: int, num_decode: int, hardware: Hardware, goals: Goals, given: Goals
    ) -> "Replay":
        """`given` are the goals that the workers are told."""
        limits = StepLimits(hardware.max_step_tokens)
        roles = [True] * num_prefill + [False] * num_decode
        return cls([Engine(StepPlanner(given, limits), role) for role in roles], hardware, goals)

    def run(self, arrivals: Sequence[Arrival]) -> list[Request]:
        requests = []
        for arrival in arrivals:
            self._run_until(arrival.at_s)
            self.now_s = arrival.at_s
            requests.append(self._arrive(arrival))
        self._run_until(float("inf"))
        return requests

    def route(self, arrival: Arrival) -> tuple[Engine, Engine]:
        """The engines that compute the prompt and its answer, as a gateway picks them."""
        self._report()
        num_tokens = arrival.prompt_tokens

        def cost(engine: Engine) -> float:
            # The gateway hears when each of a prefill worker's prompts ends.
            queued_tokens = engine.queued_tokens if engine.is_prefill else engine.reported_tokens
            return placement.cost_tokens(queued_tokens, num_tokens)

        def best_of(engines: list[Engine]) -> Engine:
            best_rate = max(engine.reported_rate for engine in engines)

            def key(engine: Engine) -> tuple[float, int]:
                rate = placement.rate_among_peers(
                    engine.reported_rate, engine.num_requests, best_rate
                )
                return cost(engine) / rate, engine.num_requests

            return min(engines, key=key)

        in_place = best_of(self.decoders)
        if self.prefillers:
            best = best_of(self.prefillers)
            if placement.is_queue_short(
                best.queued_tokens, best.reported_rate, best.reported_ttft_goal_s
            ) or not placement.is_sooner_in_place(
                cost(in_place), in_place.reported_rate, cost(best), best.reported_rate
            ):
                return best, min(self.decoders, key=lambda engine: engine.num_requests)
        in_place.reported_tokens += num_tokens
        return in_place, in_place

    def hand_off(self, request: Request, last_chunk: int) -> float:
        """How long the pull takes once prefill has ended. It may hold the first token back."""
        decoder = request.decoder
        assert isinstance(decoder.planner, StepPlanner)
        pull_s = self._hardware.pull_s(last_chunk)  # The others were pulled ahead.
        goals = decoder.planner.goals(decoder.streams)
        step_s = max(decoder.planner.timer.recent_steps_s)
        hold_s = placement.first_token_hold_s(request.ttft_s, pull_s, step_s, goals)
        request.held_until_s = self.now_s + hold_s
        return pull_s

    def _report(self) -> None:
        if self.now_s - self._reported_s < _REPORT_INTERVAL_S:
            return
        self._reported_s = self.now_s
        for engine in self.engines:
            assert isinstance(engine.planner, StepPlanner)
            engine.reported_tokens = engine.queued_tokens
            engine.reported_rate = engine.planner.prompt_rate(engine.streams, not engine.is_prefill)
            engine.reported_ttft_goal_s = engine.planner.goals(engine.streams).ttft_s

    def _run_until(self, until_s: float) -> None:
        while self._events and self._events[0][0] <= until_s:
            self.now_s, _, action = heapq.heappop(self._events)
            action()

    def _at(self, at_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (at_s, next(self._numbers), action))

    def _arrive(self, arrival: Arrival) -> Request:
        prefiller, decoder = self.route(arrival)
        request = Request(arrival, decoder, was_handed_off=prefiller is not decoder)
        prompt = QueuedPrompt(self.now_s, arrival.prompt_tokens, will_stream=prefiller is decoder)
        for engine in {prefiller, decoder}:
            engine.num_requests += 1
        prefiller.prompts[prompt] = request
        prefiller.queued_tokens += arrival.prompt_tokens
        for engine in {prefiller, decoder}:
            engine.planner.note_arrival(arrival.prompt_tokens)
        self._begin_step(prefiller)
        return request

    def _has_room(self, engine: Engine, num_tokens: int) -> bool:
        hardware = self._hardware
        has_seat = engine.num_streams + engine.num_begun < hardware.max_sequences
        fits = engine.cached_tokens + num_tokens <= _CACHE_SHARE * hardware.cache_tokens
        return has_seat and (fits or not engine.cached_tokens)

    def _begin_step(self, engine: Engine) -> None:
        if engine.is_stepping:
            return
        engine.is_stepping = True
        joined = self._join(engine) if engine.joining else []
        plan = self._plan(engine) if engine.prompts else StepPlan()
        if not (engine.num_streams or plan.chunks):
            engine.is_stepping = False
            return
        pairs = sum(attention_pairs(p.done_tokens, chunk) for p, chunk in plan.chunks.items())
        shape = StepShape(
            engine.num_streams, engine.context_tokens, sum(plan.chunks.values()), pairs
        )
        seconds = self._hardware.step_s(shape) * self._random.lognormvariate(
            0, self._hardware.noise
        )
        for request in joined:
            second_token_s = self.now_s + seconds
            request.first_token_s = max(
                request.first_token_s, min(request.held_until_s, second_token_s)
            )
            request.is_first_gap_slow = second_token_s - request.first_token_s > self._goals.itl_s
        self._at(self.now_s + seconds, lambda: self._end_step(engine, plan, shape, seconds))

    def _plan(self, engine: Engine) -> StepPlan:
        """Plans a step. As in vLLM, a prompt that has no room keeps all later ones waiting."""
        plan = engine.planner.plan(engine.prompts, engine.streams, self.now_s, self.now_s)
        for prompt in plan.chunks:
            if prompt.has_begun:
                continue
            if not self._has_room(engine, prompt.num_tokens):
                begun = [other for other in engine.prompts if other.has_begun]
                return engine.planner.plan(begun, engine.streams, self.now_s, self.now_s)
            prompt.has_begun = True
            engine.num_begun += 1
            engine.cached_tokens += prompt.num_tokens
        return plan

    def _join(self, engine: Engine) -> list[Request]:
        """Makes streams of the requests whose KV has been pulled."""
        joined = []
        for entry in list(engine.joining):
            pulled_s, request, owner = entry
            num_tokens = request.arrival.prompt_tokens
            if pulled_s <= self.now_s and self._has_room(engine, num_tokens):
                engine.joining.remove(entry)
                engine.cached_tokens += num_tokens
                owner.cached_tokens -= num_tokens
                self._at(self.now_s, lambda owner=owner: self._begin_step(owner))  # type: ignore[misc]
                self._start_stream(engine, request)
                joined.append(request)
        return joined

    def _start_stream(self, engine: Engine, request: Request) -> None:
        request.first_step = len(engine.slow_steps) - 1
        engine.num_streams += 1
        engine.context_tokens += request.arrival.prompt_tokens
        last_step = request.first_step + max(1, request.arrival.answer_tokens - 1)
        engine.endings.setdefault(last_step, []).append(request)

    def _end_step(self, engine: Engine, plan: StepPlan, shape: StepShape, seconds: float) -> None:
        engine.planner.learn(shape, seconds, plan)
        engine.slow_steps.append(engine.slow_steps[-1] + (seconds > self._goals.itl_s))
        engine.context_tokens += shape.streams
        engine.cached_tokens += shape.streams
        for request in engine.endings.pop(len(engine.slow_steps) - 1, ()):
            self._end_stream(engine, request)
        for prompt, chunk in plan.chunks.items():
            prompt.done_tokens += chunk
            if not engine.is_prefill:
                engine.queued_tokens -= chunk
            if prompt.done_tokens == prompt.num_tokens:
                self._end_prompt(engine, engine.prompts.pop(prompt), chunk)
        engine.is_stepping = False
        self._begin_step(engine)

    def _end_prompt(self, engine: Engine, request: Request, last_chunk: int) -> None:
        engine.num_begun -= 1
        request.first_token_s = self.now_s
        if request.decoder is engine:
            self._start_stream(engine, request)
            return
        engine.num_requests -= 1
        engine.queued_tokens -= request.arrival.prompt_tokens
        pulled_s = self.now_s + self.hand_off(request, last_chunk)
        request.decoder.joining.append((pulled_s, request, engine))
        self._at(pulled_s, lambda: self._begin_step(request.decoder))

    def _end_stream(self, engine: Engine, request: Request) -> None:
        num_gaps = len(engine.slow_steps) - 1 - request.first_step
        num_tokens = request.arrival.prompt_tokens + num_gaps
        engine.num_streams -= 1
        engine.num_requests -= 1
        engine.context_tokens -= num_tokens
        engine.cached_tokens -= num_tokens
        # After a handoff, the first gap is more than its step, and was judged as that began.
        first_judged = request.first_step + request.was_handed_off
        num_slow = (
            engine.slow_steps[-1] - engine.slow_steps[first_judged] + request.is_first_gap_slow
        )
        request.met_gap_goal = gaps_meet_goal(num_gaps, num_slow)

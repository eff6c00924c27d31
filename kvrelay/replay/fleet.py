"""Plays a trace through a fleet of modelled engines, placing each prompt as kvrelay would."""

import functools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvrelay.replay.clock import Clock
from kvrelay.replay.engine import Engine, Request
from kvrelay.replay.trace import Arrival
from kvrelay.scheduling import placement
from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.pull_time import min_loan_tokens
from kvrelay.scheduling.step_planner import StepPlanner, Streams
from kvrelay.scheduling.step_time import StepShape

# How often a worker's queue and pace reach the gateway.
_REPORT_INTERVAL_S = 0.3
# A lender answers within this many steps.
_LENDER_STEPS = 2


@dataclass(slots=True)
class _Report:
    """What the gateway knows of a worker."""

    queued_tokens: int
    tokens_per_s: float
    lone_tokens_per_s: float
    ttft_goal_s: float
    quick_prompt_tokens: int


class Replay:
    """kvrelay's fleet. Another stack overrides `route`, `borrow`, `lead_s` and `hand_off`."""

    def __init__(
        self,
        engines: Sequence[Engine],
        itl_s: float,
        min_remote_tokens: int | None = 0,
        must_hand_off: bool = False,
    ) -> None:
        """`itl_s` is the gap goal that requests are judged by."""
        self.engines = engines
        self.clock = Clock()
        self.itl_s = itl_s
        self.random = random.Random(0)
        self._min_remote_tokens = min_remote_tokens
        self._must_hand_off = must_hand_off
        self._reports: dict[Engine, _Report] = {}
        self._reported_s = -math.inf
        for engine in engines:
            engine.fleet = self

    def run(self, arrivals: Sequence[Arrival]) -> list[Request]:
        return list(self.play(arrivals))

    def play(self, arrivals: Sequence[Arrival]) -> Iterator[Request]:
        """Yields each request as it arrives. They have all ended once the iterator has."""
        for arrival in arrivals:
            self.clock.run_until(arrival.at_s)
            yield self._arrive(arrival)
        self.clock.run_until(math.inf)

    def pool(self, is_prefill: bool) -> list[Engine]:
        return [engine for engine in self.engines if engine.is_prefill == is_prefill]

    def route(self, arrival: Arrival) -> tuple[Engine, Engine]:
        """The engines that compute the prompt and its answer."""
        self._report()
        decoders = self.pool(is_prefill=False)
        fewest = min(engine.num_requests for engine in decoders)
        cached = {engine: engine.cached_tokens(arrival) for engine in self.engines}
        uncached = {engine: float(arrival.prompt_tokens - cached[engine]) for engine in cached}
        for engine in decoders if arrival.blocks else ():
            uncached[engine] = arrival.prompt_tokens - placement.useful_cached_tokens(
                cached[engine], arrival.prompt_tokens, engine.num_requests, fewest
            )
        costs = {e: placement.cost_tokens(self._queued_tokens(e), uncached[e]) for e in uncached}

        decoder = self._soonest(decoders, costs)
        if prefillers := self.pool(is_prefill=True):
            prefiller = self._soonest(prefillers, costs)
            if self._must_hand_off or not self._is_sooner_in_place(decoder, prefiller, costs):
                decoder = min(decoders, key=lambda e: (uncached[e], e.num_requests))
                quick_tokens = self._reports[prefiller].quick_prompt_tokens
                minimum = placement.min_remote_tokens(self._min_remote_tokens, quick_tokens)
                if arrival.prompt_tokens - cached[decoder] >= minimum:
                    return prefiller, decoder
        self._reports[decoder].queued_tokens += arrival.prompt_tokens - cached[decoder]
        return decoder, decoder

    def borrow(self, request: Request) -> float:
        """Gets the prompt's start from the peer that has most, if that pays. Returns its time."""
        engine = request.prefiller
        own = engine.cached_tokens(request.arrival)
        most = max(peer.cached_tokens(request.arrival) for peer in self.engines)
        if most == own:
            return 0
        wait_s = _LENDER_STEPS * engine.hardware.step_s(StepShape(1))
        pull_s = engine.hardware.pull_s(most - own)
        tokens_per_s = self._reports[engine].tokens_per_s
        if most - own < min_loan_tokens(tokens_per_s, pull_s / (most - own), wait_s):
            return 0
        request.borrowed_tokens = most
        return wait_s + pull_s

    def lead_s(self, decoder: Engine) -> float:
        """How long before its deadline a prompt's prefill must end, if it is handed off."""
        return placement.prefill_lead_s(*_second_token(decoder, pull_s=0))

    def hand_off(self, request: Request, last_chunk: int) -> float:
        """How long the pull takes once prefill has ended. It may hold the first token back."""
        pull_s = request.decoder.hardware.pull_s(last_chunk)  # The others were pulled ahead.
        wait = _second_token(request.decoder, pull_s)
        hold_s = placement.first_token_hold_s(request.ttft_s, *wait)
        request.held_until_s = self.clock.now_s + hold_s
        return pull_s

    def prefilled(self, request: Request, last_chunk: int) -> None:
        """An engine has computed the request's prompt."""
        if request.was_handed_off and request.arrival.answer_tokens > 1:
            begins_s = self.clock.now_s + placement.STEPS_BEFORE_PULL * request.decoder.step_s
            pulled_s = begins_s + self.hand_off(request, last_chunk)
            self.clock.at(pulled_s, functools.partial(request.decoder.receive, request))

    def released(self, engine: Engine, request: Request) -> None:
        """An engine no longer holds the request's blocks."""

    def _soonest(self, engines: list[Engine], costs: dict[Engine, float]) -> Engine:
        best_rate = max(self._reports[engine].lone_tokens_per_s for engine in engines)

        def key(engine: Engine) -> tuple[float, int]:
            rate = self._reports[engine].lone_tokens_per_s
            rate = placement.rate_among_peers(rate, engine.num_requests, best_rate)
            return costs[engine] / rate, engine.num_requests

        return min(engines, key=key)

    def _is_sooner_in_place(
        self, decoder: Engine, prefiller: Engine, costs: dict[Engine, float]
    ) -> bool:
        report = self._reports[prefiller]
        rate = report.tokens_per_s
        if placement.is_queue_short(prefiller.queued_tokens, rate, report.ttft_goal_s):
            return False
        decode_rate = self._reports[decoder].tokens_per_s
        return placement.is_sooner_in_place(costs[decoder], decode_rate, costs[prefiller], rate)

    def _queued_tokens(self, engine: Engine) -> int:
        """The gateway hears at once when a prefill worker's prompt ends, but not a decoder's."""
        return engine.queued_tokens if engine.is_prefill else self._reports[engine].queued_tokens

    def _report(self) -> None:
        if self.clock.now_s - self._reported_s < _REPORT_INTERVAL_S:
            return
        self._reported_s = self.clock.now_s
        for engine in self.engines:
            assert isinstance(engine.planner, StepPlanner)
            self._reports[engine] = _Report(
                engine.queued_tokens,
                engine.planner.prompt_rate(engine.streams, not engine.is_prefill),
                engine.planner.prompt_rate(Streams(), has_streams=False),
                engine.planner.goals(engine.streams).ttft_s,
                engine.planner.quick_prompt_tokens(),
            )

    def _arrive(self, arrival: Arrival) -> Request:
        request = Request(arrival, *self.route(arrival))
        for engine in dict.fromkeys([request.prefiller, request.decoder]):
            engine.num_requests += 1
            engine.planner.note_arrival(arrival.prompt_tokens)
        if request.was_handed_off:
            request.lead_s = self.lead_s(request.decoder)
        compute = functools.partial(request.prefiller.compute, request)
        if arrival.blocks and (loan_s := self.borrow(request)):
            self.clock.at(self.clock.now_s + loan_s, compute)
        else:
            compute()
        return request


def _second_token(decoder: Engine, pull_s: float) -> tuple[float, Goals]:
    """What a decode worker's front end knows: how long a second token takes, and its goals."""
    planner = decoder.planner
    assert isinstance(planner, StepPlanner)
    step_s = max(planner.timer.recent_steps_s)
    second_token_s = placement.second_token_s(pull_s, step_s, is_busy=decoder.step_s > 0)
    return second_token_s, planner.goals(decoder.streams)

"""Finds each stack's best settings and its capacity for one trace and goals, in virtual time."""

import functools
import itertools
from statistics import mean

from benchmarks import modelled
from kvrelay.replay.outcome import MAX_WAIT_GOALS, MIN_SHARE_MET, Outcome

# The gap goal in steps of one stream, and the first-token goal in long prompts.
BALANCED, TIGHT_GAP = (4, 4), (1.5, 8)
_PRECISION = 1.015
_CHECK_EVERY = 500


def highest_load(passes, low, high):
    """The highest load between the two that passes, or 0 if not even `low` does."""
    if not passes(low):
        return 0
    while high > _PRECISION * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low


class Case:
    """A stack here is a function of `modelled`, with its settings given by `functools.partial`."""

    def __init__(self, calls, strictness, hardware=modelled.LLAMA_70B, num_engines=8):
        self.calls, self.hardware, self.num_engines = calls, hardware, num_engines
        self.goals = modelled.goals_for(hardware, calls, *strictness)
        # No schedule can serve more requests a second than this.
        self.ceiling = num_engines / mean(modelled.least_work_s(hardware, calls))

    def outcome(self, stack, per_s):
        fleet = stack(self.hardware, self.goals, self.num_engines)
        return Outcome.of_replay(fleet.run(modelled.at_rate(self.calls, per_s)), self.goals)

    def passes(self, stack, per_s):
        """It stops a run as soon as that can no longer pass."""
        fleet, requests = stack(self.hardware, self.goals, self.num_engines), []
        for request in fleet.play(modelled.at_rate(self.calls, per_s)):
            requests.append(request)
            if len(requests) % _CHECK_EVERY == 0 and self._has_failed(requests, fleet.clock.now_s):
                return False
        return Outcome.of_replay(requests, self.goals).passes(self.goals)

    def _has_failed(self, requests, now_s):
        goal_s = self.goals.ttft_s
        waits_s = [(r.first_token_s or now_s) - r.arrival.at_s for r in requests]
        missed = sum(
            s > goal_s or not r.met_gap_goal for s, r in zip(waits_s, requests, strict=True)
        )
        best_share = 1 - missed / len(self.calls)
        return best_share < MIN_SHARE_MET or max(waits_s) > MAX_WAIT_GOALS * goal_s

    def throughput(self, stack):
        """Requests a second, when twice as many come as it could ever serve."""
        return len(self.calls) / self.outcome(stack, 2 * self.ceiling).serving_s

    def best(self, stacks):
        """The stack that carries the most, and how much. Each need only beat the best so far."""
        best, most = stacks[0], 0
        for stack in stacks:
            passes = functools.partial(self.passes, stack)
            lows = [_PRECISION * most] if most else [self.ceiling / part for part in (2, 6, 18)]
            for low, high in zip(lows, [self.ceiling, *lows], strict=False):
                if found := highest_load(passes, low, high):
                    best, most = stack, found
                    break
        return best, most

    def plain(self, **more):
        routers = ("cache", "tokens") if self.calls[0].blocks else ("tokens", "requests")
        options = itertools.product(routers, self._chunks())
        return [functools.partial(modelled.peer, router=r, chunk=n, **more) for r, n in options]

    def nixl(self):
        most = self.hardware.max_step_tokens
        counts = sorted(range(1, self.num_engines), key=lambda n: abs(n - 0.7 * self.num_engines))
        options = itertools.product(counts, (most // 4, most))
        return [functools.partial(modelled.peer, num_prefill=k, chunk=n) for k, n in options]

    def kvrelay(self, counts, **more):
        return [functools.partial(modelled.kvrelay, num_prefill=k, **more) for k in counts]

    def _chunks(self):
        """Below the largest that keeps the gap goal, and vLLM's own defaults."""
        too_large = (
            n
            for n in itertools.count(1)
            if modelled.lone_prompt_s(self.hardware, n) > self.goals.itl_s
        )
        fills, most = next(too_large), self.hardware.max_step_tokens
        parts = 0.7, 0.8, 0.6, 0.5, 0.4, 0.3, 0.9
        return [*(round(fills * part) for part in parts), most // 4, most]

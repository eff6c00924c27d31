"""Finds how many workers of each role a load needs, by replaying it on fleets of several sizes."""

import itertools
import random
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from kvrelay.fleet.role_change import Listed
from kvrelay.replay.fleet import Replay
from kvrelay.replay.outcome import MAX_WAIT_GOALS, MIN_SHARE_MET, Outcome
from kvrelay.replay.speeds import Speeds
from kvrelay.replay.trace import MAX_ARRIVALS, Arrival
from kvrelay.scheduling.goals import Goals

# A larger fleet is replayed as this many engines, with that share of the requests.
_MAX_ENGINES = 16
# Of a live load, each replay takes at most this many of the latest requests, to stay quick.
MAX_LIVE_ARRIVALS = 4000
_LONE_ARRIVALS = 500
_LONE_INTERVAL_S = 1e6
# If fewer than this share could meet the goals even alone, only those count.
_NEARLY_ALL = 0.92
# A fleet takes up handoffs, or gives them up, only to save this share of its devices.
_MIN_SAVING = 0.1
# Roles change only if this many more of the requests would meet the goals, or they would flap.
_MIN_GAIN = 0.04
# And not at all while this many do.
_AMPLE_SHARE = 0.97


class Split(NamedTuple):
    prefill: int
    decode: int

    @classmethod
    def of(cls, workers: Sequence[Listed]) -> "Split":
        prefill = sum(worker["role"] == "prefill" for worker in workers)
        return cls(prefill, len(workers) - prefill)

    @property
    def total(self) -> int:
        return self.prefill + self.decode


class Sizing:
    """Answers for one load, on workers of one speed, under one pair of goals."""

    def __init__(
        self,
        arrivals: Sequence[Arrival],
        speeds: Speeds,
        goals: Goals,
        present: Split,
        max_arrivals: int = MAX_ARRIVALS,
    ) -> None:
        self.arrivals = arrivals
        self.speeds = speeds
        self.goals = goals
        self.present = present
        self._max_arrivals = max_arrivals
        self._outcomes: dict[Split, Outcome] = {}

    def outcome(self, split: Split) -> Outcome:
        """The forecast for that fleet."""
        if split not in self._outcomes:
            arrivals = self.arrivals
            replayed = split
            if split.total > _MAX_ENGINES:
                share = _MAX_ENGINES / split.total
                arrivals = self._sample(round(share * len(arrivals)))
                replayed = _with_share(_MAX_ENGINES, split.prefill / split.total)
            self._outcomes[split] = self._replay(arrivals[-self._max_arrivals :], replayed)
        return self._outcomes[split]

    @cached_property
    def alone(self) -> Outcome:
        """How the requests fare if each has the fleet to itself. No size of fleet does better."""
        sample = enumerate(self._sample(_LONE_ARRIVALS))
        lone = [one._replace(at_s=number * _LONE_INTERVAL_S) for number, one in sample]
        splits = [Split(1, 1)] if self.speeds.must_hand_off else [Split(0, 1), Split(1, 1)]
        return max(self._replay(lone, split) for split in splits)

    @property
    def are_goals_in_reach(self) -> bool:
        return self.alone.share_met >= _NEARLY_ALL

    def is_enough(self, split: Split) -> bool:
        outcome = self.outcome(split)
        share = MIN_SHARE_MET * (1 if self.are_goals_in_reach else self.alone.share_met)
        slack_s = max(self.goals.ttft_s, self._longest_prompt_s)
        is_fair = outcome.worst_ttft_s <= max(MAX_WAIT_GOALS * self.goals.ttft_s, slack_s)
        return outcome.share_met >= share and is_fair and outcome.keeps_up(slack_s)

    @cached_property
    def in_place(self) -> Split | None:
        """The smallest fleet with no prefill worker that is enough. None if none may or can be."""
        return None if self.speeds.must_hand_off else self._smallest(lambda n: Split(0, n), 1)

    @cached_property
    def with_handoffs(self) -> Split | None:
        """The smallest fleet with prefill workers that is enough."""
        return self._smallest(self._best_with_handoffs, 2)

    def do_handoffs_pay(self) -> bool:
        if not (self.in_place and self.with_handoffs):
            return bool(self.with_handoffs)
        return self._devices(self.with_handoffs) < self._devices(self.in_place)

    def wanted(self) -> Split:
        """The smallest fleet that is enough. It keeps to the present kind unless that costs."""
        same, other = self.in_place, self.with_handoffs
        if self.present.prefill:
            same, other = other, same
        if same and other and self._devices(other) <= (1 - _MIN_SAVING) * self._devices(same):
            return other
        return same or other or self.present

    def better_roles(self) -> Split:
        """The present workers in the roles that serve the load clearly better, or as they are."""
        share = self.outcome(self.present).share_met
        if self.present.total < 2 or share >= _AMPLE_SHARE:
            return self.present
        splits = [self._climb(self.present.total, until=lambda _: False)]
        if not self.speeds.must_hand_off:
            splits.append(Split(0, self.present.total))
        best = max(splits, key=self.outcome)
        return best if self.outcome(best).share_met >= share + _MIN_GAIN else self.present

    def _smallest(self, split_of: Callable[[int], Split], least: int) -> Split | None:
        """Doubles the present size until it is enough, and then bisects."""
        too_few = least - 1
        enough = max(least, self.present.total)
        while not self.is_enough(split_of(enough)):
            if enough > 2 * len(self.arrivals):
                return None
            too_few = enough
            enough *= 2
        while enough - too_few > max(1, enough // 50):
            middle = (too_few + enough) // 2
            if self.is_enough(split_of(middle)):
                enough = middle
            else:
                too_few = middle
        return split_of(enough)

    def _best_with_handoffs(self, total: int) -> Split:
        return self._climb(total, until=self.is_enough)

    def _climb(self, total: int, until: Callable[[Split], bool]) -> Split:
        """Moves workers between the roles for as long as that helps, from two likely splits."""
        shares = [self.present.prefill / self.present.total, self._prompts_share]
        tried = [_with_share(total, share) for share in shares if share]
        best = tried[0]
        stride = max(1, total // _MAX_ENGINES)
        for _ in range(total):
            if found := next(filter(until, tried), None):
                return found
            best = max(tried, key=self._merit)
            nearby = (best.prefill - stride, best.prefill + stride)
            splits = [Split(count, total - count) for count in nearby if 0 < count < total]
            if set(splits) <= set(tried):
                break
            tried += splits
        return best

    def _merit(self, split: Split) -> tuple[float, float]:
        outcome = self.outcome(split)
        return outcome.share_met, -outcome.worst_ttft_s

    @cached_property
    def _prompts_share(self) -> float:
        """Of the engines' time, if decode workers fill each step up to the gap goal."""
        decode = self.speeds.decode.model
        prompts_s = 1e-9
        answers_s = 0.0
        for one in self.arrivals:
            prompts_s += self.speeds.prefill.model.prompt_s(one.cached_tokens, one.prompt_tokens)
            stream_s = decode.streams_s(1, one.prompt_tokens) - decode.base_s
            answers_s += one.answer_tokens * stream_s
        useful_share = max(0.1, 1 - decode.base_s / self.goals.itl_s)
        return prompts_s / (prompts_s + answers_s / useful_share)

    @cached_property
    def _longest_prompt_s(self) -> float:
        """Generously, what the longest prompt takes with an engine to itself."""
        longest = max(self.arrivals, key=lambda one: one.prompt_tokens - one.cached_tokens)
        return 2 * self._replay([longest], Split(0, 1)).worst_ttft_s

    def _devices(self, split: Split) -> int:
        speeds = self.speeds
        return split.prefill * speeds.prefill.num_ranks + split.decode * speeds.decode.num_ranks

    def _sample(self, count: int) -> list[Arrival]:
        indices = range(len(self.arrivals))
        chosen = random.Random(0).sample(indices, min(len(indices), max(1, count)))
        return [self.arrivals[index] for index in sorted(chosen)]

    def _replay(self, arrivals: Sequence[Arrival], split: Split) -> Outcome:
        speeds = self.speeds
        engines = itertools.chain(
            (speeds.prefill.engine(self.goals, True) for _ in range(split.prefill)),
            (speeds.decode.engine(self.goals, False) for _ in range(split.decode)),
        )
        replay = Replay(
            list(engines), self.goals.itl_s, speeds.min_remote_tokens, speeds.must_hand_off
        )
        return Outcome.of_replay(replay.run(arrivals), self.goals)


def _with_share(total: int, prefill_share: float) -> Split:
    """Any share above 0 gets a prefill worker, and there is always a decode worker."""
    prefill = min(total - 1, max(prefill_share > 0, round(total * prefill_share)))
    return Split(int(prefill), total - prefill)

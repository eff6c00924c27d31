"""Fills each of an engine's steps with as many prompt tokens as its streams' gap goal allows."""

import bisect
import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.scheduling.goals import LONG_PROMPT_QUANTILE, Goals
from kvrelay.scheduling.order import QueuedPrompt, serving_order
from kvrelay.scheduling.step_time import StepShape, StepTimer

# No step takes more of the first-token goal than this, since a new prompt waits for its end.
_MAX_STEP_SHARE = 0.25
# Of the time that streams leave in a step, this is kept for delays outside the engine.
_RESERVE = 0.15
# While handoffs come, the front end has more to do, and streams join steps after they are planned.
_HANDOFFS_RESERVE = 0.35
# Beside streams, a step has at most twice the prompt tokens of any before it, or this many.
_FIRST_CHUNK = 16
# Once a prompt has waited this many goals, throughput counts more than a gap goal that nobody gave.
_SWAMPED_GOALS = 6
_PROMPTS_KEPT = 200
# A handoff's messages and extra steps delay an answer by up to this long, however small it is.
_HANDOFF_S = 0.02


@dataclass(frozen=True)
class StepLimits:
    """What vLLM's own settings allow."""

    max_tokens: int
    # For one prompt in a step.
    max_chunk: float = math.inf
    # A stream's token passes through this many steps, as in a pipeline.
    steps_per_token: int = 1
    # False if a step's time is not this engine's to choose, as when experts run in lockstep.
    is_timed: bool = True
    # The sizes that CUDA graphs pad a step up to, in rising order.
    padded_sizes: Sequence[int] = ()


class Streams(NamedTuple):
    running: int = 0
    context_tokens: int = 0
    # Their part of the step's tokens, with their drafts and any that are about to join.
    step_tokens: int = 0
    # Whether a client gets any of their tokens one by one.
    are_watched: bool = True


@dataclass
class StepPlan:
    # How many tokens of each prompt, in serving order.
    chunks: dict[QueuedPrompt, int] = field(default_factory=dict)
    # The time that the streams leave is used up.
    is_full: bool = False


class StepPlanner:
    def __init__(self, given: Goals, limits: StepLimits, timer: StepTimer | None = None) -> None:
        self.timer = timer or StepTimer()
        self.given = given
        self.limits = limits
        self._recent_lengths: deque[int] = deque(maxlen=_PROMPTS_KEPT)
        self._long_prompt_tokens = 0
        self._handed_s = -math.inf

    def note_arrival(self, num_tokens: int) -> None:
        """Keeps track of how long a long prompt is, for a derived first-token goal."""
        if not self.given.ttft_s:
            self._recent_lengths.append(num_tokens)
            lengths = sorted(self._recent_lengths)
            self._long_prompt_tokens = lengths[int(LONG_PROMPT_QUANTILE * len(lengths))]

    def note_handoff(self, now_s: float) -> None:
        """While handoffs keep coming, steps stay short, since each waits for several of them."""
        self._handed_s = now_s

    def learn(self, shape: StepShape, seconds: float, plan: StepPlan) -> None:
        self.timer.learn(shape, seconds, plan.is_full and shape.streams > 0)

    def goals(self, streams: Streams) -> Goals:
        model = self.timer.model
        streams_s = model.streams_s(streams.running, streams.context_tokens)
        return self.given.completed(model, self._long_prompt_tokens, streams_s)

    def prompt_rate(self, streams: Streams, has_streams: bool) -> float:
        """Prompt tokens a second, beside streams or with none. 0 until that is known."""
        model = self.timer.model
        room_s = self._room_s(self.goals(streams), streams, has_streams)
        num_tokens = min(self.limits.max_tokens, max(1, model.tokens_within(room_s, 0)))
        step_s = model.streams_s(streams.running, streams.context_tokens)
        step_s += model.prompt_s(0, int(num_tokens))
        return num_tokens / step_s if self.timer.knows_prompts else 0

    def quick_prompt_tokens(self) -> int:
        """The longest prompt that is not worth a handoff. 0 until that is known.

        It takes less time than the handoff would, and fits in one step beside many streams.
        """
        model = self.timer.model
        room_s = self.goals(Streams()).itl_s - 2 * model.base_s
        num_tokens = model.tokens_within(min(_HANDOFF_S, room_s), 0)
        return int(min(num_tokens, self.limits.max_tokens)) if self.timer.knows_prompts else 0

    def plan(
        self, prompts: Collection[QueuedPrompt], streams: Streams, now_s: float, start_s: float
    ) -> StepPlan:
        """Plans a step that begins at `start_s`, once those in flight have ended."""
        model = self.timer.model
        limits = self.limits
        goals = self.goals(streams)
        streams_s = model.streams_s(streams.running, streams.context_tokens)
        # Even on an idle engine, the first prompt to end will slow those behind it.
        will_stream = streams.running > 0 or any(prompt.will_stream for prompt in prompts)
        usual_room_s = max(self._room_s(goals, streams, will_stream), 0.01 * streams_s, 1e-9)
        step_s = streams_s + usual_room_s
        order = serving_order(
            prompts, goals, model, now_s, start_s + step_s / 2, usual_room_s / step_s
        )

        longest_wait_s = now_s - min((prompt.arrived_s for prompt in prompts), default=now_s)
        is_swamped = not self.given.itl_s and longest_wait_s > _SWAMPED_GOALS * goals.ttft_s
        # If no further prompt has room, a long step only leaves later ones with no prompt to carry.
        is_swamped = is_swamped and not all(prompt.has_begun for prompt in prompts)
        gets_handoffs = now_s - self._handed_s < goals.ttft_s
        gaps_count = streams.running > 0 and self.given.counts_gaps(streams.are_watched)
        keeps_gaps = (gaps_count or gets_handoffs) and not is_swamped
        reserve = _HANDOFFS_RESERVE if gets_handoffs else _RESERVE
        room_s = self._room_s(goals, streams, keeps_gaps, reserve) if limits.is_timed else math.inf
        room_tokens = limits.max_tokens - streams.step_tokens
        if streams.running and limits.is_timed:
            room_tokens = min(room_tokens, max(_FIRST_CHUNK, 2 * self.timer.most_prompt_tokens))
        plan = StepPlan()
        for prompt in order:
            is_first = not plan.chunks
            is_overdue = now_s - prompt.arrived_s >= goals.overdue_s
            if is_first and (is_overdue or prompt.is_interrupted):
                # Streams that leave no room must not starve it.
                room_s = max(room_s, streams_s / 4)
            wanted = min(prompt.num_tokens - prompt.done_tokens, limits.max_chunk)
            in_time = (
                model.tokens_within(room_s, prompt.done_tokens) if room_s < math.inf else wanted
            )
            chunk = int(min(wanted, room_tokens, in_time))
            if is_first and not streams.running:  # Whatever the model says, so that it can learn.
                chunk = int(max(chunk, min(wanted, room_tokens, _FIRST_CHUNK)))
            if chunk < min(wanted, prompt.min_chunk):
                may_overrun = is_first and (room_s > 0 or not streams.running)
                chunk = int(min(wanted, prompt.min_chunk)) if may_overrun else 0
            if chunk > 0:
                plan.chunks[prompt] = chunk
                room_tokens -= chunk
                room_s -= model.prompt_s(prompt.done_tokens, prompt.done_tokens + chunk)
            if chunk < wanted:
                plan.is_full = in_time < chunk + 1 and bool(plan.chunks)
                self._trim_to_padding(plan, prompt, streams)
                break
        _drop_what_vllm_cannot_cap(plan)
        return plan

    def _room_s(
        self, goals: Goals, streams: Streams, has_streams: bool, reserve: float = _RESERVE
    ) -> float:
        """How much time prompts may add to a step. It is negative if the streams alone are slow."""
        model = self.timer.model
        limit_s = _MAX_STEP_SHARE * goals.ttft_s
        if has_streams:
            limit_s = min(limit_s, goals.itl_s / self.limits.steps_per_token)
        # A goal that a step with no work already misses must not stop all prompts.
        limit_s = max(limit_s / self.timer.margin, 1.25 * model.base_s)
        room_s = limit_s - model.streams_s(streams.running, streams.context_tokens)
        return room_s * (1 - reserve) if has_streams else room_s

    def _trim_to_padding(self, plan: StepPlan, last: QueuedPrompt, streams: Streams) -> None:
        """Shortens the step to a graph's size, or it would take as long as the next size."""
        sizes = self.limits.padded_sizes
        num_tokens = streams.step_tokens + sum(plan.chunks.values())
        if sizes and sizes[0] < num_tokens < sizes[-1]:
            excess = num_tokens - sizes[bisect.bisect(sizes, num_tokens) - 1]
            if plan.chunks.get(last, 0) - excess >= last.min_chunk:
                plan.chunks[last] -= excess


def _drop_what_vllm_cannot_cap(plan: StepPlan) -> None:
    """Leaves out a last chunk that would take the tokens of the prompts before it.

    vLLM serves begun prompts first, and has one cap for all chunks, which must fit the largest.
    """
    if len(plan.chunks) > 1:
        last, chunk = next(reversed(plan.chunks.items()))
        would_take = min(last.num_tokens - last.done_tokens, max(plan.chunks.values()))
        if last.has_begun and chunk < would_take and not all(p.has_begun for p in plan.chunks):
            del plan.chunks[last]
            plan.is_full = False

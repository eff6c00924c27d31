"""How long an engine's step takes, learned from its own steps.

    seconds = base + a * streams + b * their context + c * prompt tokens + d * attention pairs

No cost is negative, and the fit minimizes relative errors, so short steps count as much as long.
"""

import itertools
import math
from collections import deque
from typing import NamedTuple

import numpy as np

# Of steps with prompt tokens and of those without, so that neither kind pushes the other out.
_STEPS_KEPT = 256
# The model is refitted once both have passed. A fit can take half as long as a short step.
_REFIT_STEPS = 32
_REFIT_S = 0.25
_RECENT_STEPS = 128
# Until this many steps, the model is refitted at each, and no step is taken for a stall.
_FIRST_STEPS = 32
_FAR_OFF = 1.5
_MIN_PROMPT_STEPS = 3
# The weight of one step in the mean and the variance of the model's error.
_ERROR_WEIGHT = 0.01
_MARGIN_DEVIATIONS = 4
_MAX_MARGIN = 1.5
# So that no step is predicted to take no time.
_MIN_BASE_S = 1e-5


class StepShape(NamedTuple):
    streams: int = 0
    # The tokens that those streams attend to, added up.
    context_tokens: int = 0
    prompt_tokens: int = 0
    attention_pairs: float = 0


def attention_pairs(start: int, num_tokens: int) -> float:
    """Each token of a prompt's chunk attends to all before it."""
    return num_tokens * (start + num_tokens / 2)


class StepTime(NamedTuple):
    """The model's coefficients. All are 0 before the first step."""

    base_s: float = 0
    stream_s: float = 0
    context_token_s: float = 0
    prompt_token_s: float = 0
    attention_pair_s: float = 0

    def of(self, shape: StepShape) -> float:
        prompts_s = self.prompt_token_s * shape.prompt_tokens
        attention_s = self.attention_pair_s * shape.attention_pairs
        return self.streams_s(shape.streams, shape.context_tokens) + prompts_s + attention_s

    def streams_s(self, streams: int, context_tokens: int) -> float:
        """A step with no prompt in it."""
        return self.base_s + self.stream_s * streams + self.context_token_s * context_tokens

    def prompt_s(self, start: int, end: int) -> float:
        """What these tokens of a prompt add to the steps that they are in."""
        return (end - start) * (self.prompt_token_s + self.attention_pair_s * (start + end) / 2)

    def tokens_within(self, seconds: float, start: int) -> float:
        """The inverse of `prompt_s`: how many tokens from `start` add at most so long."""
        if seconds <= 0:
            return 0
        first_s = self.prompt_token_s + self.attention_pair_s * start
        divisor = first_s + math.sqrt(first_s**2 + 2 * self.attention_pair_s * seconds)
        return 2 * seconds / divisor if divisor else math.inf


class StepTimer:
    """Fits a StepTime to an engine's recent steps."""

    def __init__(self) -> None:
        self.model = StepTime()
        # The most prompt tokens that a step has had. The model says little of many more.
        self.most_prompt_tokens = 0
        # Each is a step's seconds, and then its shape.
        self._decode_steps: deque[tuple[float, ...]] = deque(maxlen=_STEPS_KEPT)
        self._prompt_steps: deque[tuple[float, ...]] = deque(maxlen=_STEPS_KEPT)
        self._unfitted_s = 0.0
        self.recent_steps_s: deque[float] = deque([0], maxlen=_RECENT_STEPS)
        self._num_steps = 0
        # Of actual over predicted time, in the steps that were filled to the gap goal.
        self._mean_ratio = 1.0
        self._variance = 0.05**2

    @property
    def deviation(self) -> float:
        """How far full steps stray from their predictions, as a share of those."""
        return math.sqrt(self._variance)

    @property
    def margin(self) -> float:
        """Almost no full step takes longer than its prediction times this."""
        return min(_MAX_MARGIN, self._mean_ratio + _MARGIN_DEVIATIONS * self.deviation)

    @property
    def knows_prompts(self) -> bool:
        """The first few steps with a prompt may have compiled something."""
        return len(self._prompt_steps) >= _MIN_PROMPT_STEPS

    def learn(self, shape: StepShape, seconds: float, was_full: bool) -> None:
        self._num_steps += 1
        self.recent_steps_s.append(seconds)
        is_early = self._num_steps <= _FIRST_STEPS
        is_new_size = shape.prompt_tokens > 1.5 * self.most_prompt_tokens
        self.most_prompt_tokens = max(self.most_prompt_tokens, shape.prompt_tokens)
        predicted_s = self.model.of(shape)
        # As after a first step that compiled something. Steps would stay small until a refit.
        is_far_off = predicted_s > _FAR_OFF * seconds
        is_news = is_early or is_new_size or is_far_off
        if not is_news:
            seconds = min(seconds, 2 * predicted_s)  # One stall should teach little.
            if was_full:
                error = seconds / predicted_s - self._mean_ratio
                self._mean_ratio += _ERROR_WEIGHT * error
                self._variance += _ERROR_WEIGHT * (error**2 - self._variance)
        steps = self._prompt_steps if shape.prompt_tokens else self._decode_steps
        steps.append((seconds, *shape))
        self._unfitted_s += seconds
        if is_news or (self._num_steps % _REFIT_STEPS == 0 and self._unfitted_s >= _REFIT_S):
            self._unfitted_s = 0
            self.model = _fit([*self._decode_steps, *self._prompt_steps])


class KnownSteps(StepTimer):
    """Stands for the timer of an engine that has learned its model already, in a replay."""

    def __init__(self, model: StepTime, deviation: float, most_prompt_tokens: int) -> None:
        super().__init__()
        self.model = model
        self.most_prompt_tokens = most_prompt_tokens
        self._variance = deviation**2

    @property
    def knows_prompts(self) -> bool:
        return True

    def learn(self, shape: StepShape, seconds: float, was_full: bool) -> None:
        self.recent_steps_s.append(seconds)


def _fit(steps: list[tuple[float, ...]]) -> StepTime:
    """The costs that give the least relative error. A cost that comes out negative is 0."""
    table = np.fromiter(itertools.chain.from_iterable(steps), float).reshape(len(steps), -1)
    seconds = table[:, :1]
    # With the right costs, each of these rows adds up to 1.
    rows = np.hstack([np.ones_like(seconds), table[:, 1:]]) / seconds
    norms = np.linalg.norm(rows, axis=0)
    used = np.flatnonzero(norms)
    scaled = rows / np.where(norms, norms, 1)
    products = scaled.T @ scaled
    totals = scaled.sum(axis=0)
    while True:
        solution = np.linalg.lstsq(products[np.ix_(used, used)], totals[used], rcond=1e-9)[0]
        if solution.min() >= 0:
            break
        used = np.delete(used, solution.argmin())
    costs = np.zeros(len(norms))
    costs[used] = solution / norms[used]
    costs[0] = max(costs[0], _MIN_BASE_S)
    return StepTime(*costs.tolist())

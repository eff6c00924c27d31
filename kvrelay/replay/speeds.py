"""What one model's workers have learned of their speed, in the form that a replay needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median_low

import numpy as np

from kvrelay.fleet.role_change import Listed
from kvrelay.replay.engine import Engine, Hardware
from kvrelay.replay.trace import Arrival
from kvrelay.scheduling.goals import LONG_PROMPT_QUANTILE, Goals
from kvrelay.scheduling.step_planner import StepLimits, StepPlanner
from kvrelay.scheduling.step_time import KnownSteps, StepTime

# Fewer steps than this say too little of what a stream costs.
_MIN_DECODE_STEPS = 16
# The speed of a worker of another size or role counts only if no other is known.
_UNLIKE_WEIGHT = 1e-9


@dataclass(frozen=True)
class RoleSpeed:
    """A typical worker of one role."""

    model: StepTime
    hardware: Hardware
    is_timed: bool
    num_ranks: int

    def engine(self, goals: Goals, is_prefill: bool) -> Engine:
        limits = StepLimits(self.hardware.max_step_tokens, is_timed=self.is_timed)
        timer = KnownSteps(self.model, self.hardware.noise, limits.max_tokens)
        return Engine(StepPlanner(goals, limits, timer), self.hardware, is_prefill)


@dataclass(frozen=True)
class Speeds:
    prefill: RoleSpeed
    decode: RoleSpeed
    # As the operator gave them to the workers.
    given: Goals
    min_remote_tokens: int | None = 0
    must_hand_off: bool = False
    # If no pull has been timed, pulls are taken to be instant.
    knows_pulls: bool = True

    @classmethod
    def of(cls, workers: Sequence[Listed], arrivals: Sequence[Arrival]) -> "Speeds | None":
        """From the workers' entries in /fleet. None until they have timed what the load needs."""
        decoders = [worker for worker in workers if worker["role"] == "decode"]
        prefillers = [worker for worker in workers if worker["role"] == "prefill"]
        knows_prompts = any(worker["prompt_tokens_per_s"] for worker in workers)
        knows_streams = sum(w["work"]["steps"] for w in decoders) >= _MIN_DECODE_STEPS
        has_streams = any(arrival.answer_tokens > 1 for arrival in arrivals)
        if not (decoders and knows_prompts) or (has_streams and not knows_streams):
            return None
        pulls_s = [w["speed"]["pull_token_s"] for w in decoders if w["speed"]["pull_token_s"]]
        pull_token_s = mean(pulls_s or [0])
        return cls(
            _typical(prefillers or decoders, workers, pull_token_s),
            _typical(decoders, workers, pull_token_s),
            Goals(*decoders[0]["speed"]["given_goals"]),
            decoders[0]["speed"]["min_remote_tokens"],
            any(worker["needs_prefill_worker"] for worker in decoders),
            bool(pulls_s),
        )

    def goals_for(self, arrivals: Sequence[Arrival], asked: Goals) -> Goals:
        """Each as it is asked for, or as the workers have it, or as they would derive it."""
        given = Goals(*(one or other for one, other in zip(asked, self.given, strict=True)))
        lengths = [arrival.prompt_tokens for arrival in arrivals]
        long_tokens = int(np.quantile(lengths, LONG_PROMPT_QUANTILE))
        return given.completed(self.decode.model, long_tokens, 0)


def paced_workers(workers: Sequence[Listed]) -> dict[str, list[Listed]]:
    """By model, the ready workers that time their own engine. Attached ones do not."""
    by_model: dict[str, list[Listed]] = {}
    for worker in sorted(workers, key=lambda worker: worker["models"][:1]):
        if worker["state"] == "ready" and worker["endpoint"] and worker["speed"]:
            by_model.setdefault(worker["models"][0], []).append(worker)
    return by_model


def _typical(pool: Sequence[Listed], workers: Sequence[Listed], pull_token_s: float) -> RoleSpeed:
    """An engine knows only the cost of what it has done, so each cost is a mean by that work."""
    num_ranks = median_low(worker["tensor_parallel_size"] for worker in pool)
    models = np.array([worker["speed"]["step_time"] for worker in workers])
    alike = [1 if w["tensor_parallel_size"] == num_ranks else _UNLIKE_WEIGHT for w in workers]

    def mean_by(amounts: list[float]) -> StepTime:
        weights = np.multiply(amounts, alike) + np.finfo(float).tiny
        return StepTime(*np.average(models, axis=0, weights=weights).tolist())

    decoding = mean_by(
        [w["work"]["steps"] * (1 if w["role"] == "decode" else _UNLIKE_WEIGHT) for w in workers]
    )
    prompting = mean_by([w["work"]["tokens"] - w["work"]["sequence_steps"] for w in workers])
    model = decoding._replace(
        prompt_token_s=prompting.prompt_token_s, attention_pair_s=prompting.attention_pair_s
    )
    hardware = Hardware(
        model.of,
        median_low(worker["total_blocks"] * worker["block_size"] for worker in pool),
        median_low(worker["speed"]["max_step_tokens"] for worker in pool),
        median_low(worker["max_sequences"] for worker in pool),
        lambda num_tokens: num_tokens * pull_token_s,
        mean(worker["speed"]["deviation"] for worker in pool),
    )
    return RoleSpeed(model, hardware, all(w["speed"]["is_timed"] for w in pool), num_ranks)

"""The latency goals, as the operator gives them or as an engine derives them from its speed."""

from typing import NamedTuple

from kvrelay.scheduling.step_time import StepTime

# A derived gap goal is this many steps with no work, and a first-token goal this many long prompts.
_BARE_STEPS = 4
_LONG_PROMPTS = 4
LONG_PROMPT_QUANTILE = 0.95
# Nobody needs less than these without asking for it.
_MIN_ITL_S = 0.025
_MIN_TTFT_S = 1.0
# By default, a prompt that was set aside goes first once it has waited this many goals.
_OVERDUE_GOALS = 18
# An operator who gave no first-token goal has not asked for long prompts to wait so long.
_OVERDUE_DERIVED_GOALS = 3


class Goals(NamedTuple):
    """Each is 0 if it is not given."""

    ttft_s: float = 0
    # For a request's 99th percentile.
    itl_s: float = 0
    # A prompt that has waited this long goes before all others of its priority.
    overdue_s: float = 0

    def counts_gaps(self, is_streamed: bool) -> bool:
        """Of the given goals. A gap goal that nobody gave holds only for streams."""
        return is_streamed or self.itl_s > 0

    def completed(self, model: StepTime, long_prompt_tokens: int, streams_s: float) -> "Goals":
        """Derives those that are not given. `streams_s` is the running streams' own step time.

        A derived gap goal grows with that, so it never keeps the batch from filling.
        """
        long_prompt_s = model.base_s + model.prompt_s(0, long_prompt_tokens)
        itl_s = self.itl_s or max(_MIN_ITL_S, _BARE_STEPS * model.base_s, 2 * streams_s)
        ttft_s = self.ttft_s or max(_MIN_TTFT_S, _LONG_PROMPTS * max(long_prompt_s, itl_s))
        patience = _OVERDUE_GOALS if self.ttft_s else _OVERDUE_DERIVED_GOALS
        return Goals(ttft_s, itl_s, self.overdue_s or patience * ttft_s)


def gaps_meet_goal(num_gaps: int, num_over_goal: int) -> bool:
    """Whether a request's 99th percentile, by nearest rank, is within the goal."""
    return num_over_goal <= num_gaps // 100

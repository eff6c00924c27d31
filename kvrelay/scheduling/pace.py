"""The message by which an engine tells its front end and the gateways what it has learned."""

from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.step_planner import StepPlanner, Streams
from kvrelay.scheduling.step_time import StepTime
from kvrelay.v1.fleet_pb2 import ROLE_PREFILL, Pace, WorkerStatus


def pace_of(planner: StepPlanner, streams: Streams) -> Pace:
    goals = planner.goals(streams)
    return Pace(
        step_time=planner.timer.model,
        ttft_goal_s=goals.ttft_s,
        itl_goal_s=goals.itl_s,
        overdue_s=goals.overdue_s,
        prefill_tokens_per_s=planner.prompt_rate(Streams(), has_streams=False),
        mixed_tokens_per_s=planner.prompt_rate(streams, has_streams=True),
        longest_step_s=max(planner.timer.recent_steps_s),
        deviation=planner.timer.deviation,
        max_step_tokens=planner.limits.max_tokens,
        is_timed=planner.limits.is_timed,
        given_goals=planner.given,
        quick_prompt_tokens=planner.quick_prompt_tokens(),
    )


def goals_of(pace: Pace) -> Goals:
    return Goals(pace.ttft_goal_s, pace.itl_goal_s, pace.overdue_s)


def model_of(pace: Pace) -> StepTime:
    return StepTime(*pace.step_time)


def tokens_per_s(status: WorkerStatus) -> float:
    """How fast the worker computes prompts in its present role. 0 if that is unknown."""
    pace = status.pace
    return pace.prefill_tokens_per_s if status.role == ROLE_PREFILL else pace.mixed_tokens_per_s

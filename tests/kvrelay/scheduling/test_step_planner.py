"""Learning how long a step takes, and filling one."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.order import QueuedPrompt
from kvrelay.scheduling.placement import first_token_hold_s, prefill_lead_s, second_token_s
from kvrelay.scheduling.step_planner import StepLimits, StepPlan, StepPlanner, Streams
from kvrelay.scheduling.step_time import StepShape, StepTime, attention_pairs

TRUE, GOALS = StepTime(0.01, 1e-4, 1e-7, 1e-4, 1e-8), Goals(2, 0.05)
STREAMS = Streams(10, 10_000, 10)


def trained(goals=GOALS, max_tokens=8192, **limits):
    planner, draw = StepPlanner(goals, StepLimits(max_tokens, **limits)), random.Random(0)
    for _ in range(320):
        streams, chunk = draw.randrange(50), draw.choice([0, draw.randrange(4000)])
        pairs = attention_pairs(draw.randrange(9000), chunk)
        shape = StepShape(streams, streams * draw.randrange(4000), chunk, pairs)
        planner.learn(shape, TRUE.of(shape) * draw.gauss(1, 0.02), StepPlan())
    return planner


def chunk_of(planner, streams=STREAMS, now_s=0, **fields):
    prompt = QueuedPrompt(0, 100_000, **fields)
    return planner.plan([prompt], streams, now_s, now_s).chunks.get(prompt, 0)


def test_costs_are_learned_through_noise_and_one_stall():
    planner = trained()
    planner.learn(StepShape(1, 100), 30, StepPlan())
    for _ in range(31):
        planner.learn(StepShape(1, 100), TRUE.of(StepShape(1, 100)), StepPlan())
    assert planner.timer.model == pytest.approx(TRUE, rel=0.15)


@pytest.mark.parametrize("done_tokens", [0, 50_000])
def test_step_beside_streams_is_nearly_as_long_as_the_gap_goal(done_tokens):
    chunk = chunk_of(trained(), done_tokens=done_tokens)
    seconds = TRUE.of(StepShape(10, 10_000, chunk, attention_pairs(done_tokens, chunk)))
    assert 0.7 * GOALS.itl_s < seconds < GOALS.itl_s


def test_step_with_no_streams_is_long_and_within_vllms_own_limits():
    assert chunk_of(trained(), Streams()) > 10 * chunk_of(trained())
    assert chunk_of(trained(max_tokens=100)) == 90
    assert chunk_of(trained(max_chunk=64)) == 64


def test_engine_that_knows_nothing_yet_begins_gently_beside_streams():
    planner = StepPlanner(GOALS, StepLimits(8192))
    assert (chunk_of(planner), chunk_of(planner, Streams())) == (16, 8192)


def test_step_ends_at_a_graphs_size():
    assert chunk_of(trained(padded_sizes=[8, 128, 512])) == 128 - STREAMS.step_tokens


def test_pipeline_shares_the_gap_among_its_steps_and_lockstep_has_no_limit():
    assert chunk_of(trained(steps_per_token=2)) < chunk_of(trained()) / 2
    assert chunk_of(trained(is_timed=False)) == 8192 - STREAMS.step_tokens


def test_chunk_is_never_less_than_vllm_can_compute():
    assert chunk_of(trained(), min_chunk=2000) == 2000


def test_streams_that_leave_no_time_hold_a_prompt_up_only_until_it_is_overdue():
    planner, crowd = trained(), Streams(500, 500_000, 500)
    assert chunk_of(planner, crowd, now_s=35) == 0
    assert chunk_of(planner, crowd, now_s=36) > 0


def test_only_a_derived_gap_goal_gives_way_when_the_engine_is_swamped():
    derived, given_goal = trained(Goals(ttft_s=2)), trained()
    assert chunk_of(derived, now_s=13) > 10 * chunk_of(derived, now_s=11)
    assert chunk_of(given_goal, now_s=13) == chunk_of(given_goal, now_s=11)


def test_swamped_engine_with_room_for_no_more_prompts_keeps_its_steps_short():
    planner, last = trained(Goals(ttft_s=2)), QueuedPrompt(0, 50_000, has_begun=True)
    early, late = (planner.plan([last], Streams(8, 8000, 8), at_s, at_s) for at_s in (11, 13))
    assert late.chunks == early.chunks


def test_goal_that_no_step_can_meet_stops_no_prompt():
    assert chunk_of(trained(Goals(0.001, 0.001)), Streams()) > 0


def test_derived_goals_follow_the_speed_and_the_prompts_and_never_limit_the_batch():
    planner = trained(Goals())
    for num_tokens in [100] * 90 + [10_000] * 10:
        planner.note_arrival(num_tokens)
    assert planner.goals(Streams()) == pytest.approx((6, 0.04, 18), rel=0.1)
    assert chunk_of(planner, Streams(500, 500_000, 500)) > 100


@pytest.mark.parametrize(
    ("age_s", "pull_s", "hold_s"), [(1, 0.01, 0), (1, 0.1, 0.9), (1.95, 0.1, 0), (3, 0.1, 2)]
)
def test_first_token_is_held_only_to_save_the_gap_and_never_past_its_goal(age_s, pull_s, hold_s):
    wait_s = second_token_s(pull_s, 0.01, is_busy=False)
    assert first_token_hold_s(age_s, wait_s, GOALS) == pytest.approx(hold_s)


def test_prefill_is_due_sooner_only_if_its_token_will_be_held():
    idle_s, busy_s = (second_token_s(0, 0.02, is_busy) for is_busy in (False, True))
    assert prefill_lead_s(idle_s, GOALS) == 0
    assert prefill_lead_s(busy_s, GOALS) == pytest.approx(0.03 + 0.1)
    assert prefill_lead_s(60, GOALS) == 1


def test_engine_with_no_streams_keeps_its_steps_short_while_handoffs_come():
    planner = trained()
    planner.note_handoff(10)
    assert chunk_of(planner, Streams(), now_s=12.1) > 10 * chunk_of(planner, Streams(), now_s=11.9)


SIZES = st.sampled_from([0, 1, 48, 8192])
STEPS = st.tuples(SIZES, SIZES, SIZES, st.sampled_from([1e-5, 0.001, 0.08, 60]))


@settings(deadline=None)
@given(st.lists(STEPS, max_size=8), st.sampled_from([Goals(), GOALS, Goals(1e-9, 1e-9, 1e-9)]))
def test_no_run_of_steps_breaks_the_model_or_stops_an_idle_engine(steps, goals):
    planner = StepPlanner(goals, StepLimits(8192))
    for streams, chunk, start, seconds in [step for step in steps for _ in range(33)]:
        shape = StepShape(streams, streams * start, chunk, attention_pairs(start, chunk))
        planner.learn(shape, seconds, StepPlan(is_full=True))
    assert math.isfinite(planner.prompt_rate(STREAMS, has_streams=True))
    assert planner.timer.model.base_s > 0 or not steps
    assert chunk_of(planner) >= 0 and chunk_of(planner, Streams()) >= 16


@pytest.mark.parametrize(("itl_s", "seconds"), [(0.5, 0.02), (0.03, 0.01), (0.015, 0)])
def test_quick_prompt_takes_less_than_a_handoff_and_fits_in_the_gap_goal(itl_s, seconds):
    num_tokens = trained(Goals(2, itl_s)).quick_prompt_tokens()
    assert TRUE.prompt_s(0, num_tokens) == pytest.approx(seconds, rel=0.1)


def test_engine_that_has_timed_no_prompt_calls_none_quick():
    planner = StepPlanner(GOALS, StepLimits(8192))
    planner.learn(StepShape(1, 100), 0.001, StepPlan())
    assert planner.quick_prompt_tokens() == 0

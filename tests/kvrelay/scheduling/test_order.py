"""The order in which prompts are computed. A token takes a millisecond."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.order import QueuedPrompt, serving_order
from kvrelay.scheduling.step_time import StepTime

GOALS, MODEL = Goals(ttft_s=1, itl_s=0.1, overdue_s=18), StepTime(prompt_token_s=1 / 1024)


def order(*prompts):
    return [prompts.index(p) for p in serving_order(prompts, GOALS, MODEL, 0, 0, 1)]


def test_oldest_goes_first_while_all_can_be_in_time():
    assert order(QueuedPrompt(-0.1, 100), QueuedPrompt(-0.2, 600)) == [1, 0]


def test_longest_is_set_aside_when_some_must_be_late():
    assert order(QueuedPrompt(-0.1, 800), QueuedPrompt(0, 300), QueuedPrompt(0, 300)) == [1, 2, 0]


def test_cached_and_computed_tokens_take_no_time():
    assert order(QueuedPrompt(-0.1, 800, 700), QueuedPrompt(0, 300), QueuedPrompt(0, 300))[0] == 0


def test_late_prompt_gives_way_until_it_is_overdue():
    assert order(QueuedPrompt(-17, 9000), QueuedPrompt(0, 10)) == [1, 0]
    assert order(QueuedPrompt(-18, 9000), QueuedPrompt(0, 10)) == [0, 1]


def test_priority_goes_before_all_else_and_then_an_answer_that_has_begun():
    overdue, urgent = QueuedPrompt(-99, 10, priority=1), QueuedPrompt(0, 9000, priority=-1)
    interrupted = QueuedPrompt(-5, 9000, is_interrupted=True)
    assert order(overdue, QueuedPrompt(0, 10), interrupted, urgent) == [3, 2, 1, 0]


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 900)), max_size=6))
def test_no_other_order_has_more_prompts_in_time(pairs):
    def num_in_time(prompts):
        ends_s = itertools.accumulate(MODEL.prompt_s(0, p.num_tokens) for p in prompts)
        return sum(end_s <= p.arrived_s + 1 for p, end_s in zip(prompts, ends_s, strict=True))

    prompts = [QueuedPrompt(-eighths / 8, num_tokens) for eighths, num_tokens in pairs]
    ordered = [prompts[index] for index in order(*prompts)]
    assert len(set(ordered)) == len(prompts)
    assert num_in_time(ordered) == max(map(num_in_time, itertools.permutations(prompts)))

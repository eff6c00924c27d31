"""How soon the model of a step's time follows an engine that has become slower."""

import pytest

from kvrelay.scheduling.step_time import StepShape, StepTimer


@pytest.mark.parametrize(("step_s", "num_steps"), [(0.02, 32), (0.001, 192)])
def test_model_is_refitted_after_32_steps_but_not_within_a_quarter_second(step_s, num_steps):
    timer, shape = StepTimer(), StepShape(streams=1, context_tokens=100)
    for _ in range(32):
        timer.learn(shape, step_s, was_full=False)
    predictions_s = []
    for _ in range(num_steps):
        timer.learn(shape, 1.4 * step_s, was_full=False)
        predictions_s.append(timer.model.of(shape))

    assert predictions_s[:-1] == pytest.approx([step_s] * (num_steps - 1))
    assert 1.1 * step_s < predictions_s[-1] < 1.4 * step_s

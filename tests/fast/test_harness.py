"""The helpers that other tests lean on can fail."""

import pytest

from tests.support.processes import eventually, eventually_passes


def in_turn(*results):
    """A function that gives each result in turn, and raises those that are errors."""
    left = list(results)

    def function():
        if isinstance(result := left.pop(0), Exception):
            raise result
        return result

    return function


def test_eventually_returns_the_first_true_result():
    assert eventually(in_turn(None, False, AssertionError(), [], "first"), interval_s=0) == "first"


@pytest.mark.parametrize("result", [None, False, 0, {}])
def test_eventually_fails_on_a_result_that_is_never_true(result):
    with pytest.raises(AssertionError, match="still gave"):
        eventually(lambda: result, 0.01, 0)


def test_eventually_passes_retries_assertions_until_its_deadline():
    eventually_passes(in_turn(AssertionError(), None), interval_s=0)
    with pytest.raises(AssertionError, match="busy"):
        eventually_passes(in_turn(AssertionError("busy"), None), timeout_s=-1)


@pytest.mark.parametrize("result", [False, True])
def test_eventually_passes_refuses_a_condition(result):
    with pytest.raises(TypeError, match="wait for it with `eventually`"):
        eventually_passes(lambda: result)

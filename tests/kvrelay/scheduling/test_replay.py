"""The policy in virtual time, and how a run is judged."""

import pytest

from kvrelay.scheduling.capacity import Outcome, highest_load
from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.replay import Arrival, Hardware, Replay
from kvrelay.scheduling.step_time import StepTime

HARDWARE = Hardware(StepTime(0.01, 1e-4, 0, 1e-4).of, 100_000, 8192, 64, lambda _: 0.005)
GOALS = Goals(1, 0.05)


def replay(arrivals, num_prefill=0, num_decode=1):
    return Replay.of_kvrelay(num_prefill, num_decode, HARDWARE, GOALS, GOALS).run(arrivals)


@pytest.mark.parametrize("num_prefill", [0, 1])
def test_lone_request_takes_its_steps_time_and_uses_an_idle_prefill_worker(num_prefill):
    (request,) = replay([Arrival(5, 1000, 10)], num_prefill)
    assert request.ttft_s == pytest.approx(0.11)
    assert (request.met_gap_goal, request.was_handed_off) == (True, bool(num_prefill))


def test_burst_makes_only_its_longest_prompt_late_and_slows_no_stream():
    warm_up = [Arrival(n, 300 * (n + 1), 50) for n in range(9)]
    burst = [Arrival(10, 20_000, 50), *(Arrival(10.01, 400, 50) for _ in range(10))]
    requests = replay(warm_up + burst)[9:]
    assert [request.ttft_s > GOALS.ttft_s for request in requests] == [True] + [False] * 10
    assert all(request.met_gap_goal for request in requests)


def test_every_request_is_served_though_the_caches_are_too_small_for_all():
    requests = replay([Arrival(0.01 * n, 30_000, 200) for n in range(20)], 1, 1)
    assert min(request.ttft_s for request in requests) > 0


@pytest.mark.parametrize(
    ("ttfts_s", "passes"),
    [([0.5] * 90 + [2] * 10, True), ([0.5] * 89 + [2] * 11, False), ([21] + [0.5] * 99, False)],
)
def test_load_passes_if_nine_in_ten_meet_the_goals_and_none_starves(ttfts_s, passes):
    assert Outcome.of(range(100), ttfts_s, [True] * 100, GOALS).passes(GOALS) == passes


def test_search_finds_the_highest_load_that_passes_or_none():
    assert 6.85 < highest_load(lambda load: load <= 7, 1, 100) <= 7
    assert highest_load(lambda load: False, 1, 100) == 0

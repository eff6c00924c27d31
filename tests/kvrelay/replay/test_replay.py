"""The policy in virtual time, and how a run is judged."""

import pytest

from benchmarks.search import highest_load
from kvrelay.replay.cache import PrefixCache
from kvrelay.replay.engine import Engine, Hardware
from kvrelay.replay.fleet import Replay
from kvrelay.replay.outcome import Outcome
from kvrelay.replay.trace import Arrival
from kvrelay.scheduling.step_planner import StepLimits, StepPlanner
from kvrelay.scheduling.step_time import KnownSteps
from tests.support.paced import GOALS, MODEL, steady

HARDWARE = Hardware(MODEL.of, 100_000, 8192, 64, lambda tokens: 0.005 + 1e-6 * tokens)


def replay(arrivals, num_prefill=0, num_decode=1):
    engines = [
        Engine(StepPlanner(GOALS, StepLimits(8192), KnownSteps(MODEL, 0, 8192)), HARDWARE, kind)
        for kind in [True] * num_prefill + [False] * num_decode
    ]
    return Replay(engines, GOALS.itl_s).run(arrivals)


@pytest.mark.parametrize("num_prefill", [0, 1])
def test_lone_request_takes_its_steps_time_and_uses_an_idle_prefill_worker(num_prefill):
    (request,) = replay([Arrival(5, 1000, 10)], num_prefill)
    assert request.ttft_s == pytest.approx(0.11)
    assert (request.met_gap_goal, request.was_handed_off) == (True, bool(num_prefill))


def test_burst_makes_only_its_longest_prompt_late_and_slows_no_stream():
    requests = replay([Arrival(10, 20_000, 50), *(Arrival(10.01, 400, 50) for _ in range(10))])
    assert [request.ttft_s > GOALS.ttft_s for request in requests] == [True] + [False] * 10
    assert all(request.met_gap_goal for request in requests)


def test_every_request_is_served_though_the_caches_are_too_small_for_all():
    requests = replay([Arrival(0.01 * n, 30_000, 200) for n in range(20)], 1, 1)
    assert min(request.ttft_s for request in requests) > 0


def test_handoffs_to_an_engine_that_computes_prompts_too_keep_their_gaps():
    requests = replay(steady(15, answer_tokens=2), 1, 1)
    handed_off = [request for request in requests if request.was_handed_off]
    assert 0.3 < len(handed_off) / len(requests) < 0.8
    assert all(request.met_gap_goal for request in handed_off)


def test_cached_prefix_is_not_computed_again_wherever_it_is():
    first = Arrival(0, 4097, 2, blocks=tuple(range(8)))
    _, second = replay([first, Arrival(9, 5121, 2, blocks=tuple(range(10)))], 0, 4)
    assert second.computed_tokens == 1025


def test_cache_evicts_the_oldest_tail_and_never_a_block_in_use():
    cache = PrefixCache(5)
    cache.hold("ab")
    cache.hold("cde")
    cache.release("cde")
    cache.hold("f")
    assert [cache.num_cached(blocks) for blocks in ("ab", "cde", "f")] == [2, 2, 1]


@pytest.mark.parametrize(
    ("ttfts_s", "passes"),
    [([0.5] * 90 + [2] * 10, True), ([0.5] * 89 + [2] * 11, False), ([21] + [0.5] * 99, False)],
)
def test_load_passes_if_nine_in_ten_meet_the_goals_and_none_starves(ttfts_s, passes):
    assert Outcome.of(range(100), ttfts_s, [True] * 100, GOALS).passes(GOALS) == passes


def test_search_finds_the_highest_load_that_passes_or_none():
    assert 6.85 < highest_load(lambda load: load <= 7, 1, 100) <= 7
    assert highest_load(lambda load: False, 1, 100) == 0

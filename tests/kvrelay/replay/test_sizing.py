"""How many workers a load needs, on engines that compute 10,000 prompt tokens a second."""

import pytest

from kvrelay.fleet.role_change import role_changes
from kvrelay.replay.sizing import Sizing, Split
from kvrelay.replay.speeds import Speeds
from kvrelay.replay.trace import Arrival
from kvrelay.scheduling.goals import Goals
from tests.support.paced import GOALS, MODEL, listed, paced_member, steady

TIGHT_GAP = Goals(1, 0.016)


def sizing(arrivals, names="d", goals=GOALS, **fields):
    workers = listed(*(paced_member(f"{kind}{n}", **fields) for n, kind in enumerate(names)))
    speeds = Speeds.of(workers, arrivals)
    return Sizing(arrivals, speeds, speeds.goals_for(arrivals, goals), Split.of(workers))


@pytest.mark.parametrize("names", ["d", "d" * 12])
def test_it_wants_the_fewest_that_meet_the_goals_however_many_there_are(names):
    found = sizing(steady(19), names)  # The prompts alone, with no step's own cost, fill 1.9.
    assert found.wanted() == Split(0, 3)
    assert found.outcome(Split(0, 2)).share_met < 0.9 < found.outcome(Split(0, 3)).share_met


def test_large_fleet_is_sized_from_a_sample():
    assert 60 <= sizing(steady(500, seconds=20), "d" * 40).in_place.decode <= 85


def test_handoffs_pay_only_under_a_tight_gap_goal():
    assert not sizing(steady(20)).do_handoffs_pay()
    tight = sizing(steady(25), goals=TIGHT_GAP)
    assert tight.do_handoffs_pay()
    assert tight.wanted().prefill >= 2 and tight.wanted().total < tight.in_place.total


def test_backlog_asks_for_workers_though_no_more_prompts_come():
    found = sizing([Arrival(0, 1000, 20)] * 136, "pd")
    assert found.wanted().total >= 13 and found.outcome(found.present).share_met < 0.2


def test_goals_that_no_fleet_can_meet_are_named_and_want_no_endless_fleet():
    found = sizing(steady(1, prompt_tokens=20_000))
    assert not found.are_goals_in_reach
    assert found.wanted().total <= 4


def test_decode_workers_that_need_a_prefill_worker_are_never_told_to_do_without():
    found = sizing(steady(1), "pd", described={"needs_prefill_worker": True})
    assert (found.in_place, found.wanted(), found.better_roles()) == (None, (1, 1), (1, 1))


@pytest.mark.parametrize(("per_s", "changes"), [(25, True), (2, False)])
def test_roles_change_only_for_a_clear_gain_and_then_stay(per_s, changes):
    found = sizing(steady(per_s), "pdddd", TIGHT_GAP)
    better = found.better_roles()
    assert (better.total, better != found.present) == (5, changes)
    names = "p" * better.prefill + "d" * better.decode
    assert sizing(steady(per_s), names, TIGHT_GAP).better_roles() == better


def test_roles_are_given_by_id_and_never_to_a_worker_that_would_refuse():
    workers = listed(*map(paced_member, ["d3", "d2", "d1", "p1"]))
    workers[2]["role_refusal"] = "it is attached"
    assert role_changes(workers, 2) == [("d2", "prefill")]
    assert role_changes(workers, 0) == [("p1", "decode")]


def test_each_cost_is_taken_from_the_workers_that_have_paid_it():
    prefiller = paced_member("p", model=MODEL._replace(stream_s=0))
    decoder = paced_member("d", model=MODEL._replace(prompt_token_s=1))
    decoder.status.work.tokens = decoder.status.work.sequence_steps
    assert Speeds.of(listed(prefiller, decoder), steady(1)).decode.model == pytest.approx(MODEL)


def test_load_of_single_tokens_needs_no_timed_stream():
    workers = listed(paced_member("p"), paced_member("d", steps=0, model=MODEL._replace(base_s=0)))
    assert Speeds.of(workers, steady(1)) is None
    assert Speeds.of(workers, steady(1, answer_tokens=1)).decode.model == pytest.approx(MODEL)

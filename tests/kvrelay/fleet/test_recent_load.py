"""The whole fleet's load, from each worker's log of prompts through its heartbeats."""

import pytest

from kvrelay.fleet.prompt_sizes import PromptSizes, unpack_sizes
from kvrelay.fleet.recent_load import MAX_WINDOW_S, RecentLoad
from kvrelay.replay.trace import Arrival
from kvrelay_worker.frontend.prompt_log import PromptLog
from tests.support.paced import paced_member


class Worker:
    """Its clock is wrong by `skew_s`."""

    def __init__(self, name, skew_s):
        self.member, self._skew_s, self._now_s = paced_member(name), skew_s, 0
        self._log = PromptLog(lambda: self._now_s)

    def running(self, at_s, prompt_tokens, **sizes):
        self._now_s = at_s + self._skew_s
        sizes = {"answer_tokens": 7, "num_choices": 1} | sizes
        return self._log.running(
            PromptSizes(arrived_unix_s=self._now_s, prompt_tokens=prompt_tokens, **sizes)
        )

    def serve(self, at_s, prompt_tokens, **sizes):
        with self.running(at_s, prompt_tokens, **sizes):
            return self

    def beat(self):
        self.member.status.prompts.CopyFrom(self._log.message())
        return self.member


def test_each_prompt_counts_once_and_at_its_time_whatever_the_workers_clocks_say():
    load, one, other = RecentLoad(), Worker("d1", 1e9), Worker("d2", 5e8)
    load.hear([one.serve(1, 100).beat()], 1)
    load.hear([one.beat(), other.serve(2, 200).beat()], 2)
    load.hear([one.serve(3, 300).beat(), other.beat()], 3.5)
    expected = [Arrival(n, 100 * n, 7) for n in (1, 2, 3)]
    assert load.arrivals("m", [one.member, other.member], 0) == expected
    assert load.arrivals("m", [], 1.5) == expected[1:]
    assert load.arrivals("another", [one.member], 0) == []


def test_prompt_that_still_waits_counts_however_old_and_ends_as_others_did():
    load, worker = RecentLoad(), Worker("d", 1e9)
    with worker.running(1, 400, answer_tokens=4000):
        load.hear([worker.serve(500, 100, cached_tokens=50).beat()], 500)
        assert load.arrivals("m", [worker.member], 400)[0] == Arrival(1, 400, 7, 200)


def test_choices_share_their_prompt():
    load = RecentLoad()
    load.hear([Worker("d", 1e9).serve(1, 100, num_choices=3).beat()], 1)
    assert [one.cached_tokens for one in load.arrivals("m", [], 0)] == [0, 100, 100]


@pytest.mark.parametrize(("age_s", "count"), [(MAX_WINDOW_S - 1, 1), (MAX_WINDOW_S + 1, 0)])
def test_load_outlives_its_worker_for_an_hour(age_s, count):
    load = RecentLoad()
    load.hear([Worker("d", 1e9).serve(1, 100).beat()], 1)
    load.forget([], 1 + age_s)
    assert len(load.arrivals("m", [], 0)) == count


def test_heartbeat_stays_small():
    worker = Worker("d", 1e9)
    for _ in range(5000):
        worker.serve(1, 100)
    assert worker.beat().status.ByteSize() < 30_000
    assert len([*unpack_sizes(worker.serve(7, 100).beat().status.prompts.ended)]) == 1

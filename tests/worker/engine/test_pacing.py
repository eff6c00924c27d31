"""The plan takes effect in vLLM's real scheduler. A step takes 10 ms, and 1 ms for each token."""

import itertools

import pytest

from kvrelay.scheduling.goals import Goals
from kvrelay.v1.control_pb2 import KvRequest
from tests.support.schedulers import Engine, tiny_config

GOALS = Goals(ttft_s=0.6, itl_s=0.05)


class Paced:
    def __init__(self, model, goals=GOALS, pool_blocks=1000, warm_up_s=0, **flags):
        flags = {"max_num_batched_tokens": 512, "max_num_seqs": 16} | flags
        self.now_s, self._firsts = 100.0, itertools.count(100)
        self.engine = Engine("a", tiny_config(model, pool_blocks, **flags), lambda: self.now_s, {})
        self.pacer = self.engine.pace(goals, lambda: self.now_s)
        # By request, when each got its first token.
        self.first_s = {}
        self.stall_s = warm_up_s
        for length in 10, 40, 100:
            self.submit(length, max_tokens=3)
            self.run()

    def submit(self, length, max_tokens=1, age_s=0, priority=0, **fields):
        asked = KvRequest(arrived_unix_s=self.now_s - age_s, **fields)
        token_ids = [next(self._firsts), *range(1, length)]
        return self.engine.submit(token_ids, max_tokens, asked, priority)

    def step(self):
        """Returns how long it took."""
        began_s, requests = self.now_s, list(self.engine.scheduler.requests.values())
        self.engine.step(execute=self._execute)
        for request in requests:
            if request.num_output_tokens:
                self.first_s.setdefault(request, self.now_s)
        return self.now_s - began_s

    def run(self):
        for _ in range(5000):
            if not self.engine.scheduler.has_unfinished_requests():
                return
            self.step()
        pytest.fail("a request never ended")

    def _execute(self, num_tokens):
        self.now_s += 0.01 + 0.001 * num_tokens + self.stall_s
        self.stall_s = 0


def test_long_prompt_never_makes_a_step_longer_than_the_streams_gap_goal(random_llama):
    paced = Paced(random_llama)
    paced.submit(4, max_tokens=200)
    paced.step()
    prompt, steps_s = paced.submit(800), []
    while prompt not in paced.first_s:
        steps_s.append(paced.step())
    assert 0.7 * GOALS.itl_s < max(steps_s) <= GOALS.itl_s


@pytest.mark.parametrize(
    ("itl_s", "unstreamed", "is_cut"),
    [(0, [True], False), (0, [True, False], True), (0.05, [True], True)],
)
def test_derived_gap_goal_cuts_steps_only_beside_a_stream(random_llama, itl_s, unstreamed, is_cut):
    paced = Paced(random_llama, Goals(10, itl_s))
    for is_unstreamed in unstreamed:
        paced.submit(4, max_tokens=200, is_unstreamed=is_unstreamed)
    paced.step()
    prompt = paced.submit(150)
    paced.step()
    assert (prompt not in paced.first_s) == is_cut


@pytest.mark.parametrize("warm_up_s", [1, 60])
@pytest.mark.parametrize("num_streams", [0, 1])
def test_slow_first_step_does_not_make_later_steps_small(random_llama, warm_up_s, num_streams):
    paced = Paced(random_llama, warm_up_s=warm_up_s)
    for _ in range(num_streams):
        paced.submit(4, max_tokens=500)
    arrived_s, prompt = paced.now_s, paced.submit(900)
    paced.run()
    assert paced.first_s[prompt] - arrived_s < 1.6


def test_short_prompts_overtake_a_long_one_that_has_begun(random_llama):
    paced = Paced(random_llama)
    long = paced.submit(1000)
    paced.step()
    assert 0 < long.num_computed_tokens < 200
    arrived_s, short = paced.now_s, [paced.submit(60) for _ in range(5)]
    paced.run()
    assert max(paced.first_s[request] for request in short) - arrived_s < GOALS.ttft_s
    assert (long in paced.first_s, long.num_preemptions) == (True, 0)


def test_prompt_that_was_set_aside_is_not_starved(random_llama):
    paced = Paced(random_llama, GOALS._replace(overdue_s=3))
    arrived_s, long = paced.now_s, paced.submit(1000, age_s=1)
    while long not in paced.first_s and paced.now_s < arrived_s + 30:
        while len(paced.engine.scheduler.waiting) < 3:
            paced.submit(100)
        paced.step()
    assert 2 < paced.first_s[long] - arrived_s < 3.5


@pytest.mark.parametrize(("policy", "place"), [("priority", 0), ("fcfs", 5)])
def test_priority_counts_if_vllm_is_told_to_heed_it(random_llama, policy, place):
    paced = Paced(random_llama, Goals(100, 1), scheduling_policy=policy)
    requests = [paced.submit(600, age_s=1, priority=9) for _ in range(5)]
    paced.step()
    requests.append(urgent := paced.submit(500))
    paced.run()
    assert sorted(requests, key=paced.first_s.get).index(urgent) == place


@pytest.mark.parametrize("flags", [{"pool_blocks": 256}, {"max_num_seqs": 1}], ids=str)
def test_begun_prompt_ends_if_those_before_it_need_its_blocks_or_its_seat(random_llama, flags):
    paced = Paced(random_llama, **flags)
    requests = [paced.submit(1000)]
    paced.step()
    requests += [paced.submit(100), paced.submit(100)]
    paced.run()
    assert set(requests) <= paced.first_s.keys()


def test_streams_that_outgrow_the_cache_are_preempted_and_end_whole(random_llama):
    paced = Paced(random_llama, pool_blocks=64)
    requests = [paced.submit(50, max_tokens=120) for _ in range(4)]
    paced.run()
    assert [request.num_output_tokens for request in requests] == [120] * 4
    assert sum(request.num_preemptions for request in requests)


def test_status_has_the_speed_the_queue_and_no_idle_time(random_llama):
    paced = Paced(random_llama)
    busy_s = paced.pacer.status().work.busy_s
    paced.now_s += 60
    paced.submit(900)
    step_s, status = paced.step(), paced.pacer.status()
    assert status.work.busy_s - busy_s == pytest.approx(step_s)
    assert status.queued_tokens == 900
    assert 850 < status.pace.prefill_tokens_per_s < 1000
    paced.run()
    paced.step()
    assert paced.pacer.status().queued_tokens == 0

"""Real engines that order their prompts and size their steps by the latency goals."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from harness.fleet import Fleet
from harness.models import story
from harness.processes import eventually
from tests.doubles import slow_steps
from tests.support.answers import assert_same, joined
from tests.support.metrics import Scrape


@pytest.fixture(scope="module")
def paced(tmp_path_factory, random_llama, _starting_plain_llama):
    """One prompt fills the prefill worker's room for pins, and no step meets the gap goal."""
    folder = tmp_path_factory.mktemp("goals")
    goals = ["--ttft-slo-ms", 60_000, "--itl-slo-ms", 0.5, "--max-pinned-fraction", 0.001]
    flags = ["--scheduling-policy", "priority", *slow_steps.FLAGS]
    with contextlib.closing(Fleet(folder, **{slow_steps.VARIABLE: str(folder / "slow")})) as fleet:
        fleet.slow_file = folder / "slow"
        for name in "prefill", "decode":
            fleet.add_worker(name, random_llama, [*goals, "--min-remote-tokens", 100], flags)
        fleet.wait_for("prefill", "decode")
        yield fleet


def test_cut_chunks_and_held_tokens_change_no_answer_and_the_goals_are_counted(
    paced, plain_llama, salt
):
    prompts = [story(length, skip) for skip, length in enumerate([60, 300, 90, 200, 99, 130])]
    options = {"stream": True, "max_tokens": 12, "cache_salt": salt, "ignore_eos": True}
    before = Scrape(paced.http.get("/metrics").text)
    with paced.counting(pulls=3, short_prompt=3), ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda prompt: paced.complete(prompt, **options), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = plain_llama.complete(prompt, **options)
        assert_same(joined(answer)["choices"], joined(expected)["choices"])

    decode, after = paced.workers()["decode"], Scrape(paced.http.get("/metrics").text)
    assert (decode["ttft_slo_ms"], decode["itl_slo_ms"]) == (60_000, 0.5)
    assert decode["prompt_tokens_per_s"] > 0

    def risen(name, **labels):
        return after.sum(name, **labels) - before.sum(name, **labels)

    judged = risen("kvrelay_goals_judged_total")
    assert risen("kvrelay_goals_met_total", goal="ttft") == judged >= 6
    assert risen("kvrelay_goals_met_total", goal="both") <= judged - 6


def test_urgent_prompt_overtakes_a_batch_that_waits_for_prefill(paced, salt):
    def ask(skip, priority):
        options = {"max_tokens": 2, "ignore_eos": True, "priority": priority, "cache_salt": salt}
        paced.complete(story(200, skip), extra_headers={"X-KVRelay-Handoff": "always"}, **options)

    slowed = slow_steps.slowed(paced.slow_file)
    with paced.counting(pulls=21), ThreadPoolExecutor(21) as pool, slowed:
        batch = [pool.submit(ask, skip, 100) for skip in range(20)]
        eventually(lambda: paced.workers()["prefill"]["running_requests"] >= 12)
        waiting = [future for future in batch if not future.done()]
        urgent = pool.submit(ask, 20, 0)
        assert list(as_completed([*waiting, urgent])).index(urgent) <= 4


def test_fleet_learns_which_prompts_are_not_worth_a_handoff(tmp_path, random_llama, plain_llama):
    """Its gap goal is loose, so only a machine that computes under 2,000 tokens a second fails."""
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        for name in "prefill", "decode":
            fleet.add_worker(name, random_llama, ["--itl-slo-ms", 1000], always_hands_off=False)
        fleet.wait_for("prefill", "decode")
        with fleet.counting(pulls=1):
            fleet.complete(story(40))
        with fleet.counting(pulls=12):
            for skip in range(1, 13):
                prompt = story(38 * skip, skip)
                fleet.complete(prompt, extra_headers={"X-KVRelay-Handoff": "always"})
        eventually(lambda: fleet.workers()["prefill"]["prompt_tokens_per_s"])
        with fleet.counting(short_prompt=1):
            answer = fleet.complete(story(40, 20))
    assert_same(answer["choices"], plain_llama.complete(story(40, 20))["choices"])

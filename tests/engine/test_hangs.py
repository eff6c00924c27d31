"""A hung engine is dead, and a busy one is not. The tests run in order, on one fleet."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.answers import assert_same, joined
from tests.support.fleet import Fleet
from tests.support.models import story
from tests.support.processes import eventually, is_running

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
PEER_TIMEOUT_S, MAX_STEP_S = 3, 12


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, random_llama, _starting_plain_llama):
    folder = tmp_path_factory.mktemp("hangs")
    with contextlib.closing(
        Fleet(folder, KVRELAY_PEER_TIMEOUT_SECONDS=str(PEER_TIMEOUT_S))
    ) as fleet:
        fleet.add_worker("prefill", random_llama)
        # Its one rank has a process of its own.
        flags = ["--distributed-executor-backend", "mp", "--max-logprobs", -1]
        fleet.add_worker("decode-1", random_llama, ["--max-step-seconds", MAX_STEP_S], flags)
        fleet.wait_for("prefill", "decode-1")
        yield fleet


def test_frozen_engine_is_not_hidden_by_prefills_first_tokens(impatient, salt):
    def ask(number):
        time.sleep(number / 2)
        with pytest.raises(openai.APIError):
            impatient.complete(story(20, number), cache_salt=salt, **STREAM)

    with impatient.processes["decode-1"].frozen(only_children=True), ThreadPoolExecutor(8) as pool:
        asked = [pool.submit(ask, number) for number in range(8)]
        eventually(lambda: not impatient.answers("/ready"), 2 * PEER_TIMEOUT_S)
        for answer in asked:
            answer.result(3 * PEER_TIMEOUT_S)
    eventually(lambda: impatient.answers("/ready"))
    with impatient.counting(pulls=1):
        impatient.complete(story(20), cache_salt=salt * 2)


def test_request_that_keeps_the_front_end_busy_is_answered(impatient, salt):
    body = {
        "prompt": [story(500, skip) for skip in range(2)],
        "max_tokens": 1,
        "prompt_logprobs": -1,
    }
    response = impatient.http.post("/v1/completions", json=body | {"cache_salt": salt})
    served = impatient.document()["requests"][0]
    assert (response.status_code, served["decode_workers"]) == (200, ["decode-1"])
    assert served["duration_ms"] > 2000 * PEER_TIMEOUT_S, "it was not busy for long enough"


def test_hung_rank_loses_its_streams_and_its_worker_exits_saying_why(
    impatient, random_llama, plain_llama, salt
):
    hung = impatient.processes["decode-1"]
    eventually(lambda: "decode-1" in impatient.workers(), 30)
    processes = hung.descendants()
    (rank,) = (p for p in processes if "Worker" in p.name())
    rank.suspend()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(impatient.complete, story(40), cache_salt=salt, **STREAM)
        eventually(lambda: impatient.workers()["decode-1"]["running_requests"])
        impatient.add_worker("decode-2", random_llama)
        assert_same(
            joined(answer.result()),
            joined(plain_llama.complete(story(40), cache_salt=salt, **STREAM)),
        )
    assert hung.popen.wait(60) == 1
    assert f"the engine has hung: it ended no step in {MAX_STEP_S} s" in hung.log()
    eventually(lambda: "decode-1" not in impatient.workers())
    eventually(lambda: not any(map(is_running, processes)))


def test_worker_whose_id_is_taken_exits_saying_why(impatient, random_llama):
    first = impatient.processes["decode-2"]
    second = impatient.add_worker("decode-2", random_llama)
    assert first.popen.wait(120) == 1
    assert "kvrelay: error: a newer worker" in first.log()
    assert impatient.workers()["decode-2"]["pid"] == second.popen.pid

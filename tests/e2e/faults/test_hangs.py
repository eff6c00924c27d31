"""A hung engine is dead, and a busy one is not. The tests run in order, on one fleet."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.fleet import Fleet
from harness.models import story
from harness.processes import eventually, is_running
from tests.support.answers import assert_same, joined

pytestmark = pytest.mark.slow

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
PEER_TIMEOUT_S, MAX_STEP_S = 3, 8


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, random_llama, _starting_plain_llama):
    folder = tmp_path_factory.mktemp("hangs")
    with contextlib.closing(
        Fleet(folder, KVRELAY_PEER_TIMEOUT_SECONDS=str(PEER_TIMEOUT_S))
    ) as fleet:
        fleet.add_worker("prefill", random_llama)
        fleet.add_worker("decode-1", random_llama, vllm_flags=["--max-logprobs", -1])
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
        "prompt": story(500),
        "max_tokens": 1,
        "prompt_logprobs": -1,
    }
    response = impatient.http.post("/v1/completions", json=body | {"cache_salt": salt})
    served = impatient.document()["requests"][0]
    assert (response.status_code, served["decode_workers"]) == (200, ["decode-1"])
    assert served["duration_ms"] > 1000 * PEER_TIMEOUT_S, "it was not busy for long enough"


def test_hung_rank_loses_its_streams_and_its_worker_exits_saying_why(
    impatient, random_llama, plain_llama, salt
):
    own_process = ["--distributed-executor-backend", "mp"]
    limit = ["--max-step-seconds", MAX_STEP_S]
    hung = impatient.add_worker("decode-2", random_llama, limit, own_process)
    impatient.wait_for("decode-1", "decode-2")
    processes = hung.descendants()
    hung.rank().suspend()

    def ask(server, skip):
        return joined(server.complete(story(40, skip), cache_salt=salt, max_tokens=50, **STREAM))

    with ThreadPoolExecutor(4) as pool:
        for skip, answer in enumerate(pool.map(ask, [impatient] * 4, range(4))):
            assert_same(answer, ask(plain_llama, skip))
    paths = [request["decode_workers"] for request in impatient.document()["requests"][:4]]
    assert ["decode-2", "decode-1"] in paths
    assert hung.popen.wait(60) == 1
    assert f"the engine has hung: it ended no step in {MAX_STEP_S} s" in hung.log()
    eventually(lambda: "decode-2" not in impatient.workers())
    eventually(lambda: not any(map(is_running, processes)))


def test_worker_whose_id_is_taken_exits_saying_why(impatient, random_llama):
    first = impatient.processes["decode-1"]
    second = impatient.add_worker("decode-1", random_llama)
    assert first.popen.wait(120) == 1
    assert "kvrelay: error: a newer worker" in first.log()
    assert impatient.workers()["decode-1"]["pid"] == second.popen.pid

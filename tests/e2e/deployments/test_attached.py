"""Two stock vLLM servers with NixlConnector, which is what Neuron uses, attached to a fleet."""

import contextlib
import json
import re
import shutil
import sys
import time

import pytest

from harness.fleet import Fleet, PlainServer, flags_for
from harness.models import story
from harness.processes import eventually, free_port, run_forked, run_kvrelay
from tests.support.answers import assert_same, joined, text_of
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the weather like in Paris?"}]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def attached(tmp_path_factory, random_llama, _starting_plain_llama):
    folder = tmp_path_factory.mktemp("attached")
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(contextlib.closing(Fleet(folder)))
        fleet.servers = {}
        for name, role in ("prefill", "kv_producer"), ("decode", "kv_consumer"):
            config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
            server = PlainServer(
                random_llama,
                folder,
                ["--kv-transfer-config", json.dumps(config)],
                VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
                VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port()),
            )
            fleet.servers[name] = stack.enter_context(contextlib.closing(server))
            fleet.attach(name, server.url)
        for server in fleet.servers.values():
            server.wait_until_ready()
        fleet.wait_for("prefill", "decode")
        yield fleet


def metric(server, pattern):
    lines = re.findall(
        rf"^vllm:{pattern}\S* (\S+)$", server.http.get("/metrics").text, re.MULTILINE
    )
    assert lines, f"vLLM has no metric {pattern}"
    return sum(map(float, lines))


@contextlib.contextmanager
def moving(attached, tokens, **counters):
    """kvrelay sees no block move here, so vLLM's own metrics must show it."""
    name = "external_prefix_cache_hits_total"
    before = metric(attached.servers["decode"], name)
    with attached.counting(**counters):
        yield
    eventually(lambda: metric(attached.servers["decode"], name) - before == tokens)
    eventually(lambda: metric(attached.servers["prefill"], "kv_cache_usage_perc") == 0)


@pytest.mark.quick
def test_completion(attached, plain_llama, salt):
    options = {"cache_salt": salt, "min_tokens": 8, "logprobs": 1}
    with moving(attached, 70, pulls=1, pulled_blocks=3):
        answer = attached.complete(story(70), **options)
    assert_same(answer, plain_llama.complete(story(70), **options))


def test_chat_stream(attached, plain_llama, salt):
    options = {"cache_salt": salt, "max_tokens": None, "max_completion_tokens": 12, **STREAM}
    expected = joined(plain_llama.chat(QUESTION, **options))
    with moving(attached, expected["usage"]["prompt_tokens"], pulls=1):
        answer = joined(attached.chat(QUESTION, **options))
    for usage in answer["usage"], expected["usage"]:
        # Under NixlConnector, vLLM leaves pulled tokens out of this count.
        del usage["prompt_tokens_details"]["created_cache_tokens"]
    assert_same(answer, expected)


@pytest.mark.parametrize("options", [{}, STREAM], ids=["whole", "streamed"])
def test_each_prompt_of_a_batch_is_handed_off_on_its_own(attached, plain_llama, salt, options):
    prompts = [story(70), story(5, 1), story(33, 2)]
    with moving(attached, 70 + 5 + 33, pulls=3):
        answer = attached.complete(prompts, cache_salt=salt, **options)
    expected = plain_llama.complete(prompts, cache_salt=salt, **options)
    if options:
        assert len({chunk["id"] for chunk in answer}) == 1
        answer, expected = joined(answer), joined(expected)
    assert_same(answer, expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"n": 2, "temperature": 1.0, "seed": 1}, "several_choices"),
        ({"echo": True, "logprobs": 1}, "prompt_logprobs"),
    ],
)
def test_what_the_exchange_cannot_carry_is_prefilled_locally(
    attached, plain_llama, salt, options, reason
):
    with moving(attached, 0, **{reason: 1}):
        answer = attached.complete(story(20), cache_salt=salt, **options)
    assert_same(answer, plain_llama.complete(story(20), cache_salt=salt, **options))


def test_grpc_and_errors_need_nothing_special(attached, plain_llama, salt):
    with moving(attached, 40, pulls=1):
        answer = attached.grpc.generate(story(40), temperature=0, max_tokens=8, cache_salt=salt)
        body = {"prompt": [story(600)]}
        ours, theirs = (s.http.post("/v1/completions", json=body) for s in (attached, plain_llama))
    assert answer.choices[0].text == plain_llama.complete(story(40))["choices"][0]["text"]
    assert (ours.status_code, ours.json()) == (400, theirs.json())
    assert attached.grpc.models() == ["model"]


def test_worker_leaves_with_its_server_and_requests_go_on(attached, plain_llama, salt):
    attached.servers["prefill"].process.kill()
    eventually(lambda: list(attached.workers()) == ["decode"], 30)
    time.sleep(6)  # Until then the gateway allows that the registry may only have been wiped.
    with attached.counting(no_prefill_worker=1):
        answer = attached.complete(story(40), cache_salt=salt)
    assert_same(answer, plain_llama.complete(story(40), cache_salt=salt))


def test_weights_that_are_newer_than_their_server_are_refused(attached, tmp_path, random_llama):
    replaced = shutil.copytree(random_llama, tmp_path / "model")
    url = attached.servers["decode"].url
    result = run_kvrelay("worker", replaced, "--role", "decode", "--attach", url)
    assert "has changed since the server started" in result.stderr


def test_neuron_example_starts_both_sides_and_prints_each_answer(random_llama, plain_llama):
    prompts = ["Once upon a time", "The river"]
    arguments = [ROOT / "examples/neuron_offline.py", random_llama, "--cpu", "--max-tokens", 8]
    arguments += [*(f"--prompt={prompt}" for prompt in prompts), "--", *flags_for(random_llama)]
    # Its decode worker fails any prompt that is not handed off.
    run = run_forked(sys.executable, *arguments)
    answers = (text_of(plain_llama.complete(prompt, max_tokens=8)) for prompt in prompts)
    expected = [f"{prompt!r} -> {text!r}" for prompt, text in zip(prompts, answers, strict=True)]
    assert run.stdout.splitlines() == expected, run.stderr

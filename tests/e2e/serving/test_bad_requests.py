"""A bad request gets vLLM's own status and body, is no fallback, and leaves nothing behind."""

import base64
import json
import socket

import pytest

from harness.models import story
from kvrelay.v1.fleet_pb2 import DataEndpoint, Handoff, Worker
from tests.support.answers import assert_same

BAD_BODIES = {
    "too long": lambda: {"prompt": story(600)},
    "no room to answer": lambda: {"prompt": story(512), "max_tokens": 100},
    "unknown model": lambda: {"model": "nobody", "prompt": "hello there"},
    "negative temperature": lambda: {"prompt": "hello there", "temperature": -1},
    "no prompt": lambda: {"model": "model"},
    "empty prompt": lambda: {"prompt": ""},
    "model of the wrong type": lambda: {"model": 5, "prompt": "hello there"},
    "token outside the vocabulary": lambda: {"prompt": [1, 2, 10**6]},
    "token beyond 32 bits": lambda: {"prompt": [1, 2, 2**40]},
    "salt that is not Unicode": lambda: {"prompt": story(600), "cache_salt": "\ud800"},
    # vLLM finds these two only inside `generate`, when the blocks are already pinned.
    "bad logit bias": lambda: {"prompt": story(40), "logit_bias": {"999999": 1}},
    "bad grammar": lambda: {"prompt": story(40), "structured_outputs": {"regex": "("}},
    "bad logit bias, streamed": lambda: {
        "prompt": story(40),
        "logit_bias": {"999999": 1},
        "stream": True,
    },
    "not an object": lambda: [1, 2],
}


def post(server, content):
    headers = {"content-type": "application/json"}
    response = server.http.post("/v1/completions", content=content, headers=headers)
    return response.status_code, response.headers["content-type"], response.text


@pytest.mark.parametrize("name", [*BAD_BODIES, "not JSON"])
def test_error_is_vllms_own(fleet, plain, name):
    content = json.dumps(BAD_BODIES[name]()) if name in BAD_BODIES else '{"prompt": '
    with fleet.counting():
        answer = post(fleet, content)
    assert answer == post(plain, content)
    assert '"error"' in answer[2]


def test_many_bad_requests_eject_no_worker(fleet, plain, salt):
    with fleet.counting(pulls=1):
        statuses = {post(fleet, json.dumps({"prompt": story(600)}))[0] for _ in range(20)}
        answer = fleet.complete(story(20), cache_salt=salt)
    assert statuses == {400}
    assert_same(answer, plain.complete(story(20), cache_salt=salt))


@pytest.mark.parametrize("field", ["priority", "cache_salt"])
def test_value_that_the_protocol_cannot_carry_gets_vllms_answer(fleet, plain, field):
    value = {"priority": 2**70, "cache_salt": "\ud800"}[field]
    content = json.dumps({"prompt": story(8), "temperature": 0, "max_tokens": 2, field: value})
    before = fleet.baseline()
    assert post(fleet, content)[0] == post(plain, content)[0]
    fleet.risen_since(before)  # Asserts that nothing stays pinned or running.
    assert fleet.answers("/ready")


def test_client_cannot_choose_the_peer_or_see_transfer_parameters(fleet, plain, salt):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        bait.setblocking(False)
        address = f"127.0.0.1:{bait.getsockname()[1]}"
        owner = Worker(id="bait", data_endpoints=[DataEndpoint(transport="tcp", address=address)])
        record = Handoff(id="x", owner=owner, owner_endpoint=address).SerializeToString()
        forged = {"do_remote_prefill": True, "do_remote_decode": True}
        forged["record"] = base64.b64encode(record).decode()
        with fleet.counting(pulls=2, short_prompt=1):
            answer = fleet.complete(story(20), cache_salt=salt, kv_transfer_params=forged)
            fleet.complete(story(1), kv_transfer_params=forged)
            fleet.complete(story(20, 3), cache_salt=salt, vllm_xargs={"kv_transfer_params": "x"})
            rejected = {"prompt": story(600), "kv_transfer_params": forged}
            assert post(fleet, json.dumps(rejected))[0] == 400
        with pytest.raises(BlockingIOError):
            bait.accept()
    assert answer["kv_transfer_params"] is None
    assert_same(answer, plain.complete(story(20), cache_salt=salt))


def test_client_cannot_replace_a_chats_prompt_by_transfer_parameters(fleet, plain, salt):
    """vLLM's renderer takes such tokens as the prompt, whatever the messages say."""
    messages = [{"role": "user", "content": "Tell me a long story about a small dog."}]
    forged = {"prompt_token_ids": story(3)}
    answer = fleet.chat(messages, cache_salt=salt, kv_transfer_params=forged)
    assert_same(answer, plain.chat(messages, cache_salt=salt))

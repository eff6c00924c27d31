"""A conversation's turns are routed by what reaches the prompt, and stay on one model version."""

import json
import random
import sys

import pytest

from kvrelay.v1 import fleet_pb2 as pb
from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.routing.body import read_model_and_prefix
from kvrelay_gateway.routing.conversations import Conversations
from kvrelay_gateway.routing.load import RequestLoad
from kvrelay_gateway.routing.prefix import Prefix
from tests.gateway.routing.test_routing import fleet_of, member

MARK = {"cache_control": {"type": "ephemeral"}}


def prefix_of(body, **format):
    return read_model_and_prefix(json.dumps(body, **format).encode())[1]


def claude_code(num_turns):
    def text(words, **more):
        return {"type": "text", "text": words, **more}

    roles = ["user", "assistant"] * num_turns
    messages = [{"role": role, "content": f"{n} " * 400} for n, role in enumerate(roles[:-1])]
    messages[-1]["content"] = [text(messages[-1]["content"], **MARK)]
    return {
        "metadata": {"user_id": str(num_turns)},
        "system": [text(f"x-anthropic-billing-header: cch={num_turns};"), text("Help.", **MARK)],
        "tools": [{"name": "ls", "input_schema": {}, **(MARK if num_turns % 2 else {})}],
        "messages": messages,
    }


def test_each_turn_of_claude_code_extends_the_last():
    first, second, third = (prefix_of(claude_code(n), indent=n) for n in (1, 2, 3))
    assert len(first.hashes) == 3
    assert second.hashes[:3] == list(first.hashes)
    assert third.hashes[: len(second.hashes)] == list(second.hashes)
    assert first.conversation == second.conversation == third.conversation


@pytest.mark.parametrize(
    "part",
    [
        lambda value: {"type": "image_url", "image_url": {"url": value}},
        lambda value: {"type": "image", "source": {"data": value}},
        lambda value: {"type": "tool_use", "input": {"path": value}},
        lambda value: {"type": "tool_result", "content": [{"type": "text", "text": value}]},
    ],
)
def test_parts_that_reach_the_prompt_tell_prompts_apart(part):
    bodies = ({"messages": [{"role": "user", "content": [part(c * 300)]}]} for c in "ab")
    one, other = map(prefix_of, bodies)
    assert one.hashes and one.hashes != other.hashes


@pytest.mark.parametrize(
    "messages", [[], [[]], [1], [{}], [{"content": [1]}], None, {}, [{}] * 30000]
)
def test_malformed_messages_are_left_for_vllm_to_judge(messages):
    assert (
        read_model_and_prefix(json.dumps({"model": "m", "messages": messages}).encode())[0] == "m"
    )


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return prefix_of(
        {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}
    )


def completion(*texts):
    return prefix_of({"prompt": "".join(text * 300 for text in texts)})


@pytest.mark.parametrize("turn", [chat, completion])
def test_conversation_keeps_its_version_while_that_lives(turn):
    def chosen(prefix, **options):
        return fleet.choose("m", prefix, **options).decode.worker.id

    fleet = fleet_of(member("d1", running=90))
    RequestLoad(fleet, fleet.choose("m", turn("a"))).prefilled("")
    others = [member("d2", running=50), member("d3", weights="new")]
    fleet.apply(WatchWorkersResponse(members=others))
    assert chosen(turn("z")) == "d3"

    draining = member("d1", state=pb.WORKER_STATE_DRAINING)
    fleet.apply(WatchWorkersResponse(members=[draining]))
    assert chosen(turn("a", "b", "c")) == "d2"
    assert chosen(turn("a", "b", "c"), tried=[fleet.workers["d2"]]) == "d3"


def test_latest_conversations_are_known_by_their_latest_version_in_fixed_memory():
    conversations, draw = Conversations(), random.Random(0)
    keys = [draw.getrandbits(32) for _ in range(3 << 17)]
    blocks = sys.getallocatedblocks()
    for key in keys:
        conversations.note(key ^ 1, "old")
    assert sys.getallocatedblocks() - blocks < 1000
    latest = [key ^ 1 for key in keys[-1 << 17 :]]

    def versions_of(keys):
        return [conversations.version_of(Prefix(conversation=k), ("old", "new")) for k in keys]

    assert versions_of(latest).count("old") >= len(latest) - 2
    for key in latest[:100] * 10:
        conversations.note(key, "new")
    assert versions_of(latest[:200]) == ["new"] * 100 + ["old"] * 100
    assert not conversations.version_of(Prefix(conversation=latest[-1]), ["another"])

"""Long streams of every kind lose their worker, and go on in another batch, in bfloat16."""

import contextlib
import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from tokenizers import Tokenizer

from harness.fleet import Fleet
from harness.models import SMOL, save_thinking_tokenizer
from tests.support.answers import stream_lines
from tests.support.bfloat16 import BFLOAT16

pytestmark = pytest.mark.slow

WORDS = ["sun", "rain", "fog", "snow"]


def kinds(length, blank_ids, end_of_thought_id):
    """Each gives at least `length` tokens."""
    count = length // 2
    items = {"type": "array", "items": {"enum": WORDS}, "minItems": count, "maxItems": count}
    schema = {"type": "object", "properties": {"days": items}, "required": ["days"]}
    schema |= {"additionalProperties": False}
    free = {"max_tokens": length, "ignore_eos": True}
    bound = {"max_tokens": 5 * length}
    function = {"name": "weather", "parameters": schema, "strict": True}
    tools = [{"type": "function", "function": function}]
    # A tool's grammar allows any amount of white space, which a weak model never leaves.
    calling = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    thinking = {"chat_template_kwargs": {"think": True}, "thinking_token_budget": count}
    # Only the budget ends the reasoning. A random model could end it at its first token.
    thinking |= {"logit_bias": {end_of_thought_id: -100}}
    return schema, {
        "greedy": free | {"temperature": 0},
        "sampled": free,
        "seeded": free | {"seed": 7},
        "penalties": free | {"frequency_penalty": 0.5, "presence_penalty": 0.5},
        "two choices": free | {"n": 2},
        "logprobs": free | {"logprobs": True, "top_logprobs": 1},
        "regex": bound | {"structured_outputs": {"regex": f"([0-9],){{{count}}}"}},
        "schema": bound | {"structured_outputs": {"json": schema}, "seed": 8},
        "tool": bound | calling | {"logit_bias": dict.fromkeys(blank_ids, -100)},
        "reasoning": bound
        | thinking
        | {"structured_outputs": {"json": schema}, "min_tokens": count},
    }


def ask(fleet, fields, after, has_begun):
    """Each choice's parts joined, and the usage."""
    body = {"messages": [{"role": "user", "content": "Tell me of the weather."}], "temperature": 1}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    choices, ids = {}, set()
    with fleet.http.stream("POST", "/v1/chat/completions", json=body | fields, timeout=900) as got:
        coming = stream_lines(got)
        lines = list(itertools.islice(coming, after + 1))
        has_begun.set()
        lines += coming
    *events, done = filter(None, lines)
    assert done == "data: [DONE]", done
    for chunk in (json.loads(event[6:]) for event in events):
        assert "error" not in chunk, (fields, chunk)
        ids.add(chunk["id"])
        for part in chunk["choices"]:
            choice = choices.setdefault(
                part["index"], {"content": "", "reasoning": "", "tokens": 0}
            )
            calls = (
                call["function"].get("arguments", "")
                for call in part["delta"].get("tool_calls", ())
            )
            choice["content"] += part["delta"].get("content") or "".join(calls)
            choice["reasoning"] += part["delta"].get("reasoning") or ""
            choice["tokens"] += len(part.get("token_ids") or ())
    assert len(ids) == 1
    return list(choices.values()), chunk["usage"]


@pytest.mark.parametrize(
    ("model", "waves", "num_streams", "length"),
    [
        pytest.param(None, 1, 20, 90, id="a random model"),
        pytest.param(SMOL, 1, 20, 120, id="SmolLM2"),
    ],
)
def test_no_stream_notices(request, tmp_path, random_llama, model, waves, num_streams, length):
    if request.config.getoption("--soak"):
        num_streams, length = 40, 300
    model = model or random_llama
    folder = save_thinking_tokenizer(model, tmp_path / "tokenizer")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    blank_ids = [i for i in range(tokenizer.get_vocab_size()) if tokenizer.decode([i]).isspace()]
    schema, by_kind = kinds(length, blank_ids, tokenizer.token_to_id("</think>"))
    flags = ["--tokenizer", folder]
    flags += [*BFLOAT16, "--max-model-len", 6 * length, "--max-num-seqs", 128]
    flags += ["--kv-cache-memory-bytes", 2 << 30, "--reasoning-parser", "deepseek_r1"]
    flags += ["--structured-outputs-config", '{"backend":"xgrammar","disable_any_whitespace":true}']
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        fleet.add_worker("prefill", model, vllm_flags=flags)
        relay = fleet.add_meddled_decode_worker("decode", model, vllm_flags=flags)
        fleet.wait_for("prefill", "decode")
        before = fleet.baseline()
        for _ in range(waves):
            names = list(itertools.islice(itertools.cycle(by_kind), num_streams))
            begun = [threading.Event() for _ in names]
            with ThreadPoolExecutor(num_streams) as pool:
                # An event takes two lines. The move comes while some streams still reason.
                asked = zip(names, begun, strict=True)
                answers = [pool.submit(ask, fleet, by_kind[n], length // 3, e) for n, e in asked]
                assert all(event.wait(900) for event in begun)
                relay.cut_all()
            for name, answer in zip(names, answers, strict=True):
                choices, usage = answer.result()
                assert usage["completion_tokens"] >= length * len(choices), name
                if name == "regex":
                    assert re.fullmatch(
                        by_kind[name]["structured_outputs"]["regex"], choices[0]["content"]
                    )
                elif name in ("schema", "tool", "reasoning"):
                    jsonschema.validate(json.loads(choices[0]["content"]), schema)
                else:
                    assert [choice["tokens"] for choice in choices] == [length] * len(choices), name
                assert choices[0]["reasoning"] or name != "reasoning"
        risen, total = fleet.risen_since(before), waves * num_streams
    assert (risen.pop("continued"), risen.pop("replayed")) == (total // 5, total * 4 // 5)
    assert set(risen) == {"pulls", "pulled_blocks"}

"""Reading answers, and comparing two servers'."""

import pytest

# These name one response, server or release of vLLM, so they differ between plain servers too.
_PER_RESPONSE = {"id", "created", "system_fingerprint", "weight_versions"}
# Decode computes the prompt's last token in a batch of its own, which moves the last digits.
_TOLERANCE = 2e-3


def comparable(value, approximate=False):
    if isinstance(value, dict):
        return {k: comparable(v, approximate) for k, v in value.items() if k not in _PER_RESPONSE}
    if isinstance(value, list):
        return [comparable(item, approximate) for item in value]
    if isinstance(value, float) and approximate:
        return pytest.approx(value, abs=_TOLERANCE)
    return value


def assert_same(answer, expected):
    assert comparable(answer) == comparable(expected, approximate=True)


def stream_lines(response):
    """httpx's `iter_lines` also splits at U+2028 and its like, which a model may well write."""
    rest = ""
    for text in response.iter_text():
        *lines, rest = (rest + text).split("\n")
        yield from lines
    assert not rest, f"the stream ended within a line: {rest!r}"


def joined(chunks):
    """A stream as one answer, since vLLM cuts it into chunks by timing."""
    choices = {}
    for chunk in chunks:
        for part in chunk["choices"]:
            choice = choices.setdefault(part["index"], {"text": "", "logprobs": [], "calls": ""})
            delta, logprobs = part.get("delta") or {}, part.get("logprobs") or {}
            choice["text"] += part.get("text") or delta.get("content") or ""
            choice["logprobs"] += logprobs.get("token_logprobs") or logprobs.get("content") or []
            for call in delta.get("tool_calls") or ():
                choice["calls"] += "".join(call["function"][k] or "" for k in ("name", "arguments"))
            choice["finish_reason"] = part["finish_reason"]
    return {"choices": choices, "usage": chunks[-1]["usage"]}


def text_of(answer):
    choice = answer["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]

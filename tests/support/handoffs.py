"""Assertions for a fleet and a plain server of the same model."""

import uuid

from harness.models import story
from tests.support.answers import assert_same, joined, text_of


def assert_handed_off(
    fleet, plain, prompt, blocks=None, model="model", also_streamed=True, **options
):
    options = {"max_tokens": 16} | options
    with fleet.counting(pulls=1, **({"pulled_blocks": blocks} if blocks else {})):
        answer = fleet.complete(prompt, model=model, **options)
    expected = plain.complete(prompt, model="model" if model == "other" else model, **options)
    assert_same(answer["choices"], expected["choices"])
    # A stream takes its first token from prefill, where the model allows.
    if also_streamed:
        with fleet.counting(since=fleet.settled, pulls=1):
            chunks = fleet.complete(
                prompt, model=model, stream=True, **options | {"cache_salt": uuid.uuid4().hex}
            )
        assert joined(chunks)["choices"][0]["text"] == text_of(expected)
    return text_of(answer)


def assert_answer_depends_on_pulled_tokens(plain, num_tokens, at):
    prompt = story(num_tokens)
    changed = prompt[:at] + story(8, skip=50) + prompt[at + 8 :]
    assert len({text_of(plain.complete(p, max_tokens=16)) for p in (prompt, changed)}) == 2

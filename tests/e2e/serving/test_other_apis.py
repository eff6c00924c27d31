"""/v1/responses and /v1/messages, through the official clients."""

import anthropic
import openai
import pytest

from tests.support.answers import assert_same


def respond(server, salt, **options):
    question = {
        "input": "Name a river.",
        "max_output_tokens": 16,
        "extra_body": {"cache_salt": salt},
    }
    return server.openai.responses.create(model="model", temperature=0, **question, **options)


def messages(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


def question(salt):
    """The salt starts the prompt, so that no block of it is cached."""
    turns = [{"role": "user", "content": "Name a river."}]
    return {"model": "model", "system": salt, "messages": turns}


def greedy(salt):
    return question(salt) | {"max_tokens": 12, "extra_body": {"temperature": 0}}


def assert_same_response(answer, expected):
    assert answer.output_text == expected.output_text != ""
    assert (answer.status, answer.usage) == (expected.status, expected.usage)


def test_response(fleet, plain, salt):
    with fleet.counting(pulls=1):
        answer = respond(fleet, salt)
    assert_same_response(answer, respond(plain, salt))
    with pytest.raises(openai.NotFoundError):
        respond(fleet, salt, previous_response_id=answer.id)


@pytest.mark.parametrize("moves", [False, True])
def test_streamed_response(fleet, plain, salt, moves):
    with fleet.counting(**{"pulls": 2, "continued": 1} if moves else {"pulls": 1}):
        fleet.relay.cut_after(7 if moves else None)
        events = list(respond(fleet, salt, stream=True))
    *_, expected = respond(plain, salt, stream=True)
    first, last = events[0].response, events[-1].response
    assert_same_response(last, expected.response)
    assert "".join(e.delta for e in events if e.type.endswith("text.delta")) == last.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (last.id, last.created_at) == (first.id, first.created_at)
    assert len({event.item_id for event in events if hasattr(event, "item_id")}) == 1


def test_message(fleet, plain, salt):
    with fleet.counting(pulls=1):
        answer, count = (
            messages(fleet).create(**greedy(salt)),
            messages(fleet).count_tokens(**question(salt)),
        )
    assert_same(answer.model_dump(), messages(plain).create(**greedy(salt)).model_dump())
    assert count.input_tokens == messages(plain).count_tokens(**question(salt)).input_tokens > 0


@pytest.mark.parametrize("moves", [False, True])
def test_streamed_message(fleet, plain, salt, moves):
    def ask(server):
        with messages(server).stream(**greedy(salt)) as stream:
            return stream.get_final_message().model_dump()

    with fleet.counting(**{"pulls": 2, "continued": 1} if moves else {"pulls": 1}):
        fleet.relay.cut_after(4 if moves else None)
        answer = ask(fleet)
    assert_same(answer, ask(plain))

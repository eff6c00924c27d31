"""Through the official client, the fleet says what one plain vLLM server says."""

import json
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from harness.fleet import BLOCK_SIZE
from harness.models import blocks_for, story
from harness.processes import eventually
from tests.support.answers import assert_same, joined, stream_lines, text_of

QUESTION = [{"role": "user", "content": "What is the weather like in Paris?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}
]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def both(fleet, plain, salt):
    """Asks both servers at once, asserts that they agree, and returns the fleet's answer."""

    def ask(prompt, **options):
        is_chat = isinstance(prompt[0], dict)
        options = {"cache_salt": salt} | options
        with ThreadPoolExecutor() as pool:
            answer, expected = pool.map(
                lambda server: (server.chat if is_chat else server.complete)(prompt, **options),
                (fleet, plain),
            )
        if options.get("stream"):
            answer, expected = joined(answer), joined(expected)
        assert_same(answer, expected)
        return answer

    return ask


@pytest.mark.parametrize("num_tokens", [2, 10, 31, 32, 33, 34, 64, 65, 150])
def test_prompt_of_any_length_moves_only_its_own_blocks(fleet, both, num_tokens):
    with fleet.counting(pulls=1, pulled_blocks=blocks_for(num_tokens)):
        answer = both(story(num_tokens), logprobs=2)
    assert answer["usage"]["prompt_tokens"] == num_tokens
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_prompt_of_one_token_has_nothing_to_move(fleet, both):
    with fleet.counting(short_prompt=1):
        both(story(1), logprobs=1)


def test_chat_without_a_salt(fleet, both):
    with fleet.counting(pulls=1):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        answer = both(messages, cache_salt=None, max_tokens=16, logprobs=True, top_logprobs=2)
    assert "Paris" in text_of(answer)
    assert answer["choices"][0]["finish_reason"] == "stop"


def test_only_blocks_that_decode_lacks_are_pulled(fleet, both):
    with fleet.counting(pulls=1, pulled_blocks=3):
        both(story(70))
    with fleet.counting(pulls=1, pulled_blocks=blocks_for(120) - 2):
        answer = both(story(120), logprobs=1)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 2 * BLOCK_SIZE


def test_prompt_that_decode_holds_whole_is_released_with_no_block_moved(fleet, both):
    with fleet.counting(pulls=1, pulled_blocks=1):
        both(story(33))
    with fleet.counting(cached_prompt=1):
        answer = both(story(33), logprobs=1)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 32


def test_tokens_that_only_decode_computed_count_as_cached(fleet, both):
    with fleet.counting(pulls=2):
        first = both(story(20), max_tokens=16, return_token_ids=True)
        answer = both(story(20) + first["choices"][0]["token_ids"] + story(10))
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 32


def test_another_salt_shares_nothing(fleet, both, salt):
    with fleet.counting(pulls=2, pulled_blocks=4):
        both(story(40))
        answer = both(story(40), cache_salt=f"another {salt}")
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_concurrent_requests_that_finish_out_of_order(fleet, both):
    lengths = [(20, 48), (70, 2), (35, 20), (17, 4), (50, 10), (9, 1)]
    blocks = sum(blocks_for(prompt) for prompt, _ in lengths)
    with fleet.counting(pulls=6, pulled_blocks=blocks), ThreadPoolExecutor(6) as pool:
        futures = [
            pool.submit(both, story(prompt, skip=i), max_tokens=limit, ignore_eos=True, logprobs=1)
            for i, (prompt, limit) in enumerate(lengths)
        ]
        order = [futures.index(future) for future in as_completed(futures) if future.result()]
    assert order[0] != 0


def test_seed_gives_the_same_sample(fleet, both):
    with fleet.counting(pulls=2):
        one, other = (both(story(20), temperature=1.0, seed=s, logprobs=1) for s in (1, 2))
    assert text_of(one) != text_of(other)


def test_penalties(fleet, both):
    with fleet.counting(pulls=1):
        both(story(30), frequency_penalty=1.5, presence_penalty=1.0, repetition_penalty=1.3)


def test_stop_string_that_spans_the_first_token(fleet, plain, both):
    tokens = plain.complete(story(20), logprobs=0)["choices"][0]["logprobs"]["tokens"]
    with fleet.counting(pulls=1):
        answer = both(story(20), stop=[tokens[0][-1] + tokens[1]])
    assert text_of(answer) == tokens[0][:-1]
    assert answer["choices"][0]["finish_reason"] == "stop"


def test_prompt_whose_first_token_ends_the_text(fleet, plain, both):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    whole = plain.chat(question, max_tokens=32, return_token_ids=True)
    with fleet.counting(ended_at_first_token=1):
        answer = both(whole["prompt_token_ids"] + whole["choices"][0]["token_ids"][:-1])
    assert (text_of(answer), answer["choices"][0]["finish_reason"]) == ("", "stop")


def test_structured_output(fleet, both):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
    with fleet.counting(pulls=2):
        answer = both(QUESTION, response_format=schema, max_tokens=24)
        digits = both(story(20), structured_outputs={"regex": r"\d{3}-\d{2}"})
    assert json.loads(text_of(answer)) == {"city": "Paris"}
    assert text_of(digits)[3] == "-"


@pytest.mark.parametrize("options", [{}, STREAM], ids=["whole", "streamed"])
def test_prompts_of_unequal_length_in_one_request(fleet, both, options):
    lengths = [70, 5, 33]
    with fleet.counting(pulls=3, pulled_blocks=sum(map(blocks_for, lengths))):
        answer = both([story(n, skip=n) for n in lengths], logprobs=1, **options)
    assert len(answer["choices"]) == 3


def test_lists_of_text_prompts(fleet, both):
    with fleet.counting(pulls=2, short_prompt=1):
        both(["a", "b c"])
        both(["one prompt in a list"])


@pytest.mark.parametrize("options", [{}, STREAM], ids=["whole", "streamed"])
def test_several_choices_move_the_prompt_once(fleet, both, options):
    # Whether a later choice hits the first one's cache depends on timing, on a plain server too.
    with fleet.counting(pulls=1, pulled_blocks=1):
        answer = both(story(15), n=3, temperature=1.0, seed=7, logprobs=1, **options)
    assert len({answer["choices"][index]["text"] for index in range(3)}) == 3


def test_several_choices_of_a_long_prompt(fleet, plain, salt):
    options = {"n": 3, "temperature": 1.0, "seed": 7, "cache_salt": salt}
    with fleet.counting(pulls=1, pulled_blocks=2):
        answer = fleet.complete(story(60), **options)
    assert_same(answer["choices"], plain.complete(story(60), **options)["choices"])


def test_token_limits_apply_to_decode_alone(fleet, both):
    short = [{"role": "user", "content": "What is the capital of Italy?"}]
    with fleet.counting(pulls=3):
        capped = both(QUESTION, max_tokens=None, max_completion_tokens=12)
        floored = both(short, min_tokens=20, max_tokens=22)
        unlimited = both(short, max_tokens=None)
    assert capped["usage"]["completion_tokens"] == 12
    assert floored["usage"]["completion_tokens"] >= 20
    assert unlimited["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("options", [{"echo": True, "logprobs": 1}, {"prompt_logprobs": 1}])
def test_prompt_logprobs_are_computed_locally(fleet, both, options):
    with fleet.counting(prompt_logprobs=1):
        choice = both(story(20), **options)["choices"][0]
    assert len(choice["prompt_logprobs"]) == 20


def test_echo_without_logprobs_is_handed_off(fleet, both):
    with fleet.counting(pulls=1):
        assert text_of(both("The lighthouse keeper", echo=True)).startswith("The lighthouse")


def test_chat_stream(fleet, both):
    with fleet.counting(pulls=1):
        answer = both(QUESTION, logprobs=True, top_logprobs=1, **STREAM)
    assert answer["usage"]["completion_tokens"] == len(answer["choices"][0]["logprobs"]) == 8


def test_chunks_arrive_while_the_engine_still_generates(fleet, salt):
    body = {"prompt": story(20), "max_tokens": 400, "ignore_eos": True, "cache_salt": salt}
    with (
        fleet.counting(pulls=1),
        fleet.http.stream("POST", "/v1/completions", json=body | STREAM) as response,
    ):
        lines = filter(None, stream_lines(response))
        for _ in range(16):
            assert json.loads(next(lines)[6:])["choices"][0]["finish_reason"] is None
        eventually(lambda: fleet.workers()["decode-1"]["running_requests"] == 1)


def test_unicodes_line_breaks_do_not_break_an_event(fleet, salt):
    text = "a\x85b\u2028c\u2029d"
    body = {"messages": QUESTION, "structured_outputs": {"regex": text}, "cache_salt": salt}
    with fleet.counting(pulls=1):
        response = fleet.http.post("/v1/chat/completions", json=body | STREAM)
    *events, _done = filter(None, stream_lines(response))
    assert text_of(joined([json.loads(event[6:]) for event in events])) == text


@pytest.mark.parametrize("options", [{}, STREAM], ids=["whole", "streamed"])
def test_required_tool_call(fleet, both, options):
    with fleet.counting(pulls=1):
        answer = both(QUESTION, tools=TOOLS, tool_choice="required", max_tokens=32, **options)
    choice = answer["choices"][0]
    assert "weather" in str(choice.get("calls") or choice["message"]["tool_calls"])


def test_fields_that_the_gateway_does_not_know_reach_vllm(fleet, both):
    with fleet.counting(pulls=1):
        choice = both(story(20), return_token_ids=True, allowed_token_ids=[100, 200])["choices"][0]
    assert choice["prompt_token_ids"] == story(20)
    assert set(choice["token_ids"]) <= {100, 200}


def test_requests_with_one_client_chosen_id_do_not_collide(fleet, both):
    headers = {"X-Request-Id": "same"}
    with fleet.counting(pulls=2), ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda n: both(story(30, n), extra_headers=headers), (0, 7)))
    assert [answer["id"] for answer in answers] == ["cmpl-same"] * 2


def test_models_are_listed_as_vllm_lists_them(fleet, plain):
    ours, theirs = (server.http.get("/v1/models").json() for server in (fleet, plain))
    assert_same(ours, theirs)
    assert [model.id for model in fleet.openai.models.list()] == ["model"]

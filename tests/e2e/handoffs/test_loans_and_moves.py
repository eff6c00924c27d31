"""Loans, moves and changes of role, on one fleet of real engines."""

import contextlib
import functools
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.fleet import BLOCK_SIZE
from harness.models import story
from harness.processes import KVRELAY, Process, eventually, run_kvrelay
from tests.support.answers import assert_same, joined, stream_lines, text_of
from tests.support.moving import MovingFleet

LONG = {"max_tokens": 150, "ignore_eos": True}
STREAM = LONG | {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, random_llama, _starting_plain_llama):
    with contextlib.closing(MovingFleet(tmp_path_factory.mktemp("moving"), random_llama)) as fleet:
        yield fleet.wait_until_ready()


def turn_one(fleet, salt):
    """Returns the next turn's prompt: 249 tokens that decode has, and 21 more."""
    answer = fleet.complete(story(100), **LONG, cache_salt=salt, return_token_ids=True)
    return [*story(100), *answer["choices"][0]["token_ids"], *story(20, 7)]


def test_next_turn_borrows_the_last_answer_and_computes_only_what_is_new(fleet, plain_llama, salt):
    computed, borrowed = fleet.computed_tokens(), fleet.total("borrowed_blocks")
    prompt = turn_one(fleet, salt)
    with fleet.counting(pulls=1):
        answer = fleet.complete(prompt, cache_salt=salt, logprobs=1)
    assert_same(answer["choices"], plain_llama.complete(prompt, logprobs=1)["choices"])
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 7 * BLOCK_SIZE
    eventually(lambda: fleet.total("borrowed_blocks") - borrowed == 7 - 3)
    # Decode computes the prompt's last token again, and all of the answer but its last.
    first_turn, second_turn = 100 + 150, len(prompt) - 7 * BLOCK_SIZE + 8
    assert fleet.computed_tokens() - computed == first_turn + second_turn
    assert not fleet.failed_loans()


def test_claude_codes_turns_compute_no_more_than_on_one_server(fleet, plain_llama, salt):
    def computed(server):
        counts, messages = [], []
        for turn in range(4):
            header = f"x-anthropic-billing-header: cch={uuid.uuid4().hex[:5]};"
            system = [{"type": "text", "text": text} for text in (header, salt)]
            text = f"{turn}: " + "the following statement is an expression. " * 8
            marked = {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
            body = {"model": "model", "max_tokens": 2, "system": system}
            body["messages"] = [*messages, {"role": "user", "content": [marked]}]
            usage = server.http.post("/v1/messages", json=body).raise_for_status().json()["usage"]
            counts.append(usage["input_tokens"] + usage["cache_creation_input_tokens"])
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": "ok"}]
        return counts

    before = fleet.computed_tokens()
    with fleet.counting(pulls=4):
        computed(fleet)
    # Decode computes each prompt's last token again, and each answer's first.
    assert fleet.computed_tokens() - before <= sum(computed(plain_llama)) + 2 * 4
    assert len({row["decode_workers"][-1] for row in fleet.document()["requests"][:4]}) == 1


def test_loan_is_a_pin_that_the_fleet_shows_and_no_other_salt_gets_it(fleet, salt):
    with fleet.counting(no_prefill_worker=1):
        fleet.ask_worker("decode-2", story(100), cache_salt=salt)
        with fleet.loan("decode-2", story(200), cache_salt=salt + "2") as handoff:
            assert not handoff.id
        with fleet.loan("decode-2", story(200), cache_salt=salt):
            (pin,) = eventually(lambda: fleet.document()["handoffs"])
            assert (pin["owner"], pin["is_loan"], pin["tokens"]) == ("decode-2", True, 96)
            eventually(lambda: fleet.workers()["decode-2"]["pinned_blocks"] == 3)


@pytest.mark.parametrize(
    ("fault", "reason"), [("damage", "checksum_mismatch"), ("cut", "pull_failed")]
)
def test_failed_loan_is_counted_and_the_prompt_is_computed(fleet, plain_llama, salt, fault, reason):
    with fleet.only_decoder("decode-1"):
        prompt, before = turn_one(fleet, salt), fleet.failed_loans()
        with fleet.counting(pulls=1), fleet.meddler.fault(fault):
            answer = fleet.complete(prompt, cache_salt=salt, logprobs=1)
    assert_same(answer["choices"], plain_llama.complete(prompt, logprobs=1)["choices"])
    eventually(lambda: fleet.failed_loans() - before == {reason: 1})


def test_decode_worker_that_prefills_for_itself_borrows_too(fleet, plain_llama, salt):
    borrowed = fleet.total("borrowed_blocks")
    with fleet.counting(no_prefill_worker=2):
        fleet.ask_worker("decode-1", story(100), cache_salt=salt)
        answer = fleet.ask_worker("decode-2", story(200), "decode-1", cache_salt=salt)
    assert text_of(answer) == text_of(plain_llama.complete(story(200)))
    assert fleet.total("borrowed_blocks") - borrowed == 3


def test_worker_keeps_its_cache_when_its_role_changes(fleet, salt):
    fleet.ask_worker("decode-2", story(100), cache_salt=salt)
    with fleet.only_decoder("decode-1"), fleet.loan("decode-2", story(99), cache_salt=salt) as loan:
        assert (fleet.workers()["decode-2"]["role"], loan.num_tokens) == ("prefill", 96)


def test_stream_moves_with_its_kv_and_nothing_is_computed_twice(fleet, plain_llama, salt):
    ask = functools.partial(fleet.complete, story(200), **STREAM, cache_salt=salt)
    computed, borrowed = fleet.computed_tokens(), fleet.total("borrowed_blocks")
    before = fleet.baseline()
    # By then it has a block that no prefill worker has, so there is one to copy ahead.
    (chunks,) = fleet.moved(ask, after_steps=BLOCK_SIZE)
    risen = fleet.risen_since(before, {"moved": 1})
    assert_same(joined(chunks), joined(plain_llama.complete(story(200), **STREAM, cache_salt=salt)))
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    assert risen.keys() <= {"moved", "pulls", "pulled_blocks", "cached_prompt"}
    # One token more than on one engine: that of the request that copied ahead.
    assert fleet.computed_tokens() - computed == 200 + 149 + 1
    assert fleet.requests_left == 0
    assert fleet.total("borrowed_blocks") > borrowed
    assert risen["pulled_blocks"] <= 7 + 2  # The prompt's, and those made since the copy.


@pytest.mark.slow
def test_every_kind_of_request_that_can_continue_moves(fleet, plain_llama, salt):
    text = plain_llama.complete(story(40), **LONG)["choices"][0]["text"]
    late_stop = {"stop": [next(w for w in reversed(text.split()) if text.count(w) == 1)]}
    chat = [{"role": "user", "content": "Tell me a story."}]
    kinds = [
        ("complete", story(40), LONG),
        ("complete", story(40), LONG | late_stop),
        ("complete", story(40), STREAM | late_stop),
        ("complete", story(41), LONG | {"echo": True, "repetition_penalty": 1.2}),
        ("complete", story(42), STREAM | {"min_tokens": 140}),
        ("complete", [story(43), story(70, 3)], LONG),
        ("complete", [story(44), story(70, 4)], STREAM),
        ("chat", chat, LONG),
        ("chat", chat, STREAM),
    ]

    def asks(server):
        return [
            functools.partial(getattr(server, api), prompt, **options, cache_salt=f"{salt}{n}")
            for n, (api, prompt, options) in enumerate(kinds)
        ]

    before = fleet.baseline()
    answers = fleet.moved(*asks(fleet))
    risen = fleet.risen_since(before, {"moved": len(kinds) + 2})
    assert risen.keys() <= {"moved", "pulls", "pulled_blocks", "cached_prompt"}
    for answer, ask in zip(answers, asks(plain_llama), strict=True):
        whole = joined if isinstance(answer, list) else dict
        assert_same(whole(answer), whole(ask()))


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
@pytest.mark.slow
def test_streams_of_named_events_move(fleet, plain_llama, path):
    body = {"model": "model", "stream": True, "temperature": 0}
    if path == "/v1/messages":
        body |= {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": 150}
    else:
        body |= {"input": "Go on.", "max_output_tokens": 150}

    def deltas(server):
        events = [
            json.loads(e[6:])
            for e in stream_lines(server.http.post(path, json=body))
            if e.startswith("data: {")
        ]
        parts = [event["delta"] for event in events if event["type"].endswith("delta")]
        return "".join(p if isinstance(p, str) else p.get("text", "") for p in parts), events[-1][
            "type"
        ]

    before = fleet.baseline()
    assert fleet.moved(lambda: deltas(fleet)) == [deltas(plain_llama)]
    assert fleet.risen_since(before, {"moved": 1})["moved"] == 1


def test_request_that_cannot_continue_ends_where_it_is(fleet, plain_llama, salt):
    options = STREAM | {"seed": 7, "temperature": 1, "cache_salt": salt}
    with fleet.counting(pulls=1):
        (chunks,) = fleet.moved(lambda: fleet.complete(story(40), **options))
    assert fleet.requests_left == 1
    assert_same(joined(chunks), joined(plain_llama.complete(story(40), **options)))


@pytest.mark.slow
def test_move_whose_copy_ahead_fails_pulls_it_all_at_the_end(fleet, plain_llama, salt):
    before, failed = fleet.baseline(), fleet.failed_loans()
    ask = functools.partial(fleet.complete, story(200), **STREAM, cache_salt=salt)
    (chunks,) = fleet.moved(ask, fault="damage", after_steps=BLOCK_SIZE)
    assert_same(joined(chunks), joined(plain_llama.complete(story(200), **STREAM, cache_salt=salt)))
    assert fleet.risen_since(before, {"moved": 1}).keys() == {"moved", "pulls", "pulled_blocks"}
    assert fleet.failed_loans() - failed == {"checksum_mismatch": 1}


def test_role_command_refuses_to_take_the_last_decode_worker(fleet):
    def role(*arguments):
        return run_kvrelay("role", *arguments, "--gateway", fleet.url)

    assert role("decode-1", "prefill").stdout == "decode-1 is a prefill worker.\n"
    refused = role("decode-2", "prefill")
    assert "that would leave model without a decode worker" in refused.stderr
    assert refused.returncode == 1
    assert role("decode-1", "decode").returncode == 0
    assert [w["role"] for w in fleet.workers().values()] == ["decode", "decode", "prefill"]


@pytest.mark.slow
def test_two_balancers_give_a_busy_prefill_pool_one_more_worker(fleet, tmp_path):
    command, done = ["balance", "--gateway", fleet.url, "--window-seconds", 3], threading.Event()

    def load():
        while not done.is_set():
            fleet.complete(story(400), max_tokens=1, stream=True, cache_salt=uuid.uuid4().hex)

    with ThreadPoolExecutor(4) as pool, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        clients = [pool.submit(load) for _ in range(4)]
        eventually(lambda: len(fleet.http.get("/trace").text.splitlines()) > 100, 30)
        (answer,) = json.loads(run_kvrelay(*command, "--json").stdout)
        assert answer["load"]["mean_prompt_tokens"] > 300
        # If that load came at once, one prefill worker would serve a quarter of it in time.
        work_s = (
            400 * answer["load"]["requests"] / fleet.workers()["prefill"]["prompt_tokens_per_s"]
        )
        command += ["--speed-up", 1000, "--ttft-slo-ms", 1000 * work_s / 4]
        copies = [Process([*KVRELAY, *command, "--apply"], tmp_path / name) for name in "ab"]
        for copy in copies:
            stack.callback(copy.close)
        eventually(lambda: any("decode-1 is now a prefill worker" in c.log() for c in copies), 30)
        steps = fleet.work("steps")["decode-1"]
        eventually(lambda: fleet.work("steps")["decode-1"] > steps + 50, 30)
        assert [w["role"] for w in fleet.workers().values()] == ["prefill", "decode", "prefill"]
    assert [client.result() for client in clients] == [None] * 4
    fleet.set_role("decode-1", "decode")


# The last two tests each take a worker away.


@pytest.mark.slow
def test_next_turn_borrows_even_if_the_first_turns_prefill_worker_is_gone(fleet, plain_llama, salt):
    prompt = turn_one(fleet, salt)
    (decoder,) = fleet.document()["requests"][0]["decode_workers"]
    assert run_kvrelay("drain", "prefill", "--gateway", fleet.url).returncode == 0
    with fleet.only_decoder(decoder), fleet.counting(pulls=1):
        borrowed = fleet.total("borrowed_blocks")
        answer = fleet.complete(prompt, cache_salt=salt, logprobs=1)
    assert_same(answer["choices"], plain_llama.complete(prompt, logprobs=1)["choices"])
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 7 * BLOCK_SIZE
    eventually(lambda: fleet.total("borrowed_blocks") - borrowed == 7)


@pytest.mark.slow
def test_drain_ends_while_its_streams_still_run(fleet, plain_llama, salt):
    options = STREAM | {"max_tokens": 400, "cache_salt": salt}

    def drain():
        assert run_kvrelay("drain", "decode-1", "--gateway", fleet.url).returncode == 0
        assert fleet.workers()["decode-2"]["running_requests"] == 2

    asks = [functools.partial(fleet.complete, story(60, n), **options) for n in range(2)]
    before = fleet.baseline()
    for n, chunks in enumerate(fleet.moved(*asks, how=drain)):
        assert_same(joined(chunks), joined(plain_llama.complete(story(60, n), **options)))
    assert fleet.risen_since(before, {"moved": 2})["moved"] == 2

"""Two engines with tiny pools hand off to each other, on vLLM's real block accounting."""

import itertools
from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from vllm.v1.engine import FinishReason

from kvrelay.scheduling.goals import Goals
from kvrelay.v1.control_pb2 import KvRequest, PinRequest
from kvrelay_worker.engine import pull_ahead
from kvrelay_worker.engine.room import Room
from kvrelay_worker.handoff.claimant import State
from kvrelay_worker.transfer_params import new_handoff_id, pull_request, read_handoff
from kvrelay_worker.vllm_patches.scheduler import extend_prompt
from tests.support.schedulers import BLOCK_SIZE, LEASE_S, POOL_BLOCKS, TOKEN, Engine, tiny_config
from tests.worker.handoff.test_handoff_machine import run

POOL_TOKENS = POOL_BLOCKS * BLOCK_SIZE
# Whole blocks that fill the pool between them, and their neighbours.
LENGTHS = st.sampled_from([7, 8, 9, 12, 15, 16, 17, 20, 24, 28])
SEEN = Counter()


@pytest.fixture(scope="module")
def config(random_llama):
    return tiny_config(random_llama)


class Pair:
    """Engines "a" and "b", with each prompt's course through them as their front ends lead it."""

    def __init__(self, config, **options):
        self.now, self.engines, self.courses = 0, {}, []
        for name in "ab":
            self.engines[name] = Engine(name, config, lambda: self.now, self.engines, **options)
        self._firsts = itertools.count(100)

    def prompt(self, length, first=None):
        return [first or next(self._firsts), *range(1, length)]

    def hand_off(self, source, destination, token_ids, max_tokens=2, is_ahead=False):
        engines = self.engines[source], self.engines[destination]
        self.courses.append(self._handoff(*engines, token_ids, max_tokens, is_ahead))
        self._advance()

    def compute(self, name, token_ids, max_tokens):
        self.courses.append(self._answer(self.engines[name], token_ids, max_tokens))
        self._advance()

    def lend(self, name, token_ids):
        """Nobody pulls it, and it is renewed for as long as it may be."""
        pin = PinRequest(handoff_id=new_handoff_id(), min_cached_tokens=1)
        self.engines[name].submit(token_ids, 1, KvRequest(loan=pin))
        return pin.handoff_id

    def step(self, names="ab", seconds=0.1, **options):
        self.now += seconds
        for engine in map(self.engines.get, names):
            engine.renew_pins()
            engine.owner.expire()
            engine.step(**options)
        self._advance()

    def run_to_the_end(self, limit_s):
        deadline = self.now + limit_s
        while self.courses:
            assert self.now < deadline, "a request never ended"
            self.step(seconds=0.25)

    def starvations(self):
        return sum(engine.starvation.count for engine in self.engines.values())

    def _advance(self):
        self.courses = [course for course in self.courses if next(course, "ended") != "ended"]

    def _answer(self, engine, token_ids, max_tokens):
        request = engine.submit(token_ids, max_tokens)
        while request.request_id not in engine.ended:
            yield

    def _handoff(self, source, destination, token_ids, max_tokens, is_ahead):
        pin = PinRequest(handoff_id=new_handoff_id(), is_pulled_ahead=is_ahead)
        prefill = source.submit(token_ids, 1, KvRequest(prefill=pin))
        while not (pin.handoff_id in source.announced or prefill.request_id in source.ended):
            yield
        if record := source.announced.get(pin.handoff_id):
            transfer = KvRequest(pull=pull_request(record))
            transfer.pull.takes_token = True
        else:
            pinned = read_handoff(source.ended[prefill.request_id].kv_transfer_params)
            transfer = pinned and KvRequest(pull=pull_request(pinned))
        request = destination.submit(token_ids, max_tokens, transfer)
        while transfer and pin.handoff_id not in destination.outcomes:
            yield
        source.owner.cancel(pin.handoff_id)
        pull = destination.outcomes.get(pin.handoff_id)
        SEEN[pull and pull.state, bool(record)] += 1
        if pull and (pull.failure or pull.is_void):
            destination.abort(request)
            yield from self._answer(destination, token_ids, max_tokens)
            return
        while request.request_id not in destination.ended:
            yield
        assert list(request.prompt_token_ids) == token_ids + [TOKEN] * bool(record)
        assert destination.ended[request.request_id].finish_reason is FinishReason.LENGTH


def machine(config, directions):
    class Requests(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.pair = Pair(config)

        @initialize(goals=st.sampled_from([None, Goals(), Goals(0.3, 0.01), Goals(0.01, 1)]))
        def pace(self, goals):
            for engine in self.pair.engines.values() if goals is not None else ():
                engine.pace(goals, lambda: self.pair.now)

        @rule(way=st.sampled_from(directions), length=LENGTHS, is_ahead=st.booleans())
        def hand_off(self, way, length, is_ahead):
            self.pair.hand_off(*way, self.pair.prompt(length), is_ahead=is_ahead)

        @rule(way=st.sampled_from(directions), length=LENGTHS, is_shared=st.booleans())
        def stream(self, way, length, is_shared):
            """It grows until it is preempted, or fills the pool."""
            token_ids = self.pair.prompt(length, first=is_shared)
            self.pair.hand_off(*way, token_ids, POOL_TOKENS - length - 1, is_ahead=True)

        @rule(name=st.sampled_from("ab"), length=LENGTHS)
        def lend(self, name, length):
            self.pair.lend(name, self.pair.prompt(length, first=1))

        @rule(names=st.sampled_from(["a", "b", "ab", "aaab"]), moves_bytes=st.booleans())
        def step(self, names, moves_bytes):
            self.pair.step(names, moves_bytes=moves_bytes)

        def teardown(self):
            pair = self.pair
            # Each lease of patience ends at least one request's wait.
            pair.run_to_the_end(limit_s=60 + (LEASE_S + 1) * len(pair.courses))
            SEEN["starvations"] += pair.starvations()
            for _ in range(3):
                pair.step(seconds=LEASE_S)
            assert [engine.free_blocks for engine in pair.engines.values()] == [POOL_BLOCKS] * 2

    return Requests


@pytest.mark.parametrize("max_examples", [60, pytest.param(400, marks=pytest.mark.slow)])
def test_from_prefill_to_decode_no_engine_ever_starves(config, max_examples):
    SEEN.clear()
    run(machine(config, ["ab"]), max_examples)
    assert SEEN[State.PULLED, True] and SEEN[State.PULLED, False]
    assert not SEEN["starvations"]


@pytest.mark.parametrize("max_examples", [60, pytest.param(400, marks=pytest.mark.slow)])
def test_every_request_ends_even_if_each_engine_waits_for_the_others_blocks(config, max_examples):
    SEEN.clear()
    run(machine(config, ["ab", "ba"]), max_examples)
    assert SEEN["starvations"]


def test_machine_finds_a_deadlock_when_no_blocks_are_taken_back(config, monkeypatch):
    monkeypatch.setattr(Room, "_take_back", lambda room: None)
    monkeypatch.setattr("kvrelay_worker.handoff.owner._MAX_PIN_S", 1e9)
    with pytest.raises(AssertionError, match="a request never ended"):
        run(machine(config, ["ab", "ba"]), 60)


def two_prompts_that_fill_the_pool(config):
    pair = Pair(config)
    for _ in range(2):
        pair.hand_off("a", "b", pair.prompt(POOL_TOKENS // 2), is_ahead=True)
    for _ in range(8):
        pair.step(moves_bytes=False)
    pair.run_to_the_end(limit_s=LEASE_S + 10)
    return pair


def test_block_for_prefills_token_is_set_aside_with_the_prompts(config):
    pair = two_prompts_that_fill_the_pool(config)
    assert (pair.starvations(), pair.engines["b"].claimant.counters().pulls) == (0, 2)


def test_requests_that_have_pulled_and_cannot_run_give_their_blocks_back(
    config, monkeypatch, caplog
):
    """Here their prompts grow after vLLM has counted their blocks."""
    monkeypatch.setattr(pull_ahead, "extend_prompt", lambda r: lambda t: extend_prompt(r)(t))
    assert two_prompts_that_fill_the_pool(config).starvations() == 1
    assert "no request can get KV blocks, so 2 give theirs back" in caplog.text


def test_two_loans_of_one_prefix_give_way_to_a_request(config):
    pair = Pair(config)
    pair.compute("a", token_ids := pair.prompt(21), 1)
    pair.run_to_the_end(limit_s=5)
    for _ in range(2):
        pair.lend("a", token_ids)
    assert pair.engines["a"].free_blocks == 3
    pair.compute("a", pair.prompt(20), 1)
    pair.run_to_the_end(limit_s=5)


def test_engine_that_must_not_prefill_computes_one_token_of_a_prompt_or_fails_it(config):
    pair = Pair(config)
    decode = pair.engines["b"] = Engine("b", config, lambda: pair.now, pair.engines, False)
    plain = decode.submit(pair.prompt(9), 2)
    wants_all = decode.submit(pair.prompt(9), 2)
    wants_all.skip_reading_prefix_cache = True
    for is_ahead in False, True:
        pair.hand_off("a", "b", pair.prompt(12), is_ahead=is_ahead)
    computed = []
    for _ in range(30):
        pair.step("a")
        computed += decode.step().values()
    assert (pair.courses, set(computed), decode.free_blocks) == ([], {1}, POOL_BLOCKS)
    for request in plain, wants_all:
        assert decode.ended[request.request_id].finish_reason is FinishReason.ERROR


def test_ended_pin_needs_no_step_until_a_request_wants_its_blocks(config):
    pair = Pair(config)
    engine = pair.engines["a"]
    only_waits = engine.scheduler.connector._hooks.only_waits
    pin = PinRequest(handoff_id=new_handoff_id())
    engine.submit(pair.prompt(7), 1, KvRequest(prefill=pin))
    pair.step("aa")
    engine.owner.pulled(pin.handoff_id)
    assert engine.free_blocks < POOL_BLOCKS
    assert only_waits(num_waiting=0)

    pair.compute("a", pair.prompt(POOL_TOKENS - 1), 1)
    assert not only_waits(num_waiting=1)
    pair.run_to_the_end(limit_s=2)
    assert not pair.starvations()

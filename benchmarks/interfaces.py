"""Attached workers and the offline pair, each against one engine, on a small and a large input.

The model is so small that the time is mostly that of the interface.
"""

import contextlib
import functools
import itertools
import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from benchmarks import stacks
from benchmarks.load import cold_prompt, quietly, send
from benchmarks.measure import Result, Row
from benchmarks.offline_llm import OfflineLlm
from harness.fleet import Fleet, PlainServer
from harness.models import save_random_llama
from harness.processes import eventually_passes, free_port
from kvrelay.cli.source import FleetSource
from kvrelay.net.addresses import LOOPBACK, Address


@dataclass(frozen=True)
class _Input:
    name: str
    num_prompts: int
    prompt_tokens: int
    answer_tokens: int
    # In each round.
    repeats: int


_INPUTS = _Input("1 prompt of 40", 1, 40, 4, 9), _Input("16 prompts of 960", 16, 960, 32, 1)
# One more comes first, to warm up.
_ROUNDS = 5
_NUM_PROMPTS = (1 + _ROUNDS) * sum(size.num_prompts * size.repeats for size in _INPUTS)
# Two sides share the pair of servers, so neither may leave the other a cache.
_FLAGS = ["--max-model-len", 1024, "--kv-cache-memory-bytes", 256 << 20]
_FLAGS += ["--no-enable-prefix-caching"]
_OURS = "kvrelay"


def _compare(sides):
    """Each side takes prompts and a length, and gives its seconds and its answers.

    Returns each round's median in ms, by side and input.
    """
    numbers, times = itertools.count(), defaultdict(list)
    for round_number, size in itertools.product(range(1 + _ROUNDS), _INPUTS):
        batches = [
            [cold_prompt(size.prompt_tokens, next(numbers)) for _ in range(size.num_prompts)]
            for _ in range(size.repeats)
        ]
        found = []
        for name in list(sides)[:: (-1) ** round_number]:
            runs = [sides[name](prompts, size.answer_tokens) for prompts in batches]
            found.append([answers for _, answers in runs])
            if round_number:
                times[name, size].append(median(seconds for seconds, _ in runs) * 1e3)
        assert all(answers == found[0] for answers in found), "the answers differ"
    return times


def _rows(what, times, bounds):
    return [
        Row(f"{what}, {size.name}", times[_OURS, size], name, times[name, size], "ms", at_most)
        for size in _INPUTS
        for name, at_most in bounds.items()
    ]


def _ask(server, prompts, max_tokens):
    samples = quietly(send(server, prompts, max_tokens, at_once=len(prompts)))
    seconds = max(s.times()[-1] for s in samples) - min(s.sent_at for s in samples)
    return seconds, [sample.text for sample in samples]


def _assert_nixl_moved_every_prompt(router):
    """For the attached workers, and once more for the router."""
    sent = (1 + _ROUNDS) * sum(s.num_prompts * s.repeats * s.prompt_tokens for s in _INPUTS)
    assert stacks.tokens_that_nixl_moved(router) == 2 * sent


def _attached_rows(folder, model):
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(contextlib.closing(PlainServer(model, folder, _FLAGS)))
        router = stacks.start_nixl(stack, folder, model, _FLAGS, _FLAGS)
        fleet = stack.enter_context(contextlib.closing(Fleet(folder)))
        fleet.attach("prefill", router.prefill.url)
        fleet.attach("decode", router.decode.url)
        fleet.wait_for("prefill", "decode")
        servers = {"one server": plain.wait_until_ready(), _OURS: fleet, stacks.NIXL: router}
        with fleet.counting(pulls=_NUM_PROMPTS):
            times = _compare({name: functools.partial(_ask, s) for name, s in servers.items()})
        eventually_passes(lambda: _assert_nixl_moved_every_prompt(router))
    return _rows("Attached workers", times, {"one server": 1.25, stacks.NIXL: 1.05})


def _generate(producer, llm, prompts, max_tokens):
    started_s = time.perf_counter()
    if producer:
        producer.generate(prompts, 1)
    answers, cached = llm.generate(prompts, max_tokens)
    seconds = time.perf_counter() - started_s
    assert cached == [len(prompt) - 1 if producer else 0 for prompt in prompts], cached
    return seconds, answers


def _assert_all_were_pulled(kv_port):
    document = FleetSource(None, 0, [Address(LOOPBACK, kv_port)], None, None, None).read()
    assert sum(worker["pulls"] for worker in document["workers"]) == _NUM_PROMPTS, document
    assert not document["handoffs"], document
    assert not any(worker["pinned_blocks"] for worker in document["workers"]), document


def _offline_rows(folder, model):
    connector = {"kv_connector": "KVRelayConnector", "kv_port": free_port()}
    transfers = {role: connector | {"kv_role": role} for role in ("kv_producer", "kv_consumer")}
    with contextlib.ExitStack() as stack:
        producer, consumer, plain = llms = [
            stack.enter_context(contextlib.closing(OfflineLlm(name, model, folder, **transfer)))
            for name, transfer in (transfers | {"plain": {}}).items()
        ]
        for llm in llms:
            llm.wait_until_ready()
        sides = {
            "one `LLM`": functools.partial(_generate, None, plain),
            _OURS: functools.partial(_generate, producer, consumer),
        }
        times = _compare(sides)
        producer.generate([cold_prompt(2, 0)], 2)  # It takes its blocks back only in a step.
        eventually_passes(lambda: _assert_all_were_pulled(connector["kv_port"]))
    return _rows("The offline pair", times, {"one `LLM`": 1.25})


def run(folder):
    model = save_random_llama(folder / "model", 3)
    return Result(_attached_rows(folder, model) + _offline_rows(folder, model))

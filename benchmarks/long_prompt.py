"""The second token of a long prompt that no cache has, which waits for all of its KV to move."""

import contextlib
import math
from collections import defaultdict

from benchmarks import stacks
from benchmarks.link import Link
from benchmarks.load import cold_prompt, quietly, send
from benchmarks.measure import Result, Row
from harness.fleet import Fleet, PlainServer
from harness.models import SMOL

_LENGTH, _CHUNK, _ROUNDS = 4096, 256, 5
_TOKEN_BYTES = 46_080
_FLAGS = ["--max-model-len", _LENGTH + 128]
_CHUNKED = [*_FLAGS, *stacks.chunks_of(_CHUNK)]


def _start_slow_fleet(stack, folder, link):
    (folder := folder / "slow").mkdir()
    fleet = stack.enter_context(contextlib.closing(Fleet(folder)))
    goals = stacks.LOOSE_GOALS
    fleet.add_meddled_prefill_worker("prefill", SMOL, goals, vllm_flags=_CHUNKED).pace = link
    fleet.add_worker("decode", SMOL, goals, _FLAGS)
    fleet.wait_for("prefill", "decode")
    return fleet


def run(folder):
    link, seconds, left_mb = Link(math.inf), defaultdict(list), []
    with contextlib.ExitStack() as stack:
        plain = {
            name: stack.enter_context(contextlib.closing(PlainServer(SMOL, folder, flags)))
            for name, flags in (("chunked", _CHUNKED), ("default", _FLAGS))
        }
        servers = {name: server.wait_until_ready() for name, server in plain.items()}
        servers["near"] = stacks.start_kvrelay(stack, folder, SMOL, _CHUNKED, _FLAGS)
        servers["far"] = _start_slow_fleet(stack, folder, link)
        pulls = 1 + _ROUNDS
        with servers["near"].counting(pulls=pulls), servers["far"].counting(pulls=pulls):
            for server in servers.values():
                quietly(send(server, [cold_prompt(2 * _CHUNK, 0)], 2))
            for number in range(1, 1 + _ROUNDS):
                texts = set()
                for name, server in servers.items():
                    (sample,) = quietly(send(server, [cold_prompt(_LENGTH, number)], 2))
                    seconds[name].append(sample.whole_s)
                    texts.add(sample.text)
                    if name == "near":
                        link.bytes_per_s = _LENGTH * _TOKEN_BYTES / (sample.first_token_s / 2)
                assert len(texts) == 1, "the answers differ"
                left_mb.append(link.bytes_since(sample.times()[0]) / 1e6)
        assert servers["far"].workers()["decode"]["last_pull"]["bytes"] == _LENGTH * _TOKEN_BYTES
    alone = min((seconds[name] for name in plain), key=sum)
    what, chunk_mb = f"Second token of a cold prompt of {_LENGTH:,}", _CHUNK * _TOKEN_BYTES / 1e6
    rows = [
        Row(what, seconds["near"], "one engine", alone, "s", at_most=1.05),
        Row(f"{what}, on a slow link", seconds["far"], "one engine", alone, "s", at_most=1.05),
        Row("KV still to move when that prefill ends", left_mb, "one chunk", chunk_mb, "MB", 1),
    ]
    return Result(rows)

"""What disaggregation adds to the first tokens, on real vLLM with 128 KiB of KV a token.

Prefill's cache and the plain engine's are warm, and decode's is off, so all the KV moves and
little else is timed.
"""

import contextlib
import json
import time
from collections import defaultdict
from statistics import mean, median

from benchmarks.load import beside, gaps_between, quietly, send
from benchmarks.measure import PEERS_ENVIRONMENT, Result, Row, cpu_seconds, pin, start_router
from tests.support.fleet import Fleet, PlainServer
from tests.support.models import save_random_llama_with_large_kv, story
from tests.support.processes import eventually_passes, free_port

_LENGTHS, _ROUNDS, _REPEATS = (129, 1025, 2049, 4097), 3, 4
_TARGET_LENGTH = 2049
_FLAGS = ["--max-model-len", 4224, "--block-size", 128, "--kv-cache-memory-bytes", 1200 << 20]
_NO_CACHE = "--no-enable-prefix-caching"
_PEER = "NixlConnector with vllm-router"


def _prompt(length):
    return (story(500) * 9)[:length]


def _start_peer(stack, folder, model):
    servers = []
    for role, flags in ("kv_producer", []), ("kv_consumer", [_NO_CACHE]):
        config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        # Its default of four more threads only takes turns on two cores.
        config["kv_connector_extra_config"] = {"num_threads": 0}
        variables = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        flags = [*_FLAGS, *flags, "--kv-transfer-config", json.dumps(config)]
        server = PlainServer(model, folder, flags, **variables, **PEERS_ENVIRONMENT)
        servers.append(stack.enter_context(contextlib.closing(server)))
    prefill, decode = (server.wait_until_ready().url for server in servers)
    router = start_router(
        stack, folder, "--vllm-pd-disaggregation", "--prefill", prefill, "--decode", decode
    )
    return router, [router.process, *(server.process for server in servers)]


@contextlib.contextmanager
def _stopped(processes):
    """NIXL's progress threads spin, and would slow the others' turns."""
    with contextlib.ExitStack() as stack:
        for process in processes:
            stack.enter_context(process.frozen())
        yield


def _stages(requests):
    names = [stage["name"] for stage in requests[0]["stages"]]
    times = (median(r["stages"][n]["duration_ms"] for r in requests) for n in range(len(names)))
    return [["Stage", *names], [f"ms, prompt of {_LENGTHS[-1]:,}", *times]]


def _idle_row(fleet, plain):
    processes, seconds = [plain.process, *(fleet.processes[r] for r in ("prefill", "decode"))], 15
    eventually_passes(fleet.assert_idle)
    before = list(map(cpu_seconds, processes))
    time.sleep(seconds)
    alone, *workers = (
        (cpu_seconds(p) - b) / seconds * 100 for p, b in zip(processes, before, strict=True)
    )
    what = "An idle worker, beyond a plain engine"
    return Row(what, max(workers) - alone, "one core", 100, "%", at_most=0.005)


def _pull_row(fleet):
    """With decode on one core, a fair share for the pull doubles a step."""
    pin(fleet.processes["decode"], 0)
    pin(fleet.processes["prefill"], 1)
    streams, pulled = quietly(
        beside(send(fleet, [story(20)], 500), send(fleet, [_prompt(4097)] * 6, 2), 2)
    )
    alone = gaps_between(streams, streams[0].times()[5], pulled[0].sent_at)[:-1]
    # The last gap of each holds the new request's own first step.
    during = [gap for sample in pulled for gap in gaps_between(streams, *sample.times())[:-2]]
    return Row(
        "Another stream's gaps during a pull, on one core",
        mean(during) * 1e3,
        "with no pull",
        mean(alone) * 1e3,
        "ms",
        at_most=2,
    )


def run(folder):
    model, samples = save_random_llama_with_large_kv(folder / "model"), defaultdict(list)
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(contextlib.closing(Fleet(folder)))
        fleet.add_worker("prefill", model, vllm_flags=_FLAGS)
        fleet.add_worker("decode", model, vllm_flags=[*_FLAGS, _NO_CACHE])
        plain = stack.enter_context(contextlib.closing(PlainServer(model, folder, _FLAGS)))
        peer, spinners = _start_peer(stack, folder, model)
        with _stopped(spinners):
            fleet.wait_for("prefill", "decode")
            plain.wait_until_ready()
        servers = {"one engine": plain, "kvrelay": fleet, _PEER: peer}
        with fleet.counting(pulls=_ROUNDS * len(_LENGTHS) * (1 + _REPEATS)):
            for name, server in [*servers.items()] * _ROUNDS:
                with _stopped([] if server is peer else spinners):
                    for length in _LENGTHS:
                        samples[name, length] += quietly(
                            send(server, [_prompt(length)] * (1 + _REPEATS), 4)
                        )[1:]
        stages = _stages(fleet.document()["requests"][:_REPEATS])
        with _stopped(spinners):
            others = [_idle_row(fleet, plain), _pull_row(fleet)]
    result = Result()
    first = {key: median(s.first_token_s for s in found) * 1e3 for key, found in samples.items()}
    fourth = {key: median(s.whole_s for s in found) * 1e3 for key, found in samples.items()}
    for length in _LENGTHS:
        assert len({s.text for name in servers for s in samples[name, length]}) == 1, (
            "the answers differ"
        )
    for token, times, bound in ("first", first, 1.1), ("fourth", fourth, 1.25):
        what = f"Time to the {token} token, prompt of {_TARGET_LENGTH:,}"
        ours, alone = (times[name, _TARGET_LENGTH] for name in ("kvrelay", "one engine"))
        result.rows.append(Row(what, ours, "one engine", alone, "ms", at_most=bound))
        table = [[n, *(times[name, n] for name in servers)] for n in _LENGTHS]
        result.tables[f"{token}-token"] = [
            [f"Prompt tokens; ms to the {token} token", *servers],
            *table,
        ]
    result.rows += others
    result.tables["stages"] = stages
    return result

"""Two offline vLLM engines hand KV to each other, matched by content, with no service to start.

One process prefills four prompts. Another is given two of them, in another order, and one that
nobody has prefilled. It pulls the first two's KV and computes the third. The rest expire.
"""

import argparse
import contextlib
import multiprocessing
import os
import time
from multiprocessing.synchronize import Barrier
from typing import Any

import grpc

from kvrelay.default_model import DEFAULT_MODEL, DEFAULT_MODEL_REVISION
from kvrelay.v1.fleet_pb2 import ROLE_PREFILL
from kvrelay.v1.registry_pb2 import ListHandoffsRequest, ListWorkersRequest
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub

PROMPTS = [
    "The capital of France is",
    "Water boils at a temperature of",
    "The largest planet in the solar system is",
    "A triangle has three sides, and a square has",
]
NOT_PREFILLED = "The opposite of hot is"
PIN_LEASE_S = 5


def load(args: argparse.Namespace, kv_role: str) -> Any:
    from vllm import LLM
    from vllm.config import KVTransferConfig

    transfer = KVTransferConfig(
        kv_connector="KVRelayConnector",
        kv_role=kv_role,
        kv_port=args.kv_port,
        kv_connector_extra_config={"pin_lease_seconds": PIN_LEASE_S},
    )
    return LLM(
        args.model,
        revision=DEFAULT_MODEL_REVISION if args.model == DEFAULT_MODEL else None,
        dtype=args.dtype,
        max_model_len=512,
        kv_cache_memory_bytes=256 << 20,
        enforce_eager=True,
        kv_transfer_config=transfer,
    )


def produce(llm: Any, together: Barrier) -> None:
    from vllm import SamplingParams

    together.wait()  # Both have loaded.
    llm.generate(PROMPTS, SamplingParams(max_tokens=1), use_tqdm=False)
    together.wait()  # The blocks are pinned.
    together.wait()  # They live in this process, so it stays until the other has done.


def consume(llm: Any, together: Barrier) -> None:
    from vllm import SamplingParams

    together.wait()
    together.wait()
    prompts = [PROMPTS[2], PROMPTS[0], NOT_PREFILLED]
    for answer in llm.generate(
        prompts, SamplingParams(max_tokens=8, temperature=0), use_tqdm=False
    ):
        # This engine's cache was empty, so each token that vLLM counts as cached was pulled.
        pulled = f"{answer.num_cached_tokens} of {len(answer.prompt_token_ids)} tokens pulled"
        print(f"{answer.prompt!r} -> {answer.outputs[0].text!r} ({pulled})", flush=True)
    show_expiry(llm.llm_engine.vllm_config.kv_transfer_config.kv_port)
    together.wait()


def show_expiry(kv_port: int) -> None:
    with grpc.insecure_channel(f"127.0.0.1:{kv_port}") as channel:
        registry = RegistryServiceStub(channel)

        def pinned_blocks() -> int:
            members = registry.ListWorkers(ListWorkersRequest()).members
            return sum(m.status.pinned_blocks for m in members if m.status.role == ROLE_PREFILL)

        deadline = time.monotonic() + 6 * PIN_LEASE_S
        while (
            handoffs := registry.ListHandoffs(ListHandoffsRequest()).handoffs
        ) or pinned_blocks():
            if time.monotonic() > deadline:
                raise TimeoutError(f"{len(handoffs)} handoffs did not expire")
            time.sleep(0.2)
        members = registry.ListWorkers(ListWorkersRequest()).members
    pulls = sum(member.status.pulls for member in members)
    print(f"{pulls} handoffs were pulled, the others have expired, and no block is pinned.")


JOBS = {"kv_producer": produce, "kv_consumer": consume}


def run(kv_role: str, args: argparse.Namespace, together: Barrier) -> None:
    try:
        with contextlib.ExitStack() as stack:
            llm = load(args, kv_role)
            # multiprocessing would wait for the engine's process before vLLM thinks to stop it.
            stack.callback(llm.llm_engine.engine_core.shutdown)
            JOBS[kv_role](llm, together)
    except BaseException:
        together.abort()  # Or the other process would wait for good.
        raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--kv-port", type=int, default=14579)
    args = parser.parse_args()
    # An engine in a process of its own frees expired blocks even between calls of `generate`.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    # On a CPU, the two engines would otherwise bind to the same cores.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    context = multiprocessing.get_context("spawn")
    together = context.Barrier(2)
    processes = [context.Process(target=run, args=(role, args, together)) for role in JOBS]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()

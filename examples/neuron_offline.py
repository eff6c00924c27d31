"""Answers a list of prompts with prefill and decode on separate cores of one Neuron instance.

It starts two vLLM servers that hand KV over with NixlConnector, as the vllm-neuron plugin does,
and a kvrelay fleet in front of them. Flags after -- go to both servers.
"""

import argparse
import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from kvrelay.net.addresses import LOOPBACK, reserve_ports

PROMPTS = ["The capital of France is", "Water boils at a temperature of"]
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


class Processes(contextlib.ExitStack):
    """Each has a log in one folder. All are stopped at the end, with whatever they started."""

    def __init__(self) -> None:
        super().__init__()
        self._folder = Path(tempfile.mkdtemp(prefix="kvrelay-neuron-"))
        self._by_log: dict[Path, subprocess.Popen[bytes]] = {}
        self._token = secrets.token_hex(16)

    def start(self, name: str, module: str, arguments: Sequence[object], **variables: str) -> None:
        log_path = self._folder / f"{name}.log"
        process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            env=os.environ | variables | {"KVRELAY_CLUSTER_TOKEN": self._token},
            stdout=self.enter_context(log_path.open("wb")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._by_log[log_path] = process
        self.callback(self._stop, process)

    def check(self) -> None:
        for log_path, process in self._by_log.items():
            if process.poll() is not None:
                raise SystemExit(f"{log_path.stem} has exited; see {log_path}")

    @staticmethod
    def _stop(process: subprocess.Popen[bytes]) -> None:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def start_side(processes: Processes, args: argparse.Namespace, role: str, registry: str) -> None:
    http_port, side_channel_port = reserve_ports(LOOPBACK, 0, 0)
    connector = {
        "kv_connector": "NixlConnector",
        "kv_role": KV_ROLES[role],
        "kv_buffer_device": "cpu" if args.cpu else "cuda",  # The plugin really does want "cuda".
        "kv_connector_extra_config": {} if args.cpu else {"backends": ["LIBFABRIC"]},
    }
    server = ["--model" if args.cpu else "serve", args.model, "--host", LOOPBACK]
    server += ["--port", http_port, *args.vllm_flags]
    processes.start(
        f"{role}-server",
        # In kvrelay's CPU build of vLLM, the command `vllm` does not work.
        "vllm.entrypoints.launchers.api_server.entry" if args.cpu else "vllm.entrypoints.cli.main",
        [*server, "--kv-transfer-config", json.dumps(connector)],
        NEURON_VISIBLE_DEVICES=getattr(args, f"{role}_cores"),
        VLLM_NIXL_SIDE_CHANNEL_HOST=LOOPBACK,
        VLLM_NIXL_SIDE_CHANNEL_PORT=str(side_channel_port),
    )
    worker = ["worker", "--attach", f"http://{LOOPBACK}:{http_port}", "--role", role]
    worker += ["--registry", registry]
    if role == "decode":  # It has no graphs for a prefill.
        worker += ["--min-remote-tokens", "0", "--on-handoff-failure", "fail"]
    processes.start(role, "kvrelay", worker)


def workers(gateway: httpx.Client) -> list[dict[str, object]]:
    try:
        return list(gateway.get("/fleet").raise_for_status().json()["workers"])
    except httpx.HTTPError:
        return []


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", action="append", help="give it once for each prompt")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--prefill-cores", default="0-31", help="its NEURON_VISIBLE_DEVICES")
    parser.add_argument("--decode-cores", default="32-63", help="its NEURON_VISIBLE_DEVICES")
    parser.add_argument("--cpu", action="store_true", help="try it out with no Neuron device")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    return parser.parse_args(words[:end], argparse.Namespace(vllm_flags=words[end + 1 :]))


def main() -> None:
    args = read_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    registry_port, http_port, grpc_port = reserve_ports(LOOPBACK, 0, 0, 0)
    registry = f"{LOOPBACK}:{registry_port}"
    with (
        Processes() as processes,
        httpx.Client(base_url=f"http://{LOOPBACK}:{http_port}", timeout=600) as gateway,
    ):
        processes.start("registry", "kvrelay", ["registry", "--listen", registry])
        ports = "--port", http_port, "--grpc-port", grpc_port
        processes.start("gateway", "kvrelay", ["gateway", "--registry", registry, *ports])
        for role in KV_ROLES:
            start_side(processes, args, role, registry)
        while len(workers(gateway)) < len(KV_ROLES):  # Compiling may take many minutes.
            processes.check()
            time.sleep(0.5)

        def answer(prompt: str) -> str:
            body = {"prompt": prompt, "max_tokens": args.max_tokens, "temperature": 0}
            reply = gateway.post("/v1/completions", json=body)
            if reply.is_error:
                raise SystemExit(f"{prompt!r} failed: {reply.text}")
            return f"{prompt!r} -> {reply.json()['choices'][0]['text']!r}"

        with ThreadPoolExecutor() as pool:
            for line in pool.map(answer, args.prompt or PROMPTS):
                print(line, flush=True)


if __name__ == "__main__":
    main()

"""An offline `LLM` in a process of its own, which takes each batch as a line of JSON."""

import json
import socket
import sys

from harness.fleet import BLOCK_SIZE
from harness.processes import NO_COMPILING, EngineProcess


class OfflineLlm:
    def __init__(self, name, model, folder, **transfer):
        """`transfer` is its `kv_transfer_config`. With none, it is a plain engine."""
        path = str(folder / f"{name}.socket")
        self._listener = socket.create_server(path, family=socket.AF_UNIX)
        self._listener.setblocking(False)
        command = [sys.executable, "-m", "benchmarks.offline_llm", path, model]
        command.append(json.dumps(transfer))
        self._process = EngineProcess(command, folder / f"{name}.log", **NO_COMPILING)

    def wait_until_ready(self):
        connection, _ = self._process.wait_until(self._accept)
        connection.settimeout(120)
        self._lines = connection.makefile("rw")

    def generate(self, prompts, max_tokens):
        """Returns each answer's token ids, and how many of each prompt's were not computed."""
        print(json.dumps([prompts, max_tokens]), file=self._lines, flush=True)
        return json.loads(self._lines.readline())

    def close(self):
        self._process.discard()
        self._listener.close()

    def _accept(self):
        try:
            return self._listener.accept()
        except BlockingIOError:
            return None


def _serve(path, model, transfer):
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig

    llm = LLM(
        model,
        dtype="float32",
        enforce_eager=True,
        block_size=BLOCK_SIZE,
        kv_cache_memory_bytes=256 << 20,
        kv_transfer_config=KVTransferConfig(**transfer) if transfer else None,
    )
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        lines = connection.makefile("rw")
        while line := lines.readline():
            prompts, max_tokens = json.loads(line)
            sampling = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
            outputs = llm.generate(prompts, sampling, use_tqdm=False)
            answers = [list(output.outputs[0].token_ids) for output in outputs]
            cached = [output.num_cached_tokens for output in outputs]
            print(json.dumps([answers, cached]), file=lines, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))

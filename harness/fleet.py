"""A fleet of real processes, and a plain vLLM server to compare it with."""

import contextlib
import functools
import http.client
import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from harness.meddler import MEDDLER_HOST, Meddler
from harness.processes import (
    KVRELAY,
    EngineProcess,
    ServiceProcess,
    eventually,
    eventually_passes,
    free_port,
)
from kvrelay import Client
from kvrelay.cli.trial import relay_once
from kvrelay.default_model import DEFAULT_MODEL, DEFAULT_MODEL_REVISION
from kvrelay.net import rpc
from kvrelay.v1.worker_pb2 import Start

BLOCK_SIZE = 32
PORT_FLAGS = "--grpc-port", "--request-port", "--owner-port", "--data-port"
# float32 makes answers comparable to the digit.
VLLM_FLAGS = [
    *("--dtype", "float32", "--enforce-eager", "--served-model-name", "model"),
    *("--block-size", BLOCK_SIZE, "--max-model-len", 512, "--kv-cache-memory-bytes", 512 << 20),
    *("--enable-prompt-tokens-details", "--enable-auto-tool-choice"),
    *("--tool-call-parser", "hermes"),
]
# No request is counted so unless it asks for that, so no stray count can pass for a marker.
MARKER = {"prompt": [100, 101], "max_tokens": 1, "prompt_logprobs": 0}
_MARKER_COUNTER = "prompt_logprobs"


def flags_for(model):
    """A tiny model gets a small cache, since touching its memory is most of an engine's start."""
    return VLLM_FLAGS + ["--kv-cache-memory-bytes", 64 << 20] * (model != DEFAULT_MODEL)


def http_client(**options):
    # With more connections than it may keep, httpx can close one that a thread has just taken.
    limits = httpx.Limits(max_connections=100, max_keepalive_connections=100)
    return httpx.Client(timeout=120, limits=limits, trust_env=False, **options)


class Server:
    """Anything that speaks vLLM's HTTP API."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = http_client(base_url=self.url)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def answers(self, path):
        try:
            return self.http.get(path).status_code == 200
        except httpx.TransportError:
            return False

    def complete(self, prompt, **options):
        """Greedy unless told otherwise. Returns the answer as the official client parsed it."""
        return _dump(self.openai.completions.create(prompt=prompt, **_arguments(options)))

    def chat(self, messages, **options):
        return _dump(self.openai.chat.completions.create(messages=messages, **_arguments(options)))


@contextlib.contextmanager
def abandoned_request(fleet, body):
    """Sends a request, and hangs up at the end of the block."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", fleet.port)) as connection:
        headers = {"content-type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        yield


def _arguments(options):
    body = {"temperature": 0, "max_tokens": 8} | options
    body = {name: value for name, value in body.items() if value is not None}
    named = {name: body.pop(name) for name in ("stream", "extra_headers") if name in body}
    return {"model": body.pop("model", "model"), "extra_body": body, **named}


def _dump(answer):
    if isinstance(answer, openai.Stream):
        return [chunk.model_dump(warnings=False) for chunk in answer]
    return answer.model_dump(warnings=False)


class PlainServer(Server):
    def __init__(self, model, folder, flags=(), **variables):
        super().__init__(free_port())
        command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
        command += ["--model", model, "--host", "127.0.0.1", "--port", self.port]
        command += ["--revision", DEFAULT_MODEL_REVISION] * (model == DEFAULT_MODEL)
        log_path = folder / f"vllm-{self.port}.log"
        self.process = EngineProcess([*command, *flags_for(model), *flags], log_path, **variables)

    def wait_until_ready(self):
        self.process.wait_until(lambda: self.answers("/health"))
        return self

    def close(self):
        self.process.discard()


class Gateway(Server):
    # How the tests reach its workers.
    network = rpc.OPEN
    # The `document` that `risen_since` last read. It is a `baseline` until the next request.
    settled = None

    def document(self):
        return self.http.get("/fleet").json()

    def workers(self):
        return {worker["id"]: worker for worker in self.document()["workers"]}

    def counters(self):
        """As of each worker's last heartbeat."""
        return sum(_counters(self.document()).values(), Counter())

    def assert_idle(self):
        _assert_idle(self.document())

    @contextlib.contextmanager
    def counting(self, since=None, **expected):
        """Asserts that exactly these counters rise, and that nothing stays pinned or in use.

        The names are `pulls`, `pulled_blocks`, and the reasons and ways that /fleet counts.
        `since` is a `baseline` that is at hand, which saves waiting for a heartbeat.
        """
        before = since or self.baseline()
        yield
        risen = self.risen_since(before, at_least=expected)
        if expected.get("pulls") and "pulled_blocks" not in expected:
            assert risen.pop("pulled_blocks", 0) >= expected["pulls"]
        assert risen == expected

    def baseline(self):
        """A `document` that holds the decode workers' counts of every request answered so far."""
        before = self.document()
        markers = self._mark_decoders()
        return eventually(lambda: _having_risen(before, self.document(), markers), 20)

    def risen_since(self, before, at_least=()):
        """How far counters have risen since a `baseline`, once the fleet is idle."""
        markers = self._mark_decoders()

        def settled():
            document = _having_risen(before, self.document(), markers + Counter(at_least))
            _assert_idle(document)
            return document

        self.settled = eventually(settled, 20)
        return dict(_risen(before, self.settled) - markers)

    def _mark_decoders(self):
        """Sends each decode worker a marker, and returns what those add to the counters.

        Counts come with heartbeats, and so after the answer. A marker is a request with a counter
        of its own, and the heartbeat that shows it holds all that came before.
        """
        decoders = eventually(lambda: [w for w in self.workers().values() if _decodes(w)])
        for worker in decoders:
            eventually_passes(functools.partial(self.send_marker, worker), 20)
        return Counter({_MARKER_COUNTER: len(decoders)})

    def send_marker(self, worker):
        start = Start(
            method="POST",
            path="/v1/completions",
            headers=[b"content-type", b"application/json"],
            body=json.dumps(MARKER).encode(),
            window_bytes=1 << 20,
        )
        with ThreadPoolExecutor(1) as thread:  # This one may be running an event loop.
            events = thread.submit(relay_once, worker["endpoint"], start, self.network).result()
        assert 200 in [event.head.status for event in events], events


def _decodes(worker):
    return worker["role"] != "prefill" and worker["state"] == "ready"


def _counters(document):
    """For each worker, so that one that leaves cannot cancel out another's."""
    found = {}
    for worker in document["workers"]:
        counters = Counter({name: worker[name] for name in ("pulls", "pulled_blocks")})
        for kind in "fallbacks", "local_prefills", "migrations":
            counters.update(worker[kind])
        found[worker["incarnation"]] = counters
    return found


def _risen(before, after):
    earlier, risen = _counters(before), Counter()
    for incarnation, counters in _counters(after).items():
        risen += counters - earlier.get(incarnation, Counter())
    return risen


def _having_risen(before, after, at_least):
    """Returns `after`, if its counters are that far above those of `before`."""
    risen = _risen(before, after)
    assert not at_least - risen, f"{dict(risen)} rose, not {dict(at_least)} (markers included)"
    return after


def _assert_idle(document):
    assert document["handoffs"] == []
    for worker in document["workers"]:
        assert (worker["running_requests"], worker["pinned_blocks"]) == (0, 0), worker
        assert worker["free_blocks"] == worker["total_blocks"], worker


class Fleet(Gateway):
    """A registry and a gateway, to which tests add workers."""

    def __init__(self, folder, redis_url=None, variables_of=None, **variables):
        """`variables` are for every process, and `variables_of` for those that it names."""
        super().__init__(free_port())
        self._variables, self._variables_of = variables, variables_of or {}
        self.registry_metrics_port = free_port()
        self._folder = folder
        self._redis_url = redis_url
        self._stack = contextlib.ExitStack()
        self.processes = {}
        self.registry = f"127.0.0.1:{free_port()}"
        self.grpc_address = f"127.0.0.1:{free_port()}"
        self.grpc = self._stack.enter_context(Client(self.grpc_address, timeout_s=120))
        self.start_registry()
        ports = ["--port", self.port, "--grpc-port", self.grpc_address.partition(":")[2]]
        self._start("gateway", "gateway", "--registry", self.registry, *ports)

    def start_registry(self):
        store = ["--redis-url", self._redis_url] if self._redis_url else []
        self._start(
            "registry",
            "registry",
            "--listen",
            self.registry,
            "--metrics-port",
            self.registry_metrics_port,
            *store,
        )

    def add_worker(self, name, model, flags=(), vllm_flags=(), always_hands_off=True, **variables):
        """The name starts with the role."""
        flags = [*["--min-remote-tokens", 0] * always_hands_off, *flags]
        arguments = ["worker", model, "--role", name.partition("-")[0], "--worker-id", name]
        arguments += ["--registry", self.registry, *flags]
        arguments += ["--", *flags_for(model), *vllm_flags]
        return self._start(name, *arguments, kind=EngineProcess, **variables)

    def attach(self, name, url):
        arguments = [
            "worker",
            "--attach",
            url,
            "--role",
            name.partition("-")[0],
            "--worker-id",
            name,
        ]
        return self._start(name, *arguments, "--registry", self.registry, "--min-remote-tokens", 0)

    def add_meddled_prefill_worker(self, name, model, flags=(), **options):
        """Returns the meddler on its data path."""
        flags = ["--transport", "tcp", *flags]
        return self._add_meddled_worker(PORT_FLAGS, name, model, flags, **options)["--data-port"]

    def add_meddled_decode_worker(self, name, model, flags=(), **options):
        """Returns the meddler between it and the gateway."""
        meddled = "--grpc-port", "--request-port"
        return self._add_meddled_worker(meddled, name, model, flags, **options)["--request-port"]

    def _add_meddled_worker(self, port_flags, name, model, flags, **options):
        meddlers = {}
        flags = ["--advertise-host", MEDDLER_HOST, *flags]
        for flag in port_flags:
            port = free_port()
            meddlers[flag] = self._stack.enter_context(contextlib.closing(Meddler(port)))
            flags += [flag, port]
        self.add_worker(name, model, flags, **options)
        return meddlers

    def wait_for(self, *names):
        self.processes["gateway"].wait_until(lambda: self.answers("/health"))
        for name in names:
            self.processes[name].wait_until(lambda name=name: name in self.workers())

    def close(self):
        # The second signal ends a worker's drain. A forked one is killed, and needs neither.
        for _ in range(0 if EngineProcess.is_forking() else 2):
            for process in self.processes.values():
                process.popen.terminate()
            time.sleep(0.1)
        for process in self.processes.values():
            process.discard()
        self._stack.close()

    def _start(self, name, *arguments, kind=ServiceProcess, **variables):
        variables = self._variables | self._variables_of.get(name, {}) | variables
        process = kind([*KVRELAY, *arguments], self._folder / f"{name}.log", **variables)
        self.processes[name] = self._stack.enter_context(contextlib.closing(process))
        return process

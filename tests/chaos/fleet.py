"""Two of every service, on Redis, with every guard on and a meddler before each worker's port."""

import contextlib
import secrets
import ssl

from harness.fleet import PORT_FLAGS, VLLM_FLAGS, Gateway, http_client
from harness.meddler import MEDDLER_HOST, Meddler
from harness.processes import (
    KVRELAY,
    EngineProcess,
    Process,
    ServiceProcess,
    eventually,
    free_port,
    run_kvrelay,
)
from harness.redis_server import RedisServer
from tests.doubles import slow_steps
from tests.support.certificates import Authority

PEER_TIMEOUT_S = 4
MAX_STEP_S = 20
MAX_REQUESTS = 32
# Two or three requests fill a pool, and its stale blocks soon hold other prompts.
POOL_BLOCKS = 20
WORKERS = ("prefill-1", "prefill-2", "decode-1", "decode-2")


class ChaosFleet(contextlib.ExitStack):
    def __init__(self, folder, model, vllm_flags=(), measured=()):
        """Services named in `measured` are never forked, so that their memory is their own."""
        super().__init__()
        self._measured = measured
        self._folder, self._model, self._vllm_flags = folder, model, vllm_flags
        self.secrets = token, key = secrets.token_hex(16), secrets.token_hex(16)
        self._tls = tls = Authority(folder / "tls", "127.0.0.1")
        settings = {
            "CLUSTER_TOKEN": token,
            "API_KEY": key,
            "TLS_CERT": tls.cert,
            "TLS_KEY": tls.key,
        }
        self._registries = {f"registry-{n}": f"127.0.0.1:{free_port()}" for n in (1, 2)}
        settings |= {"PEER_TIMEOUT_SECONDS": str(PEER_TIMEOUT_S)}
        self._variables = {f"KVRELAY_{name}": value for name, value in settings.items()}
        self.gateways = {f"gateway-{n}": self._client(free_port()) for n in (1, 2)}
        self.processes, self.meddlers = {}, {}
        self._ports = {name: {flag: free_port() for flag in PORT_FLAGS} for name in WORKERS}

    def start_all(self):
        self.redis = self.enter_context(contextlib.closing(RedisServer(self._folder)))
        for name, ports in self._ports.items():
            self.meddlers[name] = [
                self.enter_context(contextlib.closing(Meddler(p))) for p in ports.values()
            ]
        self.callback(self._stop_all)
        for name in *self._registries, *self.gateways, *WORKERS:
            self.start(name)
        self.wait_until_whole()

    def start(self, name):
        """A restart takes the same ports and name."""
        kind = name.partition("-")[0]
        # Each registry is the first choice of half the fleet.
        replicas = sorted(self._registries.values(), reverse=name.endswith("2"))
        if kind == "registry":
            arguments = [
                "registry",
                "--listen",
                self._registries[name],
                "--redis-url",
                self.redis.url,
                "--lease-seconds",
                PEER_TIMEOUT_S,
            ]
        elif kind == "gateway":
            arguments = [
                "gateway",
                "--registry",
                ",".join(replicas),
                "--port",
                self.gateways[name].port,
            ]
        else:
            arguments = ["worker", self._model, "--role", kind, "--worker-id", name]
            arguments += ["--registry", ",".join(replicas), "--advertise-host", MEDDLER_HOST]
            arguments += [part for flag in self._ports[name].items() for part in flag]
            arguments += ["--min-remote-tokens", 0, "--pull-timeout-seconds", PEER_TIMEOUT_S]
            arguments += ["--pin-lease-seconds", 2 * PEER_TIMEOUT_S]
            # Only `tcp` passes through a meddler.
            arguments += ["--transport", "tcp" if name.endswith("-1") else "auto"]
            arguments += ["--max-step-seconds", MAX_STEP_S, "--max-requests", MAX_REQUESTS]
            arguments += ["--borrow", "always"]
            # So short that decode hands its streams over, and does not finish them.
            arguments += ["--drain-seconds", 0.2 if name == "decode-2" else 30]
            arguments += ["--", *VLLM_FLAGS, "--num-gpu-blocks-override", POOL_BLOCKS + 1]
            # vLLM's memory follows its largest batch so far, so let that come early.
            arguments += ["--max-num-batched-tokens", 256, "--max-num-seqs", 32]
            arguments += [*slow_steps.FLAGS, *self._vllm_flags]
            if name.endswith("2"):  # Their ranks have processes of their own, which can hang.
                arguments += ["--distributed-executor-backend", "mp"]
        log_path = self._folder / f"{name}.log"
        start = EngineProcess if name in WORKERS else ServiceProcess
        if name in self._measured:
            start = Process
        variables = self._variables | {slow_steps.VARIABLE: str(self._folder / f"{name}.slow")}
        self.processes[name] = start([*KVRELAY, *arguments], log_path, **variables)

    def slowed(self, name):
        """Without this, a worker's requests would end before they could be moved."""
        return slow_steps.slowed(self._folder / f"{name}.slow")

    def set_role(self, name, role):
        where = ["--registry", ",".join(self._registries.values())]
        done = run_kvrelay("role", name, role, *where, **self._variables)
        assert done.returncode == 0, done.stderr

    def alive(self, *kinds):
        return [
            n for n, p in self.processes.items() if n.startswith(kinds) and p.popen.poll() is None
        ]

    def wait_until_whole(self):
        """Until both gateways list exactly the workers that run."""

        def listed(gateway):
            document = gateway.answers("/ready") and gateway.document()
            ready = document and document["registry_reachable"] and document["workers"]
            return {w["pid"] for w in ready or () if w["state"] == "ready"}

        running = [self.processes[name] for name in self.alive("prefill", "decode")]

        def is_whole():
            for process in running:
                process.wait_until(lambda: True)
            return all(listed(g) == {p.popen.pid for p in running} for g in self.gateways.values())

        eventually(is_whole, 420, interval_s=0.5)

    def memory_bytes(self, name):
        return self.processes[name].memory_bytes()

    def all_that_it_shows(self):
        pages = [
            g.http.get(path).text for g in self.gateways.values() for path in ("/fleet", "/metrics")
        ]
        return "".join([*pages, *(process.log() for process in self.processes.values())])

    def _client(self, port):
        gateway = Gateway(port)
        gateway.http = http_client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"authorization": f"Bearer {self.secrets[1]}"},
            verify=ssl.create_default_context(cafile=self._tls.ca),
        )
        return gateway

    def _stop_all(self):
        for process in self.processes.values():
            process.discard()

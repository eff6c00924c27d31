"""What Compose renders, with each service in namespaces of its own, as in a container."""

import contextlib
import json
import os
import secrets
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness.processes import Process, eventually
from tests.support.tools import ROOT, run, tool

SECRETS = {"KVRELAY_CLUSTER_TOKEN": "hunter2-hunter2-hunter2", "KVRELAY_API_KEY": "key"}


def services_of(*files, **variables):
    flags = (word for file in files for word in ("-f", ROOT / "deploy" / file))
    command = tool("docker-compose"), *flags, "config", "--format", "json"
    return json.loads(run(*command, env=SECRETS | variables))["services"]


class Network(contextlib.ExitStack):
    """A bridge in a namespace of its own, so that nothing touches this machine's network."""

    def __init__(self, folder, names):
        super().__init__()
        self._ip, self._prefix, self._folder = tool("ip"), f"kv{secrets.token_hex(3)}", folder
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 2)}
        lines = [f"{address} {name}\n" for name, address in self.addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def build(self):
        self._add("hub")
        self._in("hub", "link add bridge0 up type bridge")
        for name, address in self.addresses.items():
            self._add(name)
            space = self._prefix + name
            self._in(
                "hub",
                f"link add {name}0 up master bridge0 type veth peer eth0 netns {space}",
            )
            self._in(name, f"address add {address}/24 dev eth0")
            self._in(name, "link set eth0 up")

    def command(self, name, variables, words):
        script = f'mount --bind {self._folder}/hosts /etc/hosts && hostname {name} && exec "$@"'
        apart = [
            "unshare",
            "--uts",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-c",
            script,
            "sh",
        ]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = variables | {"PATH": path, "HOME": self._folder, "VLLM_NO_USAGE_STATS": 1}
        clean = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        return [self._ip, "netns", "exec", self._prefix + name, *apart, *clean, *words]

    def _add(self, name):
        run(self._ip, "netns", "add", self._prefix + name)
        self.callback(run, self._ip, "netns", "delete", self._prefix + name)
        self._in(name, "link set lo up")

    def _in(self, name, words):
        run(self._ip, "-netns", self._prefix + name, *words.split())


class ComposeFleet(Network):
    """kvrelay's services run in their `images`, and can read the folders in `shared`."""

    def __init__(self, folder, images, shared=(), **variables):
        # A folder stands in for the volume that Redis and the registry share.
        volume = Path(tempfile.mkdtemp(prefix="kvrelay-redis-"))
        volume.chmod(0o755)
        rendered = json.dumps(services_of("compose.yaml", **variables))
        self._services = json.loads(rendered.replace("/data/", f"{volume}/"))
        super().__init__(folder, [*self._services, "client"])
        self._images, self._shared = images, [*shared, volume]
        self.callback(shutil.rmtree, volume)

    def start(self, *names):
        """Starts Redis and these, and waits for their health checks."""
        self.build()
        _, ping = self._start("redis")
        eventually(lambda: "PONG" in run(*ping))
        for process, check in [self._start(name) for name in names]:
            process.wait_until(lambda check=check: time.sleep(1) or run(*check) is not None)

    def status(self):
        return json.loads(self._client("kvrelay", "status", "--json", "--gateway", "gateway:8000"))

    def complete(self, **body):
        headers = "-H", "content-type: application/json", "-H", "authorization: Bearer key"
        url = "http://gateway:8000/v1/completions"
        return json.loads(self._client(tool("curl"), "-sS", url, *headers, "-d", json.dumps(body)))

    def _client(self, *words):
        return run(*self.command("client", SECRETS, words), timeout=120)

    def _start(self, name):
        service = self._services[name]
        given = {k: v for k, v in service.get("environment", {}).items() if v is not None}
        arguments = service.get("command") or ()
        if "build" in service:
            image = Path(service["build"]["dockerfile"]).parent.name
            config, variables = self._images.config(image), {}
            flags = [f"--env={k}={v}" for k, v in (given | {"VLLM_NO_USAGE_STATS": 1}).items()]
            flags += [f"--volume={folder}:{folder}:ro" for folder in self._shared]
            flags += [f"--hostname={name}"]
            start = self._images.command(image, *config["Entrypoint"], *arguments, flags=flags)
            check = self._images.command(image, *config["Healthcheck"]["Test"][1:], flags=flags)
        else:
            variables, start, check = given, arguments, service["healthcheck"]["test"][1:]
        process = Process(self.command(name, variables, start), self._folder / f"{name}.log")
        self.callback(process.kill)
        return process, self.command(name, variables, check)

"""What Compose renders, with each service in namespaces of its own, as in a container."""

import contextlib
import json
import os
import re
import secrets
import shlex
import sys
import time
from pathlib import Path

import pytest

from tests.support.answers import text_of
from tests.support.models import story
from tests.support.processes import Process, eventually
from tests.support.tools import ROOT, run, tool

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="namespaces need root"),
]


def image_of(service):
    """The variables, entry point and health check of its Dockerfile."""
    if "build" not in service:
        return {}, [], service["healthcheck"]["test"][1:]
    text = Path(service["build"]["context"], service["build"]["dockerfile"]).read_text()
    assert re.findall("^USER (.*)", text, re.M)[-1] == "10001"
    pairs = [p for line in re.findall("^ENV (.*)", text, re.M) for p in shlex.split(line)]
    lists = (
        json.loads(re.search(rf"^{word}.* (\[.*)", text, re.M)[1])
        for word in ("ENTRYPOINT", "HEALTHCHECK")
    )
    return dict(pair.split("=") for pair in pairs), *lists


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


def test_services_as_compose_renders_them_make_a_real_handoff(
    tmp_path, random_llama, _starting_plain_llama
):
    given = {"KVRELAY_CLUSTER_TOKEN": "hunter2", "KVRELAY_API_KEY": "key", "OMP_NUM_THREADS": "1"}
    given |= {"KVRELAY_MODEL": str(random_llama), "KVRELAY_VLLM_FLAGS": "--dtype float32"}
    config = run(
        tool("docker-compose"),
        "-f",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format",
        "json",
        env=given,
    )
    services = json.loads(config)["services"]
    with Network(tmp_path, [*services, "client"]) as network:
        network.build()
        waits = []
        for name in "redis", *(services.keys() - {"redis"}):
            variables, entry_point, check = image_of(services[name])
            variables |= {k: v for k, v in services[name]["environment"].items() if v is not None}
            command = network.command(
                name, variables, [*entry_point, *(services[name].get("command") or ())]
            )
            process = Process(command, tmp_path / f"{name}.log")
            network.callback(process.kill)
            waits.append((process, network.command(name, variables, check)))
            if name == "redis":
                eventually(lambda: "PONG" in run(*waits[0][1]))
        for process, check in waits:
            process.wait_until(lambda check=check: time.sleep(3) or run(*check) is not None)

        def client(*words):
            return run(*network.command("client", given, words))

        def workers():
            fleet = json.loads(client("kvrelay", "status", "--json", "--gateway", "gateway:8000"))
            return {worker["role"]: worker for worker in fleet["workers"]}

        eventually(lambda: len(workers()) == 2, 30)
        body = json.dumps({"prompt": story(200), "temperature": 0, "max_tokens": 8})
        headers = "-H", "content-type: application/json", "-H", "authorization: Bearer key"
        answer = json.loads(
            client(tool("curl"), "-sS", "http://gateway:8000/v1/completions", *headers, "-d", body)
        )
        eventually(
            lambda: (workers()["decode"]["pulls"], workers()["prefill"]["pinned_blocks"]) == (1, 0)
        )
        found = workers()
    assert text_of(answer) == text_of(_starting_plain_llama.wait_until_ready().complete(story(200)))
    assert (found["decode"]["fallbacks"], found["decode"]["last_pull"]["transport"]) == ({}, "tcp")
    assert found["prefill"]["data_endpoints"] == [f"{network.addresses['prefill']}:8400"]

"""Fleets halfway through an upgrade. `make test-full` puts the old release in `.venv`."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.answers import assert_same, joined, text_of
from tests.support.fleet import Fleet
from tests.support.models import blocks_for, story
from tests.support.processes import environment
from tests.support.redis_server import RedisServer
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

OLD = ROOT / ".venv/release-70063ed"
# A module that each must have imported. For a worker, it is the old release's vLLM plugin.
SERVICES = {
    "gateway": "kvrelay_gateway.command",
    "registry": "kvrelay_registry.command",
    "prefill": "kvrelay_worker.engine.plugin",
    "decode": "kvrelay_worker.engine.plugin",
}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
QUESTION = [{"role": "user", "content": "What is the weather like in Paris?"}]
# As sitecustomize, it makes a process say where each of its kvrelay modules comes from.
WITNESS = """
import os, sys
from importlib.machinery import PathFinder

class Witness:
    def find_spec(name, path, target=None):
        if name.startswith("kvrelay") and (spec := PathFinder.find_spec(name, path)):
            os.write(2, f"imported {name} from {spec.origin}\\n".encode())

sys.meta_path.insert(0, Witness)
"""
CLIENT = """
import json, sys, kvrelay

address, prompt, options = json.loads(sys.argv[1])
with kvrelay.Client(address) as client:
    whole = client.generate(prompt, **options).choices[0].text
    chunks = client.generate_stream(prompt[1:], **options)
    streamed = "".join(choice.text for chunk in chunks for choice in chunk.choices)
    print(json.dumps([client.models(), whole, streamed]))
"""


def assert_ran_old_code(log, module):
    files = dict(found := re.findall(r"imported (\S+) from (.+)", log))
    assert module in files, log[-3000:]
    assert [file for _, file in found if not file.startswith(f"{OLD}/")] == []


@pytest.fixture(scope="module")
def old_variables(tmp_path_factory):
    """The first kvrelay on the path also supplies the entry points. The checkout must not be it."""
    assert OLD.is_dir(), f"run `make {OLD.relative_to(ROOT)}`"
    folder = tmp_path_factory.mktemp("witness")
    (folder / "sitecustomize.py").write_text(WITNESS)
    return {"PYTHONPATH": f"{OLD}{os.pathsep}{folder}", "PYTHONSAFEPATH": "1"}


@pytest.fixture
def run_old(old_variables):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=environment(**old_variables),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert_ran_old_code(done.stderr, "kvrelay")
        return done.stdout

    return run


@pytest.fixture(scope="module", params=["gateway prefill", "registry decode"], ids="old {}".format)
def mixed(request, tmp_path_factory, old_variables, random_llama, _starting_plain_llama):
    """The tests run in order, and the last one drains it."""
    folder, old = tmp_path_factory.mktemp("mixed"), request.param.split()
    with (
        contextlib.closing(RedisServer(folder)) as redis,
        contextlib.closing(Fleet(folder, redis.url, dict.fromkeys(old, old_variables))) as fleet,
    ):
        fleet.old, fleet.redis = old, redis
        for name in "prefill", "decode":
            fleet.add_worker(name, random_llama)
        fleet.wait_for("prefill", "decode")
        yield fleet


@pytest.mark.parametrize("options", [{}, STREAM], ids=["whole", "streamed"])
def test_blocks_move_and_the_answer_is_plain_vllms(mixed, plain_llama, salt, options):
    def ask(server):
        shared = options | {"cache_salt": salt, "max_tokens": 16}
        answers = server.complete(story(150), **shared), server.chat(QUESTION, **shared)
        return list(map(joined, answers) if options else answers)

    expected = ask(plain_llama)
    blocks = sum(blocks_for(answer["usage"]["prompt_tokens"]) for answer in expected)
    with mixed.counting(pulls=2, pulled_blocks=blocks):
        answers = ask(mixed)
    assert_same(answers, expected)


def test_old_services_run_only_old_code(mixed):
    for name in mixed.old:
        assert_ran_old_code(mixed.processes[name].log(), SERVICES[name])


def test_old_client(mixed, plain_llama, run_old, salt):
    options = {"temperature": 0, "max_tokens": 8, "cache_salt": salt}
    with mixed.counting(pulls=2, pulled_blocks=3 + 3):
        printed = run_old("-c", CLIENT, json.dumps([mixed.grpc_address, story(70), options]))
    texts = [text_of(plain_llama.complete(prompt)) for prompt in (story(70), story(70)[1:])]
    assert json.loads(printed) == [["model"], *texts]


def test_old_commands(mixed, run_old):
    def kvrelay(*arguments):
        return run_old("-m", "kvrelay", *arguments)

    for source in ["--port", mixed.port], ["--registry", mixed.registry]:
        rows = [line.split()[:3] for line in kvrelay("status", *source).splitlines()]
        assert all([name, name, "ready"] in rows for name in ("prefill", "decode")), rows

    with mixed.counting(pulls=1):
        report = kvrelay("doctor", "--port", mixed.port, "--redis-url", mixed.redis.url)
    assert re.search(r"^ok +prefill -> decode: 128 tokens", report, re.MULTILINE), report

    kvrelay("probe", "gateway", "--port", mixed.port)
    kvrelay("probe", "registry", "--listen", mixed.registry)
    for worker in mixed.workers().values():
        kvrelay("probe", "worker", "--grpc-port", worker["endpoint"].rpartition(":")[2])

    (new,) = {"prefill", "decode"} - set(mixed.old)
    assert f"{new} has left the fleet" in kvrelay("drain", new, "--port", mixed.port)
    assert mixed.processes[new].popen.wait(60) == 0

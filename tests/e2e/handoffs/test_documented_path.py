"""architecture.md's table of functions, against a trace of the request that it describes."""

import contextlib
import json
import re
from collections import namedtuple

import pytest

from harness.fleet import Fleet
from harness.models import story
from tests.e2e.handoffs.test_pull_ahead import SLOW_CHUNKS
from tests.support.tools import ROOT

pytestmark = pytest.mark.quick

Call = namedtuple("Call", "at_s service path stack")
Step = namedtuple("Step", "service functions file")

# Where the request is decided on, or changes hands. Whatever leads to one of these is on its path.
LANDMARKS = {
    "gateway": "Fleet.choose RelayPool.send Exchange.deliver",
    "prefill": "OwnEngine.run Owner.expect Mailbox.send Owner.progress Owner.finish Owner.pulled",
    "decode": "Planner.plan PrefillClient.call EngineGeneration.start Claimant.expect Claimant.load"
    " Peer.pull_blocks Mailbox.send EngineGeneration.outputs RelayedRequest.write",
}


@pytest.fixture(scope="module")
def calls(tmp_path_factory, random_llama):
    """Every call in a new fleet's first request, which is for a stream of a long prompt."""
    folder = tmp_path_factory.mktemp("traced")
    log = folder / "calls"
    traced = {"PYTHONPATH": str(ROOT / "tests/support/tracing"), "TEST_CALLS": str(log)}
    names = {name: {"TEST_SERVICE": name} for name in ("gateway", "prefill", "decode")}
    with contextlib.closing(Fleet(folder, variables_of=names, **traced)) as fleet:
        fleet.add_worker("prefill", random_llama, vllm_flags=SLOW_CHUNKS)
        fleet.add_worker("decode", random_llama)
        fleet.wait_for("prefill", "decode")
        log.touch()
        fleet.complete(story(400), stream=True)
        lines = log.rename(folder / "done").read_text().splitlines()
    return sorted(Call(*json.loads(line)) for line in lines)


@pytest.fixture(scope="module")
def steps():
    page = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| \d+ \| (\w+).*? \| (.+?) \| `(.+?)` \|", page, re.M)
    return [Step(where.lower(), re.findall("`(.+?)`", names), file) for where, names, file in rows]


def is_public(function):
    """A private or nested function is found by reading the public one beside it."""
    return "<" not in function and not function.rpartition(".")[2].startswith("_")


def test_no_function_on_the_path_is_left_out(calls, steps):
    listed = {(step.service, function) for step in steps for function in step.functions}
    landmarks = {(service, name) for service, names in LANDMARKS.items() for name in names.split()}
    assert landmarks <= {(call.service, call.stack[0]) for call in calls}
    reached = [call for call in calls if (call.service, call.stack[0]) in landmarks | listed]
    on_path = {(call.service, name) for call in reached for name in filter(is_public, call.stack)}
    # The commands are under every call of their processes.
    assert (
        on_path - listed - {("gateway", "gateway"), ("prefill", "worker"), ("decode", "worker")}
        == set()
    )


def test_functions_are_called_in_the_order_and_the_files_that_are_listed(calls, steps):
    later = iter(calls)
    for step in steps:
        paths = []
        for function in step.functions:
            wanted = step.service, function
            call = next((call for call in later if (call.service, call.stack[0]) == wanted), None)
            assert call, f"{wanted} is not called after the function before it"
            paths.append(call.path)
        assert any(path.endswith(f"/{step.file}") for path in paths), step

"""A worker that cannot serve yet says so, and one that never could stops before it loads."""

import contextlib
import json

import pytest

from harness.fleet import Fleet
from harness.processes import free_port, run_kvrelay

TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with contextlib.closing(Fleet(folder, KVRELAY_CLUSTER_TOKEN=TOKEN)) as fleet:
        fleet.wait_for()
        yield fleet


def attached_to_nothing(fleet):
    """It waits for its server for ever, as another worker does for its model."""
    url = f"http://127.0.0.1:{free_port()}"
    return "worker", "--attach", url, "--role", "decode", "--registry", fleet.registry


@pytest.mark.parametrize("token", [{"KVRELAY_CLUSTER_TOKEN": TOKEN[::-1]}, {}])
def test_wrong_token_stops_a_worker_that_has_not_loaded(fleet, token):
    result = run_kvrelay(*attached_to_nothing(fleet), timeout_s=30, **token)
    assert result.returncode == 1
    assert "give both the same KVRELAY_CLUSTER_TOKEN" in result.stderr


def test_worker_that_loads_is_listed_as_starting_and_is_not_ready(fleet):
    port = free_port()
    arguments = *attached_to_nothing(fleet), "--worker-id", "slow", "--grpc-port", port
    worker = fleet._start("slow", *arguments)
    (listed,) = worker.wait_until(lambda: fleet.document()["starting_workers"], 30)
    assert (listed["id"], listed["role"], fleet.workers()) == ("slow", "decode", {})
    probe = "probe", "worker", "--grpc-port", port
    worker.wait_until(lambda: "is serving at" in worker.log(), 30)
    assert "not serving" in run_kvrelay(*probe, KVRELAY_CLUSTER_TOKEN=TOKEN).stderr
    assert run_kvrelay(*probe, "--live", KVRELAY_CLUSTER_TOKEN=TOKEN).returncode == 0
    worker.close()
    status = run_kvrelay("status", "--json", "--port", fleet.port)
    document = json.loads(status.stdout)
    assert document["starting_workers"] == document["lost_workers"] == []

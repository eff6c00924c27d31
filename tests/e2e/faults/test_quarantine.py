"""Real vLLM engines, and a read over real NIXL that outlives its pull."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.fleet import Fleet, PlainServer
from harness.models import story
from harness.processes import eventually, free_port
from kvrelay.cli.source import read_registry
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from tests.support.answers import assert_same

pytestmark = pytest.mark.slow

UNSERVING = ["--worker-extension-cls", "tests.support.unserved_reads.Extension"]


@pytest.fixture
def unserved(tmp_path):
    """Reads are not served while this file exists."""
    return tmp_path / "unserved"


@pytest.fixture
def variables(unserved):
    return {"UCX_TLS": "tcp", "TEST_UNSERVED": str(unserved)}


def test_request_goes_on_while_the_blocks_of_its_failed_read_stay_out_of_use(
    tmp_path, random_llama, unserved, variables
):
    flags = ["--transport", "nixl", "--pull-timeout-seconds", 3]
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        fleet.add_worker("prefill", random_llama, flags, UNSERVING, **variables)
        fleet.add_worker("decode", random_llama, flags, **variables)
        fleet.wait_for("prefill", "decode")
        with fleet.counting(pulls=1):
            expected = fleet.complete(story(70), cache_salt="healthy")

        def quarantined_and_used():
            decode = fleet.workers()["decode"]
            return decode["quarantined_blocks"], decode["total_blocks"] - decode["free_blocks"]

        with fleet.counting(pull_failed=1):
            unserved.touch()
            assert_same(fleet.complete(story(70), cache_salt="stalled"), expected)
            eventually(lambda: quarantined_and_used() == (3, 3))
            gauge = 'kvrelay_quarantined_blocks{model="model",role="decode",worker="decode"} 3.0'
            assert gauge in fleet.http.get("/metrics").text
            unserved.unlink()
            eventually(lambda: quarantined_and_used() == (0, 0))
        with fleet.counting(pulls=1):
            assert_same(fleet.complete(story(70), cache_salt="recovered"), expected)


def test_without_a_front_end_only_that_request_waits_until_its_read_has_ended(
    tmp_path, random_llama, unserved, variables
):
    registry = Address(LOOPBACK, free_port())

    def start(role, flags=()):
        config = {
            "kv_connector": "KVRelayConnector",
            "kv_role": role,
            "kv_port": registry.port,
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"transport": "nixl", "pull_timeout_seconds": 3},
        }
        flags = ["--kv-transfer-config", json.dumps(config), *flags]
        return contextlib.closing(PlainServer(random_llama, tmp_path, flags, **variables))

    def quarantined():
        members, _ = read_registry([registry], rpc.OPEN)
        return sum(member.status.quarantined_blocks for member in members)

    with (
        ThreadPoolExecutor(1) as pool,
        start("kv_producer", UNSERVING) as prefill,
        start("kv_consumer") as decode,
    ):
        for server in prefill, decode:
            server.wait_until_ready()
        unserved.touch()
        prefill.complete(story(70), max_tokens=1, cache_salt="stalled")
        waiting = pool.submit(decode.complete, story(70), cache_salt="stalled")
        eventually(lambda: quarantined() == 3, 30)
        expected = decode.complete(story(70), cache_salt="not prefilled")
        assert not waiting.done()
        unserved.unlink()
        assert_same(waiting.result(30), expected)
        eventually(lambda: quarantined() == 0)

"""What `kvrelay status` and `kvrelay doctor` say of a fleet."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from kvrelay.cli import doctor
from kvrelay.cli.status import status
from kvrelay.cli.web import GatewayClient
from kvrelay.discovery import reader
from kvrelay.discovery.credentials import why_refused
from kvrelay.fleet.document import STARTING_SUFFIX, fleet_document
from kvrelay.fleet.pairing import model_version
from kvrelay.net.network import Network, cluster_network
from kvrelay.v1 import fleet_pb2, registry_pb2
from kvrelay_gateway.server import GatewaySettings, open_gateway
from kvrelay_registry.server import open_registry
from tests.gateway.routing.test_routing import member
from tests.support.certificates import Authority
from tests.support.front import ANY_PORT

NO_HANDOFFS = registry_pb2.ListHandoffsResponse()


@pytest.fixture
def said(monkeypatch):
    """Runs a command on a fleet's document."""

    def run(command, document):
        monkeypatch.setattr(GatewayClient, "fleet", lambda _: document)
        monkeypatch.setattr(doctor, "_machine_checks", lambda _: iter(()))
        monkeypatch.setattr(doctor, "trial_pull", lambda *_: "pulled")
        return CliRunner().invoke(command).output

    return run


def with_limits(**limits):
    members = [member(name) for name in limits]
    for one in members:
        one.worker.max_model_len = limits[one.worker.id]
    return fleet_document(members, NO_HANDOFFS)


@pytest.mark.parametrize("command", [status, doctor.doctor], ids=["status", "doctor"])
def test_unequal_length_limits_are_named_with_their_values(said, command):
    text = said(command, with_limits(d1=4096, d2=4096, d3=0, p=512))
    assert "differ in --max-model-len: 512 on p; 4096 on d1, d2" in text
    assert ("FAIL" in text.split()) == (command is doctor.doctor)
    assert "--max-model-len" not in said(command, with_limits(d1=4096, d2=0, p=4096))


def test_status_names_avoided_pairs_and_quarantined_blocks_only_if_there_are_any(said):
    decode = member("d")
    text = said(status, fleet_document([decode, member("p")], NO_HANDOFFS))
    assert text.startswith("m is healthy: 1 prefill and 1 decode workers ready.\n\n")
    decode.status.avoided_peers["p"], decode.status.quarantined_blocks = "pull_failed", 20
    text = said(status, fleet_document([decode], NO_HANDOFFS))
    assert "Handoffs from p to d keep failing: pull_failed." in text
    assert "d keeps 20 blocks in quarantine" in text


def test_rollout_shows_versions_starting_workers_and_stranded_requests_and_is_healthy(said):
    old = member("d-old", weights="old", state=fleet_pb2.WORKER_STATE_DRAINING, running=5)
    old.status.stranded_requests = 3
    new = member("d-new", weights="new")
    starting = member(f"d-next{STARTING_SUFFIX}", state=fleet_pb2.WORKER_STATE_STARTING)
    text = said(status, fleet_document([old, new, starting], NO_HANDOFFS))
    was, now = model_version(old.worker), model_version(new.worker)
    assert text.startswith("m is healthy: 0 prefill and 1 decode workers ready.\n  It has 2 vers")
    assert f"{was} on 0 prefill and 0 decode" in text and f"{now} on 0 prefill and 1 decode" in text
    assert "The drain of d-old waits for 3 requests to finish" in text
    assert f"d-old decode draining m {was} 5 (3 stranded) " in " ".join(text.split())

    text = said(status, fleet_document([starting], NO_HANDOFFS))
    assert text.startswith("Workers starting: d-next.") and "No workers" not in text
    assert "still starting" in said(doctor.doctor, fleet_document([starting], NO_HANDOFFS))
    assert "wait for d-next to start" in said(status, fleet_document([old, starting], NO_HANDOFFS))


async def test_gateway_whose_token_is_refused_says_so_and_one_with_no_registry_does_not(
    monkeypatch,
):
    checks = []
    monkeypatch.setattr(reader, "why_refused", lambda *a: checks.append(a) or why_refused(*a))

    async def ask(gateway, *flags):
        flags = f"--gateway={gateway.http_address}", *flags
        return await asyncio.to_thread(CliRunner().invoke, status, flags)

    async with open_registry(ANY_PORT, network=cluster_network("r" * 16)) as registry:
        settings = GatewaySettings([registry.address], cluster=cluster_network("g" * 16))
        async with open_gateway(settings) as gateway:
            shown, as_json = await ask(gateway), await ask(gateway, "--json")
    assert shown.exit_code and as_json.exit_code and len(checks) == 1
    assert "KVRELAY_CLUSTER_TOKEN" in str(shown.exception) and "is down" not in shown.output
    assert "KVRELAY_CLUSTER_TOKEN" in json.loads(as_json.output)["registry_refusal"]
    async with open_gateway(settings) as gateway:
        shown = await ask(gateway)
    assert (shown.exit_code, shown.output.startswith("The registry is down")) == (0, True)


@pytest.mark.parametrize("count", [3, 300])
async def test_listing_that_leaves_handoffs_out_says_so(front, count):
    await front.add_worker("d")
    owner = fleet_pb2.Worker(id="d", incarnation="1")
    for number in range(count):
        handoff = fleet_pb2.Handoff(id=f"h{number}", owner=owner, digest=b"d", secret=b"s")
        await front.registry.PublishHandoff(registry_pb2.PublishHandoffRequest(handoff=handoff))
    gateway = f"--gateway={front.gateway.http_address}"
    for source in gateway, f"--registry={front.registry_address}":
        text, as_json = [
            (await asyncio.to_thread(CliRunner().invoke, status, [source, *flags])).output
            for flags in ([], ["--json"])
        ]
        assert json.loads(as_json)["total_handoffs"] == count
        assert ("These are 256 of 300 live handoffs." in text) == (count == 300)


async def test_status_says_how_to_reach_a_gateway_with_tls(start_front, tmp_path):
    tls = Authority(tmp_path / "tls")
    address = (await start_front(public=Network(cert=tls.cert, key=tls.key))).gateway.http_address
    for url, cure in (address, "pass --tls-ca, or"), (f"https://{address}", "pass its authority"):
        result = await asyncio.to_thread(CliRunner().invoke, status, [f"--gateway={url}"])
        assert cure in str(result.exception)

"""What `kvrelay status` and `kvrelay doctor` say of a fleet."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from kvrelay.cli import doctor
from kvrelay.cli.status import status
from kvrelay.cli.web import GatewayClient
from kvrelay.fleet.document import fleet_document
from kvrelay.net.network import Network
from kvrelay.v1 import fleet_pb2, registry_pb2
from tests.gateway.routing.test_routing import member
from tests.support.certificates import Authority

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

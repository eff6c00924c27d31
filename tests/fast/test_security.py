"""Tokens, API keys and TLS, on real servers."""

import asyncio
import contextlib
import dataclasses
import ssl
import sys

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay import Client, rpc
from kvrelay.addresses import LOOPBACK, Address
from kvrelay.cli.main import main
from kvrelay.errors import SetupError
from kvrelay.network import Network, cluster_network
from kvrelay.v1 import owner_pb2, registry_pb2, worker_pb2
from kvrelay.v1.owner_pb2_grpc import OwnerServiceStub, add_OwnerServiceServicer_to_server
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from kvrelay_worker.handoff.configure import read_settings
from kvrelay_worker.handoff.publisher import OwnerService
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports import Transports
from kvrelay_worker.transports.base import PullError, RankSettings
from kvrelay_worker.transports.grants import Grant, Grants
from tests.support import ranks
from tests.support.caches import ArrayCache
from tests.support.certificates import Authority
from tests.support.front import PATH
from tests.support.grpc_checks import refused
from tests.support.processes import run_kvrelay

Code = grpc.StatusCode
TOKEN = Network(("new", "old"))


async def list_workers(address, network):
    async with rpc.channel(address, network) as channel:
        return await RegistryServiceStub(channel).ListWorkers(registry_pb2.ListWorkersRequest())


async def test_cluster_token_guards_every_internal_call_but_health(start_front):
    front = await start_front(cluster=TOKEN)
    worker = await front.add_worker("d")
    assert (await front.http.post(PATH, json={})).status_code == 418
    assert (await list_workers(front.registry_address, Network(("old",)))).members
    service = OwnerService(None, "1")
    owner = rpc.Server(owner_pb2.DESCRIPTOR, add_OwnerServiceServicer_to_server, service, TOKEN)
    owner_address = str(await owner.start(Address(LOOPBACK, 0)))
    async with rpc.channel(owner_address, TOKEN) as channel:
        await OwnerServiceStub(channel).Ping(owner_pb2.PingRequest(incarnation="1"))
    servers = {
        front.registry_address: registry_pb2,
        worker.endpoint: worker_pb2,
        owner_address: owner_pb2,
    }
    for address, proto in servers.items():
        (service,) = proto.DESCRIPTOR.services_by_name.values()
        for network in rpc.OPEN, Network(("wrong",)):
            async with rpc.channel(address, network) as channel:
                for method in service.methods:
                    call = channel.unary_unary(f"/{service.full_name}/{method.name}")(b"")
                    assert "cluster token" in await refused(call, Code.UNAUTHENTICATED)
                await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    await owner.stop()


@pytest.mark.parametrize("name", ["tcp", "local"])
@pytest.mark.parametrize("tokens", [(), ("wrong",), ("old",)])
def test_data_path_wants_the_cluster_token_as_well_as_the_handoffs_secret(name, tokens):
    source, destination, grants = ArrayCache(2, seed=1), ArrayCache(2, seed=2), Grants()
    grants.grant(Grant("h", b"secret", ((1,),)))
    arguments = "h", b"secret", Plan(((1,),), ((1,),))
    with (
        contextlib.closing(
            Transports([name], RankSettings(network=TOKEN), source.cache, grants)
        ) as server,
        contextlib.closing(
            Transports([name], RankSettings(network=Network(tokens)), destination.cache, None)
        ) as client,
    ):
        endpoint = server.registrations[name].endpoint
        link, checker = client.by_name[name].connect(endpoint), client.checker(endpoint)
        for call in link.pull_blocks, checker.verify:
            with (
                contextlib.nullcontext()
                if "old" in tokens
                else pytest.raises(PullError, match="refused")
            ):
                call(*arguments)
    assert (destination.kv[:, 1] == source.kv[:, 1]).all() == ("old" in tokens)


def test_datadist_links_only_with_the_cluster_token(rank_processes):
    pair = ranks.Pair("datadist", *rank_processes, "MLA", network=TOKEN)
    pair.pull(([1], [1]))
    pair.start_source(network=Network(("another",)))
    with pytest.raises(PullError, match="cluster tokens differ"):
        pair.pull(([2], [2]))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("registry --listen 0.0.0.0:0", "needs a cluster token"),
        ("gateway --host 0.0.0.0", "needs a cluster token"),
        ("worker model --role decode --host ::", "needs a cluster token"),
        ("up --host 0.0.0.0", "needs --api-key"),
        ("gateway --api-key=", "--api-key takes printable ASCII"),
        ("worker model --role decode --cluster-token=a,", "--cluster-token takes printable"),
        ("gateway --tls-cert /dev/null", "give both --tls-cert and --tls-key"),
        ("gateway --tls-cert /dev/null --tls-key /dev/null", "not a PEM certificate"),
        ("registry --cluster-tls-ca /no/such/file", "cannot read /no/such/file"),
        ("registry --cluster-mtls", "needs --cluster-tls-ca"),
        ("worker model --role prefill --advertise-host 0.0.0.0", "no peer can dial"),
        # An address for documentation. The command stops before it sends anything.
        ("worker model --role prefill --registry 192.0.2.1:8100", "on another machine"),
    ],
)
def test_unsafe_or_senseless_setting_is_refused_at_the_start(command, cause, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["kvrelay", *command.split()])
    with pytest.raises(SystemExit, match=cause):
        main()


def test_up_wants_an_api_key_even_with_a_cluster_token(monkeypatch):
    monkeypatch.setenv("KVRELAY_CLUSTER_TOKEN", "token")
    monkeypatch.setattr("kvrelay.cli.up.reserve_ports", lambda *_: pytest.fail("it went on"))
    monkeypatch.setattr(sys, "argv", ["kvrelay", "up", "--host", "0.0.0.0"])
    with pytest.raises(SystemExit, match="needs --api-key"):
        main()


def test_token_or_insecure_allows_any_address():
    TOKEN.check_host("0.0.0.0", insecure=False)
    rpc.OPEN.check_host("0.0.0.0", insecure=True)
    assert "new" not in repr(TOKEN) + repr(RankSettings(network=TOKEN))


def test_connector_alone_follows_the_same_rule_and_keeps_the_token_out_of_vllms_log(monkeypatch):
    settings, _ = read_settings("KVRelayConnector", 1, 14579, {"host": "0.0.0.0"}, {})
    with pytest.raises(SetupError, match="needs a cluster token"):
        settings.check()
    monkeypatch.setenv("KVRELAY_CLUSTER_TOKEN", "hunter2")
    settings.check()
    assert "hunter2" not in repr(settings)
    with pytest.raises(SetupError, match="KVRELAY_CLUSTER_TOKEN"):
        read_settings("KVRelayConnector", 1, 14579, {"cluster_token": "hunter2"}, {})


async def test_api_key_guards_all_but_probes_scrapes_and_the_empty_page(start_front):
    front = await start_front(public=Network(("one", "two")))
    app = await front.add_worker("d")
    for headers in (
        {},
        {"authorization": "Bearer three"},
        {"authorization": "one"},
        {"x-api-key": ""},
    ):
        for path in "/fleet", "/trends", "/tokenizer_info", "/v1/models":
            assert (await front.http.get(path, headers=headers)).status_code == 401
        assert (await front.http.post(PATH, json={}, headers=headers)).status_code == 401
    await refused(asyncio.to_thread(front.grpc.models), Code.UNAUTHENTICATED)
    await refused(asyncio.to_thread(list, front.grpc.generate_stream("a")), Code.UNAUTHENTICATED)
    assert app.bodies == []
    for path in "/", "/health", "/ready", "/metrics", "/targets":
        assert (await front.http.get(path)).status_code == 200
    for headers in {"authorization": "bearer one"}, {"x-api-key": "two"}:
        assert (await front.http.post(PATH, json={}, headers=headers)).status_code == 418
    with Client(str(front.gateway.grpc_address), api_key="two") as client:
        assert await asyncio.to_thread(client.models) == ["m"]


@pytest.mark.parametrize("mutual", [False, True])
async def test_tls_within_the_fleet(start_front, tmp_path, mutual):
    ours, theirs = Authority(tmp_path / "ours", "fleet"), Authority(tmp_path / "theirs", "fleet")
    network = cluster_network(None, ours.cert, ours.key, ours.ca, "fleet", mutual)
    front = await start_front(cluster=network)
    await front.add_worker("d")
    assert (await front.http.post(PATH, json={})).status_code == 418
    anonymous = dataclasses.replace(network, cert="", key="")
    strangers = [rpc.OPEN, theirs.network(server_name="fleet"), ours.network(server_name="other")]
    if mutual:
        strangers += [anonymous, theirs.network(ca=ours.ca, server_name="fleet")]
    else:
        assert (await list_workers(front.registry_address, anonymous)).members
    for stranger in strangers:
        await refused(list_workers(front.registry_address, stranger), Code.UNAVAILABLE)


@pytest.mark.parametrize("mutual", [False, True])
async def test_tls_for_clients(start_front, tmp_path, mutual):
    ours = Authority(tmp_path / "ours")
    front = await start_front(public=ours.network(tokens=("key",), mutual=mutual))
    await front.add_worker("d")
    context, own = ssl.create_default_context(cafile=ours.ca), {}
    url, target = f"https://{front.gateway.http_address}", str(front.gateway.grpc_address)

    async def ask_over_http():
        async with httpx.AsyncClient(verify=context, trust_env=False) as client:
            return await client.post(url + PATH, json={}, headers={"x-api-key": "key"})

    def ask_over_grpc():
        with Client(target, api_key="key", tls_ca=ours.ca, **own) as client:
            return client.models()

    with pytest.raises(httpx.TransportError):
        await front.http.get("/health")
    if mutual:
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            await ask_over_http()
        await refused(asyncio.to_thread(ask_over_grpc), Code.UNAVAILABLE)
        context.load_cert_chain(ours.cert, ours.key)
        own = {"tls_cert": ours.cert, "tls_key": ours.key}
    else:
        status = "status", "--gateway", url, "--tls-ca", ours.ca, "--api-key", "key"
        assert "decode" in (await asyncio.to_thread(run_kvrelay, *status)).stdout
    assert (await ask_over_http()).status_code == 418
    assert await asyncio.to_thread(ask_over_grpc) == ["m"]

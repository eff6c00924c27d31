"""Tokens, API keys and TLS, on real servers."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import socket
import ssl
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import grpc
import httpx
import pytest

from harness.app_backend import AppBackend, serving_meddled
from harness.meddler import MEDDLER_HOST, Meddler
from harness.processes import free_port, run_kvrelay
from kvrelay import Client
from kvrelay.cli.main import main
from kvrelay.errors import SetupError
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.net.network import Network, cluster_network, token_for
from kvrelay.net.up_token import sharing_token
from kvrelay.v1 import owner_pb2, registry_pb2, worker_pb2
from kvrelay.v1.owner_pb2_grpc import OwnerServiceStub, add_OwnerServiceServicer_to_server
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from kvrelay_registry.server import open_registry
from kvrelay_worker.handoff.configure import read_settings
from kvrelay_worker.handoff.publisher import OwnerService
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports import Transports, choose
from kvrelay_worker.transports.base import PullError, RankSettings
from kvrelay_worker.transports.grants import Grant, Grants
from tests.support import ranks
from tests.support.caches import ArrayCache
from tests.support.certificates import Authority
from tests.support.front import PATH, App
from tests.support.grpc_checks import refused

Code = grpc.StatusCode
NEW, OLD, WRONG = (f"the-{word}-cluster-token" for word in ("new", "old", "wrong"))
TOKEN = cluster_network(f"{NEW},{OLD}")


async def list_workers(address, network):
    async with rpc.channel(address, network) as channel:
        return await RegistryServiceStub(channel).ListWorkers(registry_pb2.ListWorkersRequest())


@pytest.fixture(params=["token alone", "own authority"])
def network_of(request, tmp_path):
    """Gives the network of a fleet's service that has these tokens."""
    if request.param == "token alone":
        return cluster_network
    ours = Authority(tmp_path / "ours", "fleet")
    return lambda tokens: cluster_network(tokens, ours.cert, ours.key, ours.ca, "fleet")


async def test_cluster_token_guards_every_internal_call(start_front, network_of):
    front = await start_front(cluster=network_of(NEW))
    worker = await front.add_worker("d")
    assert (await front.http.post(PATH, json={})).status_code == 418
    service = OwnerService(None, "1")
    add = add_OwnerServiceServicer_to_server
    owner = rpc.Server(owner_pb2.DESCRIPTOR, add, service, network_of(NEW))
    owner_address = str(await owner.start(Address(LOOPBACK, 0)))
    async with rpc.channel(owner_address, network_of(NEW)) as channel:
        await OwnerServiceStub(channel).Ping(owner_pb2.PingRequest(incarnation="1"))
    servers = {
        front.registry_address: registry_pb2,
        worker.endpoint: worker_pb2,
        owner_address: owner_pb2,
    }
    # The last trusts the fleet, but cannot show that it belongs to it.
    for stranger in rpc.OPEN, network_of(WRONG), network_of(f"{WRONG},{NEW}"):
        for address, proto in servers.items():
            (service,) = proto.DESCRIPTOR.services_by_name.values()
            async with rpc.channel(address, stranger) as channel:
                for method in service.methods:
                    with pytest.raises(grpc.aio.AioRpcError) as raised:
                        await channel.unary_unary(f"/{service.full_name}/{method.name}")(b"")
                    assert raised.value.code() in (Code.UNAUTHENTICATED, Code.UNAVAILABLE)
                assert "cluster token" in rpc.cause_of(raised.value)
    await owner.stop()


async def test_neither_token_nor_prompt_shows_on_the_wire(start_front, network_of):
    front = await start_front(cluster=network_of(NEW))
    worker = App("d", "m")
    serving = serving_meddled(AppBackend(worker, 10), network_of(NEW))
    async with (
        serving as (
            calls,
            requests,
            endpoint,
        )
    ):
        calls.recording, requests.recording = [], []
        await front.join("d", endpoint)
        body = {"model": "m", "prompt": "a private matter"}
        assert (await front.http.post(PATH, json=body)).status_code == 418
    wire = b"".join(calls.recording + requests.recording)
    assert calls.recording and requests.recording and b"private" in worker.bodies[0]
    assert not any(s.encode() in wire for s in ("private", NEW, *network_of(NEW).tokens))
    assert NEW not in network_of(NEW).tokens


@contextlib.contextmanager
def data_path(name, of_source, of_reader):
    """Yields a pull and its check through a meddler, and whether the block has arrived."""
    source, destination, grants = ArrayCache(2, seed=1), ArrayCache(2, seed=2), Grants()
    grants.grant(Grant("h", b"the secret", ((1,),)))
    port = free_port()
    theirs = RankSettings(network=of_source, port=port, advertise_host=MEDDLER_HOST)
    ours = RankSettings(network=of_reader, verify="full")
    with (
        contextlib.closing(Meddler(port)) as meddler,
        contextlib.closing(Transports([name], theirs, source.cache, grants)) as server,
        contextlib.closing(Transports([name], ours, destination.cache, None)) as client,
    ):
        meddler.recording, endpoint = [], server.registrations[name].endpoint
        link, checker = client.by_name[name].connect(endpoint), client.checker(endpoint)
        arguments = "h", b"the secret", Plan(((1,),), ((1,),))
        yield SimpleNamespace(
            calls=[partial(call, *arguments) for call in (link.pull_blocks, checker.verify)],
            has_arrived=lambda: (destination.kv[:, 1] == source.kv[:, 1]).all(),
            kv=source.kv[:, 1],
            recording=meddler.recording,
        )


@pytest.mark.parametrize("name", ["tcp", "local"])
def test_data_path_wants_the_cluster_token_as_well_as_the_handoffs_secret(name, network_of):
    for stranger in rpc.OPEN, network_of(WRONG), network_of(f"{WRONG},{NEW}"):
        with data_path(name, network_of(NEW), stranger) as path:
            for call in path.calls:
                with pytest.raises(PullError):
                    call()
            assert not path.has_arrived()


def test_reader_shows_no_secret_to_a_source_without_the_token():
    for impostor in rpc.OPEN, cluster_network(f"{WRONG},{NEW}"):
        with data_path("tcp", impostor, cluster_network(NEW)) as path:
            with pytest.raises(PullError, match="cluster tokens or TLS differ"):
                path.calls[0]()
            assert b"the secret" not in b"".join(path.recording)


def test_neither_kv_nor_its_key_can_be_read_off_the_wire(network_of, monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", lambda size: b"k" * size)
    with data_path("tcp", network_of(NEW), network_of(NEW)) as path:
        path.calls[0]()
        wire = b"".join(path.recording)
        assert path.has_arrived() and len(wire) > path.kv.nbytes
    values = [row.tobytes() for row in path.kv.reshape(-1, 2)]
    assert not any(part in wire for part in (b"the secret", b"k" * 8, *values))


async def test_each_step_of_a_rotation_works_with_the_next(network_of):
    steps = [network_of(tokens) for tokens in (OLD, f"{OLD},{NEW}", f"{NEW},{OLD}", NEW)]
    for pair in itertools.pairwise(steps):
        for server, client in pair, pair[::-1]:
            async with open_registry(Address(LOOPBACK, 0), network=server) as registry:
                await list_workers(str(registry.address), client)
            with data_path("tcp", server, client) as path:
                path.calls[0]()
                assert path.has_arrived()


@pytest.mark.parametrize("device_type", ["cuda", "npu"])
def test_with_an_own_authority_auto_picks_only_what_encrypts(tmp_path, device_type):
    cache = dataclasses.replace(ArrayCache(1).cache, device_type=device_type)
    network = Authority(tmp_path / "ours").network()
    with mock.patch("importlib.util.find_spec", return_value=True):
        assert choose("auto", cache, network) == ["tcp"] != choose("auto", cache, TOKEN)
    assert choose("nixl,tcp", cache, network) == ["nixl", "tcp"]


@pytest.mark.parametrize(("setting", "transports"), [("auto", "^tcp"), ("nixl", None)])
def test_nixl_that_was_not_named_never_uses_plain_tcp(monkeypatch, setting, transports):
    monkeypatch.setattr(os, "environ", {"KVRELAY_CLUSTER_TOKEN": NEW})
    monkeypatch.setattr("kvrelay_worker.transports.nixl.Agent", mock.Mock())
    settings, _ = read_settings("KVRelayConnector", 1, 14579, {"transport": setting}, {})
    Transports(["nixl"], settings.for_rank(0), ArrayCache(1).cache, None).close()
    assert os.environ.get("UCX_TLS") == transports


def test_datadist_links_only_with_the_cluster_token(rank_processes, network_of):
    pair = ranks.Pair("datadist", *rank_processes, "MLA", network=network_of(NEW))
    pair.pull(([1], [1]))
    pair.start_source(network=network_of(WRONG))
    with pytest.raises(PullError, match=r"cluster tokens (or TLS )?differ"):
        pair.pull(([2], [2]))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("registry --listen 0.0.0.0:0", "needs a cluster token"),
        ("gateway --host 0.0.0.0", "needs --api-key, or --insecure"),
        (f"gateway --host 0.0.0.0 --cluster-token {NEW}", "needs --api-key, or --insecure"),
        ("registry --cluster-token hunter2", "too short"),
        (f"worker model --role decode --cluster-token {NEW},hunter2", "too short"),
        ("worker model --role decode --host ::", "needs a cluster token"),
        ("up --host 0.0.0.0", "needs --api-key"),
        ("gateway --api-key=", "--api-key is empty"),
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
    monkeypatch.setattr(os, "environ", dict(os.environ))  # A worker exports its token.
    monkeypatch.setattr(sys, "argv", ["kvrelay", *command.split()])
    with pytest.raises(SystemExit, match=cause):
        main()


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        *((command, "KVRELAY_API_KEY") for command in ("gateway", "up")),
        *((c, "KVRELAY_CLUSTER_TOKEN") for c in ("gateway", "registry", "worker m --role decode")),
        ("up", "VLLM_API_KEY"),
        ("up", "KVRELAY_CLUSTER_TOKEN"),
    ],
)
def test_empty_secret_in_a_variable_is_an_error(command, variable):
    ports = ["--port", free_port()] * (command in ("gateway", "up"))
    ended = run_kvrelay(*command.split(), *ports, timeout_s=30, **{variable: ""})
    assert ended.returncode and "is empty" in ended.stderr


def test_only_the_same_user_gets_the_token_of_up(monkeypatch):
    service = Address(LOOPBACK, free_port())
    with sharing_token(NEW, service.port):
        assert (token_for(service, None), token_for(service, OLD)) == (NEW, OLD)
        # An address for documentation, to which nothing is sent.
        assert token_for(Address("192.0.2.1", service.port), None) is None
        monkeypatch.setattr(os, "geteuid", mock.Mock(return_value=os.geteuid() + 1))
        with socket.socket(socket.AF_UNIX) as another_user:
            another_user.connect(f"\0kvrelay-up-{service.port}")
            assert another_user.recv(100) == b""
        assert token_for(service, None) is None
        monkeypatch.undo()
    assert token_for(service, None) is None


def test_up_wants_an_api_key_even_with_a_cluster_token(monkeypatch):
    monkeypatch.setenv("KVRELAY_CLUSTER_TOKEN", NEW)
    monkeypatch.setattr("kvrelay.cli.up.reserve_ports", lambda *_: pytest.fail("it went on"))
    monkeypatch.setattr(sys, "argv", ["kvrelay", "up", "--host", "0.0.0.0"])
    with pytest.raises(SystemExit, match="needs --api-key"):
        main()


def test_token_or_insecure_allows_any_address():
    TOKEN.check_host("0.0.0.0", insecure=False)
    rpc.OPEN.check_host("0.0.0.0", insecure=True)
    shown = repr(RankSettings(network=TOKEN))
    assert not any(secret in shown for secret in (NEW, *TOKEN.tokens, "PRIVATE KEY"))


def test_connector_alone_follows_the_same_rule_and_keeps_the_token_out_of_vllms_log(monkeypatch):
    settings, _ = read_settings("KVRelayConnector", 1, 14579, {"host": "0.0.0.0"}, {})
    with pytest.raises(SetupError, match="needs a cluster token"):
        settings.check()
    monkeypatch.setenv("KVRELAY_CLUSTER_TOKEN", NEW)
    settings.check()
    assert NEW not in repr(settings)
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
        for path in "/fleet", "/trends", "/trace", "/tokenizer_info", "/v1/models":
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

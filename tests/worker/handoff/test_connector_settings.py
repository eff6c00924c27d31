"""The connector's settings and parameters when it runs without kvrelay's worker."""

import contextlib
import socket

import pytest

from harness.processes import free_port
from kvrelay.errors import SetupError
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.v1.control_pb2 import KvRequest, PullRequest
from kvrelay.v1.fleet_pb2 import ROLE_BOTH, ROLE_DECODE, ROLE_PREFILL, Handoff
from kvrelay.v1.registry_pb2 import ListWorkersRequest
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from kvrelay_worker import transfer_params
from kvrelay_worker.handoff import embedded_registry
from kvrelay_worker.handoff.configure import read_settings
from kvrelay_worker.handoff.standalone_mode import StandaloneMode


def read(extra=None, environment=None, role=ROLE_PREFILL, name="KVRelayConnector"):
    return read_settings(name, role, 14579, extra or {}, environment or {})


def test_with_no_registry_named_the_producer_hosts_one_at_kv_port():
    (producer, notes), (consumer, _) = read(), read(role=ROLE_DECODE)
    assert producer.registry == consumer.registry == "127.0.0.1:14579"
    assert (producer.hosts_registry, consumer.hosts_registry, notes) == (True, False, [])
    assert not read({"registry": "127.0.0.1:8100"})[0].hosts_registry


def test_extra_config_wins_over_variables_and_those_over_old_names():
    environment = {"LLMDATADIST_COMM_PORT": "1", "KVRELAY_DATA_PORT": "2"}
    name = "AscendHcclConnector"
    assert read({}, environment, name=name)[0].data_port == 2
    assert read({"data_port": 3}, environment, name=name)[0].data_port == 3


def test_simple_connectors_settings_are_honoured_or_reported():
    extra = {
        "prefill_device_ips": ["192.0.2.1", "192.0.2.2"],
        "decode_device_ips": ["192.0.2.3"],
        "llmdatadist_comm_port": 26000,
        "proxy_ip": "192.0.2.9",
        "proxy_port": "30001",
        "http_port": "8100",
        "misspelt": 1,
    }
    environment = {"LLMDATADIST_SYNC_CACHE_WAIT_TIME": "5000"}
    for role, ips, port in (ROLE_PREFILL, "prefill", 26000), (ROLE_DECODE, "decode", 0):
        settings, notes = read(extra, environment, role, "AscendSimpleConnector")
        assert list(settings.device_ips) == extra[f"{ips}_device_ips"]
        assert (settings.data_port, settings.pull_timeout_seconds) == (port, 5)
        assert {note.split()[0] for note in notes} == {
            *extra,
            *environment,
            "AscendSimpleConnector",
        }


def test_hccl_connectors_variables_are_honoured():
    environment = {"PROMPT_DEVICE_ID": "0,1", "DECODE_DEVICE_ID": "2, 3", "HCCN_PATH": "/opt/tool"}
    settings, _ = read({}, environment, ROLE_DECODE, "AscendHcclConnector")
    assert (settings.device_ids, settings.hccn_tool) == ((2, 3), "/opt/tool")
    assert read({}, environment)[0].device_ids == ()


def test_cache_manager_connectors_variables_are_honoured():
    environment = {
        "DISAGGREGATED_PREFILL_RANK_TABLE_PATH": "table.json",
        "VLLM_ASCEND_LLMDD_RPC_IP": "0.0.0.0",
        "VLLM_ASCEND_LLMDD_RPC_PORT": "5557",
        "ASCEND_TRANSFER_TIMEOUT": "33064",
    }
    settings, _ = read({}, environment, name="LLMDataDistCMgrConnector")
    assert (settings.rank_table, settings.owner_port) == ("table.json", 5557)
    assert (settings.host, settings.advertise_host) == ("0.0.0.0", "127.0.0.1")
    assert settings.pull_timeout_seconds == 33.064


@pytest.mark.parametrize(
    ("extra", "environment", "cause"),
    [
        ({"data_port": 70000}, {}, "data_port cannot be 70000"),
        ({"registry": "no port"}, {}, "registry: 'no port' is not HOST:PORT"),
        ({}, {"KVRELAY_PIN_LEASE_SECONDS": "0"}, "KVRELAY_PIN_LEASE_SECONDS cannot be '0'"),
        ({}, {"PROMPT_DEVICE_ID": "0,x"}, "PROMPT_DEVICE_ID cannot be"),
    ],
)
def test_bad_setting_is_named(extra, environment, cause):
    with pytest.raises(SetupError, match=cause):
        read(extra, environment, name="AscendHcclConnector")


def test_only_an_engine_that_may_produce_opens_ports_and_hosts_the_registry():
    for role, produces in (ROLE_PREFILL, True), (ROLE_BOTH, True), (ROLE_DECODE, False):
        settings, _ = read(role=role)
        assert (settings.hosts_registry, settings.for_rank(0).serves_blocks) == (produces, produces)


def test_old_connectors_have_no_kv_both():
    with pytest.raises(SetupError, match="AscendHcclConnector has no kv_role kv_both"):
        read(role=ROLE_BOTH, name="AscendHcclConnector")


def mode(role):
    return StandaloneMode(read(role=role)[0], role)


@pytest.mark.parametrize(
    ("params", "is_one_token", "prefill", "decode", "both"),
    [
        ({"do_remote_decode": True}, False, "prefill", "pull", "prefill"),
        ({"do_remote_prefill": True}, True, "", "pull", "pull"),
        (None, True, "prefill", "pull", ""),
        (None, False, "", "pull", ""),
        ("text", True, "", "pull", ""),
    ],
)
def test_what_a_request_asks_of_each_role(params, is_one_token, prefill, decode, both):
    roles = ROLE_PREFILL, ROLE_DECODE, ROLE_BOTH
    asked = [mode(role).read_request(params, is_one_token) for role in roles]
    assert ["".join(field.name for field, _ in one.ListFields()) for one in asked] == [
        prefill,
        decode,
        both,
    ]


def test_proxys_parameters_name_a_record_and_never_carry_one():
    handoff = Handoff(id="a" * 32, digest=bytes(32), secret=b"hunter2", owner_endpoint="h:1")
    params = mode(ROLE_PREFILL).reply(handoff)
    assert "hunter2" not in str(params)
    forged = params | transfer_params.to_params(
        KvRequest(pull=transfer_params.pull_request(handoff))
    )
    assert mode(ROLE_DECODE).read_request(forged, False).pull == PullRequest(
        handoff_id=handoff.id, digest=handoff.digest
    )


@pytest.mark.parametrize("params", [None, "text", {}, {"handoff_id": 5, "digest": ["x"]}])
def test_parameters_that_name_no_record_leave_the_match_to_content(params):
    assert mode(ROLE_DECODE).read_request(params, False) == KvRequest(pull=PullRequest())


async def test_second_producer_shares_the_embedded_registry_and_takes_it_over():
    address = Address(LOOPBACK, free_port())
    async with contextlib.AsyncExitStack() as first, contextlib.AsyncExitStack() as second:
        await first.enter_async_context(embedded_registry.embedded_registry(address, rpc.OPEN))
        await second.enter_async_context(embedded_registry.embedded_registry(address, rpc.OPEN))
        await first.aclose()
        async with rpc.channel(str(address)) as channel:
            call = RegistryServiceStub(channel).ListWorkers
            assert not (await call(ListWorkersRequest(), timeout=10, wait_for_ready=True)).members


async def test_kv_port_that_something_else_holds_is_refused(monkeypatch):
    monkeypatch.setattr(embedded_registry, "_START_TIMEOUT_S", 0.2)
    with socket.create_server((LOOPBACK, 0)) as busy, pytest.raises(SetupError, match="in use"):
        async with embedded_registry.embedded_registry(Address(*busy.getsockname()), rpc.OPEN):
            pass

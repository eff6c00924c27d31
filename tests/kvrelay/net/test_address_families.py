"""Each wildcard means on every port what it means to `vllm serve`."""

import contextlib
import socket

import pytest

from harness.processes import KVRELAY, Process, free_port, run_kvrelay
from kvrelay.net.addresses import Address

pytestmark = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="there is no IPv6")

IPV4, IPV6 = "127.0.0.1", "::1"


def reached_from(port):
    hosts = set()
    for host in IPV4, IPV6:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((host, port)):
            hosts.add(host)
    return hosts


@pytest.mark.parametrize(
    ("host", "expected"), [("::", {IPV4, IPV6}), ("0.0.0.0", {IPV4}), ("[::1]", {IPV6})]
)
def test_every_port_and_command(tmp_path, host, expected):
    ports = registry, metrics, http, grpc = [free_port() for _ in range(4)]
    reached = max(expected)
    variables = {
        "KVRELAY_HOST": host,
        "KVRELAY_LISTEN": str(Address(host.strip("[]"), registry)),
        "KVRELAY_REGISTRY": str(Address(reached, registry)),
        "KVRELAY_METRICS_PORT": str(metrics),
        "KVRELAY_PORT": str(http),
        "KVRELAY_GRPC_PORT": str(grpc),
        "KVRELAY_CLUSTER_TOKEN": "0123456789abcdef",
    }
    key = {"VLLM_API_KEY": "key"}
    with contextlib.ExitStack() as stack:
        for name in "registry", "gateway":
            process = Process([*KVRELAY, name], tmp_path / name, **variables, **key)
            stack.enter_context(contextlib.closing(process))
        process.wait_until(lambda: all(map(reached_from, ports)), 30)
        assert [reached_from(port) for port in ports] == [expected] * 4
        for name in "registry", "gateway":
            assert run_kvrelay("probe", name, **variables).returncode == 0
        assert "No workers" in run_kvrelay("status", **variables).stdout
        keyless = run_kvrelay("status", "--gateway", Address(reached, http))
        assert "API key" in keyless.stderr

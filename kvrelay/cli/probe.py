"""`kvrelay probe`: a health check for a container's service."""

from typing import Any

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.cli import options
from kvrelay.cli.web import GatewayClient
from kvrelay.errors import SetupError
from kvrelay.net import rpc
from kvrelay.net.addresses import Address, own_host
from kvrelay.net.network import Network, cluster_network, token_for


@click.command()
@click.argument(
    "service", type=click.Choice(["registry", "worker", "gateway"]), envvar="KVRELAY_SERVICE"
)
@options.option(
    "--listen", type=options.ADDRESS, default=options.DEFAULT_REGISTRY, help="The registry's."
)
@options.host("The worker's or the gateway's.")
@options.http_port
@options.port("--grpc-port", "The worker's.")
@options.option("--tls-cert", metavar="FILE", help="The gateway's.")
@options.option("--live", is_flag=True, help="Fail only if it needs a restart.")
@options.cluster
def probe(
    service: str,
    listen: Address,
    host: str,
    port: int,
    grpc_port: int,
    tls_cert: str | None,
    live: bool,
    **cluster: Any,
) -> None:
    """Exit with 0 if a service on this machine is healthy.

    It reads that service's variables. A worker passes once it has joined, and until it drains.
    """
    if service == "gateway":
        url = f"{'https' if tls_cert else 'http'}://{Address(own_host(host), port)}"
        gateway = GatewayClient(url, Network(ca=tls_cert or ""), check_hostname=False)
        status, _ = gateway.call("/health")
        is_healthy = status == 200
    else:
        bound = listen if service == "registry" else Address(host, grpc_port)
        target = Address(own_host(bound.host), bound.port)
        question = health_pb2.HealthCheckRequest(service=rpc.LIVENESS if live else "")
        cluster["cluster_token"] = token_for(target, cluster["cluster_token"])
        with rpc.blocking_channel(str(target), cluster_network(**cluster)) as channel:
            try:
                health: Any = health_pb2_grpc.HealthStub(channel)
                answer = health.Check(question, timeout=5)
            except grpc.RpcError as error:
                raise SetupError(
                    f"no {service} answers at {target}: {rpc.cause_of(error)}"
                ) from None
        is_healthy = answer.status == health_pb2.HealthCheckResponse.SERVING
    if not is_healthy:
        raise SetupError(f"the {service} is not serving")

"""`kvrelay gateway`: the service's flags and entry point."""

import logging
import os
import resource
from typing import Any

import click

from kvrelay.cli import options
from kvrelay.errors import SetupError
from kvrelay.memory import collect_by_the_clock, reuse_freed_pages
from kvrelay.net.addresses import Address
from kvrelay.net.network import cluster_network, public_network, token_for
from kvrelay.serving_api.server_flags import KEY_VARIABLE
from kvrelay.tasks import never_preempt, run_service, stop_signal, until_first
from kvrelay_gateway.api.admission import DEFAULT_MAX_REQUESTS, DEFAULT_MEMORY_MIB
from kvrelay_gateway.server import GatewaySettings, open_gateway

log = logging.getLogger(__name__)


@click.command()
@options.registry
@options.host()
@options.http_port
@options.grpc_port
@options.drain_seconds(30)
@options.max_requests(DEFAULT_MAX_REQUESTS)
@options.option(
    "--request-memory-mib",
    type=click.IntRange(min=1),
    metavar="MIB",
    default=DEFAULT_MEMORY_MIB,
    help="How much memory the requests that it holds may take. More are turned away.",
)
@options.api_key
@options.tls
@options.tls_client_ca
@options.cluster
@options.insecure
@options.unlogged_paths
@options.telemetry
def gateway(
    registry: list[Address],
    host: str,
    port: int,
    grpc_port: int,
    drain_seconds: int,
    max_requests: int,
    request_memory_mib: int,
    api_key: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    tls_client_ca: str | None,
    insecure: bool,
    unlogged_paths: str | None,
    cluster_token: str | None,
    **cluster_flags: Any,
) -> None:
    """Run the HTTP and gRPC front door."""
    cluster = cluster_network(token_for(registry[0], cluster_token), **cluster_flags)
    public = public_network(_with_vllms_key(api_key), tls_cert, tls_key, tls_client_ca)
    public.check_public_host(host, insecure)
    settings = GatewaySettings(
        registry,
        host,
        port,
        grpc_port,
        drain_seconds,
        max_requests,
        cluster,
        public,
        request_memory_mib,
        unlogged_paths,
    )
    # Each stream holds a socket, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    async def serve() -> None:
        async with open_gateway(settings) as running:
            log.info(
                "serving HTTP at %s and gRPC at %s", running.http_address, running.grpc_address
            )
            never_preempt()
            reuse_freed_pages()
            await until_first(running.run(), collect_by_the_clock(), stop_signal())

    run_service("gateway", serve())


def _with_vllms_key(own_keys: str | None) -> str | None:
    """Takes vLLM's variable as the key, as `vllm serve` would. Raises SetupError on a conflict."""
    if not (vllms := os.environ.get(KEY_VARIABLE)):
        return own_keys
    if own_keys is not None and vllms not in map(str.strip, own_keys.split(",")):
        raise SetupError(f"{KEY_VARIABLE} is not among the keys of --api-key; add it, or unset it")
    return own_keys or vllms

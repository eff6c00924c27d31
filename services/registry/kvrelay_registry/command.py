"""`kvrelay registry`: the service's flags and entry point."""

import logging
from typing import Any

import click

from kvrelay.cli import options
from kvrelay.net.addresses import Address
from kvrelay.net.network import cluster_network
from kvrelay.tasks import run_service, stop_signal, until_first
from kvrelay.telemetry.metrics import serving_metrics
from kvrelay_registry.server import DEFAULT_LEASE_S, open_registry

log = logging.getLogger(__name__)


@click.command()
@options.option(
    "--listen", type=options.ADDRESS, default=options.DEFAULT_REGISTRY, help="Where to serve."
)
@options.redis_url
@options.option(
    "--lease-seconds",
    type=options.NumberRange(min=1),
    default=DEFAULT_LEASE_S,
    help="How long a silent worker stays in the fleet.",
)
@options.cluster
@options.insecure
@options.metrics_port
@options.telemetry
def registry(
    listen: Address,
    redis_url: str | None,
    lease_seconds: float,
    insecure: bool,
    metrics_port: int,
    **cluster: Any,
) -> None:
    """Run a registry of workers and handoffs."""
    network = cluster_network(**cluster)
    network.check_host(listen.host, insecure)

    async def serve() -> None:
        async with open_registry(listen, redis_url, lease_seconds, network) as running:
            store = "Redis" if redis_url else "the embedded store"
            with serving_metrics(Address(listen.host, metrics_port), running.metrics) as port:
                log.info(
                    "serving at %s on %s, with metrics at port %d", running.address, store, port
                )
                await until_first(running.run(), stop_signal())

    run_service("registry", serve())

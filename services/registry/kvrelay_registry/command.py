import logging

import click

from kvrelay.addresses import Address
from kvrelay.cli import options
from kvrelay.tasks import run_service, stop_signal, until_first
from kvrelay_registry.server import DEFAULT_LEASE_S, open_registry

log = logging.getLogger(__name__)


@click.command()
@options.option(
    "--listen", type=options.ADDRESS, default=options.DEFAULT_REGISTRY, help="Where to serve."
)
@options.redis_url
@options.option(
    "--lease-seconds",
    type=click.FloatRange(min=1),
    default=DEFAULT_LEASE_S,
    help="How long a silent worker stays in the fleet.",
)
def registry(listen: Address, redis_url: str | None, lease_seconds: float) -> None:
    """Run a registry of workers and handoffs."""

    async def serve() -> None:
        async with open_registry(listen, redis_url, lease_seconds) as running:
            store = "Redis" if redis_url else "the embedded store"
            log.info("serving at %s, on %s", running.address, store)
            await until_first(running.run(), stop_signal())

    run_service(serve())

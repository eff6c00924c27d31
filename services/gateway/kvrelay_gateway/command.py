import logging
import resource

import click

from kvrelay.addresses import Address
from kvrelay.cli import options
from kvrelay.tasks import run_service, stop_signal, until_first
from kvrelay_gateway.server import open_gateway

log = logging.getLogger(__name__)


@click.command()
@options.registry
@options.host
@options.http_port
@options.grpc_port
@options.option(
    "--drain-seconds",
    type=click.IntRange(min=0),
    default=30,
    help="How long to go on with running requests after SIGTERM.",
)
def gateway(registry: Address, host: str, port: int, grpc_port: int, drain_seconds: int) -> None:
    """Run the HTTP and gRPC front door."""
    # Each stream holds a socket, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    async def serve() -> None:
        async with open_gateway(registry, host, port, grpc_port, drain_seconds) as running:
            log.info(
                "serving HTTP at %s and gRPC at %s", running.http_address, running.grpc_address
            )
            await until_first(running.run(), stop_signal())

    run_service(serve())

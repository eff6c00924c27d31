import os
import secrets
import tempfile

import click

from kvrelay.addresses import Address, host_that_reaches, is_loopback, is_wildcard, reserve_ports
from kvrelay.cli import options
from kvrelay.cli.engine import require_engine
from kvrelay.tasks import run_service
from kvrelay_worker import transports
from kvrelay_worker.connector.settings import DEFAULT_PIN_LEASE_S, ConnectorSettings

_SECONDS = click.FloatRange(min=0, min_open=True)


@click.command(cls=options.EngineCommand)
@click.argument("model", envvar="KVRELAY_MODEL")
@options.option(
    "--role", type=click.Choice(["prefill", "decode"]), required=True, help="The worker's job."
)
@options.registry
@options.option("--worker-id", help="Its name in the fleet.", show_default="ROLE-RANDOM")
@options.host
@options.option(
    "--advertise-host",
    help="The address at which others reach it.",
    show_default="--host, or for a wildcard the address that reaches the registry",
)
@options.port("--grpc-port", "The port for gateways and other workers.")
@options.port("--owner-port", "Prefill: the port at which pulls are confirmed.")
@options.port("--data-port", "Prefill: the port for rank 0's blocks; rank r adds r.")
@options.transport
@options.min_remote_tokens
@options.option(
    "--prefill-timeout-seconds",
    type=_SECONDS,
    default=300.0,
    help="Decode: how long to wait for one prefill worker.",
)
@options.option(
    "--pin-lease-seconds",
    type=_SECONDS,
    default=DEFAULT_PIN_LEASE_S,
    help="Prefill: how long blocks stay pinned for a decode worker that is silent.",
)
@options.option(
    "--drain-seconds",
    type=click.FloatRange(min=0),
    default=30.0,
    help="How long to go on with running requests after SIGTERM.",
)
def worker(
    model: str,
    role: str,
    registry: Address,
    worker_id: str | None,
    host: str,
    advertise_host: str | None,
    grpc_port: int,
    owner_port: int,
    data_port: int,
    transport: str,
    min_remote_tokens: int,
    prefill_timeout_seconds: float,
    pin_lease_seconds: float,
    drain_seconds: float,
    vllm_flags: list[str],
) -> None:
    """Run one vLLM engine as a prefill or decode worker."""
    # All that can fail fast does so before vLLM is imported, which takes seconds.
    transports.check_name(transport)
    reserve_ports(host, grpc_port, owner_port, data_port)
    require_engine()
    if is_loopback(host):
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    advertise_host = advertise_host or (host_that_reaches(registry) if is_wildcard(host) else host)

    from kvrelay_worker.serve import WorkerSettings, serve

    with tempfile.TemporaryDirectory(prefix="kvrelay-") as control_dir:
        connector = ConnectorSettings(
            registry=str(registry),
            worker_id=worker_id or f"{role}-{secrets.token_hex(3)}",
            host=host,
            advertise_host=advertise_host,
            owner_port=owner_port,
            data_port=data_port,
            transport=transport,
            pin_lease_seconds=pin_lease_seconds,
            control_dir=control_dir,
        )
        settings = WorkerSettings(
            model=model,
            role=role,
            vllm_flags=vllm_flags,
            grpc_port=grpc_port,
            min_remote_tokens=min_remote_tokens,
            prefill_timeout_s=prefill_timeout_seconds,
            drain_s=drain_seconds,
            connector=connector,
        )
        run_service(serve(settings))

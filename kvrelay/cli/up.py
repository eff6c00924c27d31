"""`kvrelay up`: runs a registry, a gateway and workers on this machine."""

import contextlib
import dataclasses
import functools
import os
import secrets
import shlex
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from kvrelay.cli import machine, options
from kvrelay.cli.engine import require_engine
from kvrelay.cli.launcher import Launcher, Service
from kvrelay.cli.role import change_role
from kvrelay.cli.sample import show_sample
from kvrelay.cli.source import FleetSource
from kvrelay.cli.supervisor import REGISTRY, Supervisor
from kvrelay.cli.up_command import PER_PROCESS, UpCommand
from kvrelay.cli.up_flags import GatewayFlags, sort_flags
from kvrelay.cli.variables import variable_of
from kvrelay.cli.web import GatewayClient
from kvrelay.errors import SetupError
from kvrelay.net.addresses import LOOPBACK, Address, own_host, reserve_ports
from kvrelay.net.network import TOKEN_VARIABLE, Network, public_network
from kvrelay.net.up_token import sharing_token
from kvrelay.serving_api.server_flags import KEY_VARIABLE
from kvrelay.serving_api.vllm_flags import with_config

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_COUNT = click.IntRange(min=1)


@click.command(cls=UpCommand)
@click.argument("model", required=False, envvar="KVRELAY_MODEL")
@options.option(
    "--prefill", type=click.IntRange(min=0), metavar="N", default=1, help="Prefill workers."
)
@options.option("--decode", type=_COUNT, metavar="M", default=1, help="Decode workers.")
@options.option("--prefill-flags", metavar="FLAGS", help="More vLLM flags, for prefill alone.")
@options.option("--decode-flags", metavar="FLAGS", help="More vLLM flags, for decode alone.")
@options.host("The gateway's address. The rest is on loopback.")
@options.http_port
@options.grpc_port
@options.port("--registry-port", "The registry's port.")
@options.redis_url
@options.transport
@options.goals
@options.min_remote_tokens
@options.verify
@options.on_handoff_failure
@options.borrow
@options.drain_seconds(1)
@options.api_key
@options.tls
@options.tls_client_ca
@options.insecure
@options.option(
    "--log-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the services' logs in this folder.",
    show_default="a temporary one, kept if anything fails",
)
@options.unlogged_paths
@options.telemetry
def up(
    model: str | None,
    grpc_port: int,
    registry_port: int,
    redis_url: str | None,
    insecure: bool,
    log_dir: Path | None,
    vllm_flags: list[str],
    **flags: Any,
) -> None:
    """Run a whole fleet on this machine, until Ctrl-C."""
    model, gateway, vllm_flags = sort_flags(model, vllm_flags, flags)
    if not flags["prefill"]:
        _check_without_prefill(flags)
    public = public_network(
        gateway.api_key, gateway.tls_cert, gateway.tls_key, gateway.tls_client_ca
    )
    public.check_public_host(gateway.host, insecure)
    port, grpc_port = reserve_ports(gateway.host, gateway.port, grpc_port)
    registry = Address(LOOPBACK, *reserve_ports(LOOPBACK, registry_port))
    # Loopback alone would not keep the machine's other users out.
    token = os.environ.get(TOKEN_VARIABLE, secrets.token_hex(32))
    cluster_flags = options.cluster_from_variables() | {"cluster_token": token}
    fleet = FleetSource(None, port, [registry], None, None, **cluster_flags)
    require_engine()
    host = own_host(gateway.host)
    url = f"{'https' if public.cert else 'http'}://{Address(host, port)}"
    client = GatewayClient(url, Network(public.tokens, ca=public.cert), check_hostname=False)
    common = {"registry": registry, "cluster_token": token}
    registry_environment = _environment(listen=registry, redis_url=redis_url, cluster_token=token)
    worker_flags = {
        "drain_seconds": gateway.drain_seconds,
        "unlogged_paths": gateway.unlogged_paths,
    }
    starting = f"Starting {model} on {flags['prefill']} prefill and {flags['decode']} decode."
    services = [
        Service(REGISTRY, REGISTRY, [REGISTRY], registry_environment),
        _gateway(dataclasses.replace(gateway, port=port), grpc_port, common),
        *_workers(model, vllm_flags, flags | common | worker_flags | {"host": LOOPBACK}),
    ]

    def list_workers() -> list[dict[str, Any]]:
        # Ask the gateway, since a worker gets no request until the gateway knows of it. With mutual
        # TLS the gateway would refuse this process, so ask the registry.
        document = fleet.read() if public.mutual else client.fleet()
        return [*document["workers"], *(w | {"state": "lost"} for w in document["lost_workers"])]

    folder = _log_folder(log_dir)
    supervisor = Supervisor(folder)
    launcher = Launcher(supervisor, services, list_workers, functools.partial(change_role, fleet))
    with (
        sharing_token(token, port),
        sharing_token(token, registry.port),
        _until_stopped(supervisor, gateway.drain_seconds),
    ):
        click.echo(f"{starting} Logs: {folder}")
        launcher.start()
        if public.mutual:
            click.echo("\nNo sample request was made, because clients need a certificate.")
        else:
            show_sample(client, hands_off=flags["prefill"] > 0)
        click.echo(
            f"\nServing HTTP at {url}, gRPC at {Address(host, grpc_port)}"
            f" and the registry at {registry}. Ctrl-C stops it all."
        )
        launcher.serve()
    if log_dir or launcher.has_failed:
        click.echo(f"\nStopped. The logs are in {folder}")
    else:
        shutil.rmtree(folder)
        click.echo("\nStopped.")


def _check_without_prefill(flags: Mapping[str, Any]) -> None:
    for flag, is_given in (
        ("--prefill-flags", flags["prefill_flags"]),
        ("--min-remote-tokens 0", flags["min_remote_tokens"] == 0),
        ("--on-handoff-failure fail", flags["on_handoff_failure"] == "fail"),
    ):
        if is_given:
            raise SetupError(f"{flag} needs a prefill worker, and --prefill is 0")


def _environment(**flags: object) -> dict[str, str]:
    """Gives a service its flags as variables, since a command line shows secrets to every user."""
    dropped = {*map(variable_of, PER_PROCESS), KEY_VARIABLE}
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return inherited | {variable_of(n): str(v) for n, v in flags.items() if v is not None}


def _gateway(gateway: GatewayFlags, grpc_port: int, common: Mapping[str, object]) -> Service:
    flags = {**dataclasses.asdict(gateway), "grpc_port": grpc_port, **common}
    return Service("gateway", "gateway", ["gateway", "--insecure"], _environment(**flags))


def _workers(model: str, vllm_flags: list[str], flags: Mapping[str, Any]) -> Iterator[Service]:
    """Makes a Service for each worker.

    Of `flags`, those whose names start with a role are `up`'s own, and the rest go to every worker.
    """
    roles = ["prefill"] * flags["prefill"] + ["decode"] * flags["decode"]
    flags_by_role = {
        role: vllm_flags + _role_flags(role, flags[f"{role}_flags"]) for role in set(roles)
    }
    shared = {
        name: value for name, value in flags.items() if not name.startswith(("prefill", "decode"))
    }
    ranks = [machine.ranks_per_engine(flags_by_role[role]) for role in roles]
    for role, share in zip(roles, machine.share(machine.this_machine(), ranks), strict=True):
        name = f"{role}-{secrets.token_hex(3)}"
        engine_flags = share.vllm_flags + flags_by_role[role]
        variables = _environment(**shared, vllm_flags=shlex.join(engine_flags))
        arguments = ["worker", model, "--worker-id", name]
        yield Service(name, role, arguments, share.applied_to(variables), share.devices)


def _role_flags(role: str, text: str | None) -> list[str]:
    try:
        return with_config(shlex.split(text or ""))
    except ValueError as error:
        raise SetupError(f"--{role}-flags: {error}") from None


def _log_folder(chosen: Path | None) -> Path:
    if not chosen:
        return Path(tempfile.mkdtemp(prefix="kvrelay-logs-"))
    try:
        chosen.mkdir(parents=True, exist_ok=True)
        (chosen / f"{REGISTRY}.log").touch()
    except OSError as error:
        raise SetupError(f"cannot write to --log-dir {chosen}: {error.strerror}") from None
    return chosen


@contextlib.contextmanager
def _until_stopped(supervisor: Supervisor, drain_s: float) -> Iterator[None]:
    """Runs the block until a stop signal, and stops every service however the block ends."""
    for number in _STOP_SIGNALS:
        is_under_nohup = number is signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        pass
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        supervisor.stop(drain_s)

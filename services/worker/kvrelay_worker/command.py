"""The `kvrelay worker` command."""

import importlib
import os
import tempfile
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from kvrelay.cli import options
from kvrelay.cli.engine import require_engine
from kvrelay.errors import SetupError, first_line
from kvrelay.net.addresses import (
    Address,
    check_advertised,
    host_to_advertise,
    is_another_machine,
    is_loopback,
    listen,
    reserve_ports,
)
from kvrelay.net.network import TOKEN_VARIABLE
from kvrelay.serving_api import server_flags
from kvrelay.serving_api.vllm_flags import take, take_model
from kvrelay.tasks import run_service
from kvrelay_worker import supported_vllm, transports
from kvrelay_worker.handoff.configure import convert_setting, new_worker_id
from kvrelay_worker.settings import (
    DEFAULT_MAX_PINNED_FRACTION,
    DEFAULT_MAX_REQUESTS,
    DEFAULT_PIN_LEASE_S,
    GOAL_SETTINGS,
    ConnectorSettings,
    WorkerSettings,
)
from kvrelay_worker.start_notice import starting
from kvrelay_worker.transports.base import DEFAULT_PULL_TIMEOUT_S

_SECONDS = options.NumberRange(min=0, min_open=True)


@click.command(cls=options.EngineCommand)
@click.argument("model", envvar="KVRELAY_MODEL", required=False)
@options.option("--attach", metavar="URL", help="Use this running vLLM server, and load no model.")
@options.option(
    "--role",
    type=click.Choice(["prefill", "decode"]),
    required=True,
    help="The job that it starts with.",
)
@options.registry
@options.option("--worker-id", help="Its name in the fleet.", show_default="ROLE-RANDOM")
@options.host()
@options.option(
    "--advertise-host",
    help="The address at which others reach it.",
    show_default="--host, or for a wildcard the address that reaches the registry",
)
@options.port("--grpc-port", "The port for gateways and other workers.")
@options.port("--request-port", "The port at which they then send it their requests.")
@options.port("--owner-port", "The port at which others follow and renew its pins.")
@options.port("--data-port", "The port for rank 0's blocks; rank r adds r.")
@options.transport
@options.goals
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
    type=options.NumberRange(min=0),
    default=30.0,
    help="How long to go on after SIGTERM with requests that another worker could take.",
)
@options.option(
    "--pull-timeout-seconds",
    type=_SECONDS,
    default=DEFAULT_PULL_TIMEOUT_S,
    help="How long a pull may stall, or one call of datadist may take.",
)
@options.verify
@options.on_handoff_failure
@options.borrow
@options.max_requests(DEFAULT_MAX_REQUESTS)
@options.option(
    "--max-pinned-fraction",
    type=options.NumberRange(0, 1, min_open=True),
    default=DEFAULT_MAX_PINNED_FRACTION,
    help="How much of its KV cache may be pinned at once, for handoffs and loans.",
)
@options.option(
    "--max-step-seconds",
    type=options.NumberRange(5, 86_400),
    default=120.0,
    help="If its engine has work and ends no step for this long, the worker exits.",
)
@options.option(
    "--tier-gib",
    type=options.NumberRange(min=0),
    help="How much KV an offloading connector holds, for routing.",
    show_default="what vLLM's flags say",
)
@options.cluster
@options.insecure
@options.metrics_port
@options.unlogged_paths
@options.telemetry
@options.option("--device-ids", metavar="ID,...", help="Ascend: each rank's physical device id.")
@options.option("--device-ips", metavar="IP,...", help="Ascend: each rank's device address.")
@options.option("--rank-table", metavar="FILE", help="Ascend: read the devices from this file.")
@options.option("--hccn-tool", metavar="FILE", help="Ascend: where hccn_tool is.")
def worker(
    model: str | None,
    attach: str | None,
    registry: list[Address],
    cluster_token: str | None,
    vllm_flags: list[str],
    **flags: Any,
) -> None:
    """Run one vLLM engine as a prefill or decode worker, or attach one that is running."""
    if cluster_token is not None:
        os.environ[TOKEN_VARIABLE] = cluster_token  # vLLM logs the engine's settings.
    # All that can fail fast does so before vLLM is imported, which takes seconds.
    if not attach:
        model, vllm_flags = take_model(model, vllm_flags)
    with tempfile.TemporaryDirectory(prefix="kvrelay-") as control_dir:
        own = {f.name: flags.pop(f.name) for f in fields(WorkerSettings) if f.name != "connector"}
        connector = _connector_settings(own["role"], registry, control_dir, flags)
        settings = WorkerSettings(**own, connector=connector)
        front_ports = settings.grpc_port, settings.request_port, settings.metrics_port
        reserve_ports(connector.host, *front_ports, connector.owner_port, connector.data_port)
        with listen(Address(connector.host, settings.grpc_port)) as listener:
            advertised = Address(connector.advertise_host, listener.getsockname()[1])
            check_advertised(connector.host, advertised)
        if attach and not vllm_flags:
            _run_attached(settings, attach, model)
        elif model and not attach:
            _run_engine(settings, model, vllm_flags)
        else:
            raise SetupError("give either a model with any vLLM flags, or --attach URL with none")


def _connector_settings(
    role: str, registry: list[Address], control_dir: str, flags: dict[str, Any]
) -> ConnectorSettings:
    given = {name: value for name, value in flags.items() if value is not None}
    goals = {name: given.pop(name) for name in GOAL_SETTINGS if name in given}
    values = {n: convert_setting(n, f"--{n.replace('_', '-')}", v) for n, v in given.items()}
    transports.check_name(values["transport"])
    values.setdefault("worker_id", new_worker_id(role))
    if "advertise_host" not in values:
        values["advertise_host"] = host_to_advertise(values["host"], registry[0])
        if is_loopback(values["host"]) and is_another_machine(registry[0]):
            raise SetupError(
                f"the registry at {registry[0]} is on another machine, which cannot reach"
                f" {values['host']}; set --host, or --advertise-host if this is meant"
            )
    replicas = ",".join(map(str, registry))
    settings = ConnectorSettings(registry=replicas, control_dir=control_dir, **values, **goals)
    settings.check()
    return settings


def _run_attached(settings: WorkerSettings, url: str, model: str | None) -> None:
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise SetupError(f"--attach must look like http://HOST:PORT, not {url!r}")
    if model and not Path(model).is_dir():
        raise SetupError(f"with --attach, {model!r} must be the folder of the server's weights")
    if settings.borrow == "always":
        raise SetupError("--borrow always needs a worker with its own engine, and not --attach")
    for name in GOAL_SETTINGS:
        if getattr(settings.connector, name):
            flag = f"--{name.replace('_', '-')}"
            raise SetupError(f"{flag} needs a worker with its own engine, and not --attach")
    from kvrelay_worker.attached.attached_worker import serve

    with starting(settings, model or "") as notice:
        run_service(settings.role, serve(settings, url, model, notice))


def _run_engine(settings: WorkerSettings, model: str, vllm_flags: list[str]) -> None:
    settings = _with_server_flags(settings, vllm_flags)
    require_engine()
    named, _ = take(vllm_flags, ["served-model-name"])
    with starting(settings, [*named.get("served-model-name", ()), model][0]) as notice:
        try:
            from kvrelay_worker.vllm_frontend.engine_worker import serve
        except ImportError as error:
            if warnings := supported_vllm.warnings(importlib.import_module("vllm").__version__):
                raise SetupError(f"{warnings[0]} ({first_line(error)})") from None
            raise
        run_service(settings.role, serve(settings, model, vllm_flags, notice))


def _with_server_flags(settings: WorkerSettings, vllm_flags: list[str]) -> WorkerSettings:
    """Follows or refuses the flags of vLLM's HTTP server, which a worker does not run."""
    names = *server_flags.REFUSED, *server_flags.OF_GATEWAY, *server_flags.OF_BOTH
    given, _ = take(vllm_flags, names)
    server_flags.refuse_unsupported(given, os.environ)
    server_flags.refuse_gateways(given)
    if (timeout_s := server_flags.shutdown_timeout_s(given)) is not None:
        least_s = settings.drain_seconds if options.is_given("drain_seconds") else 0
        settings = replace(settings, drain_seconds=max(least_s, timeout_s))
    unlogged = filter(None, [settings.unlogged_paths, *server_flags.unlogged_paths(given)])
    return replace(settings, unlogged_paths=",".join(unlogged))

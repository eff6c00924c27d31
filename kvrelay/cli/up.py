import contextlib
import os
import secrets
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from kvrelay.addresses import LOOPBACK, Address, is_loopback, is_wildcard, reserve_ports
from kvrelay.cli import machine, options
from kvrelay.cli.engine import require_engine
from kvrelay.cli.sample import show_sample
from kvrelay.cli.supervisor import Child, Supervisor
from kvrelay.cli.web import GatewayClient
from kvrelay.default_model import DEFAULT_MODEL
from kvrelay.errors import SetupError
from kvrelay.network import Network, public_network

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REMINDER_INTERVAL_S = 15.0
# Each stage of an engine's start, after the words in vLLM's log that begin it.
_STAGES = (
    ("", "importing vLLM"),
    ("Resolved architecture", "starting the engine"),
    ("Starting to load model", "loading weights, after a download if they are new"),
    ("KV cache size", "warming up"),
)
# Several processes cannot share what these name, so they are not passed on.
_PER_PROCESS = {
    f"KVRELAY_{name}"
    for name in (
        "GRPC_PORT",
        "METRICS_PORT",
        "OWNER_PORT",
        "DATA_PORT",
        "ADVERTISE_HOST",
        "DEVICE_IDS",
        "DEVICE_IPS",
        "ATTACH",
    )
}
_COUNT = click.IntRange(min=1)


@dataclass(frozen=True)
class _Worker:
    name: str
    arguments: Sequence[object]
    environment: dict[str, str]
    devices: frozenset[str]


@click.command(cls=options.EngineCommand)
@click.argument("model", default=DEFAULT_MODEL, envvar="KVRELAY_MODEL")
@options.option("--prefill", type=_COUNT, metavar="N", default=1, help="Prefill workers.")
@options.option("--decode", type=_COUNT, metavar="M", default=1, help="Decode workers.")
@options.option("--host", default=LOOPBACK, help="The gateway's address. The rest is on loopback.")
@options.http_port
@options.grpc_port
@options.port("--registry-port", "The registry's port.")
@options.redis_url
@options.transport
@options.min_remote_tokens
@options.verify
@options.on_handoff_failure
@options.api_key
@options.tls
@options.insecure
@options.telemetry
def up(
    model: str,
    prefill: int,
    decode: int,
    host: str,
    port: int,
    grpc_port: int,
    registry_port: int,
    redis_url: str | None,
    transport: str,
    min_remote_tokens: int,
    verify: str,
    on_handoff_failure: str,
    api_key: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    insecure: bool,
    vllm_flags: list[str],
) -> None:
    """Run a whole fleet on this machine, until Ctrl-C."""
    public = public_network(api_key, tls_cert, tls_key, None)
    _check_door(host, bool(api_key) or insecure)
    port, grpc_port = reserve_ports(host, port, grpc_port)
    registry = Address(LOOPBACK, *reserve_ports(LOOPBACK, registry_port))
    require_engine()
    roles = ["prefill"] * prefill + ["decode"] * decode
    shares = machine.share(machine.this_machine(), len(roles), machine.ranks_per_engine(vllm_flags))
    public_host = LOOPBACK if is_wildcard(host) else host
    url = f"{'https' if tls_cert else 'http'}://{Address(public_host, port)}"
    client = GatewayClient(url, Network(public.tokens, ca=public.cert), check_hostname=False)
    inherited = {name: value for name, value in os.environ.items() if name not in _PER_PROCESS}
    common = ["--registry", registry, "--drain-seconds", 1]

    with _supervised() as (supervisor, log_dir):
        click.echo(f"Starting {model} on {prefill} prefill and {decode} decode. Logs: {log_dir}")
        store = _variables(REDIS_URL=redis_url)
        supervisor.start("registry", ["registry", "--listen", registry], inherited | store)
        ports = ["--host", host, "--port", port, "--grpc-port", grpc_port, "--insecure"]
        door = _variables(API_KEY=api_key, TLS_CERT=tls_cert, TLS_KEY=tls_key)
        gateway = supervisor.start("gateway", ["gateway", *common, *ports], inherited | door)
        workers = []
        for role, share in zip(roles, shares, strict=True):
            name = f"{role}-{secrets.token_hex(3)}"
            arguments = ["worker", model, "--role", role, "--worker-id", name, *common]
            arguments += ["--host", LOOPBACK, "--transport", transport]
            arguments += ["--min-remote-tokens", min_remote_tokens, "--verify", verify]
            arguments += ["--on-handoff-failure", on_handoff_failure]
            arguments += ["--", *share.vllm_flags, *vllm_flags]
            workers.append(_Worker(name, arguments, share.applied_to(inherited), share.devices))
        show_sample(client, _start_workers(supervisor, workers, client))
        click.echo(
            f"\nServing HTTP at {url}, gRPC at {Address(public_host, grpc_port)}"
            f" and the registry at {registry}. Ctrl-C stops it all."
        )
        _serve(supervisor, gateway)


def _check_door(host: str, is_settled: bool) -> None:
    """All else is on loopback, so here it is the API key that guards the fleet, and no token."""
    if not (is_settled or is_loopback(host)):
        raise SetupError(f"listening on {host} needs --api-key, or --insecure to let anyone in")
    if os.environ.get("KVRELAY_TLS_CLIENT_CA"):
        raise SetupError("`up` has no certificate for KVRELAY_TLS_CLIENT_CA; run `kvrelay gateway`")


def _variables(**values: str | None) -> dict[str, str]:
    """For secrets, which a command line would show to every user."""
    return {f"KVRELAY_{name}": value for name, value in values.items() if value}


@contextlib.contextmanager
def _supervised() -> Iterator[tuple[Supervisor, Path]]:
    """Keeps the logs only if something failed."""
    log_dir = Path(tempfile.mkdtemp(prefix="kvrelay-logs-"))
    supervisor = Supervisor(log_dir)
    for number in _STOP_SIGNALS:
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    try:
        yield supervisor, log_dir
    except KeyboardInterrupt:
        pass
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        supervisor.stop()
    shutil.rmtree(log_dir)
    click.echo("\nStopped.")


def _start_workers(supervisor: Supervisor, workers: list[_Worker], client: GatewayClient) -> str:
    """Waits until all are ready, and returns the name that the model is served under.

    An engine waits for any other that is starting on its devices, because vLLM counts all that a
    device loses during its start as its own memory.
    """
    started, waiting = time.monotonic(), list(workers)
    # For each worker that is starting, the stage that was last shown, and when.
    shown: dict[Child, tuple[str, float]] = {}
    devices, joined = {worker.name: worker.devices for worker in workers}, {}
    while waiting or shown:
        for worker in list(waiting):
            if not any(worker.devices & devices[other.name] for other in shown):
                waiting.remove(worker)
                shown[supervisor.start(worker.name, worker.arguments, worker.environment)] = "", 0
        time.sleep(0.25)
        for child in supervisor.take_ended():
            raise SetupError(child.why_it_ended())
        with contextlib.suppress(SetupError):  # The gateway may not listen yet.
            joined = {worker["id"]: worker for worker in client.fleet()["workers"]}
        elapsed_s = time.monotonic() - started
        for child, (last_stage, shown_at_s) in list(shown.items()):
            stage = "ready" if child.name in joined else _stage(child.log())
            if stage != last_stage or elapsed_s - shown_at_s > _REMINDER_INTERVAL_S:
                click.echo(f"{elapsed_s:5.0f} s  {child.name}: {stage}")
                shown[child] = stage, elapsed_s
            if stage == "ready":
                del shown[child]
    return str(joined[child.name]["models"][0])


def _stage(log: str) -> str:
    return next(stage for words, stage in reversed(_STAGES) if words in log)


def _serve(supervisor: Supervisor, gateway: Child) -> None:
    """The fleet goes on without a worker or its registry, so only the gateway is vital."""
    while True:
        time.sleep(0.5)
        for child in supervisor.take_ended():
            if child is gateway:
                raise SetupError(child.why_it_ended())
            click.echo(f"Going on without {child.name}: {child.why_it_ended()}")

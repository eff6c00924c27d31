"""`kvrelay balance`: measures each model's load, and advises or changes its workers' roles."""

import contextlib
import time
from collections import defaultdict
from typing import Any

import click

from kvrelay.cli import options
from kvrelay.cli.role import change_role
from kvrelay.cli.source import FleetSource, source
from kvrelay.errors import SetupError
from kvrelay.fleet.balancer import Balancer
from kvrelay.fleet.demand import PREFILL_SHARE, Reading

_READ_INTERVAL_S = 1.0


@click.command()
@source
@options.option("--apply", is_flag=True, help="Keep running, and change roles to follow the load.")
@options.option(
    "--window-seconds",
    type=click.FloatRange(2, 3600),
    default=10.0,
    help="How long it measures the load before it says or changes anything.",
)
@options.option(
    "--max-gap-ms",
    type=click.FloatRange(min=0, min_open=True),
    help="The mean time between two tokens that decode workers should keep to.",
    show_default="no goal",
)
def balance(apply: bool, window_seconds: float, max_gap_ms: float | None, **where: Any) -> None:
    """Say how many workers of each role each model's load wants, and why."""
    fleet = FleetSource(**where)
    max_gap_s = max_gap_ms and max_gap_ms / 1000
    balancers: dict[str, Balancer] = defaultdict(lambda: Balancer(window_seconds, max_gap_s))
    if not (models := _read(fleet, balancers)):
        raise SetupError("no worker tells its rates; attached ones do not")
    click.echo(f"Measuring for {window_seconds:g} s.")
    if apply:
        with contextlib.suppress(KeyboardInterrupt):
            _follow(fleet, balancers)
        return
    first_s = time.monotonic()
    while time.monotonic() - first_s < window_seconds + _READ_INTERVAL_S:
        time.sleep(_READ_INTERVAL_S)
        models = _read(fleet, balancers)
    for model in models:
        click.echo(f"\n{explain(model, balancers[model])}")


def explain(model: str, balancer: Balancer) -> str:
    """Describes a model's load, and the split of prefill and decode workers that suits it."""
    num_prefill = len(balancer.pool("prefill"))
    num_decode = len(balancer.pool("decode"))
    has = f"{model} has {num_prefill} prefill and {num_decode} decode"
    total = num_prefill + num_decode
    if not (demand := balancer.demand()):
        return f"{has} workers. They changed while it measured, so try again."
    if not (demand.prefill_rate or demand.limits):
        return f"{has} workers, and no load."
    lines = [f"{has} workers."]
    if demand.prefill_rate:
        lines.append(
            f"Prefill: {demand.prompt_rate:,.0f} prompt tokens/s"
            f" / {demand.prefill_rate:,.0f} that a busy worker computes"
            f" / {PREFILL_SHARE} for bursts = {demand.prefill_workers:.2f} workers."
        )
    else:
        lines.append("Prefill: no prefill worker computed anything.")
    if limits := sorted(demand.limits.items(), key=lambda limit: limit[1]):
        lines.append(
            f"Decode: {demand.sequences:,.1f} sequences / {limits[0][1]:,.1f} that a worker holds"
            f" = {demand.decode_workers:.2f} workers."
        )
        lines.append(f"  It holds {', '.join(f'{n:,.1f} by {name}' for name, n in limits)}.")
    else:
        lines.append("Decode: no decode worker computed anything.")
    if total > 1:
        best = demand.best_split(total)
        lines.append(
            f"The load wants {best} prefill and {total - best} decode workers."
            f" The tighter pool would be {demand.strain(best, total - best):.0%} full."
        )
    return "\n  ".join(lines)


def _read(fleet: FleetSource, balancers: dict[str, Balancer]) -> list[str]:
    """Gives each model's balancer a reading, and returns the models. Raises SetupError."""
    by_model = defaultdict(list)
    document = fleet.read()
    if not document["registry_reachable"]:
        raise SetupError("the registry is down, so the workers' figures are out of date")
    for worker in document["workers"]:
        if worker["state"] == "ready" and worker["endpoint"] and worker["work"]:
            by_model[worker["models"][0]].append(worker)
    for model, workers in by_model.items():
        balancers[model].add(Reading(time.monotonic(), workers))
    return sorted(by_model)


def _follow(fleet: FleetSource, balancers: dict[str, Balancer]) -> None:
    """Keeps changing roles to follow the load.

    An outage or a refused change is reported once, and tried again.
    """
    last_error = ""
    while True:
        time.sleep(_READ_INTERVAL_S)
        try:
            for model in _read(fleet, balancers):
                for worker_id, role in balancers[model].changes():
                    change_role(fleet, worker_id, role)
                    click.echo(f"\n{time.strftime('%X')} {explain(model, balancers[model])}")
                    click.echo(f"  {worker_id} is now a {role} worker.")
            last_error = ""
        except SetupError as error:
            if str(error) != last_error:
                click.echo(f"{time.strftime('%X')} {error}", err=True)
            last_error = str(error)

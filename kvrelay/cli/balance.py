"""`kvrelay balance`: says how many workers of each role a load needs, and changes their roles."""

import contextlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from kvrelay.cli import options
from kvrelay.cli.advice import advice, explain
from kvrelay.cli.live_load import LiveLoad, live_load
from kvrelay.cli.role import change_role
from kvrelay.cli.source import FleetSource, source
from kvrelay.cli.trace_file import read_trace_file
from kvrelay.cli.warm_up import needs_warm_up, warm_up
from kvrelay.errors import SetupError
from kvrelay.fleet.recent_load import DEFAULT_WINDOW_S, MAX_WINDOW_S
from kvrelay.fleet.role_change import Listed, role_changes
from kvrelay.replay.sizing import MAX_LIVE_ARRIVALS, Sizing, Split
from kvrelay.replay.speeds import Speeds, paced_workers
from kvrelay.replay.trace import MAX_ARRIVALS, Arrival, fitting, sped_up
from kvrelay.scheduling.goals import Goals

_READ_INTERVAL_S = 1.0
# If less of the load than this is known, it is first measured for this long.
_MEASURE_S = 10.0
# With --apply, it rests this many times as long as it has computed.
_REST_FACTOR = 3


class _NoAdvice(Exception):
    """Says why a model's load cannot be replayed."""


@dataclass(frozen=True)
class _Question:
    goals: Goals
    speed_up: float
    max_arrivals: int

    def sizing(self, workers: Sequence[Listed], arrivals: Sequence[Arrival]) -> Sizing:
        """Raises _NoAdvice."""
        present = Split.of(workers)
        if not present.decode:
            raise _NoAdvice("needs a decode worker")
        if not arrivals:
            raise _NoAdvice("no load")
        if not (speeds := Speeds.of(workers, arrivals)):
            raise _NoAdvice("they have not yet timed enough prompts and streams")
        goals = speeds.goals_for(arrivals, self.goals)
        return Sizing(sped_up(arrivals, self.speed_up), speeds, goals, present, self.max_arrivals)


@click.command()
@source
@options.option(
    "--trace",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Answer for this trace, in Azure's CSV or Mooncake's JSON lines.",
    show_default="the live load",
)
@options.option(
    "--window-seconds",
    type=options.NumberRange(2, MAX_WINDOW_S),
    help="How much of the live load it replays.",
    show_default=str(DEFAULT_WINDOW_S),
)
@options.option(
    "--speed-up",
    type=options.NumberRange(1e-6, 1e6),
    default=1.0,
    help="Answer for requests that come this many times as fast.",
)
@options.option(
    "--ttft-slo-ms",
    type=options.GOAL,
    help="The goal for the time to the first token.",
    show_default="the workers'",
)
@click.option(
    "--itl-slo-ms",
    "--max-gap-ms",
    envvar=["KVRELAY_ITL_SLO_MS", "KVRELAY_MAX_GAP_MS"],
    show_envvar=True,
    type=options.GOAL,
    help="The goal for a request's p99 time between tokens.",
    show_default="the workers'",
)
@options.option("--apply", is_flag=True, help="Change roles, and keep following a live load.")
@options.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
def balance(
    trace: Path | None,
    window_seconds: float | None,
    speed_up: float,
    ttft_slo_ms: float | None,
    itl_slo_ms: float | None,
    apply: bool,
    as_json: bool,
    **where: Any,
) -> None:
    """Say how many workers of each role meet the goals."""
    if trace and window_seconds:
        raise SetupError("--window-seconds is for the live load, and --trace is replayed whole")
    if apply and as_json:
        raise SetupError("--json cannot go with --apply, which reports each change as text")
    traced = read_trace_file(trace) if trace else None
    fleet = FleetSource(**where)
    goals = Goals((ttft_slo_ms or 0) / 1000, (itl_slo_ms or 0) / 1000)
    question = _Question(goals, speed_up, MAX_ARRIVALS if trace else MAX_LIVE_ARRIVALS)
    if not _read(fleet):
        raise SetupError("no ready worker tells its speed; attached ones do not")
    if traced:
        answers = [_for_trace(fleet, model, traced, question, apply) for model in _read(fleet)]
    else:
        load = live_load(fleet)
        window_s = window_seconds or DEFAULT_WINDOW_S
        # The registry has no history, so a window that was asked for must first pass.
        must_wait = fleet.registry and window_seconds
        _measure(fleet, load, window_s if must_wait else min(window_s, _MEASURE_S))
        if apply:
            with contextlib.suppress(KeyboardInterrupt):
                _follow(fleet, load, window_s, question)
            return
        answers = [
            _answer(model, workers, load.trace(model, window_s), question)
            for model, workers in _read(fleet).items()
        ]
    click.echo(json.dumps(answers, indent=2) if as_json else "\n\n".join(map(explain, answers)))


def _read(fleet: FleetSource) -> dict[str, list[Listed]]:
    """Each model's workers. Raises SetupError."""
    document = fleet.read()
    if not document["registry_reachable"]:
        raise SetupError("the registry is down, so the workers' figures are out of date")
    return paced_workers(document["workers"])


def _measure(fleet: FleetSource, load: LiveLoad, seconds: float) -> None:
    """Waits that long, unless so much of a model's load is known already."""
    for model in () if fleet.registry else _read(fleet):
        arrivals = load.trace(model, seconds + _MEASURE_S)
        if arrivals and arrivals[-1].at_s - arrivals[0].at_s >= seconds:
            return
    click.echo(f"Measuring for {seconds:g} s.", err=True)
    time.sleep(seconds)


def _answer(
    model: str, workers: Sequence[Listed], arrivals: Sequence[Arrival], question: _Question
) -> dict[str, Any]:
    answer = {"model": model, "workers": Split.of(workers)._asdict()}
    try:
        return answer | advice(question.sizing(workers, arrivals))
    except _NoAdvice as why:
        return answer | {"no_advice": str(why)}


def _for_trace(
    fleet: FleetSource, model: str, traced: list[Arrival], question: _Question, apply: bool
) -> dict[str, Any]:
    workers = _read(fleet).get(model, [])
    limit = max((worker["max_model_len"] for worker in workers), default=0)
    if not (arrivals := fitting(traced, limit)):
        raise SetupError(f"no prompt of the trace fits {model}'s --max-model-len of {limit:,}")
    if not fleet.registry and needs_warm_up(workers, arrivals):
        click.echo(f"Sending {model} a few requests, since it has timed too few steps.", err=True)
        warm_up(fleet.gateway, workers, arrivals)
        workers = _read(fleet).get(model, workers)
    answer = _answer(model, workers, arrivals, question)
    if apply and (better := answer.get("better_roles")):
        _change_roles(fleet, workers, better["prefill"])
    return answer | {"too_long": len(traced) - len(arrivals)}


def _follow(fleet: FleetSource, load: LiveLoad, window_s: float, question: _Question) -> None:
    """Keeps changing roles to follow the load.

    An outage or a refused change is reported once, and tried again.
    """
    last_error = ""
    while True:
        began_s = time.process_time()
        try:
            for model, workers in _read(fleet).items():
                with contextlib.suppress(_NoAdvice):
                    sizing = question.sizing(workers, load.trace(model, window_s))
                    _take_better_roles(fleet, model, workers, sizing)
            last_error = ""
        except SetupError as error:
            if str(error) != last_error:
                click.echo(f"{time.strftime('%X')} {error}", err=True)
            last_error = str(error)
        time.sleep(max(_READ_INTERVAL_S, _REST_FACTOR * (time.process_time() - began_s)))


def _take_better_roles(
    fleet: FleetSource, model: str, workers: Sequence[Listed], sizing: Sizing
) -> None:
    better = sizing.better_roles()
    if role_changes(workers, better.prefill):
        click.echo(
            f"{time.strftime('%X')} {model}: with {better.prefill} prefill and {better.decode}"
            f" decode workers, {sizing.outcome(better).share_met:.0%} would meet the goals,"
            f" and not {sizing.outcome(sizing.present).share_met:.0%}."
        )
        _change_roles(fleet, workers, better.prefill)


def _change_roles(fleet: FleetSource, workers: Sequence[Listed], num_prefill: int) -> None:
    for worker_id, role in role_changes(workers, num_prefill):
        change_role(fleet, worker_id, role)
        click.echo(f"  {worker_id} is now a {role} worker.")

"""`kvrelay status`: prints the fleet as tables, or as JSON."""

import contextlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from kvrelay.cli import options
from kvrelay.cli.source import FleetSource, source
from kvrelay.errors import SetupError
from kvrelay.fleet.health import names_of

Columns = Mapping[str, Callable[[Any], object]]


def _reasons(counts: Mapping[str, int]) -> str:
    return ",".join(f"{reason}={count}" for reason, count in counts.items()) or "-"


def _running(worker: dict[str, Any]) -> str:
    stranded = worker["stranded_requests"]
    return f"{worker['running_requests']}" + (f" ({stranded} stranded)" if stranded else "")


_WORKER_COLUMNS: Columns = {
    "WORKER": lambda w: w["id"],
    "ROLE": lambda w: w["role"],
    "STATE": lambda w: w["state"],
    "MODEL": lambda w: next(iter(w["models"]), "-"),
    "VERSION": lambda w: w["model_version"] or "-",
    "RUNNING": _running,
    "KV USED": lambda w: (
        f"{1 - w['free_blocks'] / w['total_blocks']:.0%}" if w["total_blocks"] else "-"
    ),
    "PINNED": lambda w: w["pinned_blocks"],
    "PULLED": lambda w: w["pulled_blocks"],
    "BORROWED": lambda w: w["borrowed_blocks"],
    "TRANSPORT": lambda w: w["last_pull"]["transport"] if w["last_pull"] else "-",
    "FALLBACKS": lambda w: _reasons(w["fallbacks"]),
    "FAILED LOANS": lambda w: _reasons(w["failed_loans"]),
    "LOCAL PREFILLS": lambda w: _reasons(w["local_prefills"]),
}
_HANDOFF_COLUMNS: Columns = {
    "HANDOFF": lambda h: h["id"],
    "REQUEST": lambda h: h["request_id"] or "-",
    "STATE": lambda h: h["state"],
    "OWNER": lambda h: h["owner"],
    "CLAIMANT": lambda h: h["claimant"] or "-",
    "BLOCKS": lambda h: h["blocks"],
    "DEADLINE": lambda h: f"in {max(0, h['deadline_unix_ms'] / 1000 - time.time()):.0f} s",
}


@click.command()
@source
@options.option("--json", "as_json", is_flag=True, help="Print the document that /fleet serves.")
@options.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
def status(as_json: bool, watch: bool, **where: Any) -> None:
    """Show each model's health, the workers and the live handoffs."""
    fleet = FleetSource(**where)

    def text(document: dict[str, Any]) -> str:
        if as_json:
            return json.dumps(document, indent=None if watch else 2)
        return _text(document)

    if not watch:
        document = fleet.read()
        click.echo(text(document))
        if refusal := document["registry_refusal"]:
            raise SetupError(f"the gateway cannot follow the fleet: {refusal}")
        return
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                shown = text(fleet.read())
            except SetupError as error:
                shown = json.dumps({"error": str(error)}) if as_json else str(error)
            if not as_json:
                click.clear()
            click.echo(shown)
            time.sleep(1)


def _text(fleet: dict[str, Any]) -> str:
    parts = [_health(model) for model in fleet["models"]]
    if starting := fleet["starting_workers"]:
        parts.append(f"Workers starting: {names_of([worker['id'] for worker in starting])}.")
    lost = [worker | {"state": "lost"} for worker in fleet["lost_workers"]]
    if workers := [*fleet["workers"], *starting, *lost]:
        parts.append(_table(_WORKER_COLUMNS, workers))
    elif fleet["registry_reachable"]:
        parts.append("No workers.")
    if fleet["registry_refusal"]:
        parts.append("The registry refuses the gateway's cluster token or TLS settings.")
    elif fleet["registry_reachable"]:
        parts.append(_table(_HANDOFF_COLUMNS, fleet["handoffs"]) or "No live handoffs.")
        if (total := fleet["total_handoffs"]) > len(fleet["handoffs"]):
            parts.append(f"These are {len(fleet['handoffs'])} of {total} live handoffs.")
    else:
        parts.append(
            "The registry is down: the workers may be out of date, and handoffs are unknown."
        )
    return "\n\n".join(parts)


def _health(model: dict[str, Any]) -> str:
    pools = f"{model['prefill_workers']} prefill and {model['decode_workers']} decode workers ready"
    headline = f"{model['name']} is {model['health']}: {pools}."
    return "\n  ".join([headline, *model["problems"], *model["notes"]])


def _table(columns: Columns, items: Sequence[Any]) -> str:
    if not items:
        return ""
    rows = [list(columns), *([str(cell(item)) for cell in columns.values()] for item in items)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

"""Tables in Markdown."""

import datetime
import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measure import PEERS


def _cell(value):
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else value
    return (
        f"{value:,.0f}"
        if abs(value) >= 100
        else f"{value:#.3g}".rstrip(".")
        if abs(value) >= 1
        else f"{value:.3f}"
    )


def markdown(table):
    lines = ["| " + " | ".join(map(_cell, row)) + " |" for row in table]
    return "\n".join([lines[0], "|---" * len(table[0]) + "|", *lines[1:]])


def _with_spread(ratios):
    middle, least, most = (_cell(summary(ratios)) for summary in (median, min, max))
    return f"{middle} ({least} to {most})" if len(ratios) > 1 else middle


def targets(rows):
    table = [["What", "kvrelay", "Against", "Theirs", "Ratio", "Target", ""]]
    for row in rows:
        target = (
            f"≤ {row.at_most:g}" if row.at_most else f"≥ {row.at_least:g}" if row.at_least else ""
        )
        ours, theirs = (f"{_cell(float(np.median(v)))} {row.unit}" for v in (row.ours, row.theirs))
        verdict = target and ("met" if row.is_met else "**missed**")
        table.append(
            [row.what, ours, row.against, theirs, _with_spread(row.ratios), target, verdict]
        )
    return table


def machine():
    import vllm

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    peers = sorted(
        f"{d.name} {d.version}" for d in distributions(path=[str(PEERS)]) if "-cu1" not in d.name
    )
    return (
        f"Measured on {datetime.date.today()}, on {len(os.sched_getaffinity(0))} cores of"
        f" {cpu[1] if cpu else platform.machine()}, over loopback, with vLLM {vllm.__version__},\n"
        f"{', '.join(peers)}."
    )


def publish(page, parts):
    """Puts each part between the page's comments of its name."""
    text = page.read_text()
    for name, part in parts.items():
        text = re.sub(
            f"(<!-- {name} -->\n).*?(<!-- end -->)",
            lambda m, p=part: f"{m[1]}{p}\n{m[2]}",
            text,
            flags=re.S,
        )
    page.write_text(text)

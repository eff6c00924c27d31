"""Tables in Markdown, and plots."""

import datetime
import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path

import matplotlib.pyplot as plt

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


def targets(rows):
    table = [["What", "kvrelay", "Against", "Theirs", "Ratio", "Target", ""]]
    for row in rows:
        target = (
            f"≤ {row.at_most:g}" if row.at_most else f"≥ {row.at_least:g}" if row.at_least else ""
        )
        ours, theirs = (f"{_cell(value)} {row.unit}" for value in (row.ours, row.theirs))
        verdict = target and ("met" if row.is_met else "**missed**")
        table.append([row.what, ours, row.against, theirs, row.ratio, target, verdict])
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


def plot(tables, path):
    figure, panels = plt.subplots(2, 2, figsize=(11, 7), layout="constrained")
    for panel, token in zip(panels[0], ("first", "fourth"), strict=True):
        if table := tables.get(f"{token}-token"):
            lengths, *series = zip(*table[1:], strict=True)
            for name, times in zip(table[0][1:], series, strict=True):
                panel.plot(lengths, times, marker="o", label=name)
            panel.set(
                title=f"Time to the {token} token", xlabel="Prompt tokens", ylabel="ms", ylim=0
            )
            panel.legend()
    bars = (
        ("transfers", 1, "Pulling 32 KiB pieces", "GB/s"),
        ("smoothness", 3, "p99 gap while the longest prompts arrive", "ms"),
    )
    for panel, (name, column, title, unit) in zip(panels[1], bars, strict=True):
        if table := tables.get(name):
            latest = {row[0]: row[column] for row in table[1:]}
            names, values = list(latest)[::-1], list(latest.values())[::-1]
            colours = ["C1" if name.startswith("kvrelay") else "C7" for name in names]
            labels = [name.replace(", ", ",\n") for name in names]
            panel.bar_label(
                panel.barh(labels, values, color=colours), map(_cell, values), padding=3
            )
            panel.set(title=title, xlabel=unit, xlim=(0, max(values) * 1.15))
    figure.savefig(path, dpi=90)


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

"""The docs' pictures, drawn from the benchmarks' tables."""

import matplotlib.pyplot as plt

from kvrelay.replay.outcome import MIN_SHARE_MET


def draw(tables, folder):
    """Saves each picture whose tables are all there, and returns the paths."""
    figures = {}
    if {"first-token", "transfers"} <= tables.keys():
        figures["performance.png"] = _hops(tables)
    if curves := {n.partition(" ")[2]: t for n, t in tables.items() if n.startswith("curves ")}:
        figures["capacity.png"] = _capacity(curves)
    for name, figure in figures.items():
        figure.savefig(folder / name, dpi=90)
    return [folder / name for name in figures]


def _colour(name):
    return "C1" if name.startswith("kvrelay") else "C0" if name.startswith("Nixl") else "C7"


def _lines(panel, table, **labels):
    places, *series = zip(*table[1:], strict=True)
    for name, values in zip(table[0][1:], series, strict=True):
        style = "--" if "shortest" in name else "-"
        panel.plot(places, values, style, marker="o", label=name, color=_colour(name))
    panel.set(xlim=0, ylim=0, **labels)
    panel.legend(fontsize="small")


def _capacity(curves):
    size = 5 * len(curves), 3.4
    figure, (panels,) = plt.subplots(
        1, len(curves), figsize=size, layout="constrained", squeeze=False
    )
    for panel, (trace, table) in zip(panels, curves.items(), strict=True):
        panel.axhline(100 * MIN_SHARE_MET, color="black", linewidth=0.5)
        _lines(panel, table, title=trace, xlabel=table[0][0], ylabel="Within both goals, %")
    figure.suptitle(
        "Simulated: eight engines, each like Llama 3.1 70B on four H100s", size="medium"
    )
    return figure


def _hops(tables):
    figure, (*times, bars) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    for panel, token in zip(times, ("first", "fourth"), strict=True):
        title = f"Time to the {token} token, warm"
        _lines(panel, tables[f"{token}-token"], title=title, xlabel="Prompt tokens", ylabel="ms")
    names, speeds, _ = zip(*tables["transfers"][:0:-1], strict=True)
    bars.bar_label(bars.barh(names, speeds, color=list(map(_colour, names))), fmt="%.2f", padding=3)
    bars.set(title="Pulling 32 KiB pieces", xlabel="GB/s", xlim=(0, max(speeds) * 1.2))
    return figure

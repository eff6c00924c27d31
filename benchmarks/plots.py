"""The docs' picture, drawn from the benchmarks' tables."""

import matplotlib.pyplot as plt


def draw(tables, folder):
    """Saves each picture whose tables are all there, and returns the paths."""
    figures = {}
    if {"first-token", "transfers"} <= tables.keys():
        figures["performance.png"] = _hops(tables)
    for name, figure in figures.items():
        figure.savefig(folder / name, dpi=90)
    return [folder / name for name in figures]


def _colour(name):
    return "C1" if name.startswith("kvrelay") else "C0" if name.startswith("Nixl") else "C7"


def _lines(panel, table, **labels):
    places, *series = zip(*table[1:], strict=True)
    for name, values in zip(table[0][1:], series, strict=True):
        panel.plot(places, values, marker="o", label=name, color=_colour(name))
    panel.set(xlim=0, ylim=0, **labels)
    panel.legend(fontsize="small")


def _hops(tables):
    figure, (*times, bars) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    for panel, token in zip(times, ("first", "fourth"), strict=True):
        title = f"Time to the {token} token, warm"
        _lines(panel, tables[f"{token}-token"], title=title, xlabel="Prompt tokens", ylabel="ms")
    names, speeds, _ = zip(*tables["transfers"][:0:-1], strict=True)
    bars.bar_label(bars.barh(names, speeds, color=list(map(_colour, names))), fmt="%.2f", padding=3)
    bars.set(title="Pulling 32 KiB pieces", xlabel="GB/s", xlim=(0, max(speeds) * 1.2))
    return figure

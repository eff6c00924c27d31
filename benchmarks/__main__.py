import argparse
import importlib
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks import headlines, plots, report, traces
from benchmarks.measure import ROOT

# These share one table of targets and one plot, so they are published together.
SPEED = "long_prompt", "first_token", "transfers", "front_door", "routing", "registry"
# These replay traces.
REPLAYS = "capacity", "whole_stack", "real_model", "borrowing", "balance", "autoscaling"
PARTS = (
    *SPEED,
    *("routes", "interfaces", "starts", "preparing", "front_ends", "threshold", "moves"),
    *("soak", "soak_workers", *REPLAYS),
)


def read_options():
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--publish", action="store_true", help="rewrite the published figures")
    parser.add_argument(
        "--traces",
        action="append",
        default=[],
        type=Path,
        metavar="PATH",
        help="a trace in Mooncake's JSON lines or Azure's CSV, or a folder of them",
    )
    options = parser.parse_args()
    options.parts = options.parts or PARTS
    if set(options.parts) - set(PARTS):
        parser.error(f"name some of {', '.join(PARTS)}")
    if options.publish and 0 < len(set(options.parts) & set(SPEED)) < len(SPEED):
        parser.error(f"to --publish, name all or none of {', '.join(SPEED)}")
    for path in options.traces:
        if not (path.exists() and any(traces.of_kind([path], s) for s in (".jsonl", ".csv"))):
            parser.error(f"{path} is no .jsonl or .csv file, nor a folder with one")
    if options.publish and set(options.parts) & set(REPLAYS) and not options.traces:
        parser.error(f"to --publish any of {', '.join(REPLAYS)}, give --traces")
    return options


def main():
    options, output = read_options(), ROOT / "benchmarks/results"
    output.mkdir(exist_ok=True)
    # By the name of the docs' table that they go in.
    rows, tables = defaultdict(list), {}
    for name in options.parts:
        folder = Path(tempfile.mkdtemp(prefix="kvrelay-bench-"))
        print(f"{time.strftime('%X')} {name}. Logs, kept if it fails: {folder}", flush=True)
        run = importlib.import_module(f"benchmarks.{name}").run
        result = run(folder, options.traces) if name in REPLAYS else run(folder)
        shutil.rmtree(folder)
        print(
            *map(report.markdown, [report.targets(result.rows), *result.tables.values()]),
            sep="\n\n",
            flush=True,
        )
        rows["targets" if name in SPEED else f"{name}-targets"] += result.rows
        tables |= result.tables
    parts = {name.replace("targets", "machine"): report.machine() for name in rows}
    parts |= {name: report.markdown(report.targets(some)) for name, some in rows.items() if some}
    parts |= {name: report.markdown(table) for name, table in tables.items()}
    (output / "results.md").write_text("\n\n".join(dict.fromkeys(parts.values())) + "\n")
    pictures = plots.draw(tables, output)
    print(f"The tables and the plots are in {output}.")
    if options.publish:
        page = ROOT / "docs/performance.md"
        report.publish(page, parts)
        report.publish(ROOT / "README.md", headlines.of(page.read_text()))
        for picture in pictures:
            shutil.copy(picture, ROOT / "docs")


if __name__ == "__main__":
    main()

import argparse
import importlib
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import report
from benchmarks.measure import ROOT

PARTS = "first_token", "transfers", "front_door", "smoothness", "routing", "registry"


def main():
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--publish", action="store_true", help="rewrite the figures in docs/")
    options = parser.parse_args()
    if set(options.parts) - set(PARTS) or (options.publish and options.parts):
        parser.error(f"name some of {', '.join(PARTS)}; or, to --publish, none")
    rows, tables, output = [], {}, ROOT / "benchmarks/results"
    output.mkdir(exist_ok=True)
    for name in options.parts or PARTS:
        folder = Path(tempfile.mkdtemp(prefix="kvrelay-bench-"))
        print(f"{time.strftime('%X')} {name}. Logs, kept if it fails: {folder}", flush=True)
        result = importlib.import_module(f"benchmarks.{name}").run(folder)
        shutil.rmtree(folder)
        print(
            *map(report.markdown, [report.targets(result.rows), *result.tables.values()]),
            sep="\n\n",
            flush=True,
        )
        rows, tables = rows + result.rows, tables | result.tables
    parts = {"machine": report.machine(), "targets": report.markdown(report.targets(rows))}
    parts |= {name: report.markdown(table) for name, table in tables.items()}
    (output / "results.md").write_text("\n\n".join(parts.values()) + "\n")
    report.plot(tables, output / "performance.png")
    print(f"The tables and the plots are in {output}.")
    if options.publish:
        report.publish(ROOT / "docs/performance.md", parts)
        shutil.copy(output / "performance.png", ROOT / "docs")


if __name__ == "__main__":
    main()

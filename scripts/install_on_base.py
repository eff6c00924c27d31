"""Installs a project in an image, and then extras that may change none of the base's packages.

A base may differ from its own packages' pins on purpose: vLLM's has a newer NCCL than its torch
names. pip would put the older one back as soon as an extra led it to torch. So pip is shown copies
of those packages' records that ask for nothing, and is held to their versions.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PIP = [sys.executable, "-m", "pip", "install"]


def write_record(name: str, folder: Path) -> str:
    """Returns the package's pin. What the package's own extras need is kept."""
    found = importlib.metadata.distribution(name)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {found.version}"]
    lines += [f"Provides-Extra: {e}" for e in found.metadata.get_all("Provides-Extra") or ()]
    lines += [f"Requires-Dist: {r}" for r in found.requires or () if "extra" in r.partition(";")[2]]
    record = folder / f"{name.replace('-', '_')}-{found.version}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("\n".join(lines) + "\n")
    return f"{name}==={found.version}\n"


def main(project: str, extras: str) -> None:
    base = {found.name for found in importlib.metadata.distributions()} - {None, "kvrelay"}
    # The project's own needs come first, and may upgrade a package that is too old for it.
    if subprocess.call([*PIP, project]):
        sys.exit(1)
    if not extras:
        return
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "pins.txt")
        pins.write_text("".join(write_record(name, Path(folder)) for name in base))
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        command = [*PIP, "--constraint", str(pins), f"{project}[{extras}]"]
        if subprocess.call(command, env=os.environ | {"PYTHONPATH": path}):
            sys.exit(
                f"pip could not add {extras} and leave the base's packages as they are; its message"
                " is above. If it names a conflict, use a newer base, or leave that extra out."
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

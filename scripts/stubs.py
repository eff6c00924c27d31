"""Generates the Python stubs in kvrelay/v1 from protos/. With --check, fails if they are stale."""

import os
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
STUBS = Path("kvrelay/v1")


def read_stubs(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / STUBS).glob("*_pb2*")}


def generate() -> dict[str, bytes]:
    # protoc looks for the mypy plugins on PATH.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    protos = sorted((ROOT / "protos" / STUBS).glob("*.proto"))
    services = [path for path in protos if "\nservice " in path.read_text()]
    with tempfile.TemporaryDirectory() as out:
        for files, plugins in (
            (protos, ["python", "mypy"]),
            (services, ["grpc_python", "mypy_grpc"]),
        ):
            flags = [f"--{plugin}_out={'quiet:' * ('mypy' in plugin)}{out}" for plugin in plugins]
            if protoc.main(["protoc", f"-I{ROOT / 'protos'}", *flags, *map(str, files)]):
                sys.exit("protoc failed")
        return read_stubs(Path(out))


def main() -> None:
    fresh = generate()
    present = read_stubs(ROOT)
    stale = sorted(name for name in fresh | present if fresh.get(name) != present.get(name))
    if stale and "--check" in sys.argv:
        sys.exit(f"Stale stubs: {', '.join(stale)}. Run `make stubs`.")
    for name in stale:
        if name in fresh:
            (ROOT / STUBS / name).write_bytes(fresh[name])
        else:
            (ROOT / STUBS / name).unlink()


if __name__ == "__main__":
    main()

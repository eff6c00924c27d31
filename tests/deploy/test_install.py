"""The package, installed in an empty environment outside the checkout."""

import contextlib
import json
import sys

import pytest

from harness.processes import Process, eventually, free_port
from tests.support.tools import ROOT, run


@pytest.mark.slow
def test_wheel_runs_a_registry_a_gateway_and_a_client_without_torch(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, kvrelay = (tmp_path / "venv/bin" / name for name in ("python", "kvrelay"))
    run(python, "-m", "pip", "install", "--no-compile", *tmp_path.glob("*.whl"))
    (package,) = tmp_path.glob("venv/lib/*/site-packages/kvrelay")
    assert (package / "py.typed").exists() and (
        package / "protos/kvrelay/v1/gateway.proto"
    ).exists()
    assert not list(package.parent.glob("torch*"))
    assert run(kvrelay, "--version").startswith("kvrelay, version 0.")
    registry, port, grpc_port = f"127.0.0.1:{free_port()}", free_port(), free_port()
    commands = (
        ["registry", "--listen", registry],
        ["gateway", "--registry", registry, "--port", port, "--grpc-port", grpc_port],
    )
    with contextlib.ExitStack() as stack:
        for command in commands:
            stack.enter_context(contextlib.closing(Process([kvrelay, *command], tmp_path / "log")))
        eventually(
            lambda: json.loads(run(kvrelay, "status", "--json", "--port", port))[
                "registry_reachable"
            ],
            60,
        )
        code = f"import kvrelay; print(kvrelay.Client('127.0.0.1:{grpc_port}').models())"
        assert run(python, "-c", code, cwd=tmp_path) == "[]\n"

"""The wheel, outside the checkout. test_install.py shows that a git URL gives the same files."""

import contextlib
import json
import sys
import sysconfig
from pathlib import Path

import pytest

from harness.fleet import Gateway, flags_for
from harness.processes import NO_COMPILING, Process, free_port
from tests.support.tools import ROOT, run


@pytest.mark.slow
def test_wheel_serves_a_handoff_without_the_checkout(tmp_path, random_llama, monkeypatch):
    venv, borrowed = tmp_path / "venv", sysconfig.get_path("purelib")
    python = venv / "bin/python"
    monkeypatch.chdir(tmp_path)  # `up` starts its services with -m, which looks here first.
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", ROOT)
    # For vLLM. Python does not read that folder's own .pth files, which name the checkout.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(borrowed)
    path = json.loads(run(python, "-c", "import json, sys; print(json.dumps(sys.path))"))
    assert {entry for entry in path if Path(entry).is_relative_to(ROOT)} <= {borrowed}

    gateway = Gateway(free_port())
    command = [venv / "bin/kvrelay", "up", random_llama, "--port", gateway.port]
    command += ["--", *flags_for(random_llama)]
    with contextlib.closing(Process(command, tmp_path / "up.log", **NO_COMPILING)) as up:
        up.wait_until(lambda: "Ctrl-C stops it all" in up.log())
        assert "which pulled the KV cache from prefill-" in up.log()
        assert gateway.counters().keys() == {"pulls", "pulled_blocks"}

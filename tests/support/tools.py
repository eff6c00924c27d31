import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def tool(name):
    """Skips the test without it. `make test-full` installs what it can."""
    own = f"{ROOT}/.venv/tools/bin:{ROOT}/.venv/kubernetes/bin:{ROOT}/.venv/prometheus/usr/bin"
    path = shutil.which(name, path=f"{own}:{os.environ['PATH']}:/usr/sbin")
    return path or pytest.skip(f"{name} is not installed")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout

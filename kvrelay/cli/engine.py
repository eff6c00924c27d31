"""Finding and installing vLLM."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import click

from kvrelay.cli.machine import this_machine
from kvrelay.errors import SetupError

_PINS = Path(__file__).parent.parent / "engines"
# vLLM itself goes in last, so that an install that was cut short does not look complete.
_STEPS = {
    "cpu": [
        ["-r", str(_PINS / "cpu-dependencies.txt")],
        ["--no-deps", "--require-hashes", "-r", str(_PINS / "cpu.txt")],
    ],
    "cuda": [["-r", str(_PINS / "cuda.txt")]],
}
_NIXL_STEP = ["--no-deps", "-r", str(_PINS / "nixl.txt")]


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def has_engine() -> bool:
    return _has("vllm")


def require_engine() -> None:
    if not has_engine():
        raise SetupError("vLLM is not installed; run `kvrelay install-engine`")


@click.command("install-engine")
def install_engine() -> None:
    """Install the vLLM that suits this machine, and NIXL for GPUs, unless they are there."""
    kind = this_machine().kind
    if kind == "cuda" and not _has("nixl"):
        click.echo("Installing NIXL.")
        try:
            _install("NIXL", _NIXL_STEP)
        except SetupError as error:
            click.echo(f"Going on without it, so blocks will move over tcp: {error}")
    if has_engine():
        click.echo("vLLM is already installed.")
        return
    if kind not in _STEPS:
        raise SetupError(f"kvrelay pins no vLLM for {kind} devices; install their maker's build")
    click.echo(f"Installing vLLM for {kind}. This takes a few minutes.")
    for step in _STEPS[kind]:
        _install("vLLM", step)
    click.echo("vLLM is installed.")


def _install(name: str, step: list[str]) -> None:
    if not _has("pip"):
        raise SetupError(f"pip is missing; run `{sys.executable} -m ensurepip` first")
    # Without bytecode, an engine's first start takes minutes.
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--compile", *step]
    if subprocess.run(command, check=False).returncode:
        raise SetupError(f"pip could not install {name}; its message is above")

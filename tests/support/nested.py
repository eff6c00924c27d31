"""Runs a program that starts services of its own, such as a pytest within a test."""

import subprocess
from subprocess import PIPE

import psutil

from harness.processes import for_each
from tests.support.tools import ROOT


def run_nested(command, variables):
    """Like `subprocess.run`, but an interrupt or a test's timeout also ends the services.

    Each has a session of its own, so neither Ctrl-C nor the program's death reaches it.
    """
    with subprocess.Popen(
        command, cwd=ROOT, env=variables, stdout=PIPE, stderr=PIPE, text=True
    ) as program:
        try:
            stdout, stderr = program.communicate()
        finally:
            if program.poll() is None:
                _end_with_descendants(psutil.Process(program.pid))
    return subprocess.CompletedProcess(command, program.returncode, stdout, stderr)


def _end_with_descendants(program):
    program.suspend()  # So that it starts no more.
    descendants = program.children(recursive=True)
    program.kill()
    # Asks first, since vLLM leaves shared memory behind when it is killed.
    for end in psutil.Process.terminate, psutil.Process.kill:
        for_each(descendants, end)
        _, descendants = psutil.wait_procs(descendants, timeout=20)

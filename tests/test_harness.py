"""The helpers that other tests lean on can fail, and leave nothing running."""

import subprocess
import sys

import psutil
import pytest

from harness.processes import environment, eventually, eventually_passes, for_each, is_running
from tests.support.nested import run_nested

# Starts a service as a fleet does, writes down its pid, and waits.
STARTS_A_SERVICE = """
import pathlib, subprocess, sys
service = subprocess.Popen(["sleep", "60"], start_new_session=True)
pathlib.Path(sys.argv[1]).write_text(str(service.pid))
service.wait()
"""


def in_turn(*results):
    """A function that gives each result in turn, and raises those that are errors."""
    left = list(results)

    def function():
        if isinstance(result := left.pop(0), Exception):
            raise result
        return result

    return function


def test_eventually_returns_the_first_true_result():
    assert eventually(in_turn(None, False, AssertionError(), [], "first"), interval_s=0) == "first"


@pytest.mark.parametrize("result", [None, False, 0, {}])
def test_eventually_fails_on_a_result_that_is_never_true(result):
    with pytest.raises(AssertionError, match="still gave"):
        eventually(lambda: result, 0.01, 0)


def test_eventually_passes_retries_assertions_until_its_deadline():
    eventually_passes(in_turn(AssertionError(), None), interval_s=0)
    with pytest.raises(AssertionError, match="busy"):
        eventually_passes(in_turn(AssertionError("busy"), None), timeout_s=-1)


@pytest.mark.parametrize("result", [False, True])
def test_eventually_passes_refuses_a_condition(result):
    with pytest.raises(TypeError, match="wait for it with `eventually`"):
        eventually_passes(lambda: result)


def test_for_each_leaves_out_a_process_that_has_ended_since_it_was_listed():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as helper:
        listed = [psutil.Process(helper.pid), psutil.Process()]
    assert for_each(listed, psutil.Process.cmdline) == [psutil.Process().cmdline()]


def test_a_nested_run_gives_its_status_and_output():
    run = run_nested(["sh", "-c", "echo out; echo error >&2; exit 3"], environment())
    assert (run.returncode, run.stdout, run.stderr) == (3, "out\n", "error\n")


# The second is what a test's timeout raises.
@pytest.mark.parametrize("interruption", [KeyboardInterrupt, pytest.fail.Exception])
def test_an_interrupted_nested_run_leaves_no_service(tmp_path, monkeypatch, interruption):
    pid_file, services = tmp_path / "pid", []
    pid_file.touch()

    def interrupt(*_, **__):
        services.append(psutil.Process(int(eventually(pid_file.read_text))))
        raise interruption

    monkeypatch.setattr("subprocess.Popen.communicate", interrupt)
    with pytest.raises(interruption):
        run_nested([sys.executable, "-c", STARTS_A_SERVICE, pid_file], environment())
    assert [is_running(service) for service in services] == [False]

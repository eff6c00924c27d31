"""Runs the child processes of `kvrelay up`, and makes sure that none outlives it."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

REGISTRY = "registry"
ERROR_PREFIX = "kvrelay: error: "
# Before each further line of an error, so that its end can be found in a log.
ERROR_INDENT = "  "

# A traceback in a log. vLLM repeats a prefix on each of its lines, which is group 1. A traceback
# with no prefix runs until the next log line.
_TRACEBACK = re.compile(
    r"^(.*)Traceback \(most recent call last\):\n"
    rf'(?:\1(?!\d{{4}}-\d\d-|{{"time"|\(\w+ pid=|{ERROR_PREFIX}).*\n)+',
    re.MULTILINE,
)
_FRAMES = re.compile(r"Traceback \(most.*\n(?: .*\n)+|\n(?:The above exc|During handling).*\n\n")

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STOP_TIMEOUT_S = 10.0
_MAX_LOG_BYTES = 64 << 20
_prctl = ctypes.CDLL(None).prctl


def stop_with_parent() -> None:
    """Has this process sent SIGTERM when the one that started it dies."""
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)


@dataclass(eq=False)
class Child:
    """One run of a service's process, with its log file."""

    name: str
    process: subprocess.Popen[bytes]
    log_path: Path
    # What comes before this in the file is from an earlier process of the same name.
    log_offset: int = 0

    def log(self) -> str:
        with self.log_path.open("rb") as file:
            file.seek(self.log_offset)
            return file.read().decode(errors="replace")

    def rotate_log(self) -> None:
        """Moves a full log to NAME.log.1, by a copy, since its writers keep the file open."""
        with contextlib.suppress(OSError):  # Someone has removed it, or the disk is full.
            if self.log_path.stat().st_size >= _MAX_LOG_BYTES:
                shutil.copyfile(self.log_path, f"{self.log_path}.1")
                os.truncate(self.log_path, 0)
                self.log_offset = 0

    def why_it_ended(self) -> str:
        """The error that it printed last, or else its exit status and any traceback's message."""
        log = self.log()
        # It may follow a line that its engine, which shares the log, never ended.
        errors = re.findall(f"{ERROR_PREFIX}(.*(?:\n{ERROR_INDENT}.*)*)", log)
        # Of an error in its engine's process, vLLM says only that the cause is further up.
        if errors and "See root cause above" not in errors[-1]:
            return str(errors[-1]).replace(f"\n{ERROR_INDENT}", "\n")
        code = self.process.returncode
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        ending = f"{self.name} {ending} (log: {self.log_path})"
        if code > 0 and (traceback := _TRACEBACK.search(log)):
            prefix = traceback[1]
            lines = (line.removeprefix(prefix) for line in traceback[0].splitlines(keepends=True))
            return f"{ending}: {_FRAMES.sub('', ''.join(lines)).strip()}"
        return ending

    def kill_group(self) -> None:
        """Kills the process and all that it started, and reaps them."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-self.process.pid, 0)


class Supervisor:
    """Starts and stops `kvrelay` subcommands, each with its own process group and log file."""

    def __init__(self, log_dir: Path) -> None:
        self.children: list[Child] = []
        self._log_dir = log_dir
        # An engine whose worker dies becomes this process's child, so that it can be waited for.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def start(
        self, name: str, arguments: Sequence[object], environment: Mapping[str, str]
    ) -> Child:
        log_path = self._log_dir / f"{name}.log"
        with log_path.open("ab") as log:
            log_offset = log.tell()
            process = subprocess.Popen(
                [sys.executable, "-m", "kvrelay", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**environment, "PYTHONUNBUFFERED": "1"},
                # Ctrl-C reaches only this process, which stops the others in order.
                start_new_session=True,
                # Even if this process is killed, they stop.
                preexec_fn=stop_with_parent,
            )
        self.children.append(Child(name, process, log_path, log_offset))
        return self.children[-1]

    def rotate_logs(self) -> None:
        for child in self.children:
            child.rotate_log()

    def take_ended(self) -> list[Child]:
        """Removes and returns the children that have exited, and kills what they left running."""
        ended = [child for child in self.children if child.process.poll() is not None]
        for child in ended:
            child.kill_group()
            self.children.remove(child)
        return ended

    def stop(self, drain_s: float) -> None:
        """Stops every child. The registry stops last, so that the workers can leave it."""
        for is_registry in False, True:
            group = [child for child in self.children if (child.name == REGISTRY) == is_registry]
            for child in group:
                child.process.terminate()
            deadline = time.monotonic() + drain_s + _STOP_TIMEOUT_S
            for child in group:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(0, deadline - time.monotonic()))
                child.kill_group()
        self.children.clear()

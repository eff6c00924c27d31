"""Starts Python programs by forking a process that has already imported vLLM.

A program is forked twice over, so that it is orphaned, and whoever asked for it adopts it. From
then on it is an ordinary child, with its own variables, folder, files and exit status.

Each program first forks a server of its own, while it still has no thread or socket. What it then
starts with multiprocessing's "spawn", as vLLM does its engine and ranks, comes from that server.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

# None of kvrelay, which each program imports for itself. Some are not in every vLLM.
_PRELOADED = """
    vllm.entrypoints.launchers.api_server.entry
    vllm.entrypoints.anthropic.api_router
    vllm.entrypoints.openai.chat_completion.api_router
    vllm.entrypoints.openai.completion.api_router
    vllm.entrypoints.openai.responses.api_router
    vllm.entrypoints.scale_out.render.api_router
    vllm.v1.engine.async_llm
    vllm.v1.engine.core
    vllm.v1.executor.multiproc_executor
    vllm.v1.worker.cpu_worker
    vllm.v1.attention.backends.cpu_attn
    vllm.model_executor.layers.quantization.online.base
    vllm.model_executor.models.llama
"""
_PR_SET_CHILD_SUBREAPER = 36
_MAX_JOB_BYTES = 1 << 17
_MAX_FILES = 250


class ForkServer:
    """The asking end. The server ends when this is closed, or its process dies."""

    def __init__(self, line):
        self._line, self._lock = line, threading.Lock()

    @classmethod
    def launch(cls, environment):
        """Returns at once. `environment` holds for all that is read at import."""
        ours, theirs = _new_line()
        with theirs:
            server = cls(ours)
            server.popen = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return server

    def fork(self, arguments, environment, files, new_session):
        """Runs `python -m ...` or `python -c ...`, and returns its pid.

        `files` maps each of the program's descriptors to one of this process.
        """
        job = {"arguments": arguments, "environment": environment, "folder": str(Path.cwd())}
        job |= {"descriptors": list(files), "new_session": new_session}
        with self._lock, _adopting_orphans():
            socket.send_fds(self._line, [json.dumps(job).encode()], list(files.values()))
            if not (pid := self._line.recv(32)):
                raise RuntimeError("the fork server has ended; its error is on stderr")
        return int(pid)

    def close(self):
        self._line.close()
        self.popen.kill()
        self.popen.wait()


class Forked:
    """What tests use of `subprocess.Popen`."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None
        self._lock = threading.Lock()

    def poll(self):
        with self._lock:
            if self.returncode is None:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout=None):
        started_s = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started_s > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _new_line():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


@contextlib.contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _preload():
    gc.disable()
    for name in _PRELOADED.split():
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    # It looks for room for a title at its first call, and finds none once the variables change.
    importlib.import_module("setproctitle").getproctitle()
    # vLLM looks at a model class that is new to it in a fresh Python, to keep CUDA out of its own.
    sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda call: call()
    # Or each program's collector would walk, and so copy, all of it.
    gc.freeze()
    gc.enable()
    assert threading.active_count() == 1, f"a fork would lose {threading.enumerate()[1:]}"


def _serve(line):
    """Returns only in a new process, which has taken on all of its job but the program."""
    while True:
        message, files, _, _ = socket.recv_fds(line, _MAX_JOB_BYTES, _MAX_FILES)
        if not message:
            os._exit(0)
        reader, writer = os.pipe()
        if not (middle := os.fork()):
            if os.fork():
                os._exit(0)
            job = json.loads(message)
            if job["new_session"]:
                os.setsid()
            os.write(writer, b"%d" % os.getpid())
            for descriptor in reader, writer, line.detach():
                os.close(descriptor)
            _take_on(job, files)
            return job
        for descriptor in writer, *files:
            os.close(descriptor)
        os.waitpid(middle, 0)
        line.send(os.read(reader, 32))
        os.close(reader)


def _take_on(job, files):
    # Out of the way first, since one may have the number that another is to get.
    above = max(*files, *job["descriptors"]) + 1
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, above) for file in files]
    for file in files:
        os.close(file)
    for copy, descriptor in zip(copies, job["descriptors"], strict=True):
        os.dup2(copy, descriptor)
        os.close(copy)
    os.chdir(job["folder"])
    os.environ.clear()
    os.environ.update(job["environment"])


def _spawn_from(server):
    spawn = multiprocessing.util.spawnv_passfds

    def fork(path, arguments, descriptors):
        if "--multiprocessing-fork" not in arguments:
            return spawn(path, arguments, descriptors)
        files = {descriptor: descriptor for descriptor in (0, 1, 2, *descriptors)}
        return server.fork(arguments[arguments.index("-c") :], dict(os.environ), files, False)

    multiprocessing.util.spawnv_passfds = fork


def _run(flag, program, *arguments):
    sys.argv = [flag, *arguments]
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, str(Path.cwd()))
    if flag == "-c":
        exec(program, {"__name__": "__main__"})
    else:
        sys.modules.pop(program, None)
        runpy.run_module(program, run_name="__main__", alter_sys=True)


def _main():
    line, given = socket.socket(fileno=int(sys.argv[1])), dict(os.environ)
    _preload()
    set_by_imports = dict(os.environ.items() - given.items())
    while True:
        job = _serve(line)
        os.environ.update(set_by_imports)
        ours, line = _new_line()
        if os.fork():
            break
        ours.close()
        for descriptor in set(job["descriptors"]) - {0, 1, 2}:
            os.close(descriptor)
    line.close()
    _spawn_from(ForkServer(ours))
    _run(*job["arguments"])


if __name__ == "__main__":
    _main()

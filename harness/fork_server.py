"""Starts Python programs by forking a process that has already imported vLLM, or kvrelay.

A program is forked twice over, so that it is orphaned, and whoever asked for it adopts it. From
then on it is an ordinary child, with its own variables, folder, files and exit status.

Each program first forks a server of its own, while it still has no thread or socket. What it then
starts with multiprocessing's "spawn", as vLLM does its engine and ranks, comes from that server.
So does a `python -m` that it starts with `subprocess`, as `kvrelay up` does its services.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib.util
import inspect
import json
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

# Native libraries report frozen objects on stderr as leaks. With this a program frees them first.
QUIET_EXIT = "TEST_QUIET_EXIT"
_CLONE_NEWNET = 0x40000000
_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_CHILD_SUBREAPER = 37
_MAX_JOB_BYTES = 1 << 17
_MAX_FILES = 250


class ForkServer:
    """The asking end. The server ends when this is closed, or its process dies."""

    def __init__(self, line):
        self._line, self._lock = line, threading.Lock()

    @classmethod
    def launch(cls, environment, preload="for_engines"):
        """Returns at once. `environment` holds for all that is read at import.

        `preload` names a function of `preload.py`.
        """
        ours, theirs = _new_line()
        with theirs:
            server = cls(ours)
            server.popen = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno()), preload],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return server

    def fork(self, arguments, environment, files, new_session, network=None):
        """Runs `python -m ...`, `python -c ...` or a script, and returns its pid.

        `files` maps each of the program's descriptors to one of this process. `network` names a
        namespace that `ip netns` has made.
        """
        job = {"arguments": arguments, "environment": environment, "folder": str(Path.cwd())}
        job |= {"descriptors": list(files), "new_session": new_session, "network": network}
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
    before = ctypes.c_int()
    prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def _preload(function):
    gc.disable()
    # By its path, so that the tests' packages stay out of the programs' sight.
    spec = importlib.util.spec_from_file_location("preload", Path(__file__).with_name("preload.py"))
    preload = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(preload)
    getattr(preload, function)()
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
    tempfile.tempdir = None
    if job["network"]:
        with Path("/run/netns", job["network"]).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
    if "--no-enforce-eager" in job["arguments"]:
        sys.modules["torch._dynamo.config"].disable = False


def _spawn_from(server):
    spawn = multiprocessing.util.spawnv_passfds

    def fork(path, arguments, descriptors):
        if "--multiprocessing-fork" not in arguments:
            return spawn(path, arguments, descriptors)
        files = {descriptor: descriptor for descriptor in (0, 1, 2, *descriptors)}
        return server.fork(arguments[arguments.index("-c") :], dict(os.environ), files, False)

    multiprocessing.util.spawnv_passfds = fork


def _start_modules_from(server):
    """Has `subprocess` fork each `python -m` that writes to a file. `preexec_fn` is not called."""
    execute = subprocess.Popen._execute_child
    signature = inspect.signature(execute)

    def fork(popen, *arguments):
        given = signature.bind(popen, *arguments).arguments
        command = given["args"]
        if command[:2] != [sys.executable, "-m"] or popen.stdout or given["c2pwrite"] < 0:
            execute(popen, *arguments)
            return
        ends = given["p2cread"], given["c2pwrite"], given["errwrite"]
        files = {number: number if end < 0 else end for number, end in enumerate(ends)}
        environment = dict(given["env"] or os.environ)
        popen.pid = server.fork(command[1:], environment, files, given["start_new_session"])
        popen._child_created = True

    subprocess.Popen._execute_child = fork


def _run(first, *rest):
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, str(Path.cwd()))
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = [first, *rest[1:]]
        sys.modules.pop(rest[0], None)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def _main():
    line, given = socket.socket(fileno=int(sys.argv[1])), dict(os.environ)
    _preload(sys.argv[2])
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
    server = ForkServer(ours)
    _spawn_from(server)
    _start_modules_from(server)
    if os.environ.pop(QUIET_EXIT, None):
        atexit.register(gc.unfreeze)
    _run(*job["arguments"])


if __name__ == "__main__":
    _main()

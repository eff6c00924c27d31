"""Starting and stopping the processes that tests talk to."""

import contextlib
import getpass
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from harness.fork_server import QUIET_EXIT, Forked, ForkServer
from kvrelay.errors import SetupError
from kvrelay.net.addresses import LOOPBACK, reserve_ports

# Engines stay on loopback, and take one core each.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    # Or each of a run's thousand processes would compile kvrelay again.
    "PYTHONDONTWRITEBYTECODE": "",
}
# For an engine that is not forked. Even an eager vLLM compiles a few of its sampler's lines, for
# 10 s at their first use, and on a new machine for a minute.
NO_COMPILING = {"TORCH_COMPILE_DISABLE": "1"}
# More would not fit a small machine's memory.
MAX_ENGINES = 6
KVRELAY = [sys.executable, "-m", "kvrelay"]
# No import reads these, so engines that differ only in them can share a fork server.
_READ_LATE = (
    *("KVRELAY_", "TEST_", "OTEL_BSP_", "ASCEND_RT_", "GLOO_", "UCX_", "TMPDIR", "VLLM_NIXL_"),
    *("VLLM_HOST_IP", "VLLM_PP_LAYER_PARTITION", "VLLM_SSM_CONV_STATE_LAYOUT"),
    *("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ENABLE_RESPONSES_API_STORE"),
)
# What a fork server's imports read. Its engines compile nothing, but for a model that is not eager.
_QUICK_STARTS = NO_COMPILING | {
    "TORCHDYNAMO_DISABLE": "1",
    "NUMBA_DISABLE_JIT": "1",
    # With huge pages, a cache takes few page faults to touch.
    "THP_MEM_ALLOC_ENABLE": "1",
}
_LOW_PORTS = itertools.count(random.SystemRandom().randrange(15_000, 30_000))


def free_port():
    """Below the ports that the system hands out, so that it stays free until a service binds it."""
    while True:
        with contextlib.suppress(SetupError):
            return reserve_ports(LOOPBACK, next(_LOW_PORTS))[0]


def environment(**extra):
    """A PYTHONPATH goes before the inherited one, and None unsets a variable."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("KVRELAY_")}
    if "PYTHONPATH" in extra and inherited.get("PYTHONPATH"):
        extra["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
    return {k: v for k, v in (inherited | ENVIRONMENT | extra).items() if v is not None}


def eventually(check, timeout_s=10, interval_s=0.05):
    """Returns the first result of `check` that is true, retrying its failed assertions."""

    def assert_true():
        result = check()
        assert result, f"{check} still gave {result!r} after {timeout_s} s"
        return result

    return _retry(assert_true, timeout_s, interval_s)


def eventually_passes(assertions, timeout_s=10, interval_s=0.05):
    """For a function that only asserts. A condition is refused, since a false one would pass."""
    if (result := _retry(assertions, timeout_s, interval_s)) is not None:
        raise TypeError(f"{assertions} returned {result!r}; wait for it with `eventually`")


def _retry(function, timeout_s, interval_s):
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return function()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(interval_s)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def for_each(processes, act):
    """What `act` gives for each process. Services start helpers that soon end, so one that has
    ended since it was listed is left out."""
    results = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            results.append(act(process))
    return results


class Process:
    def __init__(self, command, log_path, **variables):
        self.log_path = log_path
        with log_path.open("ab") as log:
            self.popen = self._start(list(map(str, command)), log, variables)

    def _start(self, command, log, variables):
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=environment(**variables),
            start_new_session=True,
        )

    def log(self):
        return self.log_path.read_text(errors="replace")

    def descendants(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def family(self):
        return [psutil.Process(self.popen.pid), *self.descendants()]

    def memory_bytes(self):
        """Resident, with that of its descendants."""
        return sum(for_each(self.family(), lambda member: member.memory_info().rss))

    def rank(self):
        """The process of its only rank, where that is not the engine's."""
        named = for_each(self.descendants(), lambda process: (process, process.name()))
        (rank,) = (process for process, name in named if "Worker" in name)
        return rank

    def wait_until(self, check, timeout_s=420):
        def alive_and_check():
            if self.popen.poll() is not None:
                raise RuntimeError(f"{self.log_path.name} ended:\n{self.log()[-6000:]}")
            return check()

        return eventually(alive_and_check, timeout_s, interval_s=0.1)

    def signal(self, number):
        self.popen.send_signal(number)

    @contextlib.contextmanager
    def frozen(self, only_children=False):
        processes = self.descendants() if only_children else self.family()
        for_each(processes, psutil.Process.suspend)
        try:
            yield
        finally:
            for_each(processes, psutil.Process.resume)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def close(self):
        """Asks first, since vLLM leaves shared memory behind when it is killed."""
        self.popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(20)
        self.kill()

    def discard(self):
        """Ends it at once, for when nothing that is left needs to hear of that."""
        if self.popen.poll() is None:
            for process in [*self.descendants(), psutil.Process(self.popen.pid)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    # Python's tracker frees the others' shared memory, and then ends.
                    if "resource_tracker" not in " ".join(process.cmdline()):
                        process.kill()
        self.popen.wait()


class ServiceProcess(Process):
    """A `python -m kvrelay` command that needs no vLLM. It too is forked within `forking`."""

    def _start(self, command, log, variables):
        servers = EngineProcess._servers
        if servers is None or _read_early(variables):
            return super()._start(command, log, variables)
        if ServiceProcess not in servers:
            servers[ServiceProcess] = ForkServer.launch(environment(), "for_services")
        return _fork(servers[ServiceProcess], command, log, log, variables)


class EngineProcess(Process):
    """A Python command that imports vLLM. Within `forking`, it starts with that done."""

    _servers = None
    _started = ()

    def __init__(self, *arguments, network=None, **variables):
        """`network` names the namespace that a forked one is to run in."""
        self._network = network
        running = [engine for engine in EngineProcess._started if engine.popen.poll() is None]
        assert len(running) < MAX_ENGINES, [engine.log_path.name for engine in running]
        super().__init__(*arguments, **variables)
        EngineProcess._started = [*running, self]

    @classmethod
    @contextlib.contextmanager
    def forking(cls):
        """Not for measuring: forked engines share memory, and lack vLLM's own allocator."""
        cls._servers = {}
        try:
            # A discarded engine leaves its temporary files.
            with (
                tempfile.TemporaryDirectory(prefix="kv", ignore_cleanup_errors=True) as folder,
                mock.patch.dict(ENVIRONMENT, TMPDIR=folder),
            ):
                # What torch has compiled outlasts the run.
                compiled = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
                compiled.mkdir(exist_ok=True)
                Path(folder, compiled.name).symlink_to(compiled)
                yield
        finally:
            servers, cls._servers = cls._servers, None
            for server in servers.values():
                server.close()

    @classmethod
    def is_forking(cls):
        return cls._servers is not None

    @classmethod
    def fork_server(cls, **variables):
        """One for each set of the variables that an import may read, such as PYTHONPATH."""
        early = _QUICK_STARTS | _read_early(variables)
        if (key := frozenset(early.items())) not in cls._servers:
            cls._servers[key] = ForkServer.launch(environment(**early))
        return cls._servers[key]

    def discard(self):
        if self._servers is None:
            self.close()
        else:
            super().discard()

    def _start(self, command, log, variables):
        if self._servers is None:
            return super()._start(command, log, variables)
        return _fork(self.fork_server(**variables), command, log, log, variables, self._network)


def _read_early(variables):
    return {name: value for name, value in variables.items() if not name.startswith(_READ_LATE)}


def _fork(server, command, stdout, stderr, variables, network=None):
    with Path(os.devnull).open() as nothing:
        files = {0: nothing.fileno(), 1: stdout.fileno(), 2: stderr.fileno()}
        return Forked(server.fork(command[1:], environment(**variables), files, True, network))


def run_forked(*command):
    """Like `subprocess.run`, within `forking`, for a Python command that starts engines."""
    command = list(map(str, command))
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        program = _fork(EngineProcess.fork_server(), command, stdout, stderr, {QUIET_EXIT: "1"})
        try:
            program.wait(300)
        finally:
            program.terminate()  # It stops what it has started.
            program.wait(60)
        for file in stdout, stderr:
            file.seek(0)
        return subprocess.CompletedProcess(
            command, program.returncode, stdout.read(), stderr.read()
        )


def run_kvrelay(*arguments, timeout_s=120, **variables):
    return subprocess.run(
        [*KVRELAY, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout_s,
        env=environment(**variables),
    )

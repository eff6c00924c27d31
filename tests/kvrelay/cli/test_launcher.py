"""How `kvrelay up` starts and restarts its services, with a stand-in clock and no processes."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvrelay.cli import launcher, machine, supervisor
from kvrelay.cli.launcher import Launcher, Service
from kvrelay.errors import SetupError


class TimeIsUp(Exception):
    pass


class Machine:
    """The supervisor, the fleet and the clock. A worker joins as soon as it is looked for."""

    # How the ids of a worker's engines end.
    engines = ("",)

    def __init__(self, monkeypatch, lifetimes_s=None, status=-9):
        """`lifetimes_s` has, for some services, how long each of their processes lasts."""
        self.now_s, self.started, self.waves, self.log = 0, [], [], ""
        self._lifetimes_s = {name: iter(times) for name, times in (lifetimes_s or {}).items()}
        self._running, self._num_joined, self._status = [], 0, status
        clock = SimpleNamespace(monotonic=lambda: self.now_s, sleep=self._sleep)
        monkeypatch.setattr(launcher, "time", clock)

    def _sleep(self, seconds):
        self.now_s += seconds
        if self.now_s > 1000:
            raise TimeIsUp

    def start(self, name, arguments, environment):
        process = SimpleNamespace(pid=len(self.started), returncode=self._status)
        child = Mock(process=process, log=lambda: self.log, why_it_ended=lambda: "it crashed")
        child.name = name
        child.ends_s = self.now_s + next(self._lifetimes_s.get(name, iter(())), 9999)
        self.started.append((name, self.now_s))
        role = arguments[-1] if "--role" in arguments else name
        child.roles = {name + suffix: role for suffix in self.engines}
        self._running.append(child)
        return child

    def take_ended(self):
        ended = [child for child in self._running if child.ends_s <= self.now_s]
        self._running = [child for child in self._running if child not in ended]
        return ended

    def workers(self):
        self.waves.append(len(self.started) - self._num_joined)
        self._num_joined = len(self.started)
        ours = [
            {"id": name, "pid": child.process.pid, "role": role, "state": "ready"}
            for child in self._running
            for name, role in child.roles.items()
        ]
        # In a container, a worker that someone else started may have the pid of one of ours.
        return ours + [worker | {"id": "other", "role": "prefill"} for worker in ours]

    def change_role(self, name, role):
        (child,) = (child for child in self._running if name in child.roles)
        child.roles[name] = role

    def rotate_logs(self):
        pass

    def run(self, *names):
        services = [Service(name, name.split("-")[0], [], {}) for name in names]
        self.launcher = Launcher(self, services, self.workers, self.change_role)
        self.launcher.start()
        self.launcher.serve()

    def pauses_s(self, name, lifetime_s):
        starts = [at_s for started, at_s in self.started if started == name]
        return [later - earlier - lifetime_s for earlier, later in itertools.pairwise(starts)]


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        (("cuda", 8, "0"), [1, 1, 1, 1]),
        (("cuda", 8, "01"), [2, 2]),
        (("cuda", 8, "0123"), [4]),
        (("cpu", 8), [4]),
    ],
)
def test_engines_on_one_device_start_one_after_another(monkeypatch, hardware, expected):
    here, shares = Machine(monkeypatch), machine.share(machine.Machine(*hardware), [1] * 4)
    workers = [Service(f"w{n}", "decode", [], {}, s.devices) for n, s in enumerate(shares)]
    Launcher(here, workers, here.workers, here.change_role).start()
    assert here.waves == expected


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("decode-1", "no decode worker is left, since decode-1 keeps failing: it crashed"),
        ("gateway", "gateway keeps failing: it crashed"),
    ],
)
def test_pauses_double_and_then_the_fleet_fails(monkeypatch, name, cause):
    here = Machine(monkeypatch, {name: itertools.repeat(5)})
    with pytest.raises(SetupError, match=cause):
        here.run("gateway", "prefill-1", "decode-1")
    assert here.pauses_s(name, 5) == [1, 2, 4, 8, 16]


def test_worker_that_served_for_a_while_is_restarted_for_ever(monkeypatch):
    here = Machine(monkeypatch, {"decode-1": itertools.repeat(99)})
    with pytest.raises(TimeIsUp):
        here.run("decode-1")
    assert (here.pauses_s("decode-1", 99), here.launcher.has_failed) == ([1] * 10, True)


@pytest.mark.parametrize(("status", "starts"), [(0, 1), (1, 6)], ids=["drained", "failing"])
def test_fleet_goes_on_without_a_worker_that_it_can_spare(monkeypatch, capsys, status, starts):
    here = Machine(monkeypatch, {"decode-1": itertools.repeat(5)}, status)
    with pytest.raises(TimeIsUp):
        here.run("decode-1", "decode-2")
    assert (len(here.started) - 1, here.launcher.has_failed) == (starts, bool(status))
    assert "Going on without it: decode-1" in capsys.readouterr().out


def test_progress_is_shown_and_a_failed_start_is_not_retried(monkeypatch, capsys):
    here = Machine(monkeypatch, {"decode-1": [20]})
    here.workers, here.log = list, "checkpoint shards:   0% Completed\ncheckpoint shards:  40% C"
    with pytest.raises(SetupError, match="it crashed"):
        here.run("decode-1")
    assert capsys.readouterr().out.count("decode-1: loading weights, 40%") == 2


@pytest.mark.parametrize(
    ("engines", "changes"),
    [
        ([""], {"prefill-1": "decode", "decode-1": "prefill"}),
        (["", "-dp1"], {"prefill-1-dp1": "decode", "decode-1": "prefill"}),
    ],
)
def test_worker_starts_again_in_its_last_role(monkeypatch, engines, changes):
    computer = Machine(monkeypatch, {"prefill-1": [100], "decode-1": [200]})
    computer.engines = engines
    services = [Service(name, name[:-2], [], {}) for name in ("prefill-1", "decode-1")]
    running = Launcher(computer, services, computer.workers, computer.change_role)
    running.start()
    for change in changes.items():
        computer.change_role(*change)
    before = {worker["id"]: worker["role"] for worker in computer.workers()}
    with pytest.raises(TimeIsUp):
        running.serve()
    assert len(computer.started) == 4
    assert {worker["id"]: worker["role"] for worker in computer.workers()} == before


def test_full_log_is_rotated_under_its_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_MAX_LOG_BYTES", 10)
    child = supervisor.Child("w", Mock(), tmp_path / "w.log", log_offset=3)
    with child.log_path.open("ab", buffering=0) as log:
        for part in b"12345", b"67890", b"new":
            log.write(part)
            child.rotate_log()
    assert ((tmp_path / "w.log.1").read_text(), child.log()) == ("1234567890", "new")

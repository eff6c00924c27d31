"""How `kvrelay up` starts and restarts its services, with a stand-in clock and no processes."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvrelay.cli import keeper, machine
from kvrelay.cli.keeper import Keeper, Service
from kvrelay.errors import SetupError


class TimeIsUp(Exception):
    pass


class Machine:
    """The supervisor, the fleet and the clock. A worker joins as soon as it is looked for."""

    def __init__(self, monkeypatch, lifetimes_s=None, status=-9):
        """`lifetimes_s` has, for some services, how long each of their processes lasts."""
        self.now_s, self.started, self.waves, self.log = 0, [], [], ""
        self._lifetimes_s = {name: iter(times) for name, times in (lifetimes_s or {}).items()}
        self._running, self._num_joined, self._status = [], 0, status
        clock = SimpleNamespace(monotonic=lambda: self.now_s, sleep=self._sleep)
        monkeypatch.setattr(keeper, "time", clock)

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
        self._running.append(child)
        return child

    def take_ended(self):
        ended = [child for child in self._running if child.ends_s <= self.now_s]
        self._running = [child for child in self._running if child not in ended]
        return ended

    def workers(self):
        self.waves.append(len(self.started) - self._num_joined)
        self._num_joined = len(self.started)
        return [
            {"id": c.name, "pid": c.process.pid, "role": c.name.split("-")[0], "state": "ready"}
            for c in self._running
        ]

    def run(self, *names):
        services = [Service(name, name.split("-")[0], [], {}) for name in names]
        self.keeper = Keeper(self, services, self.workers)
        self.keeper.start()
        self.keeper.serve()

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
    Keeper(here, workers, here.workers).start()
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
    assert (here.pauses_s("decode-1", 99), here.keeper.has_failed) == ([1] * 10, True)


@pytest.mark.parametrize(("status", "starts"), [(0, 1), (1, 6)], ids=["drained", "failing"])
def test_fleet_goes_on_without_a_worker_that_it_can_spare(monkeypatch, capsys, status, starts):
    here = Machine(monkeypatch, {"decode-1": itertools.repeat(5)}, status)
    with pytest.raises(TimeIsUp):
        here.run("decode-1", "decode-2")
    assert (len(here.started) - 1, here.keeper.has_failed) == (starts, bool(status))
    assert "Going on without it: decode-1" in capsys.readouterr().out


def test_progress_is_shown_and_a_failed_start_is_not_retried(monkeypatch, capsys):
    here = Machine(monkeypatch, {"decode-1": [20]})
    here.workers, here.log = list, "checkpoint shards:   0% Completed\ncheckpoint shards:  40% C"
    with pytest.raises(SetupError, match="it crashed"):
        here.run("decode-1")
    assert capsys.readouterr().out.count("decode-1: loading weights, 40%") == 2

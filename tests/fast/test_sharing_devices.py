"""How `up` and `install-engine` treat accelerators, with no process started."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvrelay.cli import engine, machine, up


def test_roles_share_a_device_only_if_there_is_no_other():
    shares = machine.share(machine.Machine("ascend", 8, "01"), num_engines=4, num_ranks=1)
    assert [share.environment["ASCEND_RT_VISIBLE_DEVICES"] for share in shares] == list("0011")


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
    loading, ready, waves = [], [], []

    def start(name, arguments, environment):
        loading.append(name)
        child = Mock(**{"log.return_value": ""})
        child.name = name
        return child

    def fleet():
        waves.append(len(loading))
        ready.extend(loading)
        loading.clear()
        return {"workers": [{"id": name, "models": ["model"]} for name in ready]}

    monkeypatch.setattr(up.time, "sleep", Mock())
    shares = machine.share(machine.Machine(*hardware), num_engines=4, num_ranks=1)
    workers = [up._Worker(f"w{n}", [], {}, share.devices) for n, share in enumerate(shares)]
    supervisor = SimpleNamespace(start=start, take_ended=list)
    assert up._start_workers(supervisor, workers, SimpleNamespace(fleet=fleet)) == "model"
    assert waves == expected


@pytest.mark.parametrize(
    ("kind", "present", "expected"),
    [
        ("cuda", set(), ["nixl.txt", "cuda.txt"]),
        ("cuda", {"vllm"}, ["nixl.txt"]),
        ("cuda", {"vllm", "nixl"}, []),
        ("ascend", {"vllm"}, []),
    ],
)
def test_gpus_get_nixl_too_and_it_replaces_no_other_package(monkeypatch, kind, present, expected):
    run = Mock(return_value=SimpleNamespace(returncode=0))
    monkeypatch.setattr(engine, "subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr(engine, "_has", {"pip", *present}.__contains__)
    monkeypatch.setattr(engine, "this_machine", lambda: machine.Machine(kind, 8, "0"))
    engine.install_engine.callback()
    commands = {call.args[0][-1].rpartition("/")[2]: call.args[0] for call in run.call_args_list}
    assert list(commands) == expected
    assert "--no-deps" in commands.get("nixl.txt", ["--no-deps"])

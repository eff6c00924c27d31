"""How `up` and `install-engine` treat accelerators, with no process started."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvrelay.cli import engine, machine


def test_roles_share_a_device_only_if_there_is_no_other():
    shares = machine.share(machine.Machine("ascend", 8, "01"), ranks=[1] * 4)
    assert [share.environment["ASCEND_RT_VISIBLE_DEVICES"] for share in shares] == list("0011")


def test_roles_of_unequal_sizes_get_devices_of_their_own():
    shares = machine.share(machine.Machine("cuda", 8, "012345"), ranks=[4, 1, 1])
    assert [share.environment["CUDA_VISIBLE_DEVICES"] for share in shares] == ["0,1,2,3", "4", "5"]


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

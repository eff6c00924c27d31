import contextlib
import json
import socket
import sys
import textwrap
import traceback
from types import SimpleNamespace
from unittest.mock import Mock

import click
import pytest

from harness.fleet import Fleet
from harness.processes import eventually, free_port, run_kvrelay
from kvrelay.cli import engine, machine
from kvrelay.cli.main import cli, main
from kvrelay.cli.supervisor import Child
from kvrelay.errors import SetupError
from kvrelay.net.addresses import Address


def assert_one_line(result, cause):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("kvrelay: error: ")
    assert cause in line


@pytest.mark.parametrize(
    "command",
    [
        "up --port {}",
        "up --port 0 --grpc-port {}",
        "gateway --port {}",
        "gateway --port 0 --grpc-port {}",
        "registry --listen 127.0.0.1:{}",
        "worker model --role prefill --data-port {}",
    ],
)
def test_busy_port_gives_one_line(command):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        port = busy.getsockname()[1]
        result = run_kvrelay(*command.format(port).split())
    assert_one_line(result, f"port {port} on 127.0.0.1 is already in use")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("worker model --role decode --transport pigeon", "unknown transport 'pigeon'"),
        ("registry --redis-url localhost", "must look like redis://"),
        ("drain nobody --port {}", "no gateway answers"),
        ("status --port {}", "no gateway answers"),
        ("status --registry 127.0.0.1:{}", "cannot read the registry"),
    ],
)
def test_bad_setting_gives_one_line(command, cause):
    assert_one_line(run_kvrelay(*command.format(free_port()).split()), cause)


@pytest.mark.parametrize("command", ["up --port 0", "worker model --role decode"])
def test_missing_engine_says_how_to_install_it(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(sys, "argv", ["kvrelay", *command.split()])
    with pytest.raises(SystemExit, match="vLLM is not installed; run `kvrelay install-engine`"):
        main()


def why_it_ended(tmp_path, log, code=1):
    (tmp_path / "log").write_text(log)
    said = Child("decode", SimpleNamespace(returncode=code), tmp_path / "log").why_it_ended()
    return said.replace(str(tmp_path), "")


def test_error_of_several_lines_is_read_back_whole_from_a_log(tmp_path, monkeypatch):
    message = "cannot load it, for one of:\n(1) this\n\n  (2) that"
    monkeypatch.setattr("kvrelay.cli.main.cli", Mock(side_effect=SetupError(message)))
    with pytest.raises(SystemExit) as raised:
        main()
    for before in "before\n", "its engine's progress bar, at 0%":
        assert why_it_ended(tmp_path, f"{before}{raised.value}\nafter\n") == message


@pytest.mark.parametrize("prefix", ["", "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:6] "])
@pytest.mark.parametrize(
    "after",
    [
        "",
        "(EngineCore pid=7) Process EngineCore:\n",
        "2030-01-02T03:04:05 INFO kvrelay: stopping\n",
        "kvrelay: error: Engine core initialization failed. See root cause above.\n",
    ],
)
def test_traceback_in_a_log_gives_its_whole_chain_of_messages(tmp_path, prefix, after):
    try:
        try:
            raise KeyError("weight")
        except KeyError as error:
            raise ValueError("one of:\n  this\n\nthat") from error
    except ValueError:
        log = textwrap.indent(traceback.format_exc(), prefix, lambda line: True) + after
    assert why_it_ended(tmp_path, f"before\n{log}") == (
        "decode exited with status 1 (log: /log): KeyError: 'weight'\n"
        "ValueError: one of:\n  this\n\nthat"
    )
    assert why_it_ended(tmp_path, log, -9) == "decode was killed by signal 9 (log: /log)"


def test_status_reads_a_gateway_or_a_registry(tmp_path):
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        fleet.wait_for()
        eventually(lambda: fleet.document()["registry_reachable"])
        from_gateway = run_kvrelay("status", "--json", KVRELAY_PORT=str(fleet.port))
        from_registry = run_kvrelay("status", "--registry", fleet.registry)
        assert json.loads(from_gateway.stdout) | {"time_unix_ms": 0} == fleet.document() | {
            "time_unix_ms": 0
        }
        assert from_registry.stdout == "No workers.\n\nNo live handoffs.\n"


def test_every_flag_has_a_variable():
    context = click.Context(cli)
    commands = [cli.get_command(context, name) for name in cli.list_commands(context)]
    assert len(commands) >= 6
    for parameter in (parameter for command in commands for parameter in command.params):
        names = [
            f"KVRELAY_{o.removeprefix('--').replace('-', '_').upper()}" for o in parameter.opts
        ]
        assert parameter.envvar in (names[0], names)


def test_vllm_flags_come_after_two_dashes_and_from_a_variable(monkeypatch):
    def parsed(*arguments):
        params = cli.get_command(None, "up").make_context("up", list(arguments)).params
        return params["port"], params["vllm_flags"]

    monkeypatch.setenv("KVRELAY_VLLM_FLAGS", "--hf-overrides '{\"a\": 1}'")
    set_before = ["--hf-overrides", '{"a": 1}']
    assert parsed("--port", "1", "--", "--port", "2") == (1, [*set_before, "--port", "2"])
    assert parsed() == (8000, set_before)


@pytest.mark.parametrize(
    "text", ["host", "host:", ":80", "host:x", "h:70000", "::1:80", "http://h:80"]
)
def test_bad_address_is_refused(text):
    with pytest.raises(ValueError, match=r"port|PORT"):
        Address.parse(text)


@pytest.mark.parametrize("text", ["127.0.0.1:80", "registry.fleet:8100", "[::1]:80"])
def test_address_reads_back(text):
    assert str(Address.parse(text)) == text


def test_engines_share_the_cores():
    shares = machine.share(machine.Machine("cpu", 16), ranks=[2, 2])
    assert [share.applied_to({}) for share in shares] == [{"OMP_NUM_THREADS": "4"}] * 2
    assert shares[0].applied_to({"OMP_NUM_THREADS": "1"}) == {"OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("devices", "flags", "expected", "memory_flags"),
    [
        ("4567", ["-tp", "2"], ["4,5", "6,7"], []),
        ("4567", ["--tensor-parallel-size=1"], ["4", "5"], []),
        ("0", [], ["0", "0"], ["--gpu-memory-utilization", "0.400"]),
    ],
)
def test_engines_share_the_devices(devices, flags, expected, memory_flags):
    ranks = [machine.ranks_per_engine(flags)] * 2
    shares = machine.share(machine.Machine("cuda", 8, devices), ranks)
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
    assert [share.applied_to(visible)["CUDA_VISIBLE_DEVICES"] for share in shares] == expected
    assert [share.vllm_flags for share in shares] == [memory_flags] * 2


def test_community_build_is_never_installed_beside_an_accelerator(monkeypatch):
    monkeypatch.setattr(engine, "has_engine", lambda: False)
    monkeypatch.setattr(engine, "this_machine", lambda: machine.Machine("rocm", 8, "0"))
    with pytest.raises(SetupError, match="pins no vLLM for rocm"):
        engine.install_engine.callback()

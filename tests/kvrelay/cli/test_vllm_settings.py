"""Each setting of `vllm serve` takes effect, or is refused by name. No process is started."""

import codecs
import contextlib
import os
import shlex
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from kvrelay.cli import up
from kvrelay.cli.main import cli
from kvrelay.serving_api import server_flags
from kvrelay.serving_api.vllm_flags import with_config
from kvrelay_gateway import command as gateway_command
from kvrelay_worker import command
from tests.support.certificates import Authority
from tests.support.tools import ROOT


class Planned(Exception):
    pass


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a command as far as its plan. Returns that plan, or else the error's text."""

    def stop(*plan):
        raise Planned(plan)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVRELAY_LOG_DIR", str(tmp_path))
    for module in up, command:
        monkeypatch.setattr(module, "require_engine", lambda: None)
    monkeypatch.setattr(up, "reserve_ports", lambda host, *ports: ports)
    monkeypatch.setattr(up, "Launcher", lambda _, services, *__: stop(*services))
    monkeypatch.setattr(command, "starting", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(gateway_command, "run_service", stop)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `up` passes flags on in it.
    worker = SimpleNamespace(serve=stop)
    monkeypatch.setitem(sys.modules, "kvrelay_worker.vllm_frontend.engine_worker", worker)

    def run(line, **variables):
        result = CliRunner().invoke(cli, shlex.split(line), env=variables)
        if isinstance(result.exception, Planned):
            return result.exception.args[0]
        return f"{result.exception} {result.output}"

    return run


def settings_of(service):
    return {n[8:].lower(): v for n, v in service.environment.items() if n.startswith("KVRELAY_")}


def test_servers_settings_in_a_config_go_to_the_gateway(run, tmp_path):
    tls = Authority(tmp_path / "tls")
    (tmp_path / "prod.yaml").write_text(
        f"model: org/prod\nhost: 0.0.0.0\nport: 9000\napi-key: [a, b]\nshutdown_timeout: 45\n"
        f"ssl-certfile: {tls.cert}\nssl-keyfile: {tls.key}\nssl-ca-certs: {tls.ca}\n"
        "ssl-cert-reqs: 2\ndisable-uvicorn-access-log: true\nmax-model-len: 512\n"
    )
    _, gateway, prefill, decode = run("up --decode-flags '--seed 1' -- --config prod.yaml --port 9")
    expected = {"host": "0.0.0.0", "port": "9", "api_key": "a,b", "drain_seconds": "45"}
    expected |= {"tls_cert": tls.cert, "tls_key": tls.key, "tls_client_ca": tls.ca}
    assert settings_of(gateway).items() >= (expected | {"unlogged_paths": "*"}).items()
    assert prefill.arguments[1] == decode.arguments[1] == "org/prod"
    assert settings_of(prefill)["vllm_flags"] == "--max-model-len=512"
    assert settings_of(decode)["vllm_flags"] == "--max-model-len=512 --seed 1"
    assert settings_of(decode)["host"] == "127.0.0.1"


def test_key_in_vllms_variable_guards_the_gateway(run):
    _, gateway, *workers = run("up", VLLM_API_KEY="hunter2")
    assert settings_of(gateway)["api_key"] == "hunter2"
    assert ["VLLM_API_KEY" in worker.environment for worker in workers] == [False, False]


def test_up_passes_the_services_own_flags_on(run):
    _, gateway, _, decode = run("up --max-pinned-fraction 0.5 --request-memory-mib 99")
    assert settings_of(decode)["max_pinned_fraction"] == "0.5"
    assert settings_of(gateway)["request_memory_mib"] == "99"


def test_variables_that_kubernetes_sets_for_services_are_no_mistake(run):
    links = {"KVRELAY_GATEWAY_SERVICE_HOST": "::1", "KVRELAY_GATEWAY_PORT": "tcp://[::1]:80"}
    assert len(run("up", KVRELAY_GATEWAY_PORT_80_TCP_PROTO="tcp", **links)) == 4


def test_help_has_whole_summaries(run):
    assert "..." not in run("--help").partition("Commands:")[2]


@pytest.mark.parametrize("start", ["up m", "worker m --role decode"])
@pytest.mark.parametrize("name", server_flags.REFUSED)
def test_flag_that_can_take_no_effect_is_refused_and_documented(run, tmp_path, start, name):
    (tmp_path / "c.yaml").write_text(f"{name.replace('-', '_')}: 2")
    for flags in f"--{name} 2", "--config c.yaml":
        assert f"--{name} is not supported: " in run(f"{start} -- {flags}")
    assert f"`--{name}`" in (ROOT / "docs/moving-from-vllm.md").read_text()


@pytest.mark.parametrize("start", ["up m", "worker m --role decode"])
def test_rust_front_end_is_refused_only_if_it_is_forced(run, start):
    assert "unset VLLM_USE_RUST_FRONTEND" in run(start, VLLM_USE_RUST_FRONTEND="1")
    for value in "0", "auto":
        plan = run(start, VLLM_USE_RUST_FRONTEND=value)
        assert not isinstance(plan, str), plan


@pytest.mark.parametrize("name", server_flags.OF_GATEWAY)
def test_worker_refuses_what_only_a_gateway_can_follow(run, name):
    said = run(f"worker m --role decode -- --{name}=2")
    assert f"--{name} can take no effect" in said and "give the gateway --" in said


@pytest.mark.parametrize(
    ("flags", "drain_s"),
    [("", 30), ("-- --shutdown-timeout 5", 5), ("--drain-seconds 9 -- --shutdown_timeout=5", 9)],
)
def test_worker_drains_for_vllms_shutdown_timeout(run, flags, drain_s):
    settings, *_ = run(f"worker m --role decode {flags}")
    assert settings.drain_seconds == drain_s


@pytest.mark.parametrize(
    ("line", "variables", "cure"),
    [
        ("up --max-model-len 9", {}, "vLLM's flags go after two dashes"),
        ("up ./missing", {}, "there is no such folder as"),
        ("worker /models/x --role decode", {}, "there is no such folder as /models/x"),
        ("up a -- --model b", {}, "the model is given twice"),
        ("up --port 1 -- --port 2", {}, "--port differs from vLLM's --port"),
        ("up -- --host 0.0.0.0", {}, "needs --api-key, or --insecure"),
        ("up -- --ssl-certfile c.pem", {}, "give both --tls-cert and --tls-key"),
        ("up -- --ssl-cert-reqs 1", {}, "must be 0, or else 2"),
        ("up -- --config none.yaml", {}, "cannot read --config none.yaml: No such file"),
        ("up --decode-flags '\"'", {}, "--decode-flags: No closing quotation"),
        ("up", {"VLLM_USE_RUST_FRONTEND": "True"}, "runs vLLM's Python front end"),
        ("up -- --config /dev/null", {}, "must have lines such as"),
        ("up --api-key a", {"VLLM_API_KEY": "b"}, "VLLM_API_KEY; give only one"),
        ("gateway --api-key a", {"VLLM_API_KEY": "b"}, "add it, or unset it"),
        ("gateway", {"KVRELAY_APIKEY": "a"}, "did you mean KVRELAY_API_KEY?"),
        ("registry", {"kvrelay_redis_url": "a"}, "did you mean KVRELAY_REDIS_URL?"),
        ("up", {"KVRELAY_ZZZ": "1"}, "KVRELAY_ZZZ is no setting of kvrelay; unset it"),
        ("up", {"KVRELAY_ROUTING": "a"}, "no longer a setting; unset it, and give --ttft-slo-ms"),
        ("up --max-backlog-seconds 1", {}, "That flag is gone: give --ttft-slo-ms"),
        ("up --data-port 1", {}, "Start it with `kvrelay worker`"),
        ("worker m --role decode --host 0.0.0.0 --insecure --advertise-host ::1", {}, "only IPv4"),
        ("worker m --role decode --advertise-host 127.0.0.3", {}, "nothing listens at 127.0.0.3:"),
    ],
)
def test_error_names_its_cause_and_its_cure(run, line, variables, cure):
    assert cure in run(line, **variables)


CONFIG = "# Prod\nserved-model-name: [é, b]\nenforce-eager: true\nhf-overrides: {a: 1}\nseed:\n"


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode(),
        codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "  \n\n").rstrip().encode(),
    ],
)
def test_config_is_read_however_it_was_saved(tmp_path, saved):
    (tmp_path / "c.yaml").write_bytes(saved)
    assert with_config(["-tp", "2", f"--config={tmp_path / 'c.yaml'}"]) == [
        *("--served-model-name", "é", "b", "--enforce-eager", '--hf-overrides={"a": 1}'),
        *("-tp", "2"),
    ]

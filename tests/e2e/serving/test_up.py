"""`kvrelay up`, as a user runs it.

With the default model its services are new processes. With any other they are forked, for speed.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from harness.fleet import VLLM_FLAGS, Gateway, flags_for
from harness.models import story
from harness.processes import (
    KVRELAY,
    NO_COMPILING,
    EngineProcess,
    Process,
    eventually,
    for_each,
    free_port,
    is_running,
    run_forked,
    run_kvrelay,
)
from kvrelay import Client
from kvrelay.cli.source import read_registry
from kvrelay.errors import SetupError
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.net.network import cluster_network
from kvrelay.net.up_token import find_token
from tests.support.answers import assert_same, text_of
from tests.support.certificates import Authority


@contextlib.contextmanager
def up(folder, *arguments, kind=Process, **variables):
    gateway = Gateway(free_port())
    command = [*KVRELAY, "up", "--port", gateway.port, *arguments]
    with contextlib.closing(kind(command, folder / "up.log", **variables)) as process:
        yield process, gateway


def test_up_serves_survives_its_prefill_worker_and_leaves_nothing_behind(tmp_path, plain, salt):
    with up(tmp_path, "--", *VLLM_FLAGS, **NO_COMPILING) as (process, gateway):
        process.wait_until(lambda: "Ctrl-C stops it all" in process.log())
        output, descendants = process.log(), process.descendants()
        gateway.network = cluster_network(find_token(Address(LOOPBACK, gateway.port)))
        workers = {worker["role"]: worker for worker in gateway.workers().values()}
        prefill, decode = workers["prefill"], workers["decode"]

        assert f"{decode['id']}: importing vLLM" in output
        assert "Answer:  The capital of France is Paris." in output
        assert f"{decode['id']}, which pulled the KV cache from {prefill['id']}" in output
        assert re.search(r"Handoff: 2 blocks, 2,949,120 bytes in [\d.]+ ms", output)
        assert prefill["pid"] != decode["pid"]
        assert len(prefill["data_endpoints"]) == 1
        assert prefill["id"] in run_kvrelay("status", "--port", gateway.port).stdout
        connections = for_each(descendants, lambda descendant: descendant.net_connections())
        listening = [c for some in connections for c in some if c.status == "LISTEN"]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
        registry = Address.parse(re.search(r"the registry at (\S+)\.", output)[1])
        assert len(read_registry([registry], gateway.network)[0]) == 2
        with pytest.raises(SetupError):  # As another user, who has no token, would be.
            read_registry([registry], rpc.OPEN)

        grpc_address = re.search(r"gRPC at (\S+)", output)[1]
        with gateway.counting(short_prompt=1), Client(grpc_address) as client:
            assert client.generate("Hello there", max_tokens=2).usage.completion_tokens == 2
        with gateway.counting(pulls=1, pulled_blocks=5, cached_prompt=1):
            for num_tokens in 140, 150:
                answer = gateway.complete(story(num_tokens), cache_salt=salt)
                assert_same(answer, plain.complete(story(num_tokens), cache_salt=salt))

        os.kill(prefill["pid"], signal.SIGKILL)
        answer = gateway.complete(story(140, 1), cache_salt=salt)
        assert_same(answer, plain.complete(story(140, 1), cache_salt=salt))
        reasons = {"prefill_unreachable", "in_place"}
        eventually(lambda: reasons & gateway.counters().keys())
        process.wait_until(lambda: "importing vLLM" in process.log().partition("Restarting")[2])
        descendants += process.descendants()

        process.signal(signal.SIGINT)
        assert process.popen.wait(60) == 0
        assert list(filter(is_running, descendants)) == []


@pytest.mark.slow
def test_up_follows_a_vllm_config_restarts_a_worker_and_keeps_its_log(tmp_path, random_llama):
    authority, port = Authority(tmp_path / "tls"), free_port()
    config = {"model": str(random_llama), "served-model-name": "prod", "port": port}
    config |= {"ssl-certfile": authority.cert, "ssl_keyfile": authority.key, "api-key": "hunter2"}
    config |= {"dtype": "float32", "max-model-len": 512, "disable-log-stats": False}
    config |= {"kv-cache-memory-bytes": 64 << 20}
    (tmp_path / "prod.yaml").write_text(yaml.safe_dump(config))
    command = [*KVRELAY, "up", "--prefill-flags", "--max-model-len 256"]
    command += ["--", "--config", tmp_path / "prod.yaml"]
    variables = {"TMPDIR": str(tmp_path)}
    trust = ssl.create_default_context(cafile=authority.ca)
    with (
        contextlib.closing(EngineProcess(command, tmp_path / "up.log", **variables)) as process,
        httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trust, trust_env=False) as http,
    ):
        process.wait_until(lambda: "Ctrl-C stops it all" in process.log())
        assert http.get("/fleet").status_code == 401
        http.headers["authorization"] = "Bearer hunter2"
        decode, prefill = http.get("/fleet").json()["workers"]
        assert (decode["max_model_len"], prefill["max_model_len"]) == (512, 256)
        assert [card["root"] for card in http.get("/v1/models").json()["data"]] == [config["model"]]

        os.kill(decode["pid"], signal.SIGKILL)
        process.wait_until(lambda: process.log().count(f"{decode['id']}: ready") == 2)
        body = {"model": "prod", "prompt": story(70), "max_tokens": 2}
        assert http.post("/v1/completions", json=body, timeout=60).status_code == 200
        os.kill(prefill["pid"], signal.SIGTERM)
        process.wait_until(lambda: f"Going on without it: {prefill['id']} was" in process.log())
        http.post("/v1/completions", json=body | {"prompt": story(70, 1)}, timeout=60)
        (left,) = eventually(
            lambda: [
                w for w in http.get("/fleet").json()["workers"] if "in_place" in w["local_prefills"]
            ]
        )
        assert (left["pulls"], left["fallbacks"]) == (1, {})
        process.signal(signal.SIGTERM)
        assert process.popen.wait(60) == 0
    crash_log = re.search(r"was killed by signal 9 \(log: (\S+)\)", process.log())[1]
    assert Path(crash_log).read_text().count("joined the fleet") == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_up_that_is_stopped_while_it_loads_leaves_nothing_behind(tmp_path, number):
    with up(tmp_path) as (process, gateway):
        process.wait_until(lambda: gateway.answers("/health"))
        descendants = process.descendants()
        assert len(descendants) >= 4
        process.signal(number)
        process.popen.wait(60)
        eventually(lambda: not any(map(is_running, descendants)), 30)


def error_of_up(model):
    result = run_forked(*KVRELAY, "up", model, "--port", 0)
    first, *rest = result.stderr.splitlines()
    assert (result.returncode, first[:16]) == (1, "kvrelay: error: ")
    assert all(line.startswith("  ") for line in rest), result.stderr
    assert "Traceback" not in result.stderr
    return "\n".join([first[16:], *(line[2:] for line in rest)])


@pytest.mark.slow
def test_unknown_model_is_named(tmp_path):
    assert error_of_up(tmp_path / "nothing").startswith(f"cannot load {tmp_path / 'nothing'}: ")


@pytest.mark.slow
def test_model_without_its_tokenizer_shows_the_whole_cause(tmp_path, random_llama):
    from transformers import AutoTokenizer

    model = shutil.copytree(random_llama, tmp_path / "model")
    (model / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match="\n") as raised:
        AutoTokenizer.from_pretrained(model)
    assert error_of_up(model) == f"cannot load {model}: {raised.value}".strip()


@pytest.mark.slow
def test_error_in_the_engines_process_shows_its_whole_cause(tmp_path, random_llama):
    import torch

    model = shutil.copytree(random_llama, tmp_path / "model")
    (model / "model.safetensors").unlink()
    (model / "pytorch_model.bin").write_text("<html>Not found</html>")
    with pytest.raises(Exception, match="\n") as raised:
        torch.load(model / "pytorch_model.bin", weights_only=True)
    error = error_of_up(model)
    assert error.startswith(f"cannot load {model}: ")
    assert error.endswith(str(raised.value).strip()) and "pid=" not in error, error


@pytest.mark.slow
def test_up_with_its_default_model_and_a_key_prints_a_curl_line_that_works(tmp_path, monkeypatch):
    with up(tmp_path, "--api-key", "hunter2") as (process, gateway):
        monkeypatch.setenv("KVRELAY_API_KEY", "hunter2")
        gateway.http.headers["x-api-key"] = "hunter2"
        process.wait_until(lambda: "Ctrl-C stops it all" in process.log())
        curl = re.search(r"curl .*", process.log())[0]
        answer = subprocess.run(curl, shell=True, capture_output=True, check=True).stdout
        assert "Paris" in text_of(json.loads(answer))
        eventually(lambda: gateway.counters()["pulls"] == 2)  # The sample, and this.
        assert "hunter2" not in process.log()


@pytest.mark.slow
def test_up_with_no_prefill_worker_is_healthy_and_keeps_a_new_role(tmp_path, random_llama):
    flags = "--prefill", 0, "--decode", 2, "--ttft-slo-ms", 2000, "--", *flags_for(random_llama)
    with up(tmp_path, random_llama, *flags, kind=EngineProcess) as (process, gateway):
        process.wait_until(lambda: "Ctrl-C stops it all" in process.log())
        gateway.network = cluster_network(find_token(Address(LOOPBACK, gateway.port)))
        with gateway.counting(in_place=1):
            gateway.complete(story(140))
        document = gateway.document()
        ((model,), (worker, _)) = document["models"], document["workers"]
        assert model["health"] == "healthy"
        assert (worker["ttft_slo_ms"], worker["itl_slo_ms"] > 0) == (2000, True)

        name, pid = worker["id"], worker["pid"]
        assert run_kvrelay("role", name, "prefill", "--port", gateway.port).returncode == 0
        os.kill(pid, signal.SIGKILL)
        process.wait_until(lambda: gateway.workers().get(name, {}).get("pid", pid) != pid)
        assert gateway.workers()[name]["role"] == "prefill"

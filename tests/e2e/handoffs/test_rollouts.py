"""One fleet, over IPv6, whose adapters and then whose weights change while it serves."""

import contextlib
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from harness import models
from harness.fleet import Fleet, Gateway, PlainServer
from harness.models import story
from harness.processes import KVRELAY, Process, eventually, free_port, run_kvrelay
from kvrelay.serving_api.openai_api import LOAD_ADAPTER, UNLOAD_ADAPTER
from tests.doubles import slow_steps
from tests.support.answers import joined, text_of
from tests.support.handoffs import assert_handed_off

pytestmark = pytest.mark.slow

LORA = ["--enable-lora", "--dtype", "bfloat16"]


class RollingFleet(Fleet):
    def __init__(self, folder):
        self.slow_file = folder / "slow"
        super().__init__(folder, **{slow_steps.VARIABLE: str(self.slow_file)})
        self.other = Gateway(free_port())
        self._start("other", "gateway", "--registry", self.registry, "--port", self.other.port)

    def add(self, name, model):
        own = ["--host", "::1", "--transport", "tcp", "--drain-seconds", 1]
        flags = [*LORA, *slow_steps.FLAGS]
        return self.add_worker(name, model, own, flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")

    def drain(self, name):
        return run_kvrelay("drain", name, "--port", self.port).stdout


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: models.save_random_adapter(folder / name, n) for n, name in enumerate("ab")}


@pytest.fixture(scope="module")
def servers(tmp_path_factory, random_llama, adapters):
    folder = tmp_path_factory.mktemp("rolling")
    flags = [*LORA, "--lora-modules", *(f"{name}={path}" for name, path in adapters.items())]
    with (
        contextlib.closing(PlainServer(random_llama, folder, flags)) as plain,
        contextlib.closing(RollingFleet(folder)) as fleet,
    ):
        for name in "prefill", "decode":
            fleet.add(name, random_llama)
        fleet.wait_for("prefill", "decode")
        yield fleet, plain.wait_until_ready()


def load(gateway, name, path, **more):
    return gateway.http.post(LOAD_ADAPTER, json={"lora_name": name, "lora_path": str(path), **more})


def test_adapters_change_on_every_worker_through_any_gateway(servers, adapters, random_llama):
    fleet, plain = servers
    prompt = story(65)
    expected = {}
    for name in "aabb":  # Rounding depends on the batch, which is the same once this is cached.
        expected[name] = text_of(plain.complete(prompt, model=name, max_tokens=16))
    assert expected["a"] != expected["b"]

    assert load(fleet.other, "a", adapters["a"]).status_code == 200
    assert [w["models"] for w in fleet.other.workers().values()] == [["model", "a"]] * 2
    assert_handed_off(fleet, plain, prompt, 2, model="a", also_streamed=False)

    # With no new salt: neither worker may use what it has cached under that name.
    assert load(fleet, "a", adapters["b"], load_inplace=True).status_code == 200
    with fleet.counting(pulls=1, pulled_blocks=2):
        assert text_of(fleet.complete(prompt, model="a", max_tokens=16)) == expected["b"]

    for name, path in ("a", adapters["a"]), ("model", adapters["a"]), ("", adapters["a"]):
        assert load(fleet, name, path).status_code == 400
    assert load(fleet, "c", adapters["a"].parent).status_code != 200

    fleet.add("decode-2", random_llama)
    fleet.wait_for("decode-2")
    eventually(lambda: fleet.workers()["decode-2"]["models"] == ["model", "a"])
    assert "has left" in fleet.drain("decode")
    assert fleet.processes["decode"].popen.wait(30) == 0
    with fleet.counting(pulls=1, pulled_blocks=2):
        assert text_of(fleet.complete(prompt, model="a", max_tokens=16)) == expected["b"]

    assert fleet.http.post(UNLOAD_ADAPTER, json={"lora_name": "a"}).status_code == 200
    assert [w["models"] for w in fleet.workers().values()] == [["model"]] * 2
    body = {"model": "a", "prompt": prompt}
    assert fleet.other.http.post("/v1/completions", json=body).status_code == 404


def test_weights_change_under_load_with_no_failed_request(servers, random_llama, tmp_path):
    fleet, plain = servers
    tuned = shutil.copytree(random_llama, tmp_path / "tuned")
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= -1
    save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    (old_decode,) = (name for name in fleet.workers() if name.startswith("decode"))
    old_ids = story(65, skip=1)
    plain.complete(old_ids)
    old_text = text_of(plain.complete(old_ids))
    is_done = threading.Event()

    def keep_asking():
        count = 0
        while not is_done.wait(0.2):
            assert fleet.complete(story(40, 2 + count % 200))["usage"]["completion_tokens"]
            count += 1
        return count

    def stream():
        chunks = fleet.complete(old_ids, stream=True, max_tokens=80, ignore_eos=True)
        return joined(chunks)["choices"][0]

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as on_end:
        on_end.callback(is_done.set)
        asked = pool.submit(keep_asking)
        assert text_of(fleet.complete(old_ids)) == old_text
        for name in "prefill-new", "decode-new":
            fleet.add(name, tuned)
        fleet.wait_for("prefill-new", "decode-new")
        assert len({worker["model_version"] for worker in fleet.workers().values()}) == 2
        for _ in range(4):
            assert text_of(fleet.complete(old_ids)) == old_text

        with slow_steps.slowed(fleet.slow_file):
            streamed = pool.submit(stream)
            eventually(lambda: fleet.workers()[old_decode]["running_requests"])
            fleet.processes["prefill"].signal(signal.SIGTERM)
            command = [*KVRELAY, "drain", old_decode, "--port", fleet.port]
            drain = Process(command, tmp_path / "drain.log")
            on_end.callback(drain.close)
            drain.wait_until(lambda: "so it lets them finish" in drain.log(), 30)
            old = fleet.processes[old_decode]
            old.wait_until(lambda: "so it lets them finish" in old.log(), 30)
            old.signal(signal.SIGTERM)  # As Kubernetes may, to a worker that already drains.
            port = fleet.workers()[old_decode]["endpoint"].rpartition(":")[2]
            probe = "probe", "worker", "--host", "::1", "--grpc-port", port
            assert run_kvrelay(*probe, "--live").returncode == 0
        assert streamed.result()["finish_reason"] == "length"
        assert streamed.result()["text"].startswith(old_text)
        assert [drain.popen.wait(30), old.popen.wait(30)] == [0, 0]
        assert text_of(fleet.complete(old_ids)) != old_text
    assert asked.result() > 10
    assert fleet.document()["failed_requests"] == []
    with fleet.counting(pulls=1):
        fleet.complete(story(70, skip=300))

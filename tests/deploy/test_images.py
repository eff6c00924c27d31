"""The images, as far as they run without an engine. test_compose.py hands off between them."""

import subprocess
import sys
import zipfile

import pytest

from harness.processes import eventually
from tests.support.compose import ComposeFleet, services_of
from tests.support.images import PACKAGES
from tests.support.tools import ROOT, run

pytestmark = pytest.mark.slow


def test_registry_and_gateway_pass_their_health_checks_and_meet(images, tmp_path):
    with ComposeFleet(tmp_path, images) as fleet:
        fleet.start("registry", "gateway")
        assert eventually(lambda: fleet.status()["registry_reachable"], 30)


@pytest.mark.parametrize("image", ["registry", "gateway", "worker"])
def test_image_runs_its_own_kvrelay_as_a_plain_user(images, image):
    assert f"kvrelay {image}" in images.run(image, *images.config(image)["Entrypoint"], "--help")
    code = "import os, kvrelay; print(os.getuid(), kvrelay.__file__)"
    assert images.run(image, "python3", "-c", code) == f"10001 {PACKAGES}/kvrelay/__init__.py\n"


def test_worker_adds_only_kvrelay_to_a_base_that_has_all_else(images):
    before, after = (set(images.run(i, "ls", PACKAGES).split()) for i in ("engine-base", "worker"))
    # redis needs async_timeout on a Python as old as Debian's.
    changed = {name for name in before ^ after if not name.startswith("async_timeout")}
    assert changed and all(name.startswith("kvrelay") for name in changed), changed


def test_worker_locks_memory_and_writes_its_home_as_the_charts_user_for_rdma(images):
    code = "import ctypes; print(ctypes.CDLL(None).mlock(bytes(1 << 24), 1 << 24))"
    script = f'mkdir ~/.triton ~/.cache/vllm && ulimit -l 64 && python3 -c "{code}"'
    flags = "--user=0:10001", "--cap-add=CAP_IPC_LOCK"
    for capabilities, result in ("-all", "-1\n"), ("-all,+ipc_lock", "0\n"):
        # buildah cannot drop all but one.
        only = "setpriv", "--inh-caps=-all", f"--bounding-set={capabilities}"
        assert images.run("worker", *only, "sh", "-c", script, flags=flags) == result


def test_compose_gives_each_worker_its_own_gpu_and_what_nvlink_needs():
    plain = services_of("compose.yaml")
    services = services_of("compose.yaml", "compose.gpu.yaml", DECODE_GPU="3")
    for name, gpu in ("prefill", "0"), ("decode", "3"):
        service = services[name]
        (device,) = service["deploy"]["resources"]["reservations"]["devices"]
        assert service["environment"]["CUDA_VISIBLE_DEVICES"] == gpu
        assert (device["count"], service["pid"], service["ipc"]) == (-1, "host", "host")
        assert service["ulimits"] == {"memlock": -1}
        assert len(service["volumes"]) == len(plain[name]["volumes"]) + 1
        pin = (ROOT / "kvrelay/engines/cuda.txt").read_text().strip().removeprefix("vllm==")
        assert service["build"]["args"] == {"BASE": f"vllm/vllm-openai:v{pin}", "EXTRAS": "nixl"}
        assert service["command"] == plain[name]["command"]


def test_compose_wants_a_key_and_shows_no_secret_to_redis():
    services = services_of("compose.yaml")
    assert "hunter2" not in str(
        [services["redis"], services["registry"]["environment"]["KVRELAY_REDIS_URL"]]
    )
    with pytest.raises(AssertionError, match="set KVRELAY_API_KEY, or KVRELAY_INSECURE=1"):
        services_of("compose.yaml", KVRELAY_API_KEY="")
    gateway = services_of("compose.yaml", KVRELAY_API_KEY="", KVRELAY_INSECURE="1")["gateway"]
    assert gateway["environment"]["KVRELAY_INSECURE"] == "1"


def wheel(folder, name, version, *lines):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    metadata = "Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines
    files = {"METADATA": "\n".join(metadata), "RECORD": ""}
    files["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in files.items():
            archive.writestr(f"{name}-{version}.dist-info/{file}", text)
    return path


def test_extras_leave_the_bases_packages_or_fail(tmp_path):
    """As in vLLM's image, the base has a newer NCCL than its torch asks for."""
    base = wheel(tmp_path, "torch", "1", "Requires-Dist: nccl==1"), wheel(tmp_path, "nccl", "2")
    wheel(tmp_path, "nccl", "1")
    wheel(tmp_path, "torch", "2")
    wheel(tmp_path, "nixl", "1", "Requires-Dist: torch")
    extras = ["Provides-Extra: nixl", 'Requires-Dist: nixl; extra == "nixl"']
    extras += ["Provides-Extra: newer", 'Requires-Dist: torch>1; extra == "newer"']
    project = wheel(tmp_path, "kvrelay", "1", *extras)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, env = tmp_path / "venv/bin/python", {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path}
    run(python, "-m", "pip", "install", "--no-deps", *base, env=env)
    install = python, ROOT / "scripts/install_on_base.py", project
    run(*install, "nixl", env=env)
    refused = subprocess.run([*install, "newer"], env=env, capture_output=True, text=True)
    found = run(python, "-m", "pip", "list", "--format=freeze", env=env).split()
    assert {"kvrelay==1", "nixl==1", "torch==1", "nccl==2"} <= set(found)
    assert refused.returncode and "leave the base's packages" in refused.stderr

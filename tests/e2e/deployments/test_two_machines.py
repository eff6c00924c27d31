"""One engine on two machines, which are network namespaces with a link between them."""

import contextlib
import os
import secrets
import subprocess
import sys

import pytest

from harness.fleet import Fleet, PlainServer, flags_for
from harness.models import story
from harness.processes import KVRELAY, EngineProcess, environment, free_port
from kvrelay.net.network import cluster_network
from tests.support.handoffs import assert_handed_off
from tests.support.nested import run_nested

pytestmark = pytest.mark.slow

LEADER, FOLLOWER = "10.77.0.1", "10.77.0.2"
# Set only in the pytest that runs inside the leader's namespace.
FOLLOWERS_NAMESPACE = os.environ.get("TEST_FOLLOWERS_NAMESPACE")


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def two_namespaces():
    names = [f"kvrelay-{secrets.token_hex(3)}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, (LEADER, FOLLOWER), strict=True):
            ip(f"-n {name} address add {address}/30 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces")
def test_each_rank_moves_its_blocks_at_its_own_address(request, tmp_path):
    if FOLLOWERS_NAMESPACE:
        hand_off(tmp_path, request.getfixturevalue("random_llama"))
        return
    story(1)  # There is no way to a model hub from in there.
    with two_namespaces() as (leaders, followers):
        command = ["ip", "netns", "exec", leaders, sys.executable, "-m", "pytest", "-q"]
        variables = environment(TEST_FOLLOWERS_NAMESPACE=followers, HF_HUB_OFFLINE="1")
        run = run_nested([*command, request.node.nodeid], variables)
    assert (run.returncode, "1 passed" in run.stdout) == (0, True), run.stdout[-20_000:]


def hand_off(folder, model):
    token = secrets.token_hex(16)
    spanning = ["--tensor-parallel-size", 2, "--nnodes", 2, "--master-addr", LEADER]
    spanning += ["--master-port", free_port()]
    linked = {"GLOO_SOCKET_IFNAME": "wire", "KVRELAY_CLUSTER_TOKEN": token}
    command = [*KVRELAY, "worker", model, "--role", "prefill"]
    command += ["--host", FOLLOWER, "--transport", "tcp"]
    command += ["--drain-seconds", 1]  # Its leader's drain may last longer.
    command += ["--", *flags_for(model), *spanning, "--node-rank", 1, "--headless"]
    apart = {"network": FOLLOWERS_NAMESPACE, "VLLM_HOST_IP": None}
    with (
        contextlib.closing(PlainServer(model, folder)) as plain,
        contextlib.closing(
            EngineProcess(command, folder / "follower.log", **linked, **apart)
        ) as follower,
        contextlib.closing(Fleet(folder, KVRELAY_CLUSTER_TOKEN=token)) as fleet,
    ):
        fleet.network = cluster_network(token)
        own = ["--host", LEADER, "--transport", "tcp"]
        leader = fleet.add_worker("prefill", model, own, spanning, VLLM_HOST_IP=LEADER, **linked)
        fleet.add_worker("decode", model)
        follower.wait_until(lambda: fleet.answers("/health") and len(fleet.workers()) == 2, 240)
        for skip, num_tokens in enumerate([33, 150]):
            assert_handed_off(fleet, plain.wait_until_ready(), story(num_tokens, skip))
        assert f"{FOLLOWER}:" in subprocess.check_output(["ss", "-Htnp"], text=True)
        # A follower outlasts its signal, since its leader may be draining.
        follower.popen.terminate()
        for skip in 9, 10:
            assert_handed_off(fleet, plain, story(70, skip))
        leader.popen.terminate()
        assert (leader.popen.wait(60), follower.popen.wait(60)) == (0, 0)

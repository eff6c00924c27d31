"""What is particular to the nixl transport, on the real NIXL in host memory."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock, patch

import numpy as np
import pytest

from kvrelay.errors import SetupError
from kvrelay.net.network import Network
from kvrelay_worker import transports
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports import descriptors, nixl_agent
from kvrelay_worker.transports.base import RankSettings, TransportFailed
from kvrelay_worker.transports.grants import Grant, Grants
from kvrelay_worker.transports.nixl_agent import Agent
from tests.support.caches import ArrayCache
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(setting, cache, **settings):
            grants = Grants()
            grants.grant(Grant("h", b"secret", (tuple(range(8)),)))
            names = transports.choose(setting, cache, Network())
            started = transports.Transports(names, RankSettings(**settings), cache, grants)
            stack.callback(started.close)
            return started

        start.stack = stack
        yield start


def link(start, device=None, name="nixl"):
    """Returns a function that pulls one block, and compares it."""
    source, destination = ArrayCache(8, seed=1), ArrayCache(8, seed=2)
    endpoint = start(name, source.cache).registrations[name].endpoint
    reader = start(name, dataclasses.replace(destination.cache, device=device))
    made = start.stack.enter_context(contextlib.closing(reader.by_name[name].connect(endpoint)))

    def pull(block):
        made.pull_blocks("h", b"secret", Plan(((block,),), ((block,),)))
        np.testing.assert_array_equal(destination.kv[:, block], source.kv[:, block])

    return pull


def test_backend_is_named_with_the_transport(start, caplog):
    link(start, name="nixl:UCX")(1)
    array = ArrayCache(8)
    with pytest.raises(SetupError, match=r"no backend NOSUCH.*UCX"):
        start("nixl:NOSUCH", array.cache)
    assert list(start("nixl:NOSUCH,tcp", array.cache).by_name) == ["tcp"]
    assert "not using the nixl:NOSUCH transport" in caplog.text


@pytest.mark.parametrize("setting", ["tcp:UCX", "nixl:", "nixl,", "auto,tcp", "tcp,tcp"])
def test_setting_that_names_no_transports_is_refused(setting):
    with pytest.raises(SetupError, match="unknown transport"):
        transports.check_name(setting)


def test_ucx_is_told_to_release_its_registrations(start, monkeypatch):
    monkeypatch.delenv("UCX_RCACHE_MAX_UNRELEASED", raising=False)
    array = ArrayCache(8)
    start("nixl", array.cache)
    assert os.environ["UCX_RCACHE_MAX_UNRELEASED"] == "1024"


def test_process_exits_cleanly_on_a_host_with_its_own_rdma_libraries(monkeypatch):
    monkeypatch.delenv("UCX_MODULES", raising=False)
    program = f"from {__name__} import *; Agent(ArrayCache(8).cache, 'UCX').close()"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_thread_selects_the_device_before_it_adds_a_remote_agent(start, monkeypatch):
    import nixl

    selected, add = set(), nixl.nixl_agent.add_remote_agent

    def add_if_selected(agent, metadata):
        assert threading.current_thread() in selected
        return add(agent, metadata)

    monkeypatch.setattr(nixl.nixl_agent, "add_remote_agent", add_if_selected)
    pull = link(start, Mock(select=lambda: selected.add(threading.current_thread())))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pull, 1).result()


def test_pulls_from_one_peer_overlap_and_the_failure_of_one_spares_the_others(start, monkeypatch):
    pull, read = link(start), Agent.read
    together, failed = threading.Barrier(3, timeout=5), threading.Event()

    def read_together(*arguments):
        if together.wait() == 0:
            raise TransportFailed("broken")
        assert failed.wait(5)
        read(*arguments)

    with monkeypatch.context() as patched, ThreadPoolExecutor(3) as pool:
        patched.setattr(Agent, "read", read_together)
        pulls = [pool.submit(pull, block) for block in range(3)]
        for future in pulls:
            future.add_done_callback(lambda _: failed.set())
        assert sorted(str(future.exception()) for future in pulls) == ["None", "None", "broken"]
    pull(4)


def test_read_that_makes_progress_outlasts_the_timeout(start, monkeypatch):
    source, destination = ArrayCache(8, seed=1), ArrayCache(8, seed=2)
    endpoint = start("nixl", source.cache, pull_timeout_s=0.5).registrations["nixl"].endpoint
    reader = start("nixl", destination.cache, pull_timeout_s=0.5).by_name["nixl"]
    poll, posted = Agent._poll, []

    def ending_in_turn(agent, name, handle):
        """As on a slow link, each of its six batches ends 0.2 s after the last."""
        answer = poll(agent, name, handle)
        if name == "transfer":
            posted.append(handle)
        is_due = time.monotonic() > began_s + 0.2 * (posted.index(handle) + 1)
        return answer if is_due else (nixl_agent._State.RUNNING, "")

    monkeypatch.setattr(descriptors, "BATCH_BYTES", 4 * source.kv[0, 0].nbytes)
    monkeypatch.setattr(Agent, "_poll", ending_in_turn)
    every, began_s = (tuple(range(8)),), time.monotonic()
    with contextlib.closing(reader.connect(endpoint)) as made:
        made.pull_blocks("h", b"secret", Plan(every, every))
    assert len(posted) == 6
    np.testing.assert_array_equal(destination.kv, source.kv)


@patch.dict(os.environ)
def test_auto_keeps_nixl_off_plain_tcp(start):
    os.environ.pop("UCX_TLS", None)
    array = ArrayCache(8)
    start("nixl", array.cache)
    assert "UCX_TLS" not in os.environ
    start("nixl", array.cache, is_named=False)
    assert os.environ["UCX_TLS"] == "^tcp"

"""Workers join and leave the shared fleet while it serves."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from harness.models import SMOL, story
from harness.processes import eventually, eventually_passes, is_running, run_kvrelay
from tests.support.answers import assert_same, text_of
from tests.support.grpc_checks import assert_healthy_and_reflective

pytestmark = pytest.mark.slow

MAX_REQUESTS = 1000


@contextlib.contextmanager
def traffic(fleet, plain, salt, pause_s):
    """Sends requests throughout the block. Each must be handed off, and get the plain answer."""
    expected = text_of(plain.complete(story(10), max_tokens=4))
    before, stop = fleet.baseline(), threading.Event()

    def send():
        for count in range(1, MAX_REQUESTS):
            assert text_of(fleet.complete(story(10), max_tokens=4, cache_salt=salt)) == expected
            if stop.wait(pause_s):
                return count
        raise AssertionError("the block took too long")

    with ThreadPoolExecutor() as pool:
        sent = pool.submit(send)
        try:
            yield
        finally:
            stop.set()
    assert sent.result() > 1
    # A worker that drains may move the request that it is running.
    assert set(fleet.risen_since(before)) - {"moved"} == {"pulls", "pulled_blocks"}


def test_workers_join_share_the_load_and_leave(fleet, plain, salt):
    prefill, decode = (fleet.add_worker(name, SMOL) for name in ("prefill-2", "decode-2"))
    try:
        with traffic(fleet, plain, salt, pause_s=3):
            fleet.wait_for("prefill-2", "decode-2")
        for name in "prefill-2", "decode-2":
            endpoint = fleet.workers()[name]["endpoint"]
            eventually_passes(partial(assert_healthy_and_reflective, endpoint, "WorkerService"))

        owners, pulls = set(), {}
        for skip in range(1, 20):
            with fleet.counting(pulls=1):
                fleet.complete(story(10, skip), max_tokens=2, cache_salt=salt)
            decoders = [w for w in fleet.workers().values() if w["last_pull"]]
            owners |= {worker["last_pull"]["prefill_worker"] for worker in decoders}
            pulls = {worker["id"] for worker in decoders}
            if len(owners) == len(pulls) == 2:
                break
        assert (owners, pulls) == ({"prefill-1", "prefill-2"}, {"decode-1", "decode-2"})

        # The two prefill workers take turns, and only the first has a meddler.
        with fleet.counting(pulls=2, pull_failed=1), fleet.meddler.fault("cut"):
            for skip in 1, 2:
                answer = fleet.complete(story(40, skip), cache_salt=salt)
                assert_same(answer, plain.complete(story(40, skip), cache_salt=salt))

        descendants = prefill.descendants() + decode.descendants()
        with traffic(fleet, plain, salt, pause_s=0):
            prefill.signal(signal.SIGTERM)
            assert "has left" in run_kvrelay("drain", "decode-2", "--port", fleet.port).stdout
            assert [process.popen.wait(60) for process in (prefill, decode)] == [0, 0]
        eventually(lambda: list(fleet.workers()) == ["decode-1", "prefill-1"], 3)
        eventually(lambda: not any(map(is_running, descendants)))
        assert "Traceback" not in prefill.log() + decode.log()
    finally:
        prefill.close()
        decode.close()

"""What a command loads before it does its job, and how `up` ends its start."""

import contextlib
import sys
from types import SimpleNamespace

import pytest

from harness.fleet import Fleet
from harness.processes import environment
from kvrelay.cli import sample
from kvrelay.errors import SetupError
from kvrelay.net.up_token import sharing_token
from tests.support.tools import run

SLOW = {"cryptography", "google", "grpc", "msgspec", "numpy", "redis"}
RUN = "import sys, kvrelay.cli.main as m; m.cli(standalone_mode=False); print(*sys.modules)"


def slow_imports_of(*arguments):
    return SLOW.intersection(run(sys.executable, "-c", RUN, *arguments, env=environment()).split())


def test_status_of_ups_fleet_imports_nothing_slow(tmp_path):
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        fleet.wait_for()
        with sharing_token("a token that is long enough", fleet.port):
            assert slow_imports_of("status", "--port", fleet.port) == set()


def test_registry_imports_redis_only_to_use_it():
    assert "redis" not in slow_imports_of("registry", "--help")


def gateway_that_shows(*counts):
    """Its one worker has each of these pairs of pulls and short prompts in turn, and the last."""
    left = list(counts)

    def fleet():
        pulls, short = left.pop(0) if len(left) > 1 else left[0]
        pull = dict.fromkeys(("prefill_worker", "blocks", "bytes", "duration_ms", "transport"), 1)
        worker = {"id": "d", "role": "decode", "models": ["m"], "pulls": pulls, "last_pull": pull}
        return {"workers": [worker | {"fallbacks": {}, "local_prefills": {"short_prompt": short}}]}

    answer = 200, {"choices": [{"text": "Paris"}]}
    return SimpleNamespace(fleet=fleet, call=lambda *_: answer, has_api_key=False, url="")


def test_early_clients_local_prefill_does_not_fail_the_sample(capsys):
    sample.show_sample(gateway_that_shows((0, 0), (0, 1), (1, 1)), hands_off=True)
    assert "which pulled the KV cache" in capsys.readouterr().out


def test_sample_that_takes_no_handoff_says_why(monkeypatch):
    monkeypatch.setattr(sample, "_COUNTERS_TIMEOUT_S", 0.2)
    with pytest.raises(SetupError, match=r"took no handoff: short_prompt$"):
        sample.show_sample(gateway_that_shows((0, 0), (0, 1)), hands_off=True)

"""An engine that only waits for its peers sleeps, and wakes for whatever it must do."""

import queue
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import vllm.v1.engine.core
from vllm.v1.engine.core import EngineCore, EngineCoreProc

from kvrelay_worker.vllm_patches import naps


@pytest.fixture
def core(monkeypatch):
    """Has what vLLM's own `_process_input_queue` reads. Its naps end only when it is woken."""
    monkeypatch.setattr(naps, "_LONGEST_NAP_S", 30)
    monkeypatch.setattr(naps, "ALARM", type(naps.ALARM)())
    for name in "_process_input_queue", "_process_engine_step":
        monkeypatch.setattr(EngineCoreProc, name, getattr(EngineCoreProc, name))
    made = SimpleNamespace(input_queue=queue.Queue(), batch_queue=None, is_idle=True, handled=[])
    made.has_work = lambda: True
    made._handle_client_request = made.handled.append
    naps.nap_while(lambda: made.is_idle)
    with ThreadPoolExecutor(1) as pool:
        made.before_step = lambda: pool.submit(EngineCoreProc._process_input_queue, made)
        yield made
        naps.ALARM.ring()


@pytest.mark.parametrize("by", ["request", "alarm"])
def test_nap_lasts_until_there_is_work(core, by):
    napping = core.before_step()
    with pytest.raises(TimeoutError):
        napping.result(0.2)
    if by == "request":
        core.input_queue.put(["request"])
    else:
        naps.ALARM.ring()
    napping.result(10)
    assert core.handled == ["request"] * (by == "request")


def test_alarm_during_a_step_cancels_the_next_nap_only(core):
    naps.ALARM.ring()
    core.before_step().result(10)
    with pytest.raises(TimeoutError):
        core.before_step().result(0.2)


def test_vllms_pause_after_an_empty_step_is_a_nap(core, monkeypatch):
    naps_s = []
    monkeypatch.setattr(
        naps.ALARM._changed, "wait_for", lambda has_news, s: naps_s.append((bool(has_news()), s))
    )
    core.step_fn, core.post_step = lambda: (None, False), lambda _: None
    core.scheduler = SimpleNamespace(has_requests=lambda: True)
    EngineCoreProc._process_engine_step(core)
    naps.ALARM.ring()
    EngineCoreProc._process_engine_step(core)
    assert naps_s == [(False, 0.001), (True, 0.001)]
    assert vllm.v1.engine.core.time is time


class WaitingScheduler:
    """Has a request that never runs."""

    def __init__(self):
        self.running, self.schedule, self.update_from_output = [], Mock(), Mock(return_value={})
        self.schedule.return_value.total_num_scheduled_tokens = 0

    def has_requests(self):
        return True


def asynchronous_core(depth):
    """Takes vLLM's own steps, with that many in flight."""
    made = MagicMock(batch_queue=deque(), batch_queue_size=depth, is_mm_encoder_only=False)
    del made.dp_group
    made.scheduler = WaitingScheduler()
    made.step_fn = lambda: EngineCore.step_with_batch_queue(made)
    return made


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("depth", [2, 4])
def test_asynchronous_engine_keeps_no_empty_step_in_flight(depth):
    made = asynchronous_core(depth)
    for count in 1, 2:
        assert not EngineCoreProc._process_engine_step(made)
        assert not made.batch_queue
        assert made.scheduler.schedule.call_count == count
        assert made.scheduler.update_from_output.call_count == count


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("why", ["streams", "experts"])
def test_asynchronous_engine_with_other_work_goes_on_scheduling_ahead(why):
    made = asynchronous_core(2)
    if why == "streams":
        made.scheduler.running.append("a request")
    else:
        made.dp_group = "its group"
    EngineCoreProc._process_engine_step(made)
    assert len(made.batch_queue) == 1


@pytest.mark.parametrize("state", [{"is_idle": False}, {"batch_queue": [1]}, {"dp_group": 1}])
def test_engine_that_must_step_takes_no_nap(core, state):
    vars(core).update(state)
    assert core.before_step().result(10) is None


@pytest.mark.parametrize(
    ("kind", "model_executed", "num_pauses"),
    [(EngineCore, False, 1), (EngineCore, True, 0), (EngineCoreProc, False, 0)],
)
def test_only_an_engine_in_its_llms_process_pauses_after_an_empty_step(
    monkeypatch, kind, model_executed, num_pauses
):
    steps, pauses = [], []
    monkeypatch.setattr(EngineCore, "post_step", lambda _, executed: steps.append(executed))
    monkeypatch.setattr(naps.ALARM, "nap", pauses.append)
    naps.pause_after_empty_steps.__wrapped__()
    object.__new__(kind).post_step(model_executed=model_executed)
    assert (steps, len(pauses)) == ([model_executed], num_pauses)

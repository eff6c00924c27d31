"""Lets an engine sleep while it only waits for its peers.

While a block is pinned or a pull runs, vLLM takes an empty step every millisecond, and sends its
front end the statistics of each. That costs more CPU than a short handoff does. And
news waits for the end of that millisecond, at each stage of a handoff.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sized
from types import FunctionType, SimpleNamespace
from typing import Any

# Whatever else goes by steps, such as another connector's work, is never held up for longer.
_LONGEST_NAP_S = 0.025
# As vLLM pauses an engine that has a process of its own.
_PAUSE_S = 0.001


class _Alarm:
    """Ends a nap. There is one, as a process has at most one engine."""

    def __init__(self) -> None:
        self._has_rung = False
        self._changed = threading.Condition()
        self._inputs: Sized = ()

    def ring(self) -> None:
        """Ends the engine's naps until its next step. Any thread may call it."""
        self._has_rung = True
        with self._changed:
            self._changed.notify()

    def watch(self, inputs: Any) -> None:
        """Lets an input in vLLM's queue end a nap too."""
        self._changed = inputs.not_empty
        self._inputs = inputs.queue

    def nap(self, longest_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_rung or self._inputs, longest_s)

    def reset(self) -> None:
        """Call it just before a step, which will find all the news so far."""
        self._has_rung = False


ALARM = _Alarm()


def nap_while(is_idle: Callable[[], bool]) -> None:
    """Has this process's engine nap before a step, if `is_idle` says that it would do nothing."""
    from vllm.v1.engine.core import EngineCoreProc

    take_inputs = EngineCoreProc._process_input_queue
    step = _without_sleep(EngineCoreProc._process_engine_step)

    def nap_and_take_inputs(core: Any) -> None:
        # vLLM 0.35 sets some inputs aside during a step.
        is_needed = _steps_with_others(core) or getattr(core, "_deferred_inputs", None)
        ALARM.watch(core.input_queue)
        if not (is_needed or core.batch_queue) and is_idle() and core.has_work():
            ALARM.nap(_LONGEST_NAP_S)
        take_inputs(core)
        ALARM.reset()

    def step_and_pause(core: Any) -> bool:
        if step(core):
            return True
        # Asynchronous scheduling would always keep one empty step in flight, with its news.
        while core.batch_queue and not (core.scheduler.running or _steps_with_others(core)):
            with _scheduling_nothing(core.scheduler):
                step(core)
        if core.scheduler.has_requests():
            ALARM.nap(_PAUSE_S)
        return False

    EngineCoreProc._process_input_queue = nap_and_take_inputs
    EngineCoreProc._process_engine_step = step_and_pause


def _steps_with_others(core: Any) -> bool:
    """Data-parallel experts take their steps together."""
    return hasattr(core, "dp_group")


def _without_sleep(function: FunctionType) -> FunctionType:
    """A copy of the function, whose `time.sleep` returns at once. Its module's others stay."""
    own_time = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    names = function.__globals__ | {"time": own_time}
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


@contextlib.contextmanager
def _scheduling_nothing(scheduler: Any) -> Iterator[None]:
    """Within it, vLLM's step only takes the output of the oldest step in flight."""
    scheduler.has_requests = lambda: False
    try:
        yield
    finally:
        del scheduler.has_requests


@functools.cache
def pause_after_empty_steps() -> None:
    """Has an engine that shares its offline `LLM`'s process pause after a step that ran nothing.

    It would spin, and each step of a claim or a pull would wait 5 ms for Python's lock.
    """
    from vllm.v1.engine.core import EngineCore, EngineCoreProc

    post_step = EngineCore.post_step

    def post_step_and_pause(core: Any, model_executed: bool) -> None:
        post_step(core, model_executed)
        if not (model_executed or isinstance(core, EngineCoreProc)):
            ALARM.nap(_PAUSE_S)
            ALARM.reset()

    EngineCore.post_step = post_step_and_pause

"""Lets kvrelay order and size the steps of whichever scheduler vLLM or vllm-ascend has chosen.

vLLM has no scheduling by deadlines, and a connector never sees the scheduler. But `schedule` reads
its token budget, its cap on a chunk and its queues anew at each call, so those are set before it.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from vllm.config import SchedulerConfig

# `kvrelay worker` sets this for its engines. No other vLLM's scheduler is touched.
PACING_VARIABLE = "KVRELAY_PACES_ENGINE"


@functools.cache
def watch_schedulers() -> None:
    """Has each new scheduler given to the `pace` method of its kvrelay connector."""
    if not os.environ.get(PACING_VARIABLE):
        return
    choose = SchedulerConfig.get_scheduler_cls

    def get_scheduler_cls(config: Any) -> type:
        chosen = choose(config)

        def construct(scheduler: Any, *args: Any, **kwargs: Any) -> None:
            chosen.__init__(scheduler, *args, **kwargs)
            connector = scheduler.get_kv_connector()
            for child in getattr(connector, "_connectors", [connector]):  # Of a MultiConnector.
                if hasattr(child, "pace"):
                    child.pace(scheduler)

        return type(chosen.__name__, (chosen,), {"__init__": construct})

    SchedulerConfig.get_scheduler_cls = get_scheduler_cls


def wrap_steps(scheduler: Any, schedule: Callable[..., Any], update: Callable[..., Any]) -> None:
    """Each wrapper is called with the scheduler's own method, and then its arguments."""
    scheduler.schedule = functools.partial(schedule, scheduler.schedule)
    scheduler.update_from_output = functools.partial(update, scheduler.update_from_output)


def make_queue_orderable(scheduler: Any) -> None:
    """Under the priority policy `waiting` is a heap, which would undo any order."""
    from vllm.v1.core.sched.request_queue import FCFSRequestQueue

    if hasattr(scheduler.waiting, "_queue"):  # vLLM 0.35 wraps it, to count its tokens.
        scheduler.waiting._queue = FCFSRequestQueue()
    else:
        scheduler.waiting = FCFSRequestQueue()


def set_budget(scheduler: Any, step_tokens: int, chunk_tokens: int) -> None:
    """Limits the next step, and any one prompt in it. A `chunk_tokens` of 0 is no limit."""
    scheduler.max_num_scheduled_tokens = step_tokens
    scheduler.scheduler_config.long_prefill_token_threshold = chunk_tokens


def set_order(
    scheduler: Any, running: Sequence[Any], skipped: Sequence[Any], first_waiting: Sequence[Any]
) -> None:
    """vLLM serves the running in order and then the waiting, and preempts the last running first.

    Those `skipped` sit one step out. Taking them off the list would miscount the batch's seats.
    """
    scheduler.running[:] = [*running, *skipped]
    for request in skipped:
        # `schedule` counts its own step before it compares.
        request.next_decode_eligible_step = max(
            request.next_decode_eligible_step, scheduler.current_step + 2
        )
    if first_waiting:
        scheduler.waiting.remove_requests(first_waiting)
        for request in reversed(first_waiting):
            scheduler.waiting.prepend_request(request)

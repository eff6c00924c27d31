"""The scheduler that preempts on request, for a slow engine that schedules asynchronously."""

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from tests.doubles import preempting

preempting.STEP_S = 0


class Scheduler(preempting.Scheduler, AsyncScheduler):
    pass

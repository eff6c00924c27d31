"""A scheduler whose steps take as long as a real model's, and that preempts on request.

A prompt whose cache salt starts with "preempt" is preempted once, after its fourth step.
"""

import time
from collections import Counter

from vllm.v1.core.sched.scheduler import Scheduler as Real

STEP_S = 0.08


class Scheduler(Real):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._steps = Counter()

    def schedule(self, *arguments, **options):
        for request in list(self.running):
            time.sleep(STEP_S)
            self._steps[request.request_id] += 1
            if (request.cache_salt or "").startswith("preempt") and self._steps[
                request.request_id
            ] == 4:
                self.running.remove(request)
                self._preempt_request(request, time.monotonic())
                # vLLM 0.35 no longer has it.
                getattr(self, "prev_step_scheduled_req_ids", set()).clear()
        return super().schedule(*arguments, **options)

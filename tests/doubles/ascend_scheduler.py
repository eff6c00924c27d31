"""Ends requests as vllm-ascend's recompute scheduler does when it preempts one on decode."""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus


class Recomputing(Scheduler):
    """It preempts each salt's requests twice, at their fifth token."""

    salts = ()

    def update_from_output(self, scheduler_output, model_runner_output):
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for request in list(self.running):
            if request.num_output_tokens == 5 and self.salts.count(request.cache_salt) < 2:
                self.salts += (request.cache_salt,)
                self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
                ending = {"finish_reason": FinishReason.STOP, "stop_reason": "recomputed"}
                to_client = outputs.setdefault(request.client_index, EngineCoreOutputs())
                to_client.outputs.append(EngineCoreOutput(request.request_id, [], **ending))
        return outputs

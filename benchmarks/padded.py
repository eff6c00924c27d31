"""A CPU worker for vLLM that runs a tiny model, and then sleeps out the modelled step."""

import time

from vllm.v1.worker.cpu_worker import CPUWorker

from benchmarks.modelled import PADDED
from kvrelay.scheduling.step_time import StepShape, attention_pairs


class Worker(CPUWorker):
    _step_ends_s = 0.0

    def execute_model(self, step):
        known = step.scheduled_cached_reqs
        done = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
        done |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        parts = [(done[name], count) for name, count in step.num_scheduled_tokens.items()]
        contexts = [start for start, count in parts if count == 1]
        chunks = [(start, count) for start, count in parts if count > 1]
        shape = StepShape(
            len(contexts),
            sum(contexts),
            sum(count for _, count in chunks),
            sum(attention_pairs(*chunk) for chunk in chunks),
        )
        self._step_ends_s = time.monotonic() + PADDED.step_s(shape)
        return super().execute_model(step)

    def sample_tokens(self, grammar_output):
        output = super().sample_tokens(grammar_output)
        time.sleep(max(0, self._step_ends_s - time.monotonic()))
        return output

"""Feeds vLLM's outputs to a UsageMeter, and gives the last one the times of the whole prompt."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.metrics.stats import RequestStateStats

from kvrelay.fleet.prompt_sizes import PromptSizes
from kvrelay.scheduling.goals import Goals
from kvrelay.v1.worker_pb2 import PromptUsage
from kvrelay_worker.frontend.prompt_log import PromptLog
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.request.usage_meter import UsageMeter
from kvrelay_worker.vllm_frontend.token_prompt import TokenPrompt


class OutputMeter:
    """Meters one prompt's outputs.

    vLLM stamps them by the monotonic clock, which a machine's processes share.
    """

    def __init__(
        self,
        request: RelayedRequest,
        index: int,
        prompt: TokenPrompt,
        params: SamplingParams,
        goals: Goals,
    ) -> None:
        self._began_s = request.began_s
        self._prompt = prompt
        self._num_choices = params.n
        self._is_streamed = params.output_kind is RequestOutputKind.DELTA
        usage = PromptUsage(index=index, queued_s=time.monotonic() - self._began_s)
        usage.is_beam_step = prompt.is_beam_step
        usage.max_tokens = min(max(0, params.max_tokens or 0), 1 << 31)
        self._meter = UsageMeter(usage, params.n, self._is_streamed, request.report_usage, goals)

    @contextlib.contextmanager
    def logged_in(self, log: PromptLog, num_tokens: int) -> Iterator[None]:
        """Lists the prompt in the worker's load, and at the block's end its answer's length."""
        usage = self._meter.usage
        sizes = PromptSizes(
            arrived_unix_s=self._prompt.arrived_unix_s,
            prompt_tokens=num_tokens,
            answer_tokens=usage.max_tokens,
            num_choices=self._num_choices,
        )
        with log.running(sizes):
            try:
                yield
            finally:
                sizes.cached_tokens = usage.cached_tokens
                sizes.answer_tokens = max(map(self._meter.num_tokens, range(self._num_choices)))

    def add(self, output: RequestOutput) -> None:
        meter = self._meter
        stats = output.metrics
        meter.num_past = self._prompt.stream.num_past_tokens
        now_s = time.monotonic() - self._began_s
        first_s = now_s
        if not self._is_streamed and stats and stats.first_token_ts:
            first_s = stats.first_token_ts - self._began_s
        if not meter.usage.first_token_s:
            meter.usage.prompt_tokens = len(output.prompt_token_ids or ())
            meter.usage.cached_tokens = output.num_cached_tokens or 0
            scheduled_ts = self._prompt.prefill_began_s or (stats.scheduled_ts if stats else 0)
            meter.usage.scheduled_s = max(meter.usage.queued_s, scheduled_ts - self._began_s)
        for part in output.outputs:
            count = len(part.token_ids) - (0 if self._is_streamed else meter.num_tokens(part.index))
            meter.add(part.index, count, first_s, now_s, part.finish_reason or "")
        meter.report_if_due(now_s)
        if output.finished:
            output.metrics = self._end_to_end(stats or RequestStateStats())

    def _end_to_end(self, stats: RequestStateStats) -> RequestStateStats:
        """The stats with the prefill's time included, for --enable-per-request-metrics."""
        usage = self._meter.usage
        began_s = self._began_s
        return dataclasses.replace(
            stats,
            queued_ts=began_s + usage.queued_s,
            scheduled_ts=began_s + usage.scheduled_s,
            first_token_ts=began_s + usage.first_token_s,
            last_token_ts=began_s + usage.last_token_s,
        )

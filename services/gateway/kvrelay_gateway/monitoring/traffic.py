"""Counts one model's prompts and tokens as one vLLM server would: once, from end to end. No I/O.

The keys of `counters` and `histograms` are vLLM's names, and the buckets are vLLM's too.
"""

from collections import Counter
from dataclasses import dataclass, field

from kvrelay.telemetry.metrics import GAP_BOUNDS_S
from kvrelay.v1.worker_pb2 import PromptUsage
from kvrelay_gateway.monitoring.histogram import Histogram

_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_REQUEST_S = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
# Every time of two digits from 1 ms to 990 s. vLLM's buckets cannot tell 2.6 s from 5 s.
FINE_BOUNDS_S = [digits * 10**power / 10_000 for power in range(6) for digits in range(10, 100)]
_TOKENS = [step * 10**power for power in range(8) for step in (1, 2, 5)]
_COUNTERS = (
    *("prompt_tokens", "prompt_tokens_cached", "generation_tokens"),
    *("prefix_cache_queries", "prefix_cache_hits"),
)
_PHASES = ("queue", "prefill", "decode", "inference")
_SIZES = (
    *("prompt_tokens", "generation_tokens", "max_num_generation_tokens"),
    *("params_max_tokens", "prefill_kv_computed_tokens"),
)


@dataclass
class CountedPrompt:
    """What has been counted of one prompt. Times are from the request's arrival at the gateway."""

    prompt_tokens: int
    cached_tokens: int
    queued_s: float
    scheduled_s: float
    first_token_s: float
    num_choices: int
    # It is a later step of a beam search, so its token is not the request's first.
    is_beam_step: bool
    generated_tokens: int = 0
    # By the index of each choice that has ended.
    finish_reasons: dict[int, str] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        return len(self.finish_reasons) == self.num_choices


class Traffic:
    """One model's counters and histograms.

    As in vLLM, each of a prompt's `n` choices counts as a request of its own.
    """

    def __init__(self, max_model_len: int) -> None:
        # Of HTTP requests and gRPC calls: those that ended, and of them the 429s and the 5xx.
        self.responses = 0
        self.refusals = 0
        self.failures = 0
        self.first_tokens = Histogram(FINE_BOUNDS_S)
        # The prompts that were answered by a worker with goals, and how many of those met each.
        self.num_judged = 0
        self.goals_met = dict.fromkeys(("ttft", "itl", "both"), 0)
        self.counters = dict.fromkeys(_COUNTERS, 0)
        self.finish_reasons = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        sizes = [size for size in _TOKENS if size <= max_model_len] or _TOKENS
        self.histograms = {
            "time_to_first_token_seconds": Histogram(_FIRST_TOKEN_S),
            "inter_token_latency_seconds": Histogram(GAP_BOUNDS_S),
            "request_time_per_output_token_seconds": Histogram(GAP_BOUNDS_S),
            "e2e_request_latency_seconds": Histogram(_REQUEST_S),
            "request_params_n": Histogram((1, 2, 5, 10, 20)),
            **{f"request_{phase}_time_seconds": Histogram(_REQUEST_S) for phase in _PHASES},
            **{f"request_{name}": Histogram(sizes) for name in _SIZES},
        }

    def count(
        self, usage: PromptUsage, before: CountedPrompt | None = None, sent_s: float = 0
    ) -> CountedPrompt:
        """Counts what is new since `before`, which may be from a worker that has been lost.

        `sent_s` is when the request went to the worker that reports.
        """
        prompt = before or self._begin(usage, sent_s)
        generated = max(prompt.generated_tokens, sum(usage.generated_tokens))
        self.counters["generation_tokens"] += generated - prompt.generated_tokens
        prompt.generated_tokens = generated
        self.histograms["inter_token_latency_seconds"].merge(usage.gap_counts, usage.gaps_total_s)
        for choice, reason in enumerate(usage.finish_reasons):
            if reason and choice not in prompt.finish_reasons:
                prompt.finish_reasons[choice] = reason
                self._end(prompt, usage, choice, sent_s + usage.last_token_s)
        return prompt

    def _begin(self, usage: PromptUsage, sent_s: float) -> CountedPrompt:
        n = len(usage.generated_tokens)
        first_token_s = sent_s + usage.first_token_s
        for name in "prompt_tokens", "prefix_cache_queries":
            self.counters[name] += n * usage.prompt_tokens
        for name in "prompt_tokens_cached", "prefix_cache_hits":
            self.counters[name] += n * usage.cached_tokens
        self.histograms["time_to_first_token_seconds"].observe(first_token_s, n)
        if not usage.is_beam_step:
            self.first_tokens.observe(first_token_s)
        return CountedPrompt(
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            queued_s=usage.queued_s,
            scheduled_s=sent_s + usage.scheduled_s,
            first_token_s=first_token_s,
            num_choices=n,
            is_beam_step=usage.is_beam_step,
        )

    def _end(self, prompt: CountedPrompt, usage: PromptUsage, choice: int, ended_s: float) -> None:
        self.finish_reasons[prompt.finish_reasons[choice]] += 1
        tokens = usage.generated_tokens[choice]
        decode_s = ended_s - prompt.first_token_s
        values = {
            "e2e_request_latency_seconds": ended_s,
            "request_queue_time_seconds": prompt.scheduled_s - prompt.queued_s,
            "request_prefill_time_seconds": prompt.first_token_s - prompt.scheduled_s,
            "request_decode_time_seconds": decode_s,
            "request_inference_time_seconds": ended_s - prompt.scheduled_s,
            "request_time_per_output_token_seconds": decode_s / (tokens - 1) if tokens > 1 else 0,
            "request_prompt_tokens": prompt.prompt_tokens,
            "request_generation_tokens": tokens,
            "request_prefill_kv_computed_tokens": prompt.prompt_tokens - prompt.cached_tokens,
        }
        if usage.max_tokens:
            values["request_params_max_tokens"] = usage.max_tokens
        if prompt.is_finished:
            values["request_params_n"] = prompt.num_choices
            values["request_max_num_generation_tokens"] = max(usage.generated_tokens)
            self._judge(prompt, usage)
        for name, value in values.items():
            self.histograms[name].observe(value if value > 0 else 0)

    def _judge(self, prompt: CountedPrompt, usage: PromptUsage) -> None:
        if usage.ttft_goal_s and not prompt.is_beam_step:
            is_in_time = prompt.first_token_s <= usage.ttft_goal_s
            self.num_judged += 1
            self.goals_met["ttft"] += is_in_time
            self.goals_met["itl"] += not usage.misses_itl_goal
            self.goals_met["both"] += is_in_time and not usage.misses_itl_goal

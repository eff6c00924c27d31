"""Requests through vLLM's own load generator, the one behind `vllm bench serve`."""

import asyncio
import contextlib
import io
import itertools
import warnings
from dataclasses import dataclass

import uvloop
from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.serve import TaskType, benchmark

from harness.models import story


@dataclass
class Sample:
    sent_at: float
    first_token_s: float
    gaps_s: list[float]
    text: str

    @property
    def whole_s(self):
        return self.first_token_s + sum(self.gaps_s)

    def times(self):
        """When each token came."""
        return list(itertools.accumulate([self.sent_at + self.first_token_s, *self.gaps_s]))


def cold_prompt(length, number):
    """It shares no block with that of another number."""
    return [1000 + number, *itertools.islice(itertools.cycle(story(500)), length - 1)]


async def send(server, prompts, max_tokens, at_once=1, headers=None):
    result = await benchmark(
        task_type=TaskType.GENERATION,
        endpoint_type="openai",
        api_url=f"{server.url}/v1/completions",
        base_url=server.url,
        model_id="model",
        model_name="model",
        tokenizer=None,
        input_requests=[SampleRequest(prompt, len(prompt), max_tokens) for prompt in prompts],
        logprobs=None,
        request_rate=float("inf"),
        burstiness=1,
        disable_tqdm=True,
        num_warmups=0,
        profile=False,
        selected_percentile_metrics=[],
        selected_percentiles=[],
        ignore_eos=True,
        goodput_config_dict={},
        max_concurrency=at_once,
        lora_modules=None,
        extra_headers=headers,
        extra_body={"temperature": 0},
        ready_check_timeout_sec=0,
    )
    assert not any(result["errors"]), result["errors"]
    columns = (result[name] for name in ("start_times", "ttfts", "itls", "generated_texts"))
    return [Sample(*fields) for fields in zip(*columns, strict=True)]


def quietly(coroutine):
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return uvloop.run(coroutine)


async def beside(streams, others, head_start_s):
    """Starts the second load once the first is under way."""
    running = asyncio.ensure_future(streams)
    await asyncio.sleep(head_start_s)
    samples = await others
    return await running, samples


def gaps_between(streams, start, end):
    """Those that overlap the period."""
    pairs = (pair for stream in streams for pair in itertools.pairwise(stream.times()))
    return [after - before for before, after in pairs if after > start and before < end]

"""A modelled engine, and the stacks that kvrelay is compared with on it, in virtual time."""

import numpy as np

from kvrelay.replay.engine import Engine, Hardware
from kvrelay.replay.fleet import Replay
from kvrelay.replay.trace import sped_up
from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.placement import cost_tokens
from kvrelay.scheduling.step_planner import StepLimits, StepPlan, StepPlanner
from kvrelay.scheduling.step_time import StepShape, attention_pairs


def step_s(shape):
    """Llama 3.1 70B on four H100s. Small steps wait for memory, and large ones for arithmetic."""
    num_tokens = shape.streams + shape.prompt_tokens
    layers_s = max(15e-3 + 27e-6 * num_tokens, 4e-3 + 60.5e-6 * num_tokens)
    streams_s = 5e-6 * shape.streams + 30e-9 * shape.context_tokens
    return layers_s + streams_s + 1.1e-9 * shape.attention_pairs


def pull_s(num_tokens):
    """320 KiB a token, at 25 GB/s."""
    return 3e-3 + num_tokens / 76_000


LLAMA_70B = Hardware(step_s, 430_000, 8192, 1024, pull_s, noise=0.03)


# On real engines, prompts and answers are this many times shorter, and steps this much slower.
SHRINK, SLOWDOWN = 8, 2


def _padded_step_s(shape):
    streams, context_tokens, prompt_tokens, pairs = (SHRINK * size for size in shape)
    return SLOWDOWN * step_s(
        StepShape(streams, SHRINK * context_tokens, prompt_tokens, SHRINK * pairs)
    )


PADDED = Hardware(_padded_step_s, 430_000 // SHRINK, 8192 // SHRINK, 128, lambda _: 0.01, 0.03)


def lone_prompt_s(hardware, num_tokens):
    return hardware.step_s(StepShape(0, 0, num_tokens, attention_pairs(0, num_tokens)))


def goals_for(hardware, calls, gap_steps, first_prompts):
    """In steps of one stream, and in the lone time of the trace's 95th-percentile prompt."""
    long_tokens = float(np.percentile([call.prompt_tokens for call in calls], 95))
    ttft_s = first_prompts * lone_prompt_s(hardware, long_tokens)
    return Goals(ttft_s, gap_steps * hardware.step_s(StepShape(1)))


def least_work_s(hardware, calls):
    """The least engine time that each call can take: every step is full, and no cache forgets."""
    seen, many = set(), 10_000
    for call in calls:
        prompt, answer = call.prompt_tokens, call.answer_tokens
        cached = min(prompt - 1, len(seen.intersection(call.blocks)) * hardware.block_tokens)
        seen.update(call.blocks)
        context_tokens = answer * (prompt + answer / 2)
        shape = answer, context_tokens, prompt - cached, attention_pairs(cached, prompt - cached)
        yield hardware.step_s(StepShape(*(many * size for size in shape))) / many


def at_rate(calls, per_s):
    """The calls with their bursts, sped up to that mean rate."""
    return sped_up(calls, per_s * (calls[-1].at_s - calls[0].at_s) / len(calls))


class FixedChunks:
    """vLLM's own scheduler: begun prompts first, up to a fixed number of tokens in a step."""

    def __init__(self, step_tokens, shortest_first=False):
        self._step_tokens, self._shortest_first = step_tokens, shortest_first

    def note_arrival(self, num_tokens):
        """It derives nothing."""

    def note_handoff(self, now_s):
        """Its steps are all alike."""

    def learn(self, shape, seconds, plan):
        """It learns nothing."""

    def plan(self, prompts, streams, now_s, start_s):
        if self._shortest_first:  # Its priority policy, with each prompt's length as its priority.
            prompts = sorted(prompts, key=lambda p: (not p.has_begun, p.num_tokens))
        plan, room = StepPlan(), self._step_tokens - streams.step_tokens
        for prompt in prompts:
            if room <= 0:
                break
            plan.chunks[prompt] = min(room, prompt.num_tokens - prompt.done_tokens)
            room -= plan.chunks[prompt]
        return plan


class Peer(Replay):
    """Plain replicas, or NixlConnector if some prefill. Its router's figures are never stale."""

    router = "tokens"

    def route(self, arrival):
        def load(engine):
            tokens = engine.queued_tokens * (self.router != "requests")
            if self.router == "cache":
                tokens = cost_tokens(tokens, -engine.cached_tokens(arrival))
            return tokens, engine.num_requests

        decoder = min(self.pool(is_prefill=False), key=load)
        return min(self.pool(is_prefill=True), key=load, default=decoder), decoder

    def borrow(self, request):
        return 0

    def lead_s(self, decoder):
        return 0

    def hand_off(self, request, last_chunk):
        request.held_until_s = float("inf")  # Its first token is the decode engine's.
        arrival, decoder = request.arrival, request.decoder
        return decoder.hardware.pull_s(arrival.prompt_tokens - decoder.cached_tokens(arrival))


def kvrelay_engines(hardware, given, num_engines, num_prefill):
    """They have yet to learn their speed."""
    planners = (
        StepPlanner(given, StepLimits(hardware.max_step_tokens)) for _ in range(num_engines)
    )
    return [Engine(planner, hardware, n < num_prefill) for n, planner in enumerate(planners)]


def kvrelay(hardware, goals, num_engines, num_prefill=0, is_told=True):
    engines = kvrelay_engines(hardware, goals if is_told else Goals(), num_engines, num_prefill)
    return Replay(engines, goals.itl_s, min_remote_tokens=None)


def peer(hardware, goals, num_engines, chunk, router="tokens", shortest_first=False, num_prefill=0):
    planner = FixedChunks(chunk, shortest_first)
    replay = Peer(
        [Engine(planner, hardware, n < num_prefill) for n in range(num_engines)], goals.itl_s
    )
    replay.router = router
    return replay

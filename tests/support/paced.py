"""Workers that have timed their steps, as the registry lists them, and loads for them."""

import itertools
import time

from kvrelay.fleet.document import worker_document
from kvrelay.fleet.prompt_sizes import PromptSizes
from kvrelay.replay.trace import Arrival
from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.step_time import StepTime
from kvrelay.v1 import fleet_pb2 as pb

# An empty step takes 10 ms, and an engine computes 10,000 prompt tokens a second.
MODEL, GOALS = StepTime(0.01, 1e-4, 0, 1e-4), Goals(1, 0.05)
DESCRIBED = {
    "layout": {"block_size": 16, "tensor_parallel_size": 1},
    "max_model_len": 40_000,
    "max_sequences": 64,
    "min_remote_tokens": 32,
}


def status_fields(goals=GOALS, steps=10_000, model=MODEL, **more):
    rate = 1 / model.prompt_token_s
    pace = pb.Pace(step_time=model, max_step_tokens=8192, is_timed=True, given_goals=goals)
    pace.prefill_tokens_per_s = pace.mixed_tokens_per_s = rate
    work = pb.EngineWork(steps=steps, tokens=100 * steps, sequence_steps=steps)
    return {"pace": pace, "work": work, "total_blocks": 10_000, "pull_token_s": 1e-6} | more


def paced_member(name, described=None, **fields):
    worker = pb.Worker(id=name, incarnation=name, endpoint="host:1", models=["m"])
    worker.MergeFrom(pb.Worker(**DESCRIBED | (described or {})))
    role = pb.ROLE_PREFILL if name.startswith("p") else pb.ROLE_DECODE
    status = pb.WorkerStatus(role=role, state=pb.WORKER_STATE_READY, **status_fields(**fields))
    return pb.Member(worker=worker, status=status)


def listed(*members):
    return [worker_document(member) | {"role_refusal": None} for member in members]


def steady(per_s, seconds=30, prompt_tokens=1000, answer_tokens=20):
    return [Arrival(n / per_s, prompt_tokens, answer_tokens) for n in range(per_s * seconds)]


def recent(arrivals, running=False):
    """As a worker's heartbeat would tell them, if the last had just come."""
    now_s, last_s = time.time(), arrivals[-1].at_s
    sizes = b"".join(
        PromptSizes(now_s - last_s + at_s, prompt_tokens, answer_tokens).pack()
        for at_s, prompt_tokens, answer_tokens, *_ in arrivals
    )
    if running:
        return pb.RecentPrompts(running=sizes, changed_unix_s=now_s)
    return pb.RecentPrompts(ended=sizes, num_ended=len(arrivals), changed_unix_s=now_s)


async def join_paced(front, names, prompts=None, **fields):
    """The first of the workers reports the whole load."""
    for name, own in zip(names, itertools.chain([prompts], itertools.repeat(None)), strict=False):
        role = pb.ROLE_PREFILL if name.startswith("p") else pb.ROLE_DECODE
        status = status_fields(role=role, prompts=own, **fields)
        await front.join(name, "127.0.0.1:1", "m", DESCRIBED, **status)

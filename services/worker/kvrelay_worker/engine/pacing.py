"""Runs `kvrelay.scheduling` in an engine: it plans each step before vLLM does, and times it."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.order import QueuedPrompt
from kvrelay.scheduling.pace import pace_of
from kvrelay.scheduling.step_planner import StepLimits, StepPlan, StepPlanner, Streams
from kvrelay.scheduling.step_time import StepShape, attention_pairs
from kvrelay.v1.control_pb2 import KvRequest
from kvrelay.v1.fleet_pb2 import EngineWork, WorkerStatus
from kvrelay_worker.vllm_patches import pacing as patches

_SCHEDULABLE = RequestStatus.WAITING, RequestStatus.PREEMPTED
# For a step that has no prompt to compute.
_NO_PLAN = StepPlan()


class _Step(msgspec.Struct):
    output: SchedulerOutput
    shape: StepShape
    plan: StepPlan
    scheduled_s: float


class _Work(msgspec.Struct):
    """An EngineWork. That message would be slow to make at each step."""

    steps: int = 0
    busy_s: float = 0
    tokens: int = 0
    sequence_steps: int = 0


def why_untimed(config: VllmConfig) -> str:
    """Why this engine's steps cannot be cut to a length of time. Empty if they can."""
    if config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe:
        return "data-parallel experts take their steps together"
    return "" if config.scheduler_config.enable_chunked_prefill else "chunked prefill is off"


class Pacer:
    """Called on the scheduler's thread, except that any thread may call `status`."""

    def __init__(
        self,
        scheduler: Any,
        goals: Goals,
        asked_of: Callable[[Request], KvRequest],
        clock: Callable[[], float] = time.time,
    ) -> None:
        config = scheduler.vllm_config
        self._scheduler = scheduler
        self._config = config.scheduler_config
        self._asked_of = asked_of
        self._clock = clock
        # The operator's own settings, which bound every step.
        self._step_tokens = scheduler.max_num_scheduled_tokens
        self._chunk_tokens = self._config.long_prefill_token_threshold
        self._stream_tokens = 1 + scheduler.num_spec_tokens
        is_eager = config.model_config.enforce_eager
        limits = StepLimits(
            self._step_tokens,
            self._chunk_tokens or math.inf,
            config.parallel_config.pipeline_parallel_size,
            not why_untimed(config),
            () if is_eager else sorted(config.compilation_config.cudagraph_capture_sizes or ()),
        )
        self._planner = StepPlanner(goals, limits)
        self._prompts: dict[Request, QueuedPrompt] = {}
        self._streams = Streams()
        self._in_flight: deque[_Step] = deque()
        self._ended_s = 0.0
        self._queued_tokens = 0
        self._work = _Work()
        # The free blocks and the running requests when vLLM last found no room for a new prompt.
        self._full_at: tuple[int, int] | None = None
        # The last step ran nothing, though a prompt was planned.
        self._is_stuck = False
        patches.make_queue_orderable(scheduler)
        patches.wrap_steps(scheduler, self._schedule, self._update)

    def status(self) -> WorkerStatus:
        pace = pace_of(self._planner, self._streams)
        work = EngineWork(**msgspec.structs.asdict(self._work))
        return WorkerStatus(pace=pace, work=work, queued_tokens=self._queued_tokens)

    def note_arrival(self, request: Request) -> None:
        if not request.abort_immediately:
            self._planner.note_arrival(request.num_prompt_tokens)
        if self._will_pull(request) and not self._asked_of(request).HasField("prefill"):
            self._planner.note_handoff(self._clock())

    def _schedule(
        self, schedule: Callable[..., SchedulerOutput], *args: Any, **kwargs: Any
    ) -> SchedulerOutput:
        scheduler = self._scheduler
        now_s = self._clock()
        streams = []
        context_tokens = 0
        for request in scheduler.running:
            # Its prompt is done, or will be by the steps in flight.
            if request.num_tokens - request.num_computed_tokens <= 1:
                streams.append(request)
                context_tokens += request.num_computed_tokens
        self._streams = Streams(len(streams), context_tokens, self._stream_tokens * len(streams))
        if len(streams) < len(scheduler.running) or scheduler.waiting or self._prompts:
            plan = self._plan(streams, now_s)
            try:
                output = schedule(*args, **kwargs)
            finally:
                patches.set_budget(scheduler, self._step_tokens, self._chunk_tokens)
            self._note_refusal(plan, output)
        else:
            plan = _NO_PLAN
            output = schedule(*args, **kwargs)
        if output.total_num_scheduled_tokens:
            self._in_flight.append(_Step(output, self._shape_of(output), plan, now_s))
        return output

    def _update(
        self, update: Callable[..., Any], output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        # Steps end in the order in which they were scheduled, but one may never be reported.
        while output.total_num_scheduled_tokens and self._in_flight:
            step = self._in_flight.popleft()
            if step.output is output:
                self._learn_from(step)
                break
        return update(output, *args, **kwargs)

    def _learn_from(self, step: _Step) -> None:
        now_s = self._clock()
        # A step that was scheduled ahead began when the one before it ended.
        step_s = max(1e-5, now_s - max(step.scheduled_s, self._ended_s))
        self._ended_s = now_s
        self._planner.learn(step.shape, step_s, step.plan)
        work = self._work
        # Replaced whole, so that the network thread never reads half of a change.
        self._work = _Work(
            work.steps + 1,
            work.busy_s + step_s,
            work.tokens + step.output.total_num_scheduled_tokens,
            work.sequence_steps + len(step.output.num_scheduled_tokens),
        )

    def _plan(self, streams: list[Request], now_s: float) -> StepPlan:
        scheduler = self._scheduler
        is_stream = set(streams).__contains__
        begun = [request for request in scheduler.running if not is_stream(request)]
        waiting = [request for request in scheduler.waiting if request.status in _SCHEDULABLE]
        # A request that will pull its KV needs no time, only a token of the budget to start on.
        pulling = [request for request in waiting if self._will_pull(request)]
        waiting = [request for request in waiting if not self._will_pull(request)]
        self._prompts = {request: self._prompt_of(request, now_s) for request in (*begun, *waiting)}
        self._queued_tokens = sum(
            prompt.num_tokens - prompt.done_tokens
            for prompt in self._prompts.values()
            if prompt.will_stream
        )
        # Begun prompts must end before a new one can have their room.
        candidates = begun if begun and self._is_full() else self._prompts
        requests = {self._prompts[request]: request for request in candidates}
        _, num_waiting = scheduler.get_request_counts()
        num_joining = min(
            num_waiting - len(waiting), self._config.max_num_seqs - len(scheduler.running)
        )
        step_tokens = self._stream_tokens * (len(streams) + max(0, num_joining))
        start_s = now_s + sum(self._planner.timer.model.of(step.shape) for step in self._in_flight)
        are_watched = not all(self._asked_of(request).is_unstreamed for request in streams)
        beside = self._streams._replace(step_tokens=step_tokens, are_watched=are_watched)
        plan = self._planner.plan(requests, beside, now_s, start_s)

        planned = [requests[prompt] for prompt in plan.chunks]
        pressing = [r for r in planned if r.status == RequestStatus.PREEMPTED]
        new = [r for r in planned if r.status == RequestStatus.WAITING]
        pulling.sort(key=self._priority_of)  # It is stable, so the oldest stay first.
        running = [*streams, *(r for r in planned if r.status == RequestStatus.RUNNING)]
        skipped = [request for request in begun if self._prompts[request] not in plan.chunks]
        if self._is_stuck:  # vLLM has a reason of its own against the plan, so it gets a free hand.
            patches.set_order(scheduler, [*running, *skipped], [], [*pressing, *pulling, *new])
            return plan
        patches.set_order(scheduler, running, skipped, [*pressing, *pulling, *new])
        if self._config.enable_chunked_prefill:
            step_tokens = min(self._step_tokens, step_tokens + sum(plan.chunks.values()))
            patches.set_budget(
                scheduler, max(1, step_tokens), max([self._stream_tokens, *plan.chunks.values()])
            )
        return plan

    def _prompt_of(self, request: Request, now_s: float) -> QueuedPrompt:
        if not (prompt := self._prompts.get(request)):
            asked = self._asked_of(request)
            _, cached_tokens, *_ = self._scheduler.kv_cache_manager.get_computed_blocks(request)
            prompt = QueuedPrompt(
                min(now_s, asked.arrived_unix_s or request.arrival_time),
                request.num_tokens,
                cached_tokens,
                self._priority_of(request),
                is_interrupted=asked.is_interrupted or request.num_output_tokens > 0,
                will_stream=not asked.HasField("prefill"),
                min_chunk=self._min_chunk(request),
            )
        if request.status == RequestStatus.RUNNING:
            prompt.done_tokens = request.num_computed_tokens
        prompt.has_begun = request.status == RequestStatus.RUNNING
        return prompt

    def _priority_of(self, request: Request) -> int:
        """As in vLLM, a client's priority counts only if the operator has chosen that policy."""
        return int(request.priority) if self._config.policy == "priority" else 0

    def _will_pull(self, request: Request) -> bool:
        return self._asked_of(request).HasField("pull") and not request.num_preemptions

    def _min_chunk(self, request: Request) -> int:
        """vLLM would round a smaller chunk down to nothing."""
        sizes = [self._stream_tokens]
        if getattr(self._scheduler, "need_mamba_block_aligned_split", False):
            sizes.append(self._scheduler.block_size)
        if self._config.disable_chunked_mm_input:
            sizes += [item.mm_position.length for item in request.mm_features or ()]
        return int(max(sizes))

    def _room(self) -> tuple[int, int]:
        pool = self._scheduler.kv_cache_manager.block_pool
        return pool.get_num_free_blocks(), len(self._scheduler.running)

    def _is_full(self) -> bool:
        """Whether no block and no seat has come free since vLLM turned a new prompt away."""
        free_blocks, num_running = self._room()
        if self._full_at and (free_blocks > self._full_at[0] or num_running < self._full_at[1]):
            self._full_at = None
        return self._full_at is not None

    def _note_refusal(self, plan: StepPlan, output: SchedulerOutput) -> None:
        self._is_stuck = bool(plan.chunks) and not (
            output.total_num_scheduled_tokens or self._in_flight
        )
        new = (r for r, p in self._prompts.items() if p in plan.chunks and not p.has_begun)
        if plan.chunks and any(r.request_id not in output.num_scheduled_tokens for r in new):
            self._full_at = self._room()

    def _shape_of(self, output: SchedulerOutput) -> StepShape:
        streams = 0
        context_tokens = 0
        prompt_tokens = 0
        pairs = 0.0
        for request_id, num_tokens in output.num_scheduled_tokens.items():
            request = self._scheduler.requests[request_id]
            # vLLM has added this step's tokens already.
            end = request.num_computed_tokens
            if num_tokens <= self._stream_tokens and request not in self._prompts:
                streams += 1
                context_tokens += end
            else:
                prompt_tokens += num_tokens
                pairs += attention_pairs(end - num_tokens, num_tokens)
        return StepShape(streams, context_tokens, prompt_tokens, pairs)

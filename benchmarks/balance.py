"""The load that a fleet carries within latency goals: fixed ratios against `kvrelay balance`.

Stand-in engines run in simulated time, and the real balancer reads them as it would read /fleet.
"""

import dataclasses
import heapq
from collections import deque

from benchmarks import traces
from benchmarks.measure import Result, Row
from kvrelay.fleet.balancer import Balancer
from kvrelay.fleet.demand import Reading

_WORKERS, _TICK_S = 8, 0.1
_PREFILL_RATE, _CACHE_TOKENS, _MAX_SEQUENCES = 2500, 100_000, 128
# A decode step takes the first, and the second more for each sequence.
_STEP_S, _SEQUENCE_S = 0.02, 1 / _PREFILL_RATE
# This share of the requests must meet both goals.
_FIRST_TOKEN_S, _GAP_S, _SHARE = 10, 0.05, 0.9
_WINDOW_S, _CHANGE_S, _MOVE_S = 10, 2, 0.2


class _Request:
    def __init__(self, call, at_s):
        self.at_s, self.prompt, self.to_prefill = at_s, call.prompt_tokens, call.prompt_tokens
        self.answer = self.to_decode = call.answer_tokens
        # The mean over its life of the cache that it takes.
        self.size = call.prompt_tokens + call.answer_tokens / 2

    def __lt__(self, other):
        return self.at_s < other.at_s


class _Engine:
    """It computes its prompts first, so one that has changed its role stalls its new streams."""

    def __init__(self, name, role):
        self.name, self.role = name, role
        self.prompts, self.queued_tokens = deque(), 0
        # A heap, by the step at which each ends.
        self.running, self.waiting, self.used, self.step = [], deque(), 0, 0
        self.work = dict.fromkeys(("steps", "busy_s", "tokens", "sequence_steps"), 0)

    def load(self):
        return (
            self.queued_tokens if self.role == "prefill" else len(self.running) + len(self.waiting)
        )

    def prefill(self):
        """Yields the requests whose prompts it finishes in this tick."""
        budget = _PREFILL_RATE * _TICK_S
        while self.prompts and budget:
            tokens = min(budget, self.prompts[0].to_prefill)
            budget, self.queued_tokens = budget - tokens, self.queued_tokens - tokens
            self._count(1, tokens / _PREFILL_RATE, tokens, 1)
            self.prompts[0].to_prefill -= tokens
            if not self.prompts[0].to_prefill:
                yield self.prompts.popleft()

    def decode(self):
        """Yields the requests that end in this tick."""
        while self.waiting and len(self.running) < _MAX_SEQUENCES:
            if self.used + self.waiting[0].size > _CACHE_TOKENS:
                break
            request = self.waiting.popleft()
            self.used += request.size
            heapq.heappush(self.running, (self.step + request.to_decode, request))
        if batch := len(self.running):
            steps = _TICK_S / (_STEP_S + batch * _SEQUENCE_S)
            self.step += steps
            self._count(steps, _TICK_S, steps * batch, steps * batch)
        while self.running and self.running[0][0] <= self.step:
            self.used -= self.running[0][1].size
            yield heapq.heappop(self.running)[1]

    def give_up_streams(self):
        for end, request in self.running:
            request.to_decode = end - self.step + _MOVE_S / _STEP_S
        leaving = [request for _, request in self.running] + list(self.waiting)
        self.running, self.waiting, self.used = [], deque(), 0
        return leaving

    def document(self):
        return {
            "id": self.name,
            "incarnation": self.name,
            "role": self.role,
            "role_refusal": None,
            "work": dict(self.work),
            "queued_tokens": self.queued_tokens,
            "waiting_sequences": len(self.waiting),
            "total_blocks": _CACHE_TOKENS,
            "free_blocks": _CACHE_TOKENS - self.used,
            "max_sequences": _MAX_SEQUENCES,
        }

    def _count(self, *amounts):
        for name, amount in zip(self.work, amounts, strict=True):
            self.work[name] += amount


def share_within_goals(calls, speed, num_prefill, balancer=None):
    """Replays the calls `speed` times as fast. Also returns how many roles changed."""
    roles = ["prefill"] * num_prefill + ["decode"] * (_WORKERS - num_prefill)
    engines = {str(n): _Engine(str(n), role) for n, role in enumerate(roles)}
    arrivals = deque(_Request(call, call.at_s / speed) for call in calls)

    def least_loaded(role):
        return min((e for e in engines.values() if e.role == role), key=_Engine.load)

    good, changes, due, due_s = 0, 0, [], 0
    # Whatever still runs by then has missed a goal.
    end_s = arrivals[-1].at_s + _FIRST_TOKEN_S + _GAP_S * max(c.answer_tokens for c in calls)
    for tick in range(round(end_s / _TICK_S)):
        now_s = tick * _TICK_S
        while arrivals and arrivals[0].at_s <= now_s:
            engine = least_loaded("prefill")
            engine.queued_tokens += arrivals[0].prompt
            engine.prompts.append(arrivals.popleft())
        for engine in engines.values():
            if engine.prompts:
                for request in engine.prefill():
                    request.first_s = now_s
                    least_loaded("decode").waiting.append(request)
            elif engine.running or engine.waiting:
                for request in engine.decode():
                    # A tick more is allowed, since a short answer's end is rounded up to one.
                    is_smooth = now_s - request.first_s <= _GAP_S * request.answer + _TICK_S
                    good += is_smooth and request.first_s - request.at_s <= _FIRST_TOKEN_S
        if due and now_s >= due_s:
            for name, role in due:
                engines[name].role = role
            for request in [r for name, _ in due for r in engines[name].give_up_streams()]:
                least_loaded("decode").waiting.append(request)
            changes, due = changes + len(due), []
        if balancer and not due and tick % round(1 / _TICK_S) == 0:
            balancer.add(Reading(now_s, [engine.document() for engine in engines.values()]))
            due, due_s = balancer.changes(), now_s + _CHANGE_S
    return good / len(calls), changes


def _carried(calls, num_prefill, is_balanced=False):
    """The most requests a second that meet the goals, to within 2%, and the changes of role."""
    low, high, changes = 0.05, 8, 0
    while high / low > 1.02:
        speed = (low * high) ** 0.5
        balancer = Balancer(_WINDOW_S, _GAP_S) if is_balanced else None
        share, changed = share_within_goals(calls, speed, num_prefill, balancer)
        low, high, changes = (speed, high, changed) if share >= _SHARE else (low, speed, changes)
    return low * len(calls) / calls[-1].at_s, changes


def _changing_shape(calls):
    """In its second and fourth quarter, prompts are a quarter as long, and answers four times."""
    return [
        dataclasses.replace(
            c, prompt_tokens=c.prompt_tokens // 4 + 1, answer_tokens=c.answer_tokens * 4
        )
        if int(c.at_s / calls[-1].at_s * 4) % 2
        else c
        for c in calls
    ]


def run(folder, paths):
    loads = {name: traces.read_azure(path) for name, path in traces.of_kind(paths, ".csv").items()}
    if not loads:
        print("It needs an Azure trace: see --traces.")
        return Result()
    longest = max(loads, key=lambda name: len(loads[name]))
    changing = f"{longest}, changing shape"
    loads[changing] = _changing_shape(loads[longest])
    splits = range(1, _WORKERS)
    table = [["Requests a second", *(f"{n}:{_WORKERS - n}" for n in splits), "Balanced", "Changes"]]
    rows = []
    for name, calls in loads.items():
        fixed = [_carried(calls, num_prefill)[0] for num_prefill in splits]
        balanced, changes = _carried(calls, _WORKERS // 2, is_balanced=True)
        table.append([name, *fixed, balanced, changes])
        what, bound = f"Load carried by `balance --apply`, {name}", 1 if name == changing else 0.9
        rows.append(Row(what, balanced, "the best fixed ratio", max(fixed), "/s", at_least=bound))
    return Result(rows, {"balance": table})

"""How many requests meet the goals in virtual time: fixed roles against `balance --apply`."""

import dataclasses
import functools
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks import modelled, traces
from benchmarks.measure import Result, Row
from benchmarks.search import TIGHT_GAP, Case
from kvrelay.fleet.recent_load import DEFAULT_WINDOW_S
from kvrelay.replay.outcome import Outcome
from kvrelay.replay.sizing import MAX_LIVE_ARRIVALS, Sizing, Split
from kvrelay.replay.speeds import RoleSpeed, Speeds
from kvrelay.scheduling.step_time import StepTime

# About what the command takes for one decision on such a load, with its rest.
_INTERVAL_S = 10


def _follow(case, calls):
    """Starts from equal pools. Returns the share that met the goals, and the changes of role."""
    fleet = modelled.kvrelay(case.hardware, case.goals, case.num_engines, case.num_engines // 2)
    changes = []

    def decide(now_s):
        recent = [call for call in calls if now_s - DEFAULT_WINDOW_S <= call.at_s <= now_s]
        present = Split(len(fleet.pool(is_prefill=True)), len(fleet.pool(is_prefill=False)))
        if not recent or not any(engine.planner.timer.knows_prompts for engine in fleet.engines):
            return
        sizing = Sizing(recent, _learned(fleet), case.goals, present, MAX_LIVE_ARRIVALS)
        num_prefill = sizing.better_roles().prefill
        changes.append(abs(num_prefill - present.prefill))
        for number, engine in enumerate(fleet.engines):
            engine.is_prefill = number < num_prefill

    for at_s in range(_INTERVAL_S, int(calls[-1].at_s), _INTERVAL_S):
        fleet.clock.at(at_s, functools.partial(decide, at_s))
    return Outcome.of_replay(fleet.run(calls), case.goals).share_met, sum(changes)


def _learned(fleet):
    """The balancer knows only the models that the engines have fitted, as in a real fleet."""

    def mean_model(engines):
        timers = [engine.planner.timer for engine in engines]
        return StepTime(*np.mean([timer.model for timer in timers], axis=0).tolist())

    decoders = fleet.pool(is_prefill=False)
    prompting = mean_model(fleet.pool(is_prefill=True) or decoders)
    model = StepTime(*mean_model(decoders)[:3], *prompting[3:])
    hardware = dataclasses.replace(decoders[0].hardware, step_s=model.of)
    speed = RoleSpeed(model, hardware, is_timed=True, num_ranks=1)
    return Speeds(speed, speed, decoders[0].planner.given)


def _changing_shape(calls):
    """In its second half, prompts are a quarter as long, and answers twice as long."""
    return [
        call._replace(
            prompt_tokens=call.prompt_tokens // 4 + 1, answer_tokens=call.answer_tokens * 2
        )
        if number > len(calls) / 2
        else call
        for number, call in enumerate(calls)
    ]


def _compare(name, calls, least):
    case = Case(calls, TIGHT_GAP)
    best, per_s = case.best(case.kvrelay([5, 6, 4, 7, 3, 2, 1, 0]))
    fixed = case.outcome(best, per_s).share_met
    followed, changes = _follow(case, modelled.at_rate(calls, per_s))
    what = f"Met both goals with `balance --apply`, {name}"
    row = Row(what, 100 * followed, "the best fixed roles", 100 * fixed, "%", at_least=least)
    return row, [name, per_s, best.keywords["num_prefill"], changes]


def run(folder, paths):
    loads = traces.read(paths, ".csv")
    if not loads:
        print("It needs an Azure trace: see --traces.")
        return Result()
    longest = max(loads, key=lambda name: len(loads[name]))
    bounds = [*[0.9] * len(loads), 1]
    loads[f"{longest}, changing shape"] = _changing_shape(loads[longest])
    with ProcessPoolExecutor() as pool:
        rows, lines = zip(*pool.map(_compare, loads, loads.values(), bounds), strict=True)
    heading = ["Trace", "Requests a second", "Best fixed prefill workers", "Changes of role"]
    return Result(list(rows), {"balance": [heading, *lines]})

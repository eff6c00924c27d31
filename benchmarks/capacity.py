"""The highest load that meets both goals, for eight modelled engines in virtual time."""

import itertools
import random
from concurrent.futures import ProcessPoolExecutor

from benchmarks import traces
from benchmarks.measure import Result, Row
from benchmarks.search import BALANCED, TIGHT_GAP, Case

_GOALS = {"balanced": BALANCED, "tight gap": TIGHT_GAP}
# The least ratio to plain replicas, by the end of the trace's name.
_TARGETS = {
    ("code", "balanced"): 2.2,
    ("conv", "balanced"): 1.2,
    ("code", "tight gap"): 4,
    ("conv", "tight gap"): 1.45,
}
_NO_LOSS = 0.98
_PLAIN = "plain replicas"
# The loads of the README's plot, as shares of the most that any schedule could serve.
_PLOTTED_LOADS = 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9


def _compare(name, calls, goals_name):
    """The trace's rows of targets, its lines among the peers and of prices, and any curves."""
    case, what = Case(calls, _GOALS[goals_name]), f"{name}, {goals_name}"
    plain, theirs = case.best(case.plain())
    in_place, alone = case.best(case.kvrelay([0]))
    split, with_handoffs = case.best(case.kvrelay([5, 4, 6, 3, 7, 2, 1]))
    ours, most = (split, with_handoffs) if with_handoffs > alone else (in_place, alone)
    target = _TARGETS.get((name.rpartition("_")[2], goals_name), _NO_LOSS)
    rows = [Row(what, most, _PLAIN, theirs, "/s", at_least=target)]
    if goals_name == "balanced":
        rows += _unaided(name, case, plain, theirs)
    (shortest, by_length), (nixl, by_nixl) = map(
        case.best, (case.plain(shortest_first=True), case.nixl())
    )
    curves = {}
    if goals_name == "balanced" and not calls[0].blocks:
        stacks = {"kvrelay": ours, "Plain replicas": plain, "Plain, shortest first": shortest}
        curves[f"curves {name}"] = _curves(case, stacks | {"NixlConnector": nixl})
    capacities = [
        what,
        theirs,
        float(by_length),
        float(by_nixl),
        alone,
        with_handoffs,
        split.keywords["num_prefill"],
    ]
    outcomes = case.outcome(plain, most), case.outcome(ours, most)
    prices = [f"{100 * outcomes[0].share_met:.0f}% → {100 * outcomes[1].share_met:.0f}%"]
    prices += (f"{outcomes[0][n]:.1f} → {outcomes[1][n]:.1f}" for n in (1, 2))
    goals = f"{case.goals.ttft_s:.1f} s, {1000 * case.goals.itl_s:.0f} ms"
    return rows, capacities, [what, goals, *prices], curves


def _curves(case, stacks):
    """The percentage that meets both goals at each load, with each stack's best settings."""
    table = [["Requests a second", *stacks]]
    for per_s in (share * case.ceiling for share in _PLOTTED_LOADS):
        table.append([per_s, *(100 * case.outcome(s, per_s).share_met for s in stacks.values())])
    return table


def _unaided(name, case, plain, theirs):
    """With no goals given, and with no goals at all."""
    untold, most = case.best(case.kvrelay([0], is_told=False))
    worst = (case.outcome(stack, theirs).worst_ttft_s for stack in (untold, plain))
    saturated = case.throughput(untold), max(map(case.throughput, case.plain()[7:9]))
    return [
        Row(f"{name}, no goals given", most, _PLAIN, theirs, "/s", at_least=1),
        Row(f"{name}, no goals given: worst wait", next(worst), _PLAIN, next(worst), "s", 2),
        Row(f"{name}, saturated", saturated[0], _PLAIN, saturated[1], "/s", at_least=_NO_LOSS),
    ]


def _without_bursts(name, calls):
    draw = random.Random(0)
    times_s = itertools.accumulate(draw.expovariate(1) for _ in calls)
    calls = [c._replace(at_s=at_s) for c, at_s in zip(calls, times_s, strict=True)]
    case = Case(calls, BALANCED)
    ours, theirs = (case.best(stacks)[1] for stacks in (case.kvrelay([0]), case.plain()))
    return Row(f"{name}, Poisson arrivals", ours, _PLAIN, theirs, "/s", at_least=_NO_LOSS)


def run(folder, paths):
    loaded = traces.read(paths, ".csv", ".jsonl")
    if not loaded:
        print("It needs a trace: see --traces.")
        return Result()
    with ProcessPoolExecutor() as pool:
        azure = {name: calls for name, calls in loaded.items() if not calls[0].blocks}
        cases = [(n, g) for n in loaded for g in _GOALS if n in azure or g == "balanced"]
        # Those with prefix caches take longest, so they begin first.
        begun = {
            (name, goals): pool.submit(_compare, name, loaded[name], goals)
            for name, goals in sorted(cases, key=lambda case: case[0] in azure)
        }
        compared = [begun[case] for case in cases]
        even = list(pool.map(_without_bursts, azure, azure.values()))
        rows, capacities, prices, curves = zip(*(one.result() for one in compared), strict=True)
    peers = ["Plain", "Plain, shortest first", "NixlConnector"]
    ours = ["kvrelay, in place", "kvrelay, with handoffs", "Its prefill workers"]
    tables = {
        "capacity-peers": [["Requests a second", *peers, *ours], *capacities],
        "capacity-price": [
            ["Plain → kvrelay", "Goals", "Met both", "p99 first token, s", "Worst, s"],
            *prices,
        ],
    }
    for some in curves:
        tables |= some
    return Result([*itertools.chain(*rows), *even], tables)

"""What is amiss in a fleet, model by model, in sentences, read from /fleet's document. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from kvrelay.fleet.protocol import PROTOCOL_VERSION, why_foreign

Document = dict[str, Any]

HEALTHY = "healthy"
DEGRADED = "degraded"
DOWN = "down"
_MAX_NAMES = 4
# The shares are those of the alerts. The counts keep one request from degrading a quiet model.
_UNSERVED_SHARE = 0.01
_MIN_UNSERVED = 5
_GOALS_SHARE = 0.9
_MIN_JUDGED = 20


def model_health(
    fleet: Document, expected: Iterable[str] = (), last_minute: Mapping[str, Document] | None = None
) -> list[Document]:
    """Each model's health and problems, worst first.

    Those `expected` are listed even with no worker. `last_minute` has a gateway's counts by model.
    """
    names = {*expected, *(w["models"][0] for w in fleet["workers"] if w["models"])}
    models = [_model(name, fleet, (last_minute or {}).get(name)) for name in names]
    return sorted(models, key=lambda m: ([DOWN, DEGRADED, HEALTHY].index(m["health"]), m["name"]))


def _model(name: str, fleet: Document, last_minute: Document | None) -> Document:
    def of_model(listing: str) -> list[Document]:
        return [w for w in fleet.get(listing, ()) if w["models"][:1] == [name]]

    workers = of_model("workers")
    lost = [w for w in of_model("lost_workers") if not w["replaced"]]
    prefills, decodes = _ready_by_role(workers)
    ids = {worker["id"] for worker in workers}
    problems = [
        *_missing_roles(prefills, decodes, of_model("starting_workers")),
        *_losses(lost),
        *(_traffic_problems(last_minute) if last_minute else ()),
        *_worker_problems(workers),
        *(_why_unpaired(pair) for pair in fleet["unpaired"] if ids.intersection(pair["decode"])),
        *_unequal_limits(workers),
    ]
    if not decodes:
        health = DOWN
    elif problems:
        health = DEGRADED
    else:
        health = HEALTHY
    versions = _versions(workers)
    return {
        "name": name,
        "health": health,
        "problems": problems,
        "notes": list(_rollout_notes(workers, versions)),
        "prefill_workers": len(prefills),
        "decode_workers": len(decodes),
        "lost_workers": len(lost),
        "versions": versions,
        "last_minute": last_minute,
    }


def _ready_by_role(workers: list[Document]) -> tuple[list[Document], list[Document]]:
    ready = [w for w in workers if _is_ready(w)]
    prefills = [w for w in ready if w["role"] in ("prefill", "both")]
    decodes = [w for w in ready if w["role"] in ("decode", "both")]
    return prefills, decodes


def _is_ready(worker: Document) -> bool:
    answers = worker.get("answers") is not False  # Only a gateway knows that.
    return answers and (worker["state"], worker["protocol_version"]) == ("ready", PROTOCOL_VERSION)


def _missing_roles(
    prefills: list[Document], decodes: list[Document], starting: list[Document]
) -> Iterator[str]:
    def cure(role: str) -> str:
        if ids := [w["id"] for w in starting if w["role"] == role]:
            return f"wait for {names_of(ids)} to start"
        return f"start one with `--role {role}`"

    if not decodes:
        yield f"No decode worker is ready; {cure('decode')}."
    elif not prefills and (needy := [w["id"] for w in decodes if w["needs_prefill_worker"]]):
        needed = f"one is needed by {names_of(needy)}"
        yield f"No prefill worker is ready, and {needed}; {cure('prefill')}."


def _losses(lost: list[Document]) -> Iterator[str]:
    if lost:
        roles = Counter(worker["role"] for worker in lost)
        counts = " and ".join(_counted(roles[role], f"{role} worker") for role in sorted(roles))
        yield f"It has lost {counts}, not replaced yet: {names_of([w['id'] for w in lost])}."


def _traffic_problems(minute: Document) -> Iterator[str]:
    refused = minute["refused"]
    failed = minute["failed"]
    if refused + failed >= max(_MIN_UNSERVED, _UNSERVED_SHARE * minute["requests"]):
        fates = {"refused for lack of room (429)": refused, "failed (5xx)": failed}
        said = ", ".join(f"{count} {fate}" for fate, count in fates.items() if count)
        yield f"Of {minute['requests']} requests in the last minute: {said}."
    judged = minute["judged"]
    if judged >= _MIN_JUDGED and minute["met_both"] < _GOALS_SHARE * judged:
        yield (
            f"Only {minute['met_both']} of {judged} requests in the last minute met both latency"
            f" goals: {judged - minute['met_ttft']} missed the first token's, and"
            f" {judged - minute['met_itl']} the gaps'. Run `kvrelay balance`."
        )


def _worker_problems(workers: list[Document]) -> Iterator[str]:
    if silent := [w["id"] for w in workers if w.get("answers") is False]:
        yield f"The gateway gets no answer from {names_of(silent)}."
    for error, ids in _ids_by(lambda w: w.get("adapter_error"), workers).items():
        yield f"A change of adapters has not reached {names_of(ids)}: {error.rstrip('.')}."
    avoiders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for worker in workers:
        if why := why_foreign(worker["id"], worker["protocol_version"]):
            yield f"{why}."
        for peer_and_reason in worker["avoided_peers"].items():
            avoiders[peer_and_reason].append(worker["id"])
        if worker["is_starved"]:
            yield f"{worker['id']} runs no request, as they all wait for blocks that handoffs hold."
        if count := worker["quarantined_blocks"]:
            name = worker["id"]
            yield f"{name} keeps {count} blocks in quarantine, as a failed pull may write to them."
    for (peer, reason), ids in avoiders.items():
        yield f"Handoffs from {peer} to {names_of(ids)} keep failing: {reason}."


def _why_unpaired(pair: Document) -> str:
    return (
        f"{names_of(pair['prefill'])} cannot pair with {names_of(pair['decode'])}: they differ in"
        f" {pair['field']}, which is {pair['prefill_value']} on prefill and"
        f" {pair['decode_value']} on decode. Give both the same model, vLLM and flags."
    )


def _unequal_limits(workers: list[Document]) -> Iterator[str]:
    ids = _ids_by(lambda w: w["max_model_len"], workers)
    if len(ids) > 1:
        values = "; ".join(f"{limit} on {names_of(ids[limit])}" for limit in sorted(ids))
        yield f"Its workers differ in --max-model-len: {values}. Give them all the same."


def _versions(workers: list[Document]) -> list[Document]:
    """Each version of the model that a worker has, and how many such workers are ready."""
    versions = []
    for version in sorted({w["model_version"] for w in workers} - {None}):
        prefills, decodes = _ready_by_role([w for w in workers if w["model_version"] == version])
        versions.append(
            {"version": version, "prefill_workers": len(prefills), "decode_workers": len(decodes)}
        )
    return versions


def _rollout_notes(workers: list[Document], versions: list[Document]) -> Iterator[str]:
    """What an operator should know, though nothing is amiss."""
    if len(versions) > 1:
        shares = "; ".join(
            f"{v['version']} on {v['prefill_workers']} prefill and {v['decode_workers']} decode"
            for v in versions
        )
        yield f"It has {len(versions)} versions, on these ready workers: {shares}."
    if stranded := {w["id"]: w["stranded_requests"] for w in workers if w["stranded_requests"]}:
        yield (
            f"The drain of {names_of(list(stranded))} waits for"
            f" {_counted(sum(stranded.values()), 'request')} to finish, which no other worker"
            " could go on with."
        )


def _ids_by(value_of: Callable[[Document], Any], workers: list[Document]) -> dict[Any, list[str]]:
    """Groups the ids of the workers that have a value."""
    ids = defaultdict(list)
    for worker in workers:
        if value := value_of(worker):
            ids[value].append(worker["id"])
    return ids


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def names_of(ids: Sequence[str]) -> str:
    """The first few ids, for a sentence."""
    more = len(ids) - _MAX_NAMES
    return ", ".join(ids[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")

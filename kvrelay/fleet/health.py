"""What is amiss in a fleet, model by model, in sentences, read from /fleet's document. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kvrelay.fleet.protocol import PROTOCOL_VERSION, why_foreign

Document = dict[str, Any]

HEALTHY = "healthy"
DEGRADED = "degraded"
DOWN = "down"
_MAX_NAMES = 4


def model_health(fleet: Document, expected: Iterable[str] = ()) -> list[Document]:
    """Each model's health and problems, worst first.

    Those `expected` are listed even with no worker.
    """
    by_model: dict[str, list[Document]] = {name: [] for name in expected}
    for worker in fleet["workers"]:
        if worker["models"]:
            by_model.setdefault(worker["models"][0], []).append(worker)
    models = [_model(name, workers, fleet["unpaired"]) for name, workers in by_model.items()]
    return sorted(models, key=lambda m: ([DOWN, DEGRADED, HEALTHY].index(m["health"]), m["name"]))


def _model(name: str, workers: list[Document], unpaired: list[Document]) -> Document:
    ready = [w for w in workers if _is_ready(w)]
    prefills = [w for w in ready if w["role"] in ("prefill", "both")]
    decodes = [w for w in ready if w["role"] in ("decode", "both")]
    problems = []
    if not decodes:
        problems.append("No decode worker is ready; start one with `--role decode`.")
    elif not prefills and (needy := [w["id"] for w in decodes if w["needs_prefill_worker"]]):
        problems.append(
            f"No prefill worker is ready, and one is needed by {_names(needy)};"
            " start one with `--role prefill`."
        )
    problems += _worker_problems(workers)
    ids = {worker["id"] for worker in workers}
    problems += [_why_unpaired(pair) for pair in unpaired if ids.intersection(pair["decode"])]
    problems += _unequal_limits(workers)
    if not decodes:
        health = DOWN
    elif problems:
        health = DEGRADED
    else:
        health = HEALTHY
    return {
        "name": name,
        "health": health,
        "problems": problems,
        "prefill_workers": len(prefills),
        "decode_workers": len(decodes),
    }


def _is_ready(worker: Document) -> bool:
    answers = worker.get("answers") is not False  # Only a gateway knows that.
    return answers and (worker["state"], worker["protocol_version"]) == ("ready", PROTOCOL_VERSION)


def _worker_problems(workers: list[Document]) -> Iterator[str]:
    if silent := [w["id"] for w in workers if w.get("answers") is False]:
        yield f"The gateway gets no answer from {_names(silent)}."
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
        yield f"Handoffs from {peer} to {_names(ids)} keep failing: {reason}."


def _why_unpaired(pair: Document) -> str:
    return (
        f"{_names(pair['prefill'])} cannot pair with {_names(pair['decode'])}: they differ in"
        f" {pair['field']}, which is {pair['prefill_value']} on prefill and"
        f" {pair['decode_value']} on decode. Give both the same model, vLLM and flags."
    )


def _unequal_limits(workers: list[Document]) -> Iterator[str]:
    ids: dict[int, list[str]] = defaultdict(list)
    for worker in workers:
        if limit := worker["max_model_len"]:
            ids[limit].append(worker["id"])
    if len(ids) > 1:
        values = "; ".join(f"{limit} on {_names(ids[limit])}" for limit in sorted(ids))
        yield f"Its workers differ in --max-model-len: {values}. Give them all the same."


def _names(ids: Sequence[str]) -> str:
    more = len(ids) - _MAX_NAMES
    return ", ".join(ids[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")

"""What is amiss in a fleet, model by model, in sentences. No I/O.

It reads the /fleet document, of which an older gateway's lacks some fields.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Document = dict[str, Any]

HEALTHY, DEGRADED, DOWN = "healthy", "degraded", "down"
_MOST_NAMES = 4


def model_health(fleet: Document, expected: Iterable[str] = ()) -> list[Document]:
    """The document's `models`, worst first. Those `expected` are listed even with no worker."""
    by_model: dict[str, list[Document]] = {name: [] for name in expected}
    for worker in fleet["workers"]:
        if worker["models"]:
            by_model.setdefault(worker["models"][0], []).append(worker)
    models = [_model(name, workers, fleet["unpaired"]) for name, workers in by_model.items()]
    return sorted(models, key=lambda m: ([DOWN, DEGRADED, HEALTHY].index(m["health"]), m["name"]))


def _model(name: str, workers: list[Document], unpaired: list[Document]) -> Document:
    ready = [w for w in workers if w["state"] == "ready" and w.get("answers") is not False]
    prefills, decodes = (
        [w for w in ready if w["role"] in (role, "both")] for role in ("prefill", "decode")
    )
    problems = []
    if not decodes:
        problems.append("No decode worker is ready; start one with `--role decode`.")
    elif not prefills:
        problems.append(
            "No prefill worker is ready, so decode computes every prompt;"
            " start one with `--role prefill`."
        )
    problems += _worker_problems(workers)
    ids = {worker["id"] for worker in workers}
    problems += [_why_apart(pair) for pair in unpaired if ids.intersection(pair["decode"])]
    problems += _unequal_limits(workers)
    return {
        "name": name,
        "health": DOWN if not decodes else DEGRADED if problems else HEALTHY,
        "problems": problems,
        "prefill_workers": len(prefills),
        "decode_workers": len(decodes),
    }


def _worker_problems(workers: list[Document]) -> Iterator[str]:
    if silent := [w["id"] for w in workers if w.get("answers") is False]:
        yield f"The gateway gets no answer from {_names(silent)}."
    avoiders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for worker in workers:
        for peer_and_reason in worker.get("avoided_peers", {}).items():
            avoiders[peer_and_reason].append(worker["id"])
        if count := worker.get("quarantined_blocks"):
            name = worker["id"]
            yield f"{name} keeps {count} blocks in quarantine, as a failed pull may write to them."
    for (peer, reason), ids in avoiders.items():
        yield f"Handoffs from {peer} to {_names(ids)} keep failing: {reason}."


def _why_apart(pair: Document) -> str:
    values = ""
    if "prefill_value" in pair:
        values = (
            f", which is {pair['prefill_value']} on prefill and {pair['decode_value']} on decode"
        )
    return (
        f"{_names(pair['prefill'])} cannot pair with {_names(pair['decode'])}: they differ in"
        f" {pair['field']}{values}. Give both the same model, vLLM and flags."
    )


def _unequal_limits(workers: list[Document]) -> Iterator[str]:
    ids: dict[int, list[str]] = defaultdict(list)
    for worker in workers:
        if limit := worker.get("max_model_len"):
            ids[limit].append(worker["id"])
    if len(ids) > 1:
        values = "; ".join(f"{limit} on {_names(ids[limit])}" for limit in sorted(ids))
        yield f"Its workers differ in --max-model-len: {values}. Give them all the same."


def _names(ids: Sequence[str]) -> str:
    more = len(ids) - _MOST_NAMES
    return ", ".join(ids[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")

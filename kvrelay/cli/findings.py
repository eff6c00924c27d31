"""What is amiss in a fleet's document, in sentences. An older gateway's lacks some fields."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any


def findings(fleet: dict[str, Any]) -> Iterator[str]:
    for apart in fleet["unpaired"]:
        prefill, decode = (", ".join(apart[role]) for role in ("prefill", "decode"))
        yield f"{prefill} cannot pair with {decode}: they differ in {apart['field']}."
    for unequal in unequal_limits(fleet):
        yield f"The {unequal}."
    for worker in fleet["workers"]:
        name = worker["id"]
        for peer, reason in worker.get("avoided_peers", {}).items():
            yield f"{name} avoids {peer} for now, as their handoffs keep failing: {reason}."
        if count := worker.get("quarantined_blocks"):
            yield f"{name} keeps {count} blocks in quarantine, as a failed pull may write to them."


def unequal_limits(fleet: dict[str, Any]) -> Iterator[str]:
    """One phrase for each model whose workers have different length limits."""
    models: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for worker in fleet["workers"]:
        if worker["models"] and (limit := worker.get("max_model_len")):
            models[worker["models"][0]][limit].append(worker["id"])
    for model, ids in models.items():
        if len(ids) > 1:
            values = "; ".join(f"{limit} on {', '.join(ids[limit])}" for limit in sorted(ids))
            yield f"workers of `{model}` differ in --max-model-len: {values}"

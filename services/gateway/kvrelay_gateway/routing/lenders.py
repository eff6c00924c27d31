"""Names the workers that may have more of a prompt cached than those that will serve it."""

import itertools
from collections.abc import Iterable

from kvrelay.fleet.pairing import mismatch, shares_adapter
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_gateway.routing.worker_view import WorkerView

# A worker, and the most that it may have, as a share of the prompt.
Lender = tuple[WorkerView, float]

_MAX_LENDERS = 2


def lenders_for(
    prefix: Prefix,
    model: str | None,
    decode: WorkerView,
    computer: WorkerView,
    workers: Iterable[WorkerView],
) -> list[Lender]:
    """Best first. `computer` will prefill the prompt. `decode` offers its own copy itself."""
    if not (prefix.hashes and computer.worker.lends):
        return []
    decodes = decode.reach(prefix)
    computed = computer.cached_tokens(prefix)
    first = prefix.hashes[0]
    found = []
    for view in workers:
        if first in view.prefixes and view.worker.lends and view not in (decode, computer):
            num_tokens, has_answered = reach = view.reach(prefix)
            is_better = reach > decodes and (has_answered or num_tokens > computed)
            if is_better and view.answers is not False:
                found.append((reach, view))
    found.sort(key=lambda pair: pair[0], reverse=True)
    usable = (
        (view, 1.0 if has_answered else num_tokens / prefix.num_tokens)
        for (num_tokens, has_answered), view in found
        if not mismatch(view.worker, computer.worker)
        and shares_adapter(view.worker, computer.worker, model)
    )
    return list(itertools.islice(usable, _MAX_LENDERS))

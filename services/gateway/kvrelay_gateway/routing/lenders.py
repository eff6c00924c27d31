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
    prefiller: WorkerView,
    workers: Iterable[WorkerView],
) -> list[Lender]:
    """The workers from which `prefiller` might borrow the prompt's KV, best first.

    `prefiller` is the worker that will compute the prompt. `decode` is never listed, since it
    offers its own copy itself.
    """
    if not (prefix.hashes and prefiller.lends):
        return []
    decode_reach = decode.reach(prefix)
    prefiller_tokens = prefiller.cached_tokens(prefix)
    first = prefix.hashes[0]
    found = []
    for view in workers:
        if first in view.prefixes and view.lends and view not in (decode, prefiller):
            reach = view.reach(prefix)
            num_tokens, has_answered = reach
            is_better = reach > decode_reach and (has_answered or num_tokens > prefiller_tokens)
            if is_better and view.answers is not False:
                found.append((reach, view))
    found.sort(key=lambda pair: pair[0], reverse=True)
    usable = (
        (view, 1.0 if has_answered else num_tokens / prefix.num_tokens)
        for (num_tokens, has_answered), view in found
        if not mismatch(view.worker, prefiller.worker)
        and shares_adapter(view.worker, prefiller.worker, model)
    )
    return list(itertools.islice(usable, _MAX_LENDERS))

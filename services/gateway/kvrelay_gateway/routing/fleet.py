"""Chooses the workers that serve a request: it filters them, and takes the best ranked."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from kvrelay.fleet.pairing import mismatch, shares_adapter
from kvrelay.fleet.reasons import Fallback
from kvrelay.v1.fleet_pb2 import ROLE_PREFILL, Worker
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing import ranking
from kvrelay_gateway.routing.conversations import Conversations
from kvrelay_gateway.routing.fit import shortfall
from kvrelay_gateway.routing.lenders import Lender, lenders_for
from kvrelay_gateway.routing.prefix import NO_PREFIX, Prefix
from kvrelay_gateway.routing.roster import Roster
from kvrelay_gateway.routing.shortlist import NUM_OTHERS, NUM_OTHERS_TO_PULL, Candidates
from kvrelay_gateway.routing.worker_view import WorkerView

_MAX_PREFILL_PEERS = 3
# Up to this size, every worker is scored for every request, so no index of holders is kept.
_SMALL_FLEET = 16
# Over all workers: about 100 MB, and 64 million tokens.
_MAX_REMEMBERED_CHUNKS = 1 << 20


class Placement(msgspec.Struct, frozen=True):
    """The decode worker for a request, and the prefill workers that it may ask, best first."""

    decode: WorkerView
    prefills: list[WorkerView]
    no_prefill_reason: Fallback | None
    prefix: Prefix = NO_PREFIX
    lenders: Sequence[Lender] = ()
    # The decode worker should compute the prompt itself, unless it must hand it off.
    is_prefill_slower: bool = False


class Fleet(Roster):
    """The roster, and the choice among its workers."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(clock)
        self.conversations = Conversations()
        self._picks = itertools.count(1)

    def choose(
        self,
        model: str | None,
        prefix: Prefix = NO_PREFIX,
        tried: Collection[WorkerView] = (),
        like: Worker | None = None,
    ) -> Placement:
        """Picks a decode worker that is not in `tried`, and prefill workers. Raises ApiError.

        `model` is "" if the request names none, and None if it is too malformed to tell.
        In a migration, the new worker must have the same weights as `like`, the lost one. Else it
        has the version that the conversation has had so far, if one of those is left to try.
        """

        def is_long_enough(view: WorkerView) -> bool:
            """Whether its length limit is at least the lost worker's, or it might end early."""
            return not like or view.length_limit >= like.max_model_len

        def will_do(view: WorkerView) -> bool:
            return view.answers is not False and is_long_enough(view)

        def rank(computes: bool, views: list[WorkerView]) -> list[WorkerView]:
            views = [w for w in views if w not in tried]
            if like:
                views = [w for w in views if _computes_alike(w.worker, like, model)]
                views = list(filter(will_do, views)) or views
            return ranking.for_decode(prefix, views, computes)

        holders = self._holders_of(prefix)
        candidates = self.serving(model)
        if not like and len(candidates.by_version) > 1:
            version = self.conversations.version_of(prefix, candidates.by_version)
            same = candidates.by_version.get(version or "")
            if same and any(will_do(w) and w not in tried for w in same.all):
                candidates = same

        def best_first(computes: bool) -> list[WorkerView]:
            count = NUM_OTHERS if computes else NUM_OTHERS_TO_PULL
            return candidates.best_first(holders, functools.partial(rank, computes), will_do, count)

        has_prefillers = bool(self._prefillers())
        ranked = best_first(computes=not has_prefillers)
        if not ranked:
            of_model = f" for `{model}`" if model in self.first_names else ""
            alike = " with the same weights" if like and candidates.all else ""
            message = f"No decode worker{of_model}{alike} is ready."
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message)
        placement = self._pair(ranked[0], model, prefix, holders)
        if not has_prefillers or (
            placement.prefills and ranking.has_short_queue(placement.prefills[0])
        ):
            return placement
        in_place = best_first(computes=True)[0]
        if not placement.prefills:
            return self._pair(in_place, model, prefix, holders)
        if not ranking.is_sooner_in_place(prefix, in_place, placement.prefills[0]):
            return placement
        lenders = lenders_for(prefix, model, in_place, in_place, holders)
        placement = self._pair(in_place, model, prefix, holders)
        return replace(placement, lenders=lenders, is_prefill_slower=True)

    def pair(self, decode: WorkerView, model: str | None, prefix: Prefix) -> Placement:
        """Picks the prefill workers for a request that goes to this decode worker."""
        return self._pair(decode, model, prefix, self._holders_of(prefix))

    def successor(
        self,
        leaving: WorkerView,
        old: Worker,
        model: str | None,
        prefix: Prefix,
        skipped: Collection[WorkerView],
    ) -> Placement | None:
        """Picks a decode worker that can take a running request over with its KV, if any can.

        `old` is the leaving worker as it was when it got the request.
        """

        def rank(views: list[WorkerView]) -> list[WorkerView]:
            able = [
                w
                for w in views
                if w.worker.moves_requests and w.answers is not False
                if w is not leaving and w not in skipped
                if _computes_alike(w.worker, old, model) and not mismatch(old, w.worker)
                if w.length_limit >= old.max_model_len
            ]
            return ranking.for_decode(prefix, able, computes=False)

        candidates = self.serving(model or None)
        ranked = candidates.best_first(self._holders_of(prefix), rank, lambda _: True)
        if not ranked:
            return None
        placement = self.pair(ranked[0], model, prefix)
        return replace(placement, lenders=[(leaving, 1.0)] if old.lends else [])

    def can_go_on(self, old: Worker, model: str | None) -> bool:
        """Whether a ready worker could go on with a request of `old`, if only by computing it."""
        with contextlib.suppress(ApiError):
            views = self.serving(model).all
            return any(
                w.answers is not False and _computes_alike(w.worker, old, model) for w in views
            )
        return False

    def remember(self, hashes: Sequence[int], decode: WorkerView, prefill_id: str = "") -> None:
        """Notes that these workers have a prompt's KV now, whichever gateway sent it."""
        prefill = self._known.get(prefill_id)
        views = [decode, prefill] if prefill else [decode]
        for view in views:
            view.remember(hashes, view is decode, _MAX_REMEMBERED_CHUNKS // (len(self._known) or 1))
        if len(self._known) > _SMALL_FLEET:
            self._holders.note(hashes, [view.id for view in views])

    def _holders_of(self, prefix: Prefix) -> Collection[WorkerView]:
        """The workers that may have the prompt's start."""
        if len(self._known) <= _SMALL_FLEET:
            return self.views()
        return list(filter(None, map(self._known.get, self._holders.of(prefix.hashes))))

    def _pair(
        self, decode: WorkerView, model: str | None, prefix: Prefix, holders: Collection[WorkerView]
    ) -> Placement:
        ranked = self._prefills_for(decode, model, prefix, holders)
        # `decode` may be a prefill worker by now, if it was chosen for a response that it stores.
        prefills = _siblings_last([w for w in ranked if w is not decode])[:_MAX_PREFILL_PEERS]
        for view in decode, *prefills[:1]:
            view.picked_at = next(self._picks)
        reason = None if prefills else self._why_no_prefill(decode)
        prefiller = prefills[0] if prefills else decode
        lenders = lenders_for(prefix, model, decode, prefiller, holders)
        return Placement(decode, prefills, reason, prefix, lenders)

    def _prefills_for(
        self, decode: WorkerView, model: str | None, prefix: Prefix, holders: Iterable[WorkerView]
    ) -> list[WorkerView]:
        """Ranks the prefill workers that pair with `decode`, best first.

        Last come those whose length limit may be too short, and then those that `decode` avoids.
        """

        def flaws(view: WorkerView) -> tuple[bool, float]:
            return view.id in decode.avoided_peers, shortfall(view, decode, prefix)

        def rank(views: list[WorkerView]) -> list[WorkerView]:
            return sorted(ranking.for_prefill(prefix, views), key=flaws)

        return self._partners(decode, model).best_first(holders, rank, lambda w: not any(flaws(w)))

    def _partners(self, decode: WorkerView, model: str | None) -> Candidates:
        """The ready prefill workers whose KV the decode worker can use."""
        adapter = model if model in decode.adapters else None
        key = decode.kind, adapter
        if key not in self._candidates:
            self._candidates[key] = Candidates(
                w
                for w in self._prefillers()
                if not mismatch(w.worker, decode.worker)
                if shares_adapter(w.worker, decode.worker, adapter)
            )
        return self._candidates[key]

    def _prefillers(self) -> list[WorkerView]:
        if ROLE_PREFILL not in self._candidates:
            ready = (w for w in self.views() if w.ready and w.role == ROLE_PREFILL)
            self._candidates[ROLE_PREFILL] = Candidates(ready)
        return self._candidates[ROLE_PREFILL].all

    def _why_no_prefill(self, decode: WorkerView) -> Fallback:
        if any(w.models & decode.models for w in self._prefillers() if w is not decode):
            return Fallback.NO_COMPATIBLE_PREFILL_WORKER
        return Fallback.NO_PREFILL_WORKER


def _siblings_last(views: Iterable[WorkerView]) -> list[WorkerView]:
    """Puts the best of each failure domain first, so that a lost process leaves one to try."""
    firsts: dict[object, WorkerView] = {}
    siblings = []
    for view in views:
        domain = view.failure_domain or view
        if firsts.setdefault(domain, view) is not view:
            siblings.append(view)
    return [*firsts.values(), *siblings]


def _computes_alike(worker: Worker, other: Worker, model: str | None) -> bool:
    """Whether both workers have the same weights and configuration for this model or adapter."""
    return worker.identity == other.identity and shares_adapter(worker, other, model)

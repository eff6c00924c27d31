"""Which workers serve a request. Reads a view of the fleet, and does no I/O."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from http import HTTPStatus

from kvrelay.pairing import mismatch, shares_adapter
from kvrelay.reasons import Fallback
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, WORKER_STATE_READY, Member
from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.errors import ApiError

_MAX_PREFILL_PEERS = 3


class WorkerView:
    """One incarnation of a worker, and the load that this gateway knows it to have."""

    def __init__(self, member: Member) -> None:
        self.worker = member.worker
        self.models = frozenset(member.worker.models)
        # Requests from this gateway, which it knows of at once.
        self.in_flight = 0
        self.picked_at = 0
        self.update(member)

    def update(self, member: Member) -> None:
        self.member = member
        self.ready = member.status.state == WORKER_STATE_READY and bool(self.worker.endpoint)
        self._from_others = max(0, member.status.running_requests - self.in_flight)

    def rank(self) -> tuple[int, int]:
        """Least loaded first; among equals, the one that has waited longest."""
        return self.in_flight + self._from_others, self.picked_at


@dataclass(frozen=True)
class Choice:
    decode: WorkerView
    # Best first.
    prefills: list[WorkerView]
    no_prefill_reason: Fallback | None


class Fleet:
    def __init__(self) -> None:
        self.workers: dict[str, WorkerView] = {}
        # So that a model whose workers have all gone gets a 503, which clients retry, not a 404.
        self._models_seen: set[str] = set()
        self._partners: dict[WorkerView, list[WorkerView]] = {}
        self._picks = itertools.count(1)

    def apply(self, change: WatchWorkersResponse) -> list[WorkerView]:
        """Returns the incarnations that are gone."""
        before = set(self.workers.values())
        listed = {member.worker.id for member in change.members}
        for worker_id in self.workers.keys() - listed if change.snapshot else change.removed_ids:
            self.workers.pop(worker_id, None)
        for member in change.members:
            view = self.workers.get(member.worker.id)
            if view and view.worker.incarnation == member.worker.incarnation:
                view.update(member)
            else:
                self.workers[member.worker.id] = WorkerView(member)
                self._models_seen.update(member.worker.models)
        after = set(self.workers.values())
        if after != before:
            self._partners.clear()
        return list(before - after)

    def decoders(self) -> list[WorkerView]:
        return [w for w in self.workers.values() if w.ready and w.worker.role == ROLE_DECODE]

    def choose(self, model: str | None, tried: Collection[WorkerView] = ()) -> Choice:
        """`model` is "" if the request names none, and None if it is too malformed to tell."""
        candidates = [w for w in self._serving(model) if w not in tried]
        if not candidates:
            of_model = f" for `{model}`" if model in self._models_seen else ""
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, f"No decode worker{of_model} is ready.")
        decode = min(candidates, key=WorkerView.rank)
        ready = (
            w
            for w in self._partners_of(decode)
            if w.ready and shares_adapter(w.worker, decode.worker, model)
        )
        prefills = sorted(ready, key=WorkerView.rank)[:_MAX_PREFILL_PEERS]
        for view in decode, *prefills[:1]:
            view.picked_at = next(self._picks)
        return Choice(decode, prefills, None if prefills else self._why_no_prefill(decode))

    def _serving(self, model: str | None) -> Iterable[WorkerView]:
        decoders = self.decoders()
        if model in self._models_seen:
            return (w for w in decoders if model in w.models)
        if model == "" and len({tuple(w.worker.models[:1]) for w in decoders}) > 1:
            message = "This fleet serves several models, so the request must name one."
            raise ApiError(HTTPStatus.BAD_REQUEST, message, "model")
        # Any worker serves the only model, and any gives vLLM's own error for a bad request.
        return decoders

    def _prefillers(self) -> list[WorkerView]:
        return [w for w in self.workers.values() if w.worker.role == ROLE_PREFILL]

    def _partners_of(self, decode: WorkerView) -> list[WorkerView]:
        if decode not in self._partners:
            partners = [w for w in self._prefillers() if not mismatch(w.worker, decode.worker)]
            self._partners[decode] = partners
        return self._partners[decode]

    def _why_no_prefill(self, decode: WorkerView) -> Fallback:
        if any(w.ready and w.models & decode.models for w in self._prefillers()):
            return Fallback.NO_COMPATIBLE_PREFILL_WORKER
        return Fallback.NO_PREFILL_WORKER

"""Which workers there are, and which of them serve each model. No I/O."""

import copy
import time
from collections.abc import Callable, Collection, Hashable, Iterable
from http import HTTPStatus

from kvrelay.telemetry.metrics import model_of
from kvrelay.v1.fleet_pb2 import (
    ROLE_DECODE,
    WORKER_STATE_STARTING,
    HttpSettings,
    Member,
)
from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing.adapters import LatestChanges
from kvrelay_gateway.routing.departures import Departures
from kvrelay_gateway.routing.shortlist import Candidates, Holders
from kvrelay_gateway.routing.target import Target
from kvrelay_gateway.routing.worker_view import WorkerView

# Time for the workers to join again after the registry has lost their records.
_UNLISTED_GRACE_S = 5.0


class Roster:
    """This gateway's snapshot of the workers, which `apply` keeps in step with the registry."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # The workers that the registry lists.
        self.workers: dict[str, WorkerView] = {}
        # Also those that it has dropped, as a last resort: its store may only have been wiped.
        self._known: dict[str, WorkerView] = {}
        # The notices of workers that are still loading.
        self.starting: dict[str, Member] = {}
        self.departures = Departures(clock)
        self.adapters = LatestChanges()
        # vLLM's CORS and root path settings, from the latest decode worker to report any.
        self.http_settings = HttpSettings()
        # Whether any worker has vLLM's priority policy.
        self.heeds_priority = False
        # The first name of each model, by all its names. It outlasts the workers, so that a model
        # that has lost them all gets a 503, which clients retry, and not a 404.
        self.first_names: dict[str, str] = {}
        # The workers that can serve each kind of request, cached until the fleet changes.
        self._candidates: dict[Hashable, Candidates] = {}
        self._holders = Holders()

    def now_s(self) -> float:
        return self._clock()

    def __contains__(self, view: WorkerView) -> bool:
        return self._known.get(view.id) is view

    def apply(self, change: WatchWorkersResponse) -> None:
        """Applies a message of the registry's watch: a snapshot, or the changes since the last."""
        listed = {member.worker.id for member in change.members}
        removed = (
            {*self.workers, *self.starting} - listed if change.snapshot else change.removed_ids
        )
        for worker_id in removed:
            self.starting.pop(worker_id, None)
            if view := self.workers.pop(worker_id, None):
                view.unlisted_at = self._clock()
                self.departures.left(view.member)
        # A member that was no copy would keep all the others of its message in memory.
        described = [self._take(copy.deepcopy(member)) for member in change.members]
        if any(described):
            self._review_workers()

    def _take(self, member: Member) -> bool:
        """Takes one member's record. Returns whether more than its status is new."""
        worker = member.worker
        if member.status.state == WORKER_STATE_STARTING:
            self.starting[worker.id] = member
            return False
        self.departures.joined(worker.id)
        view = self._known.get(worker.id)
        is_described = not view or view.worker != worker
        if view and view.worker.incarnation == worker.incarnation:
            before = view.role, view.ready
            if is_described:
                self._drop_names(view, view.adapters.difference(worker.adapters))
                view.describe(worker)
            view.update(member)
            view.forget_reported(self._clock())
            if (view.role, view.ready) != before:
                self._candidates.clear()
        else:
            if view:
                view.forget_prompts()
            view = WorkerView(member)
            self._known[worker.id] = view
        self.workers[worker.id] = view
        if is_described:
            self.first_names |= dict.fromkeys(view.models, model_of(worker))
            if view.role == ROLE_DECODE and worker.HasField("http"):
                self.http_settings = worker.http
        return is_described

    def _drop_names(self, unloader: WorkerView, adapters: Iterable[str]) -> None:
        """An adapter that its last worker has unloaded gets a 404 again."""
        for name in adapters:
            if not any(name in w.models for w in self.decoders() if w is not unloader):
                self.first_names.pop(name, None)

    def _review_workers(self) -> None:
        """Renews all that follows from which workers there are."""
        self.heeds_priority = any(w.worker.heeds_priority for w in self.views())
        self.adapters = LatestChanges(view.worker for view in self.views())
        self._candidates.clear()

    def forget_unlisted(self) -> None:
        """Drops unlisted workers, except those that answer and, briefly, those not yet tried."""
        num_known = len(self._known)
        for worker_id in self._known.keys() - self.workers.keys():
            view = self._known[worker_id]
            is_recent = self._clock() - (view.unlisted_at or 0) < _UNLISTED_GRACE_S
            may_be_alive = is_recent if view.answers is None else view.answers
            if not (view.ready and may_be_alive):
                self._known.pop(worker_id).forget_prompts()
        if len(self._known) < num_known:
            self._holders.forget_all_but(self._known)
            self._review_workers()

    def members(self) -> list[Member]:
        return [view.member for view in self.workers.values()]

    def views(self) -> Collection[WorkerView]:
        """Every worker that is known, with those that the registry has only just dropped."""
        return self._known.values()

    def decoders(self) -> list[WorkerView]:
        """The decode workers that are ready, whether or not they answer this gateway."""
        return [w for w in self._known.values() if w.ready and w.role == ROLE_DECODE]

    def num_usable_decoders(self) -> int:
        return sum(view.answers is not False for view in self.decoders())

    def first_name(self, model: str) -> str:
        """The name by which a request for `model` is counted. Empty if the fleet never had it."""
        if model:
            return self.first_names.get(model, "")
        names = set(self.first_names.values())
        return names.pop() if len(names) == 1 else ""

    def down_models(self) -> list[str]:
        """The models that the fleet has or has lost, and that this gateway cannot serve now."""
        models = {model_of(w.worker) for w in self.views() if w.worker.endpoint}
        served = {model_of(w.worker) for w in self.decoders() if w.answers is not False}
        return sorted(models.union(self.departures.missed_models()) - served)

    def worker_that_stored(self, response_id: str) -> WorkerView | None:
        """The worker that stored a response, as far as the id tells."""
        matches = (w for w in self.views() if response_id.startswith(w.response_id_prefix))
        return next((w for w in matches if w.has_decoded), None)

    def past_decoders(self, target: Target) -> list[WorkerView]:
        """The workers that may hold what the request names, whatever their role or state is now."""
        return [
            view
            for view in self.views()
            if view.has_decoded and view.answers is not False
            if target.model in view.models or target.model not in self.first_names
            if view.worker.may_store_responses or not target.stored_id
        ]

    def serving(self, model: str | None) -> Candidates:
        """The ready decode workers that a request for the model may go to. Raises ApiError."""
        model = model if model in self.first_names or model == "" else None
        key = ROLE_DECODE, model
        if key not in self._candidates:
            decoders = self.decoders()
            if model == "" and len({tuple(w.worker.models[:1]) for w in decoders}) > 1:
                message = "This fleet serves several models, so the request must name one."
                raise ApiError(HTTPStatus.BAD_REQUEST, message, "model")
            # Any worker serves the only model, and any gives vLLM's own error for a bad request.
            self._candidates[key] = Candidates(
                w
                for w in decoders
                if not model
                or (model in w.models and model not in self.adapters.missed_by(w.worker))
            )
        return self._candidates[key]

"""Makes a client's load or unload of a LoRA adapter take effect on every worker of the model.

The request itself goes to one decode worker, whose vLLM checks it. That worker then lists the
change, and every gateway has the others follow it, as well as any that join later.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from http import HTTPStatus

import grpc

from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.tasks import Tasks
from kvrelay.telemetry.metrics import model_of
from kvrelay.v1.fleet_pb2 import AdapterChange
from kvrelay.v1.worker_pb2 import ChangeAdapterRequest
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing.fleet import Fleet
from kvrelay_gateway.routing.target import Target
from kvrelay_gateway.routing.worker_view import WorkerView

log = logging.getLogger(__name__)

# For one worker to fetch and load one adapter.
_LOAD_TIMEOUT_S = 300.0
_RETRY_S = 10.0
_POLL_S = 0.05


@dataclass(frozen=True)
class PendingChange:
    """A client's change, as the fleet was before it."""

    model: str
    name: str
    previous_unix_us: int


class AdapterKeeper:
    """Keeps the workers in step with the latest change of each adapter."""

    def __init__(self, fleet: Fleet, network: Network, tasks: Tasks) -> None:
        self._fleet = fleet
        self._network = network
        self._tasks = tasks
        # The workers that are being told now, or that wait to be told again.
        self._told: dict[WorkerView, asyncio.Task[object]] = {}

    def admit(self, target: Target) -> PendingChange:
        """Raises ApiError for a change that could not take effect on the whole model."""
        fleet = self._fleet
        name = target.adapter
        model = next((model_of(w.worker) for w in fleet.serving(target.model).all), "")
        if target.model and target.model not in (name, *fleet.first_names):
            message = f"The model `{target.model}` does not exist."
            raise ApiError(HTTPStatus.NOT_FOUND, message, "model")
        workers = self._workers_of(model)
        if unwilling := [w.worker.id for w in workers if not w.worker.changes_adapters]:
            message = (
                "To change adapters while they run, start all the model's workers with"
                f" VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. {unwilling[0]} lacks it."
            )
            raise ApiError(HTTPStatus.FORBIDDEN, message)
        if any(
            name in w.models and not (name in w.adapters and w in workers) for w in fleet.views()
        ):
            message = f"`{name}` is the name of a model, or of another model's adapter."
            raise ApiError(HTTPStatus.BAD_REQUEST, message, "lora_name")
        return PendingChange(model, name, fleet.adapters.changed_unix_us(model, name))

    async def spread(self, pending: PendingChange) -> None:
        """Waits until every worker lists a change that one has made. Raises ApiError."""
        await self._until_listed(pending)
        for view in self._workers_of(pending.model):
            if view.adapter_error and (task := self._told.pop(view, None)):
                task.cancel()  # It failed at an earlier change, and may well follow this one.
                view.adapter_error = ""
        while behind := self._behind(pending):
            if all(view.adapter_error for view in behind):
                message = (
                    f"The change has not taken effect on {len(behind)} of the workers, which the"
                    f" gateway keeps trying. {behind[0].worker.id}: {behind[0].adapter_error}"
                )
                raise ApiError(HTTPStatus.BAD_GATEWAY, message)
            self.tell_workers()
            await asyncio.sleep(_POLL_S)

    def tell_workers(self) -> None:
        """Begins to tell each worker what it has missed."""
        self._told = {view: task for view, task in self._told.items() if not task.done()}
        for view in self._fleet.workers.values():
            if not (view.ready and (missed := self._fleet.adapters.missed_by(view.worker))):
                view.adapter_error = ""
            elif view not in self._told:
                self._told[view] = self._tasks.spawn(self._tell(view, missed))

    async def _until_listed(self, pending: PendingChange) -> None:
        deadline = time.monotonic() + self._network.peer_timeout_s
        while (
            self._fleet.adapters.changed_unix_us(pending.model, pending.name)
            <= pending.previous_unix_us
        ):
            if time.monotonic() > deadline:
                message = (
                    "One worker has made the change. The rest will once the registry lists it."
                )
                raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message)
            await asyncio.sleep(_POLL_S)

    async def _tell(self, view: WorkerView, missed: dict[str, AdapterChange]) -> None:
        errors = []
        async with rpc.channel(view.worker.endpoint, self._network) as channel:
            for name, change in missed.items():
                request = ChangeAdapterRequest(name=name, change=change)
                try:
                    await WorkerServiceStub(channel).ChangeAdapter(request, timeout=_LOAD_TIMEOUT_S)
                except grpc.aio.AioRpcError as error:
                    errors.append(f"cannot change the adapter {name!r}: {rpc.cause_of(error)}")
        if errors and errors[0] != view.adapter_error:
            log.warning("%s %s", view.worker.id, errors[0])
        view.adapter_error = errors[0] if errors else ""
        await asyncio.sleep(_RETRY_S if errors else _POLL_S)

    def _workers_of(self, model: str) -> list[WorkerView]:
        return [w for w in self._fleet.workers.values() if w.ready and model_of(w.worker) == model]

    def _behind(self, pending: PendingChange) -> list[WorkerView]:
        missed_by = self._fleet.adapters.missed_by
        return [w for w in self._workers_of(pending.model) if pending.name in missed_by(w.worker)]

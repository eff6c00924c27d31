"""Starts the services of `kvrelay up`, shows their progress, and restarts those that die."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from kvrelay.cli.supervisor import Child, Supervisor
from kvrelay.errors import SetupError

_POLL_S = 0.25
_ROLES_INTERVAL_S = 2.0
_REMINDER_INTERVAL_S = 15.0
# The backoff before each restart in a row. A service that fails after the last is given up.
_PAUSES_S = (1, 2, 4, 8, 16)
# A service that has been ready for this long starts again from the first pause.
_STABLE_S = 60.0
# Words in vLLM's log, and the stage of an engine's start that they announce.
_STAGES = (
    ("", "importing vLLM"),
    ("Resolved architecture", "starting the engine"),
    ("Starting to load model", "loading weights, after a download if they are new"),
    ("checkpoint shards", "loading weights"),
    ("Loading weights took", "preparing the model"),
    ("KV cache size", "warming up"),
)


@dataclass(eq=False)
class Service:
    """One process of the fleet, over all its restarts. Times are on the monotonic clock."""

    name: str
    # "registry", "gateway", or the role that a worker starts with.
    kind: str
    arguments: Sequence[object]
    environment: dict[str, str]
    # Its accelerators, which other workers may have too.
    devices: frozenset[str] = frozenset()
    child: Child | None = None
    not_before_s: float = 0
    ready_since_s: float | None = None
    failures: int = 0
    shown_stage: str = ""
    shown_at_s: float = 0
    # By id, the role that each of a worker's engines last had. Data parallelism makes several.
    roles: dict[str, str] = field(default_factory=dict)

    @property
    def is_worker(self) -> bool:
        return self.kind in ("prefill", "decode")

    @property
    def is_loading(self) -> bool:
        return self.child is not None and self.ready_since_s is None


class Launcher:
    """Decides when each service starts and restarts. The Supervisor runs their processes."""

    def __init__(
        self,
        supervisor: Supervisor,
        services: Sequence[Service],
        list_workers: Callable[[], list[dict[str, Any]]],
        change_role: Callable[[str, str], object],
    ) -> None:
        """`list_workers` gives the workers as /fleet does. Both functions may raise SetupError."""
        self._change_role = change_role
        self._roles_read_s = 0.0
        self.has_failed = False
        self._supervisor = supervisor
        self._services = list(services)
        self._list_workers = list_workers
        self._began_s = time.monotonic()

    def start(self) -> None:
        """Starts the services, and waits until all are ready.

        Raises SetupError if one exits first, since a restart would fail in the same way.
        """
        while any(service.ready_since_s is None for service in self._services):
            for child in self._poll():
                raise SetupError(child.why_it_ended())

    def serve(self) -> None:
        """Restarts the services that exit.

        Raises SetupError once the fleet cannot serve, and no restart would change that.
        """
        while True:
            ended = self._poll()
            if ended or time.monotonic() - self._roles_read_s >= _ROLES_INTERVAL_S:
                self._note_roles()
            for child in ended:
                self._handle_exit(next(s for s in self._services if s.name == child.name), child)

    def _poll(self) -> list[Child]:
        """Starts the services that are due, waits a moment, and returns those that have ended."""
        for service in self._services:
            if self._is_due(service):
                role = ["--role", service.kind] if service.is_worker else []
                service.child = self._supervisor.start(
                    service.name, [*service.arguments, *role], service.environment
                )
                if not service.is_worker:
                    service.ready_since_s = time.monotonic()
        time.sleep(_POLL_S)
        self._supervisor.rotate_logs()
        if loading := [service for service in self._services if service.is_loading]:
            workers = self._workers()
            for service in loading:
                self._show_progress(service, len(_engines_of(service, workers)))
                if not service.is_loading:
                    self._restore_roles(service)
        return self._supervisor.take_ended()

    def _note_roles(self) -> None:
        """Records the workers' current roles, so that a restart does not undo a change of role."""
        self._roles_read_s = time.monotonic()
        workers = self._workers()
        for service in self._services:
            if service.is_worker and not service.is_loading:
                service.roles |= {w["id"]: w["role"] for w in _engines_of(service, workers)}
                if service.roles:
                    service.kind = "decode" if "decode" in service.roles.values() else "prefill"

    def _restore_roles(self, service: Service) -> None:
        """Gives a restarted worker's engines their earlier roles, since all start in the same."""
        for worker_id, role in service.roles.items():
            if role != service.kind:
                try:
                    self._change_role(worker_id, role)
                except SetupError as error:
                    click.echo(f"{worker_id} is not back in its role: {error}")

    def _is_due(self, service: Service) -> bool:
        if service.child or time.monotonic() < service.not_before_s:
            return False
        # Engines that share a device start in turn: vLLM's memory profiling would count another
        # engine's allocations as its own.
        return not any(s.is_loading and s.devices & service.devices for s in self._services)

    def _workers(self) -> list[dict[str, Any]]:
        with contextlib.suppress(SetupError):  # The gateway may not listen yet.
            return self._list_workers()
        return []

    def _show_progress(self, service: Service, num_joined: int) -> None:
        """Prints how far a worker has loaded, and marks it ready once its engines have joined."""
        assert service.child
        now_s = time.monotonic()
        if num_joined >= max(1, len(service.roles)):
            service.ready_since_s = now_s
            stage = "ready"
            percent = ""
        else:
            stage, percent = _progress(service.child.log())
        if stage != service.shown_stage or now_s - service.shown_at_s > _REMINDER_INTERVAL_S:
            click.echo(f"{now_s - self._began_s:5.0f} s  {service.name}: {stage}{percent}")
            service.shown_stage = stage
            service.shown_at_s = now_s

    def _handle_exit(self, service: Service, child: Child) -> None:
        """Schedules the service's restart, unless it was drained or keeps failing."""
        now_s = time.monotonic()
        if service.ready_since_s is not None and now_s - service.ready_since_s >= _STABLE_S:
            service.failures = 0
        service.child = None
        service.ready_since_s = None
        if service.is_worker and child.process.returncode == 0:
            self._go_on_without(service, f"{service.name} was drained")
            return
        self.has_failed = True
        why = child.why_it_ended()
        if service.failures == len(_PAUSES_S):
            self._go_on_without(service, f"{service.name} keeps failing: {why}")
            return
        pause_s = _PAUSES_S[service.failures]
        service.failures += 1
        service.not_before_s = now_s + pause_s
        click.echo(f"Restarting {service.name} in {pause_s} s: {why}")

    def _go_on_without(self, service: Service, why: str) -> None:
        self._services.remove(service)
        if not service.is_worker:
            raise SetupError(why)
        # Workers that `up` did not start may have joined.
        joined = (w for w in self._workers() if w["state"] == "ready" and w["id"] != service.name)
        roles_left = {s.kind for s in self._services} | {w["role"] for w in joined}
        if "decode" not in roles_left:
            raise SetupError(f"no decode worker is left, since {why}")
        click.echo(f"Going on without it: {why}")


def _engines_of(service: Service, workers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The listed workers that run in the service's process.

    The name alone may be that of a process that died, and the pid that of one in a container.
    """
    if not service.child:
        return []
    pid = service.child.process.pid
    return [w for w in workers if w["pid"] == pid and w["id"].startswith(service.name)]


def _progress(log: str) -> tuple[str, str]:
    """The stage of an engine's start, and how far that is if the log says so."""
    stage = next(stage for words, stage in reversed(_STAGES) if words in log)
    percents = re.findall(r"checkpoint shards: +(\d+%)", log) if stage == "loading weights" else []
    return stage, f", {percents[-1]}" if percents else ""

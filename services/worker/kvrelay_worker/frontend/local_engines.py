"""What a worker's front ends know of each other's engines, and the HTTP probe of them all.

Data-parallel engines may share a model's experts, so none of them is of use without the others.
"""

import contextlib
import multiprocessing
import secrets
import time
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import web

from kvrelay.net.addresses import Address, listen

# A front end that has reported nothing for this long counts as hung.
_MAX_SILENCE_S = 10.0
_PROBE_PATHS = "/health", "/ready", "/readyz"


class EngineState(NamedTuple):
    """By default, that of an engine that has ended."""

    answers: bool = False
    has_joined: bool = False
    is_busy: bool = False
    # It has requests that no other worker could go on with.
    has_stranded_requests: bool = False


class LocalEngines:
    """It lies in shared memory, so the processes that are spawned with it all see one state."""

    def __init__(self, count: int) -> None:
        self.count = count
        # It tells these engines from those of every other command.
        self.name = secrets.token_hex(8)
        memory = multiprocessing.get_context("spawn")
        self._answering_until_s = memory.RawArray("d", count)
        self._have_joined = memory.RawArray("b", count)
        self._are_busy = memory.RawArray("b", count)
        self._are_stranded = memory.RawArray("b", count)
        self._is_draining = memory.RawValue("b")
        self._must_stop = memory.RawValue("b")

    def report(self, index: int, state: EngineState) -> None:
        self._answering_until_s[index] = time.monotonic() + _MAX_SILENCE_S * state.answers
        self._have_joined[index] = state.has_joined
        self._are_busy[index] = state.is_busy
        self._are_stranded[index] = state.has_stranded_requests

    def drain(self) -> None:
        self._is_draining.value = True

    def stop(self) -> None:
        """Ends the drain at once."""
        self._must_stop.value = True

    @property
    def have_started(self) -> bool:
        return all(self._answering_until_s)

    @property
    def are_alive(self) -> bool:
        return bool(min(self._answering_until_s) > time.monotonic())

    @property
    def have_joined(self) -> bool:
        return all(self._have_joined)

    @property
    def are_serving(self) -> bool:
        return self.are_alive and self.have_joined and not self.are_draining

    @property
    def must_stop(self) -> bool:
        return bool(self._must_stop.value)

    @property
    def have_stranded_requests(self) -> bool:
        return any(self._are_stranded)

    @property
    def are_draining(self) -> bool:
        return bool(self._is_draining.value)

    @property
    def are_idle(self) -> bool:
        return not any(self._are_busy)


@contextlib.asynccontextmanager
async def serving_probes(address: Address, engines: LocalEngines) -> AsyncIterator[None]:
    """Answers as vLLM's data-parallel supervisor does. A drain fails only the readiness paths."""

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path not in _PROBE_PATHS:
            return web.Response(status=HTTPStatus.NOT_FOUND)
        passes = engines.are_alive if request.path == "/health" else engines.are_serving
        return web.Response(status=HTTPStatus.OK if passes else HTTPStatus.SERVICE_UNAVAILABLE)

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    try:
        await web.SockSite(runner, listen(address)).start()
        yield
    finally:
        await runner.cleanup()

"""What a worker's front ends know of each other's engines, and the HTTP probe of them all.

Data-parallel engines may share a model's experts, so none of them is of use without the others.
"""

import contextlib
import multiprocessing
import time
from collections.abc import AsyncIterator
from http import HTTPStatus

from aiohttp import web

from kvrelay.net.addresses import Address, listen

# A front end that has reported nothing for this long counts as hung.
_MAX_SILENCE_S = 10.0
_PROBE_PATHS = "/health", "/ready", "/readyz"


class LocalEngines:
    """It lies in shared memory, so the processes that are spawned with it all see one state."""

    def __init__(self, count: int) -> None:
        memory = multiprocessing.get_context("spawn")
        self._answering_until_s = memory.RawArray("d", count)
        self._are_busy = memory.RawArray("b", count)
        self._is_draining = memory.RawValue("b")

    def report(self, index: int, answers: bool, is_busy: bool) -> None:
        self._answering_until_s[index] = time.monotonic() + _MAX_SILENCE_S * answers
        self._are_busy[index] = is_busy

    def drain(self) -> None:
        self._is_draining.value = True

    @property
    def have_started(self) -> bool:
        return all(self._answering_until_s)

    @property
    def are_alive(self) -> bool:
        return bool(min(self._answering_until_s) > time.monotonic())

    @property
    def are_serving(self) -> bool:
        return self.are_alive and not self.are_draining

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

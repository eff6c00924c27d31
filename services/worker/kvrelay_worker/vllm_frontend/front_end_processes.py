"""Runs a process for each of a worker's front ends. They stop together."""

import asyncio
import logging
import multiprocessing
import sys
from collections.abc import Callable, Coroutine, Sequence
from multiprocessing.queues import SimpleQueue
from typing import Any

from kvrelay.cli.supervisor import stop_with_parent
from kvrelay.errors import SetupError
from kvrelay.tasks import StopSignals, run_service, until_first
from kvrelay_worker.frontend.local_engines import EngineState, LocalEngines

log = logging.getLogger(__name__)

Serve = Callable[[], Coroutine[Any, Any, None]]
_POLL_S = 0.1


async def run_in_processes(role: str, front_ends: Sequence[Serve], engines: LocalEngines) -> None:
    """Returns once all have ended. Raises SetupError if any has failed."""
    context = multiprocessing.get_context("spawn")
    errors: SimpleQueue[str] = context.SimpleQueue()
    processes = [context.Process(target=_run, args=(role, serve, errors)) for serve in front_ends]

    async def until_ended(enough: Callable[[list[bool]], bool]) -> None:
        while not enough([not process.is_alive() for process in processes]):
            await asyncio.sleep(_POLL_S)
            for index, process in enumerate(processes):
                if process.exitcode and engines.have_started:  # No drain need wait for it.
                    engines.report(index, EngineState())

    for process in processes:
        process.start()
    signals = StopSignals()
    try:
        await until_first(signals.wait_for(1), until_ended(any))
        engines.drain()
        failures = [process.exitcode for process in processes if process.exitcode]
        if engines.have_started:
            await until_first(signals.wait_for(2), until_ended(all))
    finally:
        engines.stop()
        for process in processes:
            process.terminate()
        await until_ended(all)
    if not errors.empty():
        raise SetupError(errors.get())
    if failures:
        raise SetupError(f"one of its front ends exited with status {failures[0]}")


def _run(role: str, serve: Serve, errors: "SimpleQueue[str]") -> None:
    stop_with_parent()
    try:
        run_service(role, serve())
    except SetupError as error:
        errors.put(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        log.info("stopped while loading")

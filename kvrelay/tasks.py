"""Running a service's event loop, and owning its background tasks."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import uvloop

from kvrelay.telemetry import logs, tracing

log = logging.getLogger(__name__)


def run_service(name: str, main: Coroutine[Any, Any, None]) -> None:
    """Sets up logging and tracing for a service, and runs `main` until it ends."""
    logging.basicConfig(handlers=[logs.new_handler()])
    for package in logs.PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    with tracing.exporting(name):
        uvloop.run(main)


def never_preempt() -> None:
    """Has this process's threads wait for a core, where they would take it from a running thread.

    Their share of the CPU stays the same. Each token wakes several of them, which would interrupt
    an engine's step, or one another. Threads and processes that it starts later inherit this.
    """
    for thread in Path("/proc/self/task").glob("*"):  # Only Linux lists any.
        thread_id = int(thread.name)
        with contextlib.suppress(OSError):  # It has ended, or a sandbox refuses.
            if os.sched_getscheduler(thread_id) == os.SCHED_OTHER:  # Else the operator has chosen.
                os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))


class StopSignals:
    """Counts SIGINT and SIGTERM, from now on."""

    def __init__(self) -> None:
        self._count = 0
        self._changed = asyncio.Event()
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, self._note)

    async def wait_for(self, count: int) -> None:
        while self._count < count:
            self._changed.clear()
            await self._changed.wait()

    def _note(self) -> None:
        self._count += 1
        self._changed.set()


async def stop_signal() -> None:
    """Returns at SIGINT or SIGTERM."""
    await StopSignals().wait_for(1)


async def until_first(*vital: Coroutine[Any, Any, object]) -> None:
    """Runs the coroutines until one ends, cancels the rest, and raises that one's error, if any."""
    tasks = [asyncio.create_task(coroutine) for coroutine in vital]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()


class Tasks:
    """Background tasks that each serve one request or peer. A task's failure is only logged."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, coroutine: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

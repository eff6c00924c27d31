"""The gateway's log line for each request."""

import asyncio
import logging
import time
from collections.abc import Mapping

from kvrelay.telemetry import logs

log = logging.getLogger("kvrelay_gateway.access")

# The least time between two writes, and so the longest that a line waits.
_PAUSE_S = 0.02


class AccessLog:
    """Writes lines in batches, since a log record and its write cost more than a line does."""

    def __init__(self, unlogged_paths: str | None) -> None:
        self._is_logged = logs.path_filter(unlogged_paths)
        self._lines: list[logs.Line] = []
        self._has_lines = asyncio.Event()

    def wants(self, route: str) -> bool:
        return self._is_logged(route) and log.isEnabledFor(logging.INFO)

    def add(self, route: str, fields: Mapping[str, object]) -> None:
        if not self._lines:
            self._has_lines.set()
        self._lines.append((time.time(), route, fields))

    async def keep(self) -> None:
        """Writes lines as they come. After a quiet time, the first goes out at once."""
        while True:
            await self._has_lines.wait()
            self.flush()
            await asyncio.sleep(_PAUSE_S)

    def flush(self) -> None:
        self._has_lines.clear()
        if lines := self._lines:
            self._lines = []
            log.info("%d requests", len(lines), extra={"lines": lines})

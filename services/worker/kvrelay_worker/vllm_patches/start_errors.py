"""Keeps the error with which an engine's process or a rank's failed to start.

vLLM only logs it there, and tells the front end to "see root cause above".
"""

import functools
import logging
import os
from pathlib import Path

from kvrelay.errors import whole_message

FILE_VARIABLE = "KVRELAY_START_ERROR_FILE"


class _Keeper(logging.Handler):
    """Writes the first such error to the file. Later ones only follow from it."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.ERROR)
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error and str(record.msg).endswith("failed to start.") and not self._path.exists():
            self._path.write_text(whole_message(error))


@functools.cache
def watch_start_errors() -> None:
    if path := os.environ.get(FILE_VARIABLE):
        logging.getLogger("vllm").addHandler(_Keeper(Path(path)))

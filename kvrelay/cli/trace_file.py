"""Reads the file that --trace names."""

import csv
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.replay.trace import Arrival, read_trace

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}


def read_trace_file(path: Path) -> list[Arrival]:
    """The trace's arrivals, of which there is at least one. Raises SetupError."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig") as lines:
            arrivals = read_trace(lines)
    except UnicodeDecodeError:
        raise SetupError(f"cannot read the trace {path}: it is not UTF-8 text") from None
    except (SetupError, OSError, EOFError, csv.Error, lzma.LZMAError, zlib.error) as error:
        raise SetupError(f"cannot read the trace {path}: {error}") from None
    if not arrivals:
        raise SetupError(f"the trace {path} has no request")
    return arrivals

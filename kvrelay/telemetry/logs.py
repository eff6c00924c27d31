"""Log lines, as text or JSON, that carry the id of the request that they are about."""

import functools
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime

FORMAT_VARIABLE = "KVRELAY_LOG_FORMAT"
PACKAGES = "kvrelay", "kvrelay_registry", "kvrelay_worker", "kvrelay_gateway"
# In a list of paths that get no line in the log, this stands for all.
EVERY_PATH = "*"
# Any other value is quoted, so that a client's text cannot forge a field or a line.
_is_plain = re.compile(r"[\w.,:/@+-]+", re.ASCII).fullmatch
_MAX_KINDS_OF_FAILURE = 10

# The request that this task or thread serves. One that serves many logs with `extra=about(...)`.
REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

# A line's Unix time, message and fields. A record with `extra={"lines": ...}` stands for several.
Line = tuple[float, str, Mapping[str, object]]


def about(request_id: str, **fields: object) -> dict[str, object]:
    """The `extra` argument that gives a log line its request id and any more fields."""
    return {"fields": {"request_id": request_id, **fields}}


def path_filter(unlogged_paths: str | None) -> Callable[[str], bool]:
    """Turns --unlogged-paths into a test of whether a path's requests are logged."""
    unlogged = {path.strip() for path in (unlogged_paths or "").split(",")}
    return lambda path: EVERY_PATH not in unlogged and path not in unlogged


class Formatter(logging.Formatter):
    """Formats a record and its fields, as a JSON object or as text with `name=value` pairs."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        if lines := getattr(record, "lines", None):
            return "\n".join([self._format_line(record, line) for line in lines])
        fields = getattr(record, "fields", {"request_id": REQUEST_ID.get()})
        return self._format_line(record, (record.created, super().format(record), fields))

    def _format_line(self, record: logging.LogRecord, line: Line) -> str:
        unix_s, message, fields = line
        time = f"{_date_and_time(int(unix_s))}.{int(unix_s % 1 * 1000):03}+00:00"
        if self._as_json:
            known = {"time": time, "level": record.levelname, "logger": record.name}
            given = {name: value for name, value in fields.items() if value != ""}
            return json.dumps(known | {"message": message} | given)
        first, newline, rest = message.partition("\n")
        pairs = [
            f" {name}={text if _is_plain(text) else json.dumps(text)}"
            for name, value in fields.items()
            if (text := f"{value}")
        ]
        return f"{time} {record.levelname} {record.name}: {first}{''.join(pairs)}{newline}{rest}"


@functools.lru_cache(maxsize=1)
def _date_and_time(unix_s: int) -> str:
    return f"{datetime.fromtimestamp(unix_s, UTC):%Y-%m-%dT%H:%M:%S}"


def new_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(os.environ.get(FORMAT_VARIABLE) == "json"))
    return handler


class OutageLog:
    """Warns once of each kind of failure in an outage, however often it is met."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._kinds: set[str] = set()

    def failed(self, what: str, cause: str, kind: str = "") -> None:
        """Warns of a failure, unless one of its kind has been logged in this outage.

        By default, the kind is what comes before the first colon of the cause.
        """
        kind = kind or cause.partition(":")[0]
        if kind not in self._kinds and len(self._kinds) < _MAX_KINDS_OF_FAILURE:
            self._kinds.add(kind)
            self._log.warning("%s: %s", what, cause)

    def worked(self, news: str) -> None:
        """Notes a success, and logs `news` if that ends an outage."""
        if self._kinds:
            self._kinds.clear()
            self._log.info("%s", news)

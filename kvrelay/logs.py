"""Log lines, as text or JSON, that carry the id of the request that they are about."""

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime

FORMAT_VARIABLE = "KVRELAY_LOG_FORMAT"
PACKAGES = "kvrelay", "kvrelay_registry", "kvrelay_worker", "kvrelay_gateway"

# The request that this task or thread serves. One that serves many logs with `extra=about(...)`.
REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")


def about(request_id: str, **fields: object) -> dict[str, object]:
    return {"fields": {"request_id": request_id, **fields}}


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        given = getattr(record, "fields", {"request_id": REQUEST_ID.get()})
        fields = {name: value for name, value in given.items() if value != ""}
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)
        if self._as_json:
            known = {"time": time, "level": record.levelname, "logger": record.name}
            return json.dumps(known | {"message": message} | fields)
        first, newline, rest = message.partition("\n")
        pairs = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{time} {record.levelname} {record.name}: {first}{pairs}{newline}{rest}"


def new_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(os.environ.get(FORMAT_VARIABLE) == "json"))
    return handler

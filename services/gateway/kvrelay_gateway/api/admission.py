"""Bounds the requests that a gateway holds, by their number and by the memory that they take."""

import contextlib
from http import HTTPStatus
from typing import Self

import msgspec

from kvrelay.scheduling.priorities import OVERFILL, Priorities
from kvrelay.serving_api.limits import MAX_BODY_BYTES
from kvrelay.serving_api.openai_api import Headers, priority_of
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing.fleet import Fleet
from kvrelay_gateway.routing.target import Request, size_of_headers

DEFAULT_MAX_REQUESTS = 16_384
DEFAULT_MEMORY_MIB = 2048
# The bytes of a request's connection, task and records, with a window of its response.
COST_OF_REQUEST = 96 << 10
_COST_OF_HEADER = 200
# protobuf and the pipe copy a body to send it. Small ones go a batch at a time, so theirs are few.
_COPIES_TO_SEND = 4
_BATCH_BYTES = 1 << 20
_UNRANKED = contextlib.nullcontext()


def cost_of_body(size_bytes: int) -> int:
    """The most memory that a body takes while it is sent, and kept for a retry.

    Raises ApiError if the body is too large.
    """
    if size_bytes > MAX_BODY_BYTES:
        message = f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB."
        raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    # A buffer that grows leaves gaps in the heap, which the extra quarter is for.
    return size_bytes * 5 // 4 + _COPIES_TO_SEND * max(0, size_bytes - _BATCH_BYTES)


class _Room(msgspec.Struct):
    """What the admitted requests take together."""

    memory_bytes: int
    held_bytes: int = 0
    num_requests: int = 0


class Hold(msgspec.Struct):
    """One request's share of the gateway, for the length of a block. Entering raises ApiError."""

    _room: _Room
    # What it takes without its body, and with it.
    _own_bytes: int
    _held_bytes: int = 0

    def __enter__(self) -> Self:
        self(0)
        self._room.num_requests += 1
        return self

    def __call__(self, body_cost_bytes: int) -> None:
        """Sets the bytes of memory that the request's body takes now. Raises ApiError."""
        room = self._room
        needed_bytes = self._own_bytes + body_cost_bytes
        if needed_bytes > room.memory_bytes:
            message = "The request needs more than the gateway's whole --request-memory-mib."
            raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        total_bytes = room.held_bytes - self._held_bytes + needed_bytes
        if total_bytes > room.memory_bytes:
            raise _full()
        room.held_bytes = total_bytes
        self._held_bytes = needed_bytes

    def __exit__(self, *error: object) -> None:
        self._room.num_requests -= 1
        self._room.held_bytes -= self._held_bytes


class Admission:
    """Admission control: counts requests and their memory, and refuses those over the limits."""

    def __init__(self, max_requests: int, memory_bytes: int) -> None:
        self._max_requests = max_requests
        self._priorities = Priorities()
        self._room = _Room(memory_bytes)

    def num_requests(self) -> int:
        return self._room.num_requests

    def request(self, headers: Headers) -> Hold:
        """Admits a request for the length of the block, or raises ApiError.

        While priorities count, one past the limit may be read, and `ranked` then decides.
        """
        if self._room.num_requests >= self._max_requests * (OVERFILL if self._priorities else 1):
            raise _full()
        header_bytes = _COST_OF_HEADER * len(headers) + size_of_headers(headers)
        return Hold(self._room, COST_OF_REQUEST + header_bytes)

    def ranked(self, request: Request, fleet: Fleet) -> contextlib.AbstractContextManager[None]:
        """Keeps a request that has been read, if it is urgent enough. Raises ApiError."""
        if not fleet.heeds_priority:
            return _UNRANKED
        priority = priority_of(request.headers, request.body)
        if not self._priorities.is_within(self._max_requests, self.num_requests() - 1, priority):
            raise _full()
        return self._priorities.holding(priority or 0)


def _full() -> ApiError:
    return ApiError(HTTPStatus.TOO_MANY_REQUESTS, "The gateway holds all the requests that it may.")

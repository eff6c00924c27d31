"""Bounds the requests that a gateway holds, by their number and by the memory that they take."""

import contextlib
from collections.abc import Callable, Iterator
from http import HTTPStatus

from kvrelay.scheduling.priorities import OVERFILL, Priorities
from kvrelay.serving_api.limits import MAX_BODY_BYTES
from kvrelay.serving_api.openai_api import Headers, priority_of
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing.fleet import Fleet
from kvrelay_gateway.routing.target import Request

DEFAULT_MAX_REQUESTS = 16_384
DEFAULT_MEMORY_MIB = 2048
# The bytes of a request's connection, task and records, with a window of its response.
COST_OF_REQUEST = 96 << 10
_COST_OF_HEADER = 200
# protobuf and gRPC copy a body as it is sent. Small ones go a batch at a time, so theirs are few.
_COPIES_TO_SEND = 4
_BATCH_BYTES = 1 << 20

# Sets the bytes of memory that a request's body takes now. Raises ApiError.
Hold = Callable[[int], None]


def cost_of_body(size_bytes: int) -> int:
    """The most memory that a body takes while it is sent, and kept for a retry.

    Raises ApiError if the body is too large.
    """
    if size_bytes > MAX_BODY_BYTES:
        message = f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB."
        raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    # A buffer that grows leaves gaps in the heap, which the extra quarter is for.
    return size_bytes * 5 // 4 + _COPIES_TO_SEND * max(0, size_bytes - _BATCH_BYTES)


class Admission:
    """Admission control: counts requests and their memory, and refuses those over the limits."""

    def __init__(self, max_requests: int, memory_bytes: int) -> None:
        self._max_requests = max_requests
        self._num_requests = 0
        self._priorities = Priorities()
        self._memory_bytes = memory_bytes
        self._free_bytes = memory_bytes

    def num_requests(self) -> int:
        return self._num_requests

    @contextlib.contextmanager
    def request(self, headers: Headers) -> Iterator[Hold]:
        """Admits a request for the length of the block, or raises ApiError.

        It yields the function with which the request reserves memory for its body. While
        priorities count, one past the limit may be read, and `ranked` then decides.
        """
        if self._num_requests >= self._max_requests * (OVERFILL if self._priorities else 1):
            raise _full()
        own_bytes = COST_OF_REQUEST + sum(_COST_OF_HEADER + len(n) + len(v) for n, v in headers)
        held_bytes = 0

        def hold(cost_bytes: int) -> None:
            nonlocal held_bytes
            if own_bytes + cost_bytes > self._memory_bytes:
                message = "The request needs more than the gateway's whole --request-memory-mib."
                raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
            more_bytes = own_bytes + cost_bytes - held_bytes
            if more_bytes > self._free_bytes:
                raise _full()
            held_bytes += more_bytes
            self._free_bytes -= more_bytes

        self._num_requests += 1
        try:
            hold(0)
            yield hold
        finally:
            self._num_requests -= 1
            self._free_bytes += held_bytes

    def ranked(self, request: Request, fleet: Fleet) -> contextlib.AbstractContextManager[None]:
        """Keeps a request that has been read, if it is urgent enough. Raises ApiError."""
        if not fleet.heeds_priority:
            return contextlib.nullcontext()
        priority = priority_of(request.headers, request.body)
        if not self._priorities.is_within(self._max_requests, self._num_requests - 1, priority):
            raise _full()
        return self._priorities.holding(priority or 0)


def _full() -> ApiError:
    return ApiError(HTTPStatus.TOO_MANY_REQUESTS, "The gateway holds all the requests that it may.")

import contextlib
from collections.abc import Callable, Iterator
from http import HTTPStatus

from kvrelay.limits import MAX_BODY_BYTES
from kvrelay_gateway.errors import ApiError

DEFAULT_MAX_REQUESTS = 16_384
_MAX_HELD_BYTES = 2 << 30


class Admission:
    """Bounds the requests that a gateway holds, and their bodies, which it keeps for a retry."""

    def __init__(self, max_requests: int, max_held_bytes: int = _MAX_HELD_BYTES) -> None:
        self._max_requests = self._free_requests = max_requests
        self._free_bytes = max_held_bytes

    def num_requests(self) -> int:
        return self._max_requests - self._free_requests

    @contextlib.contextmanager
    def request(self) -> Iterator[Callable[[int], None]]:
        """Admits a request, and yields a function that admits each part of its body by size."""
        if not self._free_requests:
            raise _full()
        held_bytes = 0

        def hold(size_bytes: int) -> None:
            nonlocal held_bytes
            if held_bytes + size_bytes > MAX_BODY_BYTES:
                raise too_large()
            if size_bytes > self._free_bytes:
                raise _full()
            held_bytes += size_bytes
            self._free_bytes -= size_bytes

        self._free_requests -= 1
        try:
            yield hold
        finally:
            self._free_requests += 1
            self._free_bytes += held_bytes


def too_large() -> ApiError:
    message = f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB."
    return ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def _full() -> ApiError:
    return ApiError(HTTPStatus.TOO_MANY_REQUESTS, "The gateway holds all the requests that it may.")

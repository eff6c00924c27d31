from http import HTTPStatus

from kvrelay.limits import MAX_BODY_BYTES
from kvrelay.openai_api import error_body


class ApiError(Exception):
    """An error of the gateway's own. Its body has the shape of vLLM's."""

    def __init__(self, status: HTTPStatus, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def body(self) -> bytes:
        return error_body(self.status, str(self), self.param)


def too_large() -> ApiError:
    message = f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB."
    return ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)

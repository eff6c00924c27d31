"""The errors with which the gateway answers a client."""

from http import HTTPStatus

from kvrelay.serving_api.openai_api import error_body


class ApiError(Exception):
    """An error that the gateway itself answers with, in the JSON shape of vLLM's errors."""

    def __init__(self, status: HTTPStatus, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        # What the access log and /fleet may show of it.
        self.for_log = message

    def copy(self) -> "ApiError":
        copy = ApiError(self.status, str(self), self.param)
        copy.for_log = self.for_log
        return copy

    def body(self) -> bytes:
        return error_body(self.status, str(self), self.param)

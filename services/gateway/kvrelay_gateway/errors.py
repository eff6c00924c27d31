from http import HTTPStatus

import msgspec

from kvrelay.rpc import MAX_BODY_BYTES


class ApiError(Exception):
    """An error of the gateway's own. Its body has the shape of vLLM's."""

    def __init__(self, status: HTTPStatus, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def body(self) -> bytes:
        kind = self.status.phrase.replace(" ", "").removesuffix("Error") + "Error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status.value}
        return msgspec.json.encode({"error": error})


def too_large() -> ApiError:
    message = f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB."
    return ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)

"""Errors in OpenAI's shape."""

import json
from typing import Any

from starlette.responses import Response

from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status)


def as_api_error(error: Exception) -> ApiError:
    """A fault that is not the client's goes to the log, and tells the client nothing of the machine."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TenorError):
        return ApiError(400, str(error))
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def json_response(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, _HEADERS.get(status), "application/json")

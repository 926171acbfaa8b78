"""Failures, in OpenAI's shape."""

import json
from typing import Any

from starlette.responses import Response

import everlite


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: "everlite.Error | ApiError") -> "ApiError":
        if isinstance(error, everlite.QueueFullError):
            return cls(429, str(error), code="queue_full")
        if isinstance(error, everlite.ContextFullError):
            return cls(400, str(error), code="context_length_exceeded")
        if isinstance(error, ApiError):
            return error
        return cls(400, str(error))

    def body(self) -> dict[str, Any]:
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        response = Response(json.dumps(self.body()), self.status, media_type="application/json")
        if self.status == 429:
            response.headers["retry-after"] = "1"
        return response

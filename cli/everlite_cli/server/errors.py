"""Failures, in the shape that a route's clients expect."""

import json
from typing import Any

from starlette.responses import Response

import everlite

CLIENT_LEFT = 499  # only ever counted and logged
_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_KINDS = _KINDS | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}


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

    @classmethod
    def unsupported(cls, what: str, param: str | None = None) -> "ApiError":
        return cls(400, f"this server cannot honour {what}; leave it out", param or what, "unsupported_parameter")

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str) -> Response:
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.body()
        response = Response(json.dumps(body), self.status, media_type="application/json")
        if self.status == 429:
            response.headers["retry-after"] = "1"
        if self.status in (408, 503):
            response.headers["connection"] = "close"
        return response

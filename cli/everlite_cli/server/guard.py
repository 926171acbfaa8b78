"""Decides who may talk to the server."""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from everlite_cli.server.errors import ApiError

_OPEN_PATHS = ("/", "/health")


class Guard:
    """Even on loopback, any web page can aim a browser at us: by a form, or by pointing its name at 127.0.0.1."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: Collection[str], api_key: str | None) -> None:
        self._app = app
        self._origins = origins
        self._api_key = api_key
        self._hosts = {"localhost", *(host.lower() for host in hosts)}

    def _knows(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or bool(ipaddress.ip_address(name))  # an address cannot be rebound
        except ValueError:
            return False

    def _allows(self, origin: str, host: str) -> bool:
        is_our_page = origin.partition("://")[2] == host
        return is_our_page or origin in self._origins or "*" in self._origins

    def _objection(self, path: str, headers: Headers) -> ApiError | None:
        host = headers.get("host", "")
        origin = headers.get("origin")
        if not self._knows(host):
            return ApiError(403, f"this server does not answer to the name {host!r:.80}; start it with --allow-host")
        if origin and not self._allows(origin, host):
            return ApiError(403, f"pages from {origin!r:.80} may not call this server; start it with --cors")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._api_key and path not in _OPEN_PATHS:
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not matches:
                return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = self._objection(scope["path"], Headers(scope=scope))
        if objection is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # before the handshake, this is a 403
        else:
            await objection.response()(scope, receive, send)

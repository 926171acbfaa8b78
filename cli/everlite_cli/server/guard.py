"""Decides who may talk to the server."""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from everlite_cli.server.errors import ApiError

_OPEN_PATHS = ("/", "/health")
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser's WebSocket can send no header but its subprotocols


def _keys(headers: Headers) -> list[str]:
    """Those that a request carries, as OpenAI's clients, Anthropic's, or a browser sends one."""
    keys = [headers.get("x-api-key", "")]
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(key)
    protocols = [name.strip() for name in ",".join(headers.getlist("sec-websocket-protocol")).split(",")]
    keys += [name.removeprefix(KEY_PROTOCOL) for name in protocols if name.startswith(KEY_PROTOCOL)][:1]
    return keys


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
        if self._api_key and path not in _OPEN_PATHS:
            wanted = self._api_key.encode()
            if not any(hmac.compare_digest(key.strip().encode("latin-1"), wanted) for key in _keys(headers)):
                return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = self._objection(scope["path"], Headers(scope=scope))
        if objection is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # before the handshake, this is a 403
        else:
            await objection.response(scope["path"])(scope, receive, send)

"""The routes."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

import everlite
from everlite_cli.server import bodies, metrics
from everlite_cli.server.catalog import Catalog
from everlite_cli.server.deadlines import Deadlines, Stopping
from everlite_cli.server.embeddings import EmbeddingRoute
from everlite_cli.server.errors import CLIENT_LEFT, ApiError
from everlite_cli.server.generating import TextRoutes
from everlite_cli.server.guard import Guard
from everlite_cli.server.page import chat_page
from everlite_cli.server.realtime import Realtime
from everlite_cli.server.store import Store
from everlite_cli.server.transcriptions import Places, Transcribing
from everlite_cli.server.visits import Visits

MAX_TRANSCRIPTIONS = 16


class _Api:
    def __init__(self, catalog: Catalog, store: Store, default_limit: int, draft: bodies.Draft) -> None:
        self._catalog = catalog
        self._store = store
        self._places = Places(MAX_TRANSCRIPTIONS)
        self._metrics = metrics.Metrics(catalog.loaded)
        self.text = TextRoutes(catalog, self._metrics, store, default_limit, draft)
        self.embeddings = EmbeddingRoute(catalog, self._metrics)

    async def transcriptions(self, _: Request) -> Response:
        return Transcribing(self._catalog, self._places, "transcribe")

    async def translations(self, _: Request) -> Response:
        return Transcribing(self._catalog, self._places, "translate")

    async def realtime(self, socket: WebSocket) -> None:
        with suppress(WebSocketDisconnect):
            await Realtime(socket, self._catalog).serve(self._places)

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": await self._catalog.cards()})

    async def model(self, request: Request) -> Response:
        return JSONResponse(await self._catalog.card(request.path_params["name"]))

    async def metrics(self, _: Request) -> Response:
        statuses = {name: await asyncio.to_thread(model.status) for name, model in self._catalog.loaded.items()}
        text = self._metrics.text(statuses, self._store.bytes, self.text.held.bytes)
        return Response(text, media_type=metrics.CONTENT_TYPE)


async def _health(_: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path:.100}")
    if isinstance(error, ApiError | everlite.Error):
        return ApiError.of(error).response(request.url.path)
    return Response(status_code=CLIENT_LEFT)


def build(
    catalog: Catalog,
    default_limit: int,
    draft: bodies.Draft,
    hosts: Sequence[str],
    origins: Sequence[str],
    api_key: str | None,
    *,
    store_bytes: int = 0,
    stopping: Stopping | None = None,
    logs: bool = True,
) -> Starlette:
    api = _Api(catalog, Store(store_bytes), default_limit, draft)
    routes: list[Route | WebSocketRoute] = [
        Route("/", chat_page),
        Route("/health", _health),
        Route("/metrics", api.metrics),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/v1/chat/completions", api.text.chat, methods=["POST"]),
        Route("/v1/completions", api.text.completions, methods=["POST"]),
        Route("/v1/responses", api.text.responses, methods=["POST"]),
        Route("/v1/responses/{id}", api.text.stored_response, methods=["GET", "DELETE"]),
        Route("/v1/messages", api.text.messages, methods=["POST"]),
        Route("/v1/messages/count_tokens", api.text.count_tokens, methods=["POST"]),
        Route("/v1/embeddings", api.embeddings.answer, methods=["POST"]),
        Route("/tokenize", api.text.tokenize, methods=["POST"]),
        Route("/detokenize", api.text.detokenize, methods=["POST"]),
        Route("/tokenizer_info", api.text.tokenizer_info),
        Route("/v1/audio/transcriptions", api.transcriptions, methods=["POST"]),
        Route("/v1/audio/translations", api.translations, methods=["POST"]),
        WebSocketRoute("/v1/realtime", api.realtime),
    ]
    middleware = [Middleware(Visits, routes, logs), Middleware(Deadlines, stopping or Stopping())]
    if origins:  # CORS goes outside the guard, since a browser's preflight carries no key
        middleware.append(Middleware(CORSMiddleware, origins, ["GET", "POST", "DELETE"], ["*"]))
    middleware.append(Middleware(Guard, hosts, origins, api_key))
    handlers = dict.fromkeys([ApiError, everlite.Error, HTTPException, ClientDisconnect], _refuse)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

"""The routes."""

import asyncio
import base64
import hashlib
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from importlib import resources

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

import everlite
from everlite_cli.server import bodies
from everlite_cli.server.answering import CLIENT_LEFT, Answering
from everlite_cli.server.choices import ChatChoice, Choice
from everlite_cli.server.errors import ApiError
from everlite_cli.server.guard import Guard
from everlite_cli.server.metrics import Metrics
from everlite_cli.server.realtime import Realtime
from everlite_cli.server.replies import ChatReply, Reply
from everlite_cli.server.tools import tool_format
from everlite_cli.server.transcriptions import Places, Transcribing

Models = Mapping[str, everlite.Model | everlite.SpeechModel]

MAX_TRANSCRIPTIONS = 16


class _Api:
    def __init__(self, models: Models, default_limit: int, draft: bodies.Draft) -> None:
        self._all = models
        self._default_limit = default_limit
        self._draft = draft
        self._models = {name: model for name, model in models.items() if isinstance(model, everlite.Model)}
        self._speech = {name: model for name, model in models.items() if isinstance(model, everlite.SpeechModel)}
        self._tools = {name: tool_format(model.tokenizer) for name, model in self._models.items()}
        self._places = Places(MAX_TRANSCRIPTIONS)
        self._metrics = Metrics()
        self._started = int(time.time())

    def _name(self, wanted: str | None, among: Collection[str]) -> str:
        if not wanted and len(among) == 1:
            return next(iter(among))
        if wanted and wanted in self._all and wanted not in among:
            kind = self._card(wanted)["kind"]
            raise ApiError(400, f"{wanted} is a {kind} model, which this route cannot use", "model")
        if wanted is None or wanted not in among:
            message = f"there is no model {wanted!r:.100}; for this route the server has {', '.join(among) or 'none'}"
            raise ApiError(404, message, "model", "model_not_found")
        return wanted

    def _limit(self, body: bodies.Body) -> int:
        return body.max_completion_tokens or body.max_tokens or self._default_limit

    def _options(self, body: bodies.Body, choice: int) -> everlite.Options:
        options = body.options(choice)
        options["draft"] = body.draft or self._draft
        return options

    def _answer(self, name: str, reply: Reply, body: bodies.Body) -> Response:
        start = time.monotonic()

        def on_end(status: int) -> None:
            self._metrics.record(name, status, time.monotonic() - start, reply.usage())

        return Answering(reply, bool(body.stream), on_end)

    async def chat(self, request: Request) -> Response:
        body = await bodies.read(request, bodies.ChatBody)
        name = self._name(body.model, self._models)
        choices = [
            ChatChoice(self._models[name], body, self._limit(body), self._options(body, index), self._tools[name])
            for index in range(body.n or 1)
        ]
        return self._answer(name, ChatReply(name, choices, bool(body.logprobs), body.stream_options), body)

    async def completions(self, request: Request) -> Response:
        body = await bodies.read(request, bodies.CompletionBody)
        name = self._name(body.model, self._models)
        choices = [
            Choice(self._models[name], prompt, self._limit(body), self._options(body, index % (body.n or 1)))
            for index, prompt in enumerate(body.prompts)
        ]
        return self._answer(name, Reply(name, choices, body.logprobs is not None, body.stream_options), body)

    def _speech_model(self, wanted: str | None) -> everlite.SpeechModel:
        return self._speech[self._name(wanted, self._speech)]

    async def transcriptions(self, _: Request) -> Response:
        return Transcribing(self._speech_model, self._places)

    async def realtime(self, socket: WebSocket) -> None:
        with suppress(WebSocketDisconnect):
            await Realtime(socket, self._speech_model).serve(self._places)

    def _card(self, name: str) -> bodies.Json:
        kind = "text" if name in self._models else "speech"
        return {"id": name, "object": "model", "kind": kind, "created": self._started, "owned_by": "everlite"}

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(name) for name in self._all]})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._card(self._name(request.path_params["name"], self._all)))

    async def metrics(self, _: Request) -> Response:
        statuses = {name: await asyncio.to_thread(model.status) for name, model in self._all.items()}
        return PlainTextResponse(self._metrics.text(statuses), media_type="text/plain; version=0.0.4")


async def _health(_: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _page(_: Request) -> Response:
    page = resources.files(__package__).joinpath("chat.html").read_text("utf-8")
    # The browser may run the page's own script and style, and load nothing else.
    policy = [
        "default-src 'none'",
        "connect-src 'self'",
        "img-src data:",
        "frame-ancestors 'none'",
        "form-action 'none'",
    ]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = hashlib.sha256(code.encode()).digest()
        policy.append(f"{tag}-src 'sha256-{base64.b64encode(digest).decode()}'")
    return HTMLResponse(page, headers={"content-security-policy": "; ".join(policy)})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path:.100}")
    if isinstance(error, ApiError):
        return error.response()
    return Response(status_code=CLIENT_LEFT)


def build(
    models: Models,
    default_limit: int,
    draft: bodies.Draft,
    hosts: Sequence[str],
    origins: Sequence[str],
    api_key: str | None,
) -> Starlette:
    api = _Api(models, default_limit, draft)
    routes = [
        Route("/", _page),
        Route("/health", _health),
        Route("/metrics", api.metrics),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/completions", api.completions, methods=["POST"]),
        Route("/v1/audio/transcriptions", api.transcriptions, methods=["POST"]),
        WebSocketRoute("/v1/realtime", api.realtime),
    ]
    middleware = []
    if origins:  # CORS goes outside the guard, since a browser's preflight carries no key
        middleware.append(Middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"]))
    middleware.append(Middleware(Guard, hosts, origins, api_key))
    handlers = dict.fromkeys([ApiError, HTTPException, ClientDisconnect], _refuse)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

"""The routes that use a text model. All that generate take one path: a body, its choices, and a reply."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import everlite
from everlite_cli.server import bodies, tokens
from everlite_cli.server.answering import Answering, Held
from everlite_cli.server.anthropic_messages import MessagesBody, MessagesReply
from everlite_cli.server.catalog import Catalog
from everlite_cli.server.choices import Choice, EchoingChoice
from everlite_cli.server.errors import ApiError
from everlite_cli.server.metrics import Metrics
from everlite_cli.server.openai_chat import ChatBody, ChatReply
from everlite_cli.server.openai_completions import CompletionBody, CompletionReply
from everlite_cli.server.openai_responses import ResponsesBody, ResponsesReply
from everlite_cli.server.replies import Reply
from everlite_cli.server.store import Store
from everlite_cli.server.visits import Visit


class TextRoutes:
    def __init__(
        self, catalog: Catalog, metrics: Metrics, store: Store, default_limit: int, draft: bodies.Draft
    ) -> None:
        self.held = Held()
        self._catalog = catalog
        self._metrics = metrics
        self._store = store
        self._default_limit = default_limit
        self._draft = draft

    async def _choices(
        self, request: Request, body: bodies.Body, prompts: Sequence[Any], kind: type[Choice] = Choice
    ) -> tuple[str, list[Choice]]:
        """With the model's name."""
        name, model = await self._catalog.take(request, body.model, everlite.Model)
        count = body.n or 1
        most = model.max_sessions + model.queue
        if len(prompts) * count > most:
            message = (
                f"this server has room for {most} choices at once; ask for fewer, or raise --max-sessions or --queue"
            )
            raise ApiError(400, message, "n")
        limit = body.limit(self._default_limit)
        options = body.options()
        options["draft"] = body.draft or self._draft
        seeds = [None if body.seed is None else body.seed + index for index in range(count)]
        return name, [kind(model, prompt, limit, options | {"seed": seed}) for prompt in prompts for seed in seeds]

    def _answer(self, request: Request, reply: Reply) -> Response:
        visit = Visit.of(request.scope)
        start = time.monotonic()

        def on_end(status: int) -> None:
            self._metrics.record(reply.name, status, time.monotonic() - start, reply.usage)
            visit.status = status
            visit.counts = reply.counts()

        return Answering(reply, self.held, on_end)

    async def completions(self, request: Request) -> Response:
        body = await bodies.read(request, CompletionBody)
        name, choices = await self._choices(request, body, body.prompts, EchoingChoice if body.echo else Choice)
        return self._answer(request, CompletionReply(name, choices, body))

    async def chat(self, request: Request) -> Response:
        body = await bodies.read(request, ChatBody)
        name, choices = await self._choices(request, body, [body.prompt])
        return self._answer(request, ChatReply(name, choices, body))

    async def responses(self, request: Request) -> Response:
        body = await bodies.read(request, ResponsesBody)
        conversation = body.conversation(self._store)
        chat = body.chat(conversation)
        name, choices = await self._choices(request, chat, [chat.prompt])
        return self._answer(request, ResponsesReply(name, choices, body, conversation, self._store))

    async def stored_response(self, request: Request) -> Response:
        key = request.path_params["id"]
        response = self._store.get(key)["response"]
        if request.method == "DELETE":
            self._store.delete(key)
            response = {"id": key, "object": "response", "deleted": True}
        return JSONResponse(response)

    async def messages(self, request: Request) -> Response:
        body = await bodies.read(request, MessagesBody)
        chat, origins = body.chat()
        name, choices = await self._choices(request, chat, [chat.prompt])
        return self._answer(request, MessagesReply(name, choices, body, origins))

    async def _model(self, request: Request, wanted: str | None) -> everlite.Model:
        _, model = await self._catalog.take(request, wanted, everlite.Model)
        return model

    async def count_tokens(self, request: Request) -> Response:
        body = await bodies.read(request, MessagesBody)
        model = await self._model(request, body.model)
        chat, _ = body.chat()
        ids = await asyncio.to_thread(tokens.chat_tokens, model, chat)
        return JSONResponse({"input_tokens": len(ids)})

    async def tokenize(self, request: Request) -> Response:
        body = await bodies.read(request, tokens.TokenizeBody)
        model = await self._model(request, body.model)
        ids = await asyncio.to_thread(body.tokens, model)
        return JSONResponse({"tokens": ids, "count": len(ids), "max_model_len": model.context})

    async def detokenize(self, request: Request) -> Response:
        body = await bodies.read(request, tokens.DetokenizeBody)
        model = await self._model(request, body.model)
        return JSONResponse(await asyncio.to_thread(body.reply, model))

    async def tokenizer_info(self, request: Request) -> Response:
        model = await self._model(request, request.query_params.get("model"))
        return JSONResponse(tokens.tokenizer_info(model))

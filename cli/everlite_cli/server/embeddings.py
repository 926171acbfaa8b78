"""/v1/embeddings."""

import asyncio
import base64
import time
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import everlite
from everlite.common.arrays import Array
from everlite_cli.server import bodies, openai_tokens
from everlite_cli.server.answering import while_wanted
from everlite_cli.server.catalog import Catalog
from everlite_cli.server.errors import CLIENT_LEFT, ApiError
from everlite_cli.server.metrics import Metrics
from everlite_cli.server.replies import Usage
from everlite_cli.server.visits import Visit

MAX_INPUTS = 2048

Ids = list[Annotated[int, Field(ge=0, lt=1 << 31)]]


class EmbeddingBody(bodies.Fields):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "add_special_tokens": [True],
        "embd_normalize": [],
        "embed_dtype": ["float32"],
        "input_type": [],
        "messages": [],
        "normalize": [],
        "truncate_prompt_tokens": [-1],
    }

    model: str | None = None
    input: str | list[str] | Ids | list[Ids]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None  # ours, as is the next
    prompt: str | None = None

    def texts(self, model: everlite.EmbeddingModel) -> list[str]:
        items: Any = self.input
        if isinstance(items, str) or (items and isinstance(items[0], int)):
            items = [items]
        if len(items) > MAX_INPUTS:
            raise ApiError(400, f"input has {len(items)} texts, and the limit is {MAX_INPUTS}; send fewer", "input")
        if items and isinstance(items[0], list):
            return openai_tokens.texts_of(items, model)
        return list(items)

    def encoded(self, vector: Array) -> Any:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


def _response(name: str, body: EmbeddingBody, vectors: Array, cut: list[bool], tokens: int) -> Response:
    data = [
        {"object": "embedding", "index": index, "embedding": body.encoded(vector), "truncated": cut[index]}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JSONResponse({"object": "list", "data": data, "model": name, "usage": usage})


async def _embed(name: str, model: everlite.EmbeddingModel, body: EmbeddingBody, visit: Visit) -> tuple[Response, int]:
    """With the number of tokens that were read."""
    start = time.perf_counter()
    texts = await asyncio.to_thread(body.texts, model)
    vectors = await model.aembed(texts, prompt_name=body.prompt_name, prompt=body.prompt, dimensions=body.dimensions)
    counts = await asyncio.to_thread(model.count_tokens, texts, prompt_name=body.prompt_name, prompt=body.prompt)
    tokens = sum(min(count, model.context) for count in counts)
    cut = [count > model.context for count in counts]
    visit.counts = {"texts": len(texts), "prompt_tokens": tokens, "cut_tokens": sum(counts) - tokens}
    visit.counts["prefill_rate"] = tokens / (time.perf_counter() - start)
    return await asyncio.to_thread(_response, name, body, vectors, cut, tokens), tokens


class EmbeddingRoute:
    def __init__(self, catalog: Catalog, metrics: Metrics) -> None:
        self._catalog = catalog
        self._metrics = metrics

    async def answer(self, request: Request) -> Response:
        body = await bodies.read(request, EmbeddingBody)
        name, model = await self._catalog.take(request, body.model, everlite.EmbeddingModel)
        start = time.monotonic()
        response = Response(status_code=CLIENT_LEFT)
        tokens = 0
        work = asyncio.create_task(_embed(name, model, body, Visit.of(request.scope)))
        try:
            if await while_wanted(work, request.receive):
                response, tokens = work.result()
        except (everlite.Error, ApiError) as error:
            response = ApiError.of(error).response(request.url.path)
        self._metrics.record(name, response.status_code, time.monotonic() - start, Usage(tokens, 0, 0))
        return response

"""Reads request bodies, and the fields that every generating route shares."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request

import everlite
from everlite_cli.server.errors import ApiError

MAX_BODY_BYTES = 2 << 20
MAX_CHOICES = 16
MAX_TOKENS = 1 << 20

Json = dict[str, Any]
Draft = str | everlite.Model
Limit = Annotated[int, Field(ge=-1, le=MAX_TOKENS)]  # -1 is the most
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]


class Fields(BaseModel):
    """Unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Fields that would change the answer and cannot be honoured -> the values, besides null, that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {}


class StreamOptions(Fields):
    include_usage: bool | None = None
    include_cache: bool | None = None  # ours: how full the cache is, in every chunk


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None  # OpenAI's wrapper, or the schema itself
    own_schema: Json | None = Field(None, alias="schema")  # the place that llama.cpp and /v1/responses use
    strict: bool | None = None

    @property
    def is_strict(self) -> bool:
        return bool(self.strict or (self.json_schema or {}).get("strict"))

    @property
    def constraint(self) -> Any:
        if self.type == "text":
            return None
        if self.own_schema is not None:
            return self.own_schema
        if self.json_schema is not None:
            bare = {key: value for key, value in self.json_schema.items() if key not in ("name", "strict")}
            return self.json_schema.get("schema", bare)
        if self.type == "json_object":
            return {"type": "object"}
        raise ApiError(400, "response_format.json_schema is missing", "response_format")


class Body(Fields):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "allowed_token_ids": [],
        "bad_words": [[]],
        "dry_multiplier": [0],
        "dynatemp_range": [0],
        "grammar": [""],
        "guided_choice": [],
        "guided_grammar": [],
        "guided_regex": [],
        "min_tokens": [0],
        "mirostat": [0],
        "stop_token_ids": [[]],
        "structured_outputs": [{}],
        "top_n_sigma": [-1, 0],
        "typical_p": [1],
        "use_beam_search": [False],
        "xtc_probability": [0],
    }

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Bias] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat | None = None
    json_schema: Json | None = None
    guided_json: Json | None = None
    priority: int | None = None
    ignore_eos: bool | None = None
    draft: Literal["auto", "off", "ngram", "dflash"] | None = None

    @property
    def constraint(self) -> Any:
        """The answer's schema, wherever the client has put it."""
        places = self.response_format and self.response_format.constraint, self.json_schema, self.guided_json
        return next((schema for schema in places if schema is not None), None)

    def limit(self, default: int) -> int:
        given = self.max_completion_tokens, self.max_tokens, self.n_predict, default
        limit = next(limit for limit in given if limit is not None)
        return MAX_TOKENS if limit == -1 else limit

    def options(self) -> everlite.Options:
        options: Any = self.model_dump(include={"temperature", "top_p", "min_p", "seed", "priority"})
        options |= self.model_dump(include={"presence_penalty", "frequency_penalty"})
        result: everlite.Options = options
        result["top_k"] = 0 if self.top_k == -1 else self.top_k  # -1 is vLLM's way to say all
        result["repetition_penalty"] = self.repetition_penalty
        if self.repetition_penalty is None:
            result["repetition_penalty"] = self.repeat_penalty
        result["stop"] = self.stop or None
        result["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        result["ignore_stop_tokens"] = bool(self.ignore_eos)
        result["json_schema"] = self.constraint
        result["strict_schema"] = bool(self.response_format and self.response_format.is_strict)
        return result


F = TypeVar("F", bound=Fields)


def validated(kind: type[F], fields: Json) -> F:
    for name, harmless in kind.UNSUPPORTED.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise ApiError.unsupported(name)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        deepest = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union, the branch that got furthest
        where = ".".join(str(part) for part in deepest["loc"] if isinstance(part, int) or part.isidentifier())
        raise ApiError(400, f"{where or 'the body':.200}: {deepest['msg']}", where[:200] or None) from None


def _parse(data: bytes) -> Any:
    """A character that the client cut in half, in UTF-8 or in an escape, becomes U+FFFD."""
    text = data.decode(json.detect_encoding(data), "replace")
    if "\\ud" in text or "\\uD" in text:
        unescaped = json.dumps(json.loads(text), ensure_ascii=False)
        text = unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return json.loads(text)


async def read(request: Request, kind: type[F]) -> F:
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    try:
        fields = _parse(bytes(data))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body must be valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return validated(kind, fields)

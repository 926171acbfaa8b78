"""Token arrays sent for embedding. In OpenAI's API they are ids of cl100k_base, which LangChain sends by default.

Read as the model's own ids they would give a vector of other words, so they are turned back into text.
"""

from typing import Any

import everlite
from everlite.common.errors import extra, first_line
from everlite_cli.server.errors import ApiError

ENCODING = "cl100k_base"
_REMEDY = "send text, as LangChain does with check_embedding_ctx_length=False"
_EDGE = 8  # tokens; a client that splits a long text cuts through words and characters
_SHORTEST_PIECE = 64  # tokens, for which the edges are forgiven


def _encoding() -> Any:
    tiktoken = extra("tiktoken", "serve")
    try:
        return tiktoken.get_encoding(ENCODING)
    except (OSError, ValueError) as error:
        message = f"token arrays need {ENCODING}, which tiktoken cannot fetch ({first_line(error):.80}); {_REMEDY}"
        raise ApiError(400, message, "input") from None


def _has_special_ends(ids: list[int], model: everlite.EmbeddingModel) -> bool:
    """Whether it begins and ends as the model's own tokenizer would have it."""
    frame = model.tokenizer.encode("")
    if not frame or len(ids) < len(frame):
        return False
    splits = range(len(frame) + 1) if len(frame) == 1 else range(1, len(frame))
    return any(ids[:before] + ids[len(ids) - len(frame) + before :] == frame for before in splits)


def _is_same(ids: list[int], again: list[int]) -> bool:
    if len(ids) < _SHORTEST_PIECE:
        return ids == again
    middle = ids[_EDGE:-_EDGE]
    return any(again[start : start + len(middle)] == middle for start in range(2 * _EDGE))


def text_of(ids: list[int], model: everlite.EmbeddingModel) -> str:
    """Refuses ids that the encoding would not have given for their text, since they are some other tokenizer's."""
    refusal = ApiError(
        400, f"token arrays must be of {ENCODING}, as in OpenAI's API, and not the model's; {_REMEDY}", "input"
    )
    if _has_special_ends(ids, model):
        raise refusal
    encoding = _encoding()
    try:
        text: str = encoding.decode(ids)
    except KeyError:
        raise refusal from None
    if not _is_same(ids, encoding.encode_ordinary(text)):
        raise refusal
    return text

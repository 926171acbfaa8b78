"""Token arrays sent for embedding. In OpenAI's API they are ids of cl100k_base, which LangChain sends by default.

Read as the model's own ids they would give a vector of other words, so they are turned back into text.
"""

from contextlib import suppress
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
    special = set(model.tokenizer.encode(""))
    return bool(special) and special <= {*ids[:1], *ids[-1:]}


def _is_canonical(encoding: Any, ids: list[int]) -> bool:
    """Whether the encoding gives these ids for their text."""
    again: list[int] = encoding.encode_ordinary(encoding.decode(ids))
    if len(ids) < _SHORTEST_PIECE:
        return ids == again
    middle = ids[_EDGE:-_EDGE]
    return any(again[start : start + len(middle)] == middle for start in range(2 * _EDGE))


def texts_of(arrays: list[list[int]], model: everlite.EmbeddingModel) -> list[str]:
    """Refuses another tokenizer's ids. One tokenizer made all the arrays, and the longest tells best which."""
    if not all(_has_special_ends(ids, model) for ids in arrays):
        encoding = _encoding()
        with suppress(KeyError):  # an id that the encoding lacks
            if _is_canonical(encoding, max(arrays, key=len)):
                return [encoding.decode(ids) for ids in arrays]
    message = f"token arrays must be of {ENCODING}, as in OpenAI's API, and not the model's; {_REMEDY}"
    raise ApiError(400, message, "input")

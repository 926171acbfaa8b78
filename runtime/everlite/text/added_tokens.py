"""A tokenizer's added tokens: those that a checkpoint lists outside tokenizer.json, and edits to that file's list."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from everlite.common import records
from everlite.common.errors import Error


@dataclass(frozen=True)
class AddedToken:
    """An entry of `added_tokens` in tokenizer.json, less its id."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


def parse(entry: object, where: str, special: bool = False) -> AddedToken:
    """transformers saves a token as its text, or as an object with any of its flags. `special` is the default."""
    if isinstance(entry, str):
        entry = {"content": entry}
    if isinstance(entry, dict):
        special = entry.get("special", special)
        entry = {"special": special, "normalized": not special} | entry
    try:
        return records.build(AddedToken, entry, where)
    except ValueError as error:
        raise Error(f"the tokenizer's settings are wrong ({error}); save the tokenizer again") from None


def in_id_order(entries: Iterable[tuple[Any, AddedToken]], where: str) -> list[AddedToken]:
    try:
        return [token for _, token in sorted(entries, key=lambda entry: int(entry[0]))]
    except (TypeError, ValueError, OverflowError):
        raise Error(f"{where} has an id that is not a whole number; save the tokenizer again") from None


def _base_ids(model: Mapping[str, Any]) -> Mapping[str, int]:
    vocab = model["vocab"]
    if isinstance(vocab, dict):
        return vocab
    return {piece: index for index, (piece, _) in enumerate(vocab)}  # Unigram: pieces and their scores


def size_bound(source: str) -> int:
    """No id of this tokenizer.json reaches it."""
    spec = json.loads(source)
    return max(_base_ids(spec["model"]).values(), default=0) + 1 + len(spec.get("added_tokens") or [])


def edited(source: str, add: Iterable[AddedToken] = (), remove: Collection[str] = ()) -> str:
    """A valid tokenizer.json with another list of added tokens. One that is there already only takes the new flags.

    Ids are given as the tokenizers library gives them, whatever a file says: a piece of the base vocabulary keeps
    its own, and any other takes the next.
    """
    spec = json.loads(source)
    entries = {entry["content"]: entry for entry in spec.get("added_tokens") or []}
    for token in add:
        entries[token.content] = dataclasses.asdict(token)
    base_ids = _base_ids(spec["model"])
    next_id = len(spec["model"]["vocab"])
    spec["added_tokens"] = []
    for content, entry in entries.items():
        if content in remove:
            continue
        token_id = base_ids.get(content, next_id)
        next_id = max(next_id, token_id + 1)
        spec["added_tokens"].append(entry | {"id": token_id})
    return json.dumps(spec, separators=(",", ":"))

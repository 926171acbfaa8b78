"""A SentencePiece model behind the tokenizer's interface."""

import functools
import re
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from everlite.common.errors import Error, extra, first_line
from everlite.text.added_tokens import AddedToken
from everlite.text.tokenizer import Tokenizer

# A later field of a protocol buffer overrides an earlier one. This is normalizer_spec, with add_dummy_prefix and
# remove_extra_whitespaces off, for text that follows a special token.
_KEEP_SPACES = b"\x1a\x04\x18\x00\x20\x00"


class _Backend:
    """The calls that `Tokenizer` makes of the tokenizers library."""

    def __init__(self, model: bytes, template: str, stop_tokens: Collection[int]) -> None:
        processor = extra("sentencepiece", "litertlm").SentencePieceProcessor
        try:
            self.whole, self._rest = (processor(model_proto=m) for m in (model or b"?", model + _KEEP_SPACES))
        except (RuntimeError, OSError, ValueError) as error:
            raise Error(f"sentencepiece cannot read the tokenizer: {first_line(error)}") from None
        # Turn markers are often ordinary pieces, and then only their use tells them apart.
        marks = {self.whole.piece_to_id(mark) for mark in re.findall(r"<[^<>\s]+>", template)} - {self.whole.unk_id()}
        ids = sorted({*marks, *stop_tokens, *filter(self.whole.is_control, range(len(self.whole)))})
        self.added_tokens = {i: AddedToken(self.whole.id_to_piece(i), special=True) for i in ids if i < len(self.whole)}
        self._ids = {token.content: i for i, token in self.added_tokens.items()}
        self._pattern = re.compile("({})".format("|".join(map(re.escape, sorted(self._ids, key=len)[::-1])) or "(?!)"))

    def encode(self, text: str, add_special_tokens: bool, encode_special_tokens: bool = False) -> SimpleNamespace:
        ids = []
        for index, part in enumerate(self._pattern.split(text)):  # text, token, text, ...
            if not index % 2:
                ids += (self._rest if index else self.whole).encode(part)
            else:
                ids += (
                    self._rest.encode(part[0]) + self._rest.encode(part[1:])
                    if encode_special_tokens
                    else [self._ids[part]]
                )
        return SimpleNamespace(ids=ids)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        text, run = "", []
        for token in ids:
            if token not in self.added_tokens:
                run += [token] * (token < len(self.whole))
            elif not skip_special_tokens:
                text, run = (
                    text + (self._rest if text else self.whole).decode(run) + self.added_tokens[token].content,
                    [],
                )
        return str(text + (self._rest if text else self.whole).decode(run))


class PieceTokenizer(Tokenizer):
    def __init__(self, model: bytes, stop_tokens: Collection[int], template: str | None, *rest: Any) -> None:
        self._open = functools.partial(_Backend, model, template or "", stop_tokens)
        super().__init__("", template, *rest)

    def _load(self) -> Any:
        return self._open()

    def same_tokens(self, other: Tokenizer) -> bool:
        return other is self

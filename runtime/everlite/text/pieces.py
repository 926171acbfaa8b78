"""A SentencePiece model behind the tokenizer's interface."""

import functools
import re
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from everlite.common.errors import Error, extra, first_line
from everlite.text.added_tokens import AddedToken
from everlite.text.tokenizer import Tokenizer, any_of

# A later field of a protocol buffer overrides an earlier one. This is normalizer_spec, with add_dummy_prefix and
# remove_extra_whitespaces off, for text that follows a special token.
_KEEP_SPACES = b"\x1a\x04\x18\x00\x20\x00"


class _Backend:
    """The calls that `Tokenizer` makes of the tokenizers library."""

    def __init__(self, model: bytes, template: str, stop_tokens: Collection[int]) -> None:
        processor = extra("sentencepiece", "litertlm").SentencePieceProcessor
        try:
            self.whole = processor(model_proto=model or b"?")  # an empty one would pass for none, and not fail
            self._rest = processor(model_proto=model + _KEEP_SPACES)
        except (RuntimeError, OSError, ValueError) as error:
            raise Error(f"sentencepiece cannot read the tokenizer: {first_line(error)}") from None
        # Turn markers are often ordinary pieces, and then only their use tells them apart.
        marks = {self.whole.piece_to_id(mark) for mark in re.findall(r"<[^<>\s]+>", template)} - {self.whole.unk_id()}
        ids = sorted({*marks, *stop_tokens, *filter(self.whole.is_control, range(len(self.whole)))})
        self.added_tokens = {i: AddedToken(self.whole.id_to_piece(i), special=True) for i in ids if i < len(self.whole)}
        self._ids = {token.content: i for i, token in self.added_tokens.items()}
        self._pattern = any_of(self._ids)

    def encode(self, text: str, add_special_tokens: bool, encode_special_tokens: bool = False) -> SimpleNamespace:
        first, *rest = self._pattern.split(text)  # text, token, text, ...
        ids = self.whole.encode(first)
        for token, part in zip(rest[::2], rest[1::2], strict=True):
            if encode_special_tokens:  # in two halves, so that it is not found whole
                ids += self._rest.encode(token[0]) + self._rest.encode(token[1:])
            else:
                ids.append(self._ids[token])
            ids += self._rest.encode(part)
        return SimpleNamespace(ids=ids)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        text = ""
        run: list[int] = []
        for token in ids:
            if token in self.added_tokens:
                if not skip_special_tokens:
                    text = self._extended(text, run) + self.added_tokens[token].content
                    run = []
            elif token < len(self.whole):
                run.append(token)
        return self._extended(text, run)

    def _extended(self, text: str, run: list[int]) -> str:
        if not text:
            return str(self.whole.decode(run))
        return text + str(self._rest.decode(run))


class PieceTokenizer(Tokenizer):
    def __init__(
        self,
        model: bytes,
        stop_tokens: Collection[int],
        template: str | None,
        special_tokens: Mapping[str, str],
        vocabulary: int,
        start: int | None = None,
    ) -> None:
        self._open = functools.partial(_Backend, model, template or "", stop_tokens)
        super().__init__("", template, special_tokens, vocabulary, start)

    @property
    def processor(self) -> Any:
        """sentencepiece's own."""
        return self._backend.whole

    def _load(self) -> Any:
        return self._open()

    def same_tokens(self, other: Tokenizer) -> bool:
        return other is self

"""Turns one voice's tokens into text, as they come."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass

from everlite._speech.log import Log
from everlite.text.stream import Detokenizer
from everlite.text.tokenizer import Tokenizer

_LANGUAGE_TAG = re.compile(r"\s*<([a-z]{2,3}-[A-Za-z]{2,4})>")
_RUNS = re.compile(r"\s+|\S+")


def find_anchor(tokenizer: Tokenizer, vocabulary: int) -> list[int]:
    """A plain token, for the detokenizer."""
    for token in range(vocabulary):
        if tokenizer.decode_ids([token]).isalnum():
            return [token]
    return []


@dataclass(frozen=True)
class Writer:
    tokenizer: Tokenizer
    detokenizer: Detokenizer  # only its copies are pushed to
    tokens: Log[tuple[int, int]]  # each with its frame
    pieces: Log[tuple[str, int]]  # of words, each with its frame; one that follows white space starts with a space
    language: str | None = None
    after_space: bool = False

    @classmethod
    def empty(cls, tokenizer: Tokenizer, anchor: list[int]) -> "Writer":
        return cls(tokenizer, Detokenizer(tokenizer.decode_ids, anchor, continues=True), Log([]), Log([]))

    def extended(self, tokens: Sequence[tuple[int, int]]) -> tuple["Writer", str]:
        """Takes tokens with their frames. Also returns the new text."""
        if not tokens:
            return self, ""
        detokenizer = copy.deepcopy(self.detokenizer, {id(self.tokenizer): self.tokenizer})
        language = self.language
        after_space = self.after_space
        pieces: list[tuple[str, int]] = []
        for token, frame in tokens:
            tag = _LANGUAGE_TAG.fullmatch(self.tokenizer.decode_ids([token], skip_special_tokens=False))
            if tag:
                language = tag[1]
                continue
            for run in _RUNS.findall(detokenizer.push(token)):
                if run.isspace():
                    after_space = True
                    continue
                is_first = not pieces and not self.pieces.length
                if after_space and not is_first:
                    run = " " + run
                pieces.append((run, frame))
                after_space = False
        all_tokens = self.tokens.extended(tokens)
        writer = Writer(self.tokenizer, detokenizer, all_tokens, self.pieces.extended(pieces), language, after_space)
        return writer, "".join(text for text, _ in pieces)

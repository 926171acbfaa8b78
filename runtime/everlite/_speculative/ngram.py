"""Drafts by look-up: what followed the last few tokens before is likely to follow them again."""

from array import array
from collections.abc import Sequence

from everlite._engine.cache import Step
from everlite._speculative.guesses import Guesses

_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_EVEN_ODDS = 2.5  # a match of about this many tokens goes on half of the time


def _continuation(tokens: "array[int]", depth: int) -> Guesses:
    """Follows the latest of the longest matches."""
    data, size = tokens.tobytes(), tokens.itemsize
    matched = follows = 0
    for length in _LENGTHS:
        ending = data[-length * size :]
        at = data.rfind(ending, 0, -size)
        while at > 0 and at % size:  # it straddles tokens
            at = data.rfind(ending, 0, at + len(ending) - 1)
        if at < 0:
            break
        matched, follows = length, at // size + length
    if not matched:
        return {}
    path = (tuple(tokens[follows : follows + depth]) * depth)[:depth]  # a match near the end is a loop
    return {path[: i + 1]: (matched + i) / (matched + i + _EVEN_ODDS) for i in range(depth)}


class Lookup:
    free = True

    def guess(self, steps: Sequence[Step], depths: Sequence[int]) -> list[Guesses]:
        return [_continuation(s.cache.tokens[-s.cache.rule.context :], d) for s, d in zip(steps, depths, strict=True)]

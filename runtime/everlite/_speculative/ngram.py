"""Drafts by look-up: what followed the last few tokens before is likely to follow them again."""

from array import array

from everlite._backends.backend import Step
from everlite._speculative.guesses import Guesses

_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_EVEN_ODDS = 2.5  # a match of about this many tokens goes on half of the time


def continuation(tokens: "array[int]", depth: int) -> Guesses:
    """Follows the latest of the longest matches."""
    data = tokens.tobytes()
    size = tokens.itemsize
    matched = 0
    follows = 0
    for length in _LENGTHS:
        ending = data[-length * size :]
        at = data.rfind(ending, 0, -size)
        while at > 0 and at % size:  # it straddles tokens
            at = data.rfind(ending, 0, at + len(ending) - 1)
        if at < 0:
            break
        matched = length
        follows = at // size + length
    if not matched:
        return {}
    path = (tuple(tokens[follows : follows + depth]) * depth)[:depth]  # a match near the end is a loop
    return {path[: i + 1]: (matched + i) / (matched + i + _EVEN_ODDS) for i in range(depth)}


class Lookup:
    free = True

    def guess(self, steps: list[Step], depths: list[int]) -> list[Guesses]:
        recent = [step.sequence.tokens[-step.sequence.rule.context :] for step in steps]
        return list(map(continuation, recent, depths))

"""Chooses Whisper's next token greedily, within its rules for timestamps, and notices loops."""

import math
from collections.abc import Sequence

import numpy as np

from everlite.common.arrays import Array
from everlite.format.seq2seq import Seq2SeqManifest

_LEAST_REPEATS = 4  # a loop has so many turns,
_LEAST_LOOP_TOKENS = 32  # and so many tokens
_LATEST_FIRST_TIMESTAMP = 50  # frames


def loop_start(tokens: Sequence[int]) -> int | None:
    """If the tokens end in a loop, the index at which its second turn starts."""
    for period in range(1, len(tokens) // _LEAST_REPEATS + 1):
        length = max(_LEAST_REPEATS * period, _LEAST_LOOP_TOKENS)
        if tokens[-1] != tokens[-1 - period] or length > len(tokens):
            continue
        if tokens[period - length :] == tokens[-length:-period]:
            start = len(tokens) - length
            while start and tokens[start - 1] == tokens[start - 1 + period]:
                start -= 1
            return start + period
    return None


class Chooser:
    def __init__(self, manifest: Seq2SeqManifest, timestamps: bool) -> None:
        self.timestamps = timestamps and manifest.vocabulary > manifest.tokens.no_timestamps + 1
        self._end = manifest.tokens.end
        self._zero = manifest.tokens.no_timestamps + 1  # the first timestamp
        self._suppressed = np.array(manifest.suppress_tokens, np.int64)
        self._suppressed_first = manifest.begin_suppress_tokens

    def choose(self, logits: Array, tokens: Sequence[int]) -> tuple[int, float]:
        """The token after `tokens`, and its log-probability. It overwrites `logits`."""
        logits[self._suppressed] = -np.inf
        if not tokens:
            logits[self._suppressed_first] = -np.inf
        if self.timestamps:
            self._apply_timestamp_rules(logits, tokens)
        else:
            logits = logits[: self._end + 1]
        token = int(logits.argmax())
        weights = np.exp(logits - logits[token])
        if self.timestamps and token < self._zero and weights[self._zero :].sum() > 1:  # together they beat it
            token = self._zero + int(weights[self._zero :].argmax())
        return token, math.log(weights[token] / weights.sum())

    def _apply_timestamp_rules(self, logits: Array, tokens: Sequence[int]) -> None:
        """A segment is a timestamp, some text, and a later timestamp. The next starts no earlier."""
        zero = self._zero
        logits[self._end + 1 : zero] = -np.inf
        if not tokens:
            logits[:zero] = -np.inf
            logits[zero + _LATEST_FIRST_TIMESTAMP + 1 :] = -np.inf
            return
        times = [token for token in tokens if token >= zero]
        if tokens[-1] < zero:
            logits[zero : times[-1] + 1] = -np.inf
        elif len(times) % 2:
            logits[zero:] = -np.inf
        else:
            logits[: self._end] = -np.inf
            logits[zero : times[-1]] = -np.inf

"""Transcribing one window, as a task for the scheduler: encode, listen for the language, decode greedily, align."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from everlite._engine.task import Task
from everlite._speech.whisper.backend import Decoded, Rows
from everlite._speech.whisper.choosing import Chooser, loop_start
from everlite._state.kv import KVCache
from everlite.common.arrays import Array
from everlite.format.seq2seq import FRAME_SAMPLES, Seq2SeqManifest

_SAME_LANGUAGE = 0.02  # the probability down to which a window is taken to be in the language of the one before


class Encode(NamedTuple):
    samples: Array


class Align(NamedTuple):
    cache: KVCache
    queries: Array
    first_row: int  # that predicts a token of the text
    frames: int  # of the encoder, that have audio


Work = Encode | Rows | Align


class Instruction(NamedTuple):
    language: str | None  # None to detect it
    prompt: Sequence[int]
    translate: bool
    timestamps: bool = False  # whether the text is written in timed segments


@dataclass(frozen=True)
class Heard:
    """Replaced whole at each step."""

    tokens: tuple[int, ...]  # of the text, with any timestamps
    logprobs: tuple[float, ...]
    language: str | None = None
    no_speech: float | None = None  # a probability; None until the decoder has listened
    read: int = 0  # tokens in the KV cache
    ending: float | None = None  # the log-probability of the end token, or 0 if the text was cut
    cut: bool = False  # it looped, or filled the context
    frames: tuple[int, ...] | None = None  # where each token starts, and the last ends


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


class WindowTask(Task[Work, Any]):
    """It changes no stream. Its owner commits `heard`, or drops it and has the window run again."""

    def __init__(
        self,
        manifest: Seq2SeqManifest,
        samples: Array,
        instruction: Instruction,
        given: Heard,
        earlier: "WindowTask | None",
        live: bool,
    ) -> None:
        """`given` has tokens that the text must start with, and the language so far, unless `earlier` will tell it."""
        super().__init__(priority=int(live), live=live)
        self._manifest = manifest
        self._samples = samples
        self._instruction = instruction
        self._given = len(given.tokens)
        self._earlier = earlier
        self.cache: KVCache | None = None
        self._queries = np.zeros(0, np.float32)  # [positions, alignment heads * head size]
        self._chooser = Chooser(manifest, instruction.timestamps)
        self.heard = given

    @property
    def finished(self) -> bool:
        return self.heard.frames is not None

    def free(self) -> None:
        self.cache = None
        self._queries = np.zeros(0, np.float32)

    def plan(self, most_rows: int) -> Work:
        heard = self.heard
        if self.cache is None:
            return Encode(self._samples)
        if heard.no_speech is None:
            return Rows(self.cache, 0, [self._manifest.tokens.start])
        prefix = self._prefix()
        if heard.ending is None:
            return Rows(self.cache, heard.read, [*prefix, *heard.tokens][heard.read :])
        start = prefix.index(self._manifest.tokens.start)
        queries = self._queries[start : len(prefix) + len(heard.tokens)]
        return Align(self.cache, queries, len(prefix) - 1 - start, math.ceil(len(self._samples) / FRAME_SAMPLES))

    def accept(self, output: Any) -> int:
        if isinstance(output, KVCache):
            width = len(self._manifest.alignment_heads) * self._manifest.cache.head_size
            self._queries = np.zeros((self._manifest.max_context, width), np.float32)
            self.cache = output
            return self._manifest.frames
        if not isinstance(output, Decoded):
            self.heard = replace(self.heard, frames=tuple(output))
            return 0
        if self.heard.no_speech is None:
            self.heard = self._listened(output.logits)
        else:
            self.heard = self._written(output)
        return len(output.queries)

    def _prefix(self) -> list[int]:
        control = self._manifest.tokens
        prefix = [control.start]
        if self._instruction.prompt:
            prefix = [control.previous, *self._instruction.prompt, control.start]
        task = control.translate if self._instruction.translate else control.transcribe
        if task is not None and self.heard.language:
            prefix += [self._manifest.languages[self.heard.language], task]
        if not self._chooser.timestamps:
            prefix.append(control.no_timestamps)
        return prefix

    def _listened(self, logits: Array) -> Heard:
        """After the start token alone, the logits tell the language, and whether anything is said."""
        no_speech = float(_softmax(logits)[self._manifest.tokens.no_speech])
        language = self._instruction.language
        if not language:
            languages = self._manifest.languages
            chances = dict(zip(languages, _softmax(logits[list(languages.values())]), strict=True))
            language = (self._earlier or self).heard.language
            if not language or (chances[language] < _SAME_LANGUAGE and not self._given):
                language = max(chances, key=chances.__getitem__)
        return replace(self.heard, language=language, no_speech=no_speech)

    def _written(self, output: Decoded) -> Heard:
        manifest = self._manifest
        heard = self.heard
        read = heard.read + len(output.queries)
        self._queries[heard.read : read] = output.queries
        token, logprob = self._chooser.choose(output.logits, heard.tokens)
        if token == manifest.tokens.end:
            return replace(heard, read=read, ending=logprob)
        if read == manifest.max_context:
            return replace(heard, read=read, ending=0.0, cut=True)
        tokens = (*heard.tokens, token)
        logprobs = (*heard.logprobs, logprob)
        places = [index for index, token in enumerate(tokens) if token < manifest.tokens.end]  # of the text
        second_turn = loop_start([tokens[index] for index in places])
        if second_turn is None:
            return Heard(tokens, logprobs, heard.language, heard.no_speech, read)
        stop = min(max(places[second_turn], self._given), len(heard.tokens))
        return replace(heard, tokens=tokens[:stop], logprobs=logprobs[:stop], read=read, ending=0.0, cut=True)

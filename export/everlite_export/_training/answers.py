"""The model's own greedy answers, with what a drafter sees of them and what it should learn. They are kept on disk."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

import everlite
from everlite.common import files
from everlite.common.arrays import Array
from everlite_export._notices import warn

WAVE = 32  # answers written at once
_LONGEST_PROMPT = 512  # tokens
_LONGEST_ANSWER = 192  # tokens


@dataclass(frozen=True)
class Answer:
    tokens: Array  # [length]: the prompt, then the answer
    start: int  # of the answer
    features: Array  # bfloat16 [length - 1, (captures + 1) * width]: each token's captures, then the head's input


class PromptEncoder:
    """Encodes prompts as a user's would be. It warns once, at the first that is too long and has to be cut."""

    def __init__(self, model: everlite.Model) -> None:
        self._tokenizer = model.tokenizer
        self._chat = everlite.describe_bundle(model.path).chat
        self._limit = min(_LONGEST_PROMPT, model.context // 2)
        self._warned = False

    def encode(self, prompt: str) -> list[int]:
        if self._chat:
            ids = self._tokenizer.encode_chat([{"role": "user", "content": prompt}])
        else:
            ids = self._tokenizer.encode(prompt)
        if len(ids) > self._limit and not self._warned:
            self._warned = True
            warn(
                f"training prompts over {self._limit} tokens are cut to their last {self._limit};"
                f" the first has {len(ids)}, and begins {prompt[:40]!r}"
            )
        return ids[-self._limit :]


def _note(rows: list[tuple[Array, Array]], position: int, captures: Array, hidden: Array) -> None:
    rows[position:] = zip(captures.copy(), hidden.copy(), strict=True)


def write_wave(
    model: everlite.Model, prompts: Sequence[list[int]], to_head: Callable[[Array], Array], folder: Path
) -> None:
    """`to_head` turns the last layer's output into the head's input. The folder appears whole or not at all."""
    sessions = [model.session() for _ in prompts]
    seen: list[list[tuple[Array, Array]]] = [[] for _ in prompts]
    for session, ids, rows in zip(sessions, prompts, seen, strict=True):
        session.observe(functools.partial(_note, rows))
        session.feed(ids[:-1])
    limit = min(_LONGEST_ANSWER, model.context // 2)
    streams = [
        session.stream(ids[-1:], limit, temperature=0, draft="off")
        for session, ids in zip(sessions, prompts, strict=True)
    ]
    while streams:  # in turns, so that they share their steps
        streams = [stream for stream in streams if next(stream, None)]
    tokens = [session.tokens for session in sessions]
    read = [row for rows, ids in zip(seen, tokens, strict=True) for row in rows[: len(ids) - 1]]
    captures, hidden = map(np.array, zip(*read, strict=True))
    features = np.concatenate([captures, to_head(hidden)], axis=1)
    with files.staging(folder.parent) as scratch:
        new = scratch / "wave"
        new.mkdir()
        np.save(new / "features.npy", features.astype(ml_dtypes.bfloat16).view(np.uint16))
        np.save(new / "tokens.npy", np.concatenate(tokens).astype(np.int32))
        np.save(new / "lengths.npy", [(len(prompt), len(ids)) for prompt, ids in zip(prompts, tokens, strict=True)])
        files.rename(new, folder)


def read_wave(folder: Path) -> list[Answer]:
    """Leaves out answers too short to learn from."""
    features = np.load(folder / "features.npy", mmap_mode="r").view(ml_dtypes.bfloat16)
    tokens = np.load(folder / "tokens.npy")
    answers = []
    for start, length in np.load(folder / "lengths.npy").tolist():
        answers.append(Answer(tokens[:length], start, features[: length - 1]))
        tokens = tokens[length:]
        features = features[length - 1 :]
    return [answer for answer in answers if len(answer.tokens) > answer.start + 1]

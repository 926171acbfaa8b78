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

WAVE = 32  # answers written at once
_LONGEST_PROMPT, _LONGEST_ANSWER = 512, 192


@dataclass(frozen=True)
class Answer:
    tokens: Array  # [length]: the prompt, then the answer
    start: int  # of the answer
    features: Array  # bfloat16 [length - 1, (captures + 1) * width]: each token's captures, then the head's input


def _encoded(model: everlite.Model, prompt: str) -> list[int]:
    tokenizer, chat = model.tokenizer, everlite.describe_bundle(model.path).chat
    ids = tokenizer.encode_chat([{"role": "user", "content": prompt}]) if chat else tokenizer.encode(prompt)
    return ids[-min(_LONGEST_PROMPT, model.context // 2) :]


def _note(rows: list[tuple[Array, Array]], position: int, captures: Array, hidden: Array) -> None:
    rows[position:] = zip(captures.copy(), hidden.copy(), strict=True)


def write_wave(model: everlite.Model, prompts: Sequence[str], to_head: Callable[[Array], Array], folder: Path) -> None:
    """`to_head` turns the last layer's output into the head's input. The folder appears whole or not at all."""
    sessions, encoded = [model.session() for _ in prompts], [_encoded(model, prompt) for prompt in prompts]
    seen: list[list[tuple[Array, Array]]] = [[] for _ in prompts]
    for session, ids, rows in zip(sessions, encoded, seen, strict=True):
        session.observe(functools.partial(_note, rows))
        session.feed(ids[:-1])
    limit = min(_LONGEST_ANSWER, model.context // 2)
    streams = [s.stream(ids[-1:], limit, temperature=0, draft="off") for s, ids in zip(sessions, encoded, strict=True)]
    while streams:  # in turns, so that they share their steps
        streams = [stream for stream in streams if next(stream, None)]
    tokens = [session.tokens for session in sessions]
    read = [row for rows, ids in zip(seen, tokens, strict=True) for row in rows[: len(ids) - 1]]
    captures, hidden = map(np.array, zip(*read, strict=True))
    features = np.concatenate([captures, to_head(hidden)], axis=1)
    with files.staging(folder.parent) as scratch:
        (new := scratch / "wave").mkdir()
        np.save(new / "features.npy", features.astype(ml_dtypes.bfloat16).view(np.uint16))
        np.save(new / "tokens.npy", np.concatenate(tokens).astype(np.int32))
        np.save(new / "lengths.npy", [(len(prompt), len(ids)) for prompt, ids in zip(encoded, tokens, strict=True)])
        files.rename(new, folder)


def read_wave(folder: Path) -> list[Answer]:
    """Leaves out answers too short to learn from."""
    features = np.load(folder / "features.npy", mmap_mode="r").view(ml_dtypes.bfloat16)
    tokens, answers = np.load(folder / "tokens.npy"), []
    for start, length in np.load(folder / "lengths.npy").tolist():
        answers.append(Answer(tokens[:length], start, features[: length - 1]))
        tokens, features = tokens[length:], features[length - 1 :]
    return [answer for answer in answers if len(answer.tokens) > answer.start + 1]

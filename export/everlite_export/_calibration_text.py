"""The tokens that calibration runs on: the user's text, or what the model writes itself."""

from pathlib import Path

import numpy as np

import everlite
from everlite.common.arrays import Array
from everlite_export._progress import progress

PIECES = 32
LENGTH = 384  # tokens in a piece
_FEWEST_TOKENS = 512

# Beginnings of many kinds of text, so that the model does not write in one register.
_OPENINGS = [
    "The harbour was empty when she",
    "Chapter 3\n\n",
    "def parse(",
    "The history of",
    "Dear Sir,\n\n",
    '"I never said that," he',
    "In this paper we",
    "Ingredients:\n",
    "Officials said on Tuesday that",
    "Let x be",
    "My grandfather used to",
    "#include <",
    "La ville de",
    "It is often supposed that",
    "Q: Why",
    "That winter, we",
    "| Name | Year |",
    "The patient was",
    "Ugh, so yesterday I",
    "Section 4. The tenant",
]
_REQUESTS = [
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. How fast is it going? Show your steps.",
    "Tell me a story about a lighthouse keeper.",
    "Plan a weekend in a city of your choice.",
    "Describe three animals as JSON.",
    "What caused the fall of the Roman Empire?",
    "Write a short poem, and then discuss it.",
    "Draft an email asking for a day off.",
    "Compare renting with buying a home.",
    "Wie backt man Brot?",
    "My laptop will not start. What should I try?",
]


def written_by(model: everlite.Model) -> Array:
    """[pieces, length]. Seeded, and sampled from the model's whole distribution but for its far tail."""
    prompts = [model.tokenizer.encode(text) for text in _OPENINGS]
    for request in _REQUESTS:
        try:
            prompts.append(model.tokenizer.encode_chat([{"role": "user", "content": request}]))
        except everlite.Error:  # a base model
            prompts.append(model.tokenizer.encode(request))
    length = min(LENGTH, model.context)
    pieces = [prompt[: length // 2] for prompt in prompts[:PIECES]]
    plain: everlite.Options = {
        "temperature": 1,
        "top_k": 0,
        "top_p": 0.98,
        "min_p": 0,
        "repetition_penalty": 1,
        "ignore_stop_tokens": True,
        "draft": "off",
    }
    total = sum(length - len(piece) for piece in pieces)
    with progress("Writing calibration text", total, " tokens") as bar:
        streams = []
        for seed, piece in enumerate(pieces):
            plain["seed"] = seed
            streams.append(model.session().stream(piece, length - len(piece), **plain))
        for first in range(0, len(streams), model.max_sessions):
            group = slice(first, first + model.max_sessions)
            for _ in range(length):  # in turns, so that they share their steps
                for piece, stream in zip(pieces[group], streams[group], strict=True):
                    chunk = next(stream, None)
                    if chunk:
                        piece += chunk.tokens
                        bar.update(len(chunk.tokens))
    return np.array(pieces)


def read_from(path: Path, tokenizer: everlite.Tokenizer, limit: int) -> Array:
    """[pieces, length], spread evenly over the file. `limit` is the model's longest context."""
    ids = tokenizer.encode(everlite.read_text(path), add_special_tokens=False)
    if len(ids) < _FEWEST_TOKENS:
        raise everlite.Error(
            f"{path} has {len(ids)} tokens; calibration needs {_FEWEST_TOKENS}, and uses {PIECES * LENGTH}"
        )
    bos = tokenizer.encode("")[:1]
    length = min(LENGTH, limit) - len(bos)
    starts = np.linspace(0, len(ids) - length, min(PIECES, len(ids) // length), dtype=int)
    return np.array([bos + ids[start : start + length] for start in starts])

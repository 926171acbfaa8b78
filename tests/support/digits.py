"""Strings of spoken digits, from the Free Spoken Digit Dataset (Zohar Jackson and contributors; CC BY-SA 4.0)."""

import io
import tarfile
from pathlib import Path

import numpy as np
import soundfile
import soxr

from support.paths import FIXTURES

CHECKPOINT = FIXTURES / "digits"
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def clips(archive, part):
    """(digit, speaker, samples at 16 kHz) for each clip of `train` or `test`."""
    result = []
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.name.startswith(part) and member.name.endswith(".wav"):
                digit, speaker, _ = Path(member.name).stem.split("_")
                samples, rate = soundfile.read(io.BytesIO(tar.extractfile(member).read()), dtype="float32")
                result.append((int(digit), speaker, soxr.resample(samples, rate, 16000)))
    return result


def strings(some_clips, length=6):
    """(words, samples) for each of the clips once, in a shuffled order, with pauses of 0.1 to 0.4 s."""
    random = np.random.default_rng(0)
    for group in random.permutation(len(some_clips)).reshape(-1, length):
        parts = [part for i in group for part in (np.zeros(random.integers(1600, 6400)), some_clips[i][2])]
        yield [WORDS[some_clips[i][0]] for i in group], np.concatenate([*parts, np.zeros(6400)], dtype=np.float32)


def word_errors(wanted, found):
    row = list(range(len(found) + 1))
    for word in wanted:
        previous, row = row, [row[0] + 1]
        for index, other in enumerate(found):
            row.append(min(previous[index] + (word != other), previous[index + 1] + 1, row[-1] + 1))
    return row[-1]

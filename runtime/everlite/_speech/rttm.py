"""Reads who speaks when from an RTTM file."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from everlite._speech.activity import MAX_SPEAKERS, Activity
from everlite.common.errors import Error
from everlite.common.text_files import read_text
from everlite.format.manifest import FRAME_SECONDS

_MAX_SECONDS = 100 * 3600
_MAX_FIELDS = 10
_OTHER_ROWS = {"SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER"}
_OTHER_ROWS |= {"EDIT", "IP", "SU", "CB", "A/P"}


class _Turn(NamedTuple):
    speaker: str
    start: float  # seconds
    end: float


def _parse_turn(fields: list[str]) -> _Turn | None:
    if fields[0].upper() != "SPEAKER" or len(fields) > _MAX_FIELDS:
        return None
    try:
        start = float(fields[3])
        length = float(fields[4])
        speaker = fields[7]
    except (ValueError, IndexError):
        return None
    if start >= 0 and length >= 0 and start + length <= _MAX_SECONDS:
        return _Turn(speaker, start, start + length)
    return None


def _turns_by_recording(file: Path) -> dict[str, list[_Turn]]:
    recordings = defaultdict(list)
    for number, line in enumerate(read_text(file).split("\n"), 1):
        fields = line.partition(";;")[0].lstrip("\ufeff").split()  # joined files have marks in the middle
        if not fields or fields[0][0] in "#;" or fields[0].upper() in _OTHER_ROWS:
            continue
        turn = _parse_turn(fields)
        if turn is None:
            form = "SPEAKER talk 1 START SECONDS <NA> <NA> NAME <NA> <NA>"
            raise Error(f"line {number} of {file} must look like `{form}`, within 100 hours")
        recordings[fields[1]].append(turn)
    return recordings


def _turns(file: Path, recording: str | None) -> list[_Turn]:
    recordings = _turns_by_recording(file)
    if not recordings:
        raise Error(f"{file} has no SPEAKER lines")
    if len(recordings) == 1:
        return next(iter(recordings.values()))
    if recording not in recordings:
        names = ", ".join(recordings)
        raise Error(f"{file} describes several recordings ({names:.100}), and none is named as the audio")
    return recordings[recording]


def _frame(seconds: float) -> int:
    """A frame is active if its middle lies in a turn."""
    return math.ceil(seconds / FRAME_SECONDS - 0.5 - 1e-6)


def read_rttm(file: Path, recording: str | None) -> Activity:
    """Speakers are in order of first speech. Of several recordings, it takes the one with that name."""
    turns = sorted(_turns(file, recording), key=lambda turn: (turn.start, turn.speaker))
    names = tuple(dict.fromkeys(turn.speaker for turn in turns))
    if len(names) > MAX_SPEAKERS:
        raise Error(f"{file} has {len(names)} speakers, and the limit is {MAX_SPEAKERS}")
    active = np.zeros((len(names), max(_frame(turn.end) for turn in turns)), bool)
    marked = [0] * len(names)  # frames, so that many long turns cost no more than one
    for turn in turns:
        speaker = names.index(turn.speaker)
        stop = _frame(turn.end)
        active[speaker, max(_frame(turn.start), marked[speaker]) : stop] = True
        marked[speaker] = max(marked[speaker], stop)
    return Activity(names, active.T, complete=True)

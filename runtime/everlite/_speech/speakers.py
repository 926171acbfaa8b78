"""Who speaks when: from an RTTM file, or as an array with a row for each 80 ms and a column for each speaker."""

import math
import os
from collections import defaultdict
from pathlib import PurePath

import numpy as np

from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.common.text_files import read_text
from everlite.format.bundle import PathLike
from everlite.format.manifest import FRAME_SECONDS

MAX_SPEAKERS, MAX_SECONDS = 32, 360_000
_OTHER_ROWS = {"SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER"}
_OTHER_ROWS |= {"EDIT", "IP", "SU", "CB", "A/P"}


def checked_activity(activity: object, speakers: int | None) -> Array:
    """bool [frames, speakers]."""
    try:
        values = np.asarray(activity)
    except (ValueError, TypeError):
        values = np.asarray(None)
    if values.ndim != 2 or values.dtype.kind not in "biuf" or not 0 < values.shape[1] <= MAX_SPEAKERS:
        raise Error(f"activity must be numbers of shape [frames of 80 ms, speakers], with 1 to {MAX_SPEAKERS} speakers")
    if values.shape[1] != (speakers or values.shape[1]):
        raise Error(f"activity has {values.shape[1]} speakers, and this stream has {speakers}")
    if not ((values >= 0) & (values <= 1)).all():
        raise Error("activity must hold probabilities from 0 to 1")
    return np.asarray(values > 0.5)


def _turn(fields: list[str], where: str) -> tuple[str, float, float]:
    try:
        start, length = float(fields[3]), float(fields[4])
        if (
            fields[0].upper() == "SPEAKER"
            and len(fields) <= 10
            and start >= 0 <= length
            and start + length <= MAX_SECONDS
        ):
            return fields[7], start, start + length
    except (ValueError, IndexError):
        pass
    raise Error(f"{where} must look like `SPEAKER talk 1 START SECONDS <NA> <NA> NAME <NA> <NA>`, within 100 hours")


def read_rttm(file: PathLike, audio: object) -> tuple[list[str], Array]:
    """Names, in order of first speech, and their activity. Of several recordings, it takes the one named as `audio`."""
    recordings = defaultdict(list)
    for number, line in enumerate(read_text(file).split("\n"), 1):
        fields = line.partition(";;")[0].lstrip("\ufeff").split()  # joined files have marks in the middle
        if fields and fields[0][0] not in "#;" and fields[0].upper() not in _OTHER_ROWS:
            turn = _turn(fields, f"line {number} of {file}")
            recordings[fields[1]].append(turn)
    if not recordings:
        raise Error(f"{file} has no SPEAKER lines")
    stem = PurePath(audio).stem if isinstance(audio, str | os.PathLike) else None
    if len(recordings) > 1 and stem not in recordings:
        raise Error(
            f"{file} describes several recordings ({', '.join(recordings):.100}), and none is named as the audio"
        )
    turns = sorted(recordings.get(stem or "") or next(iter(recordings.values())), key=lambda turn: (turn[1], turn[0]))
    names = list(dict.fromkeys(name for name, _, _ in turns))
    if len(names) > MAX_SPEAKERS:
        raise Error(f"{file} has {len(names)} speakers, and the limit is {MAX_SPEAKERS}")
    # A frame is active if its middle lies in a turn.
    spans = [(names.index(n), *(math.ceil(t / FRAME_SECONDS - 0.5 - 1e-6) for t in times)) for n, *times in turns]
    activity = np.zeros((len(names), max(stop for _, _, stop in spans)), bool)
    marked = [0] * len(names)
    for speaker, start, stop in spans:
        activity[speaker, max(start, marked[speaker]) : stop] = True
        marked[speaker] = max(marked[speaker], stop)
    return names, activity.T

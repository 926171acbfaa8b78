"""Writes transcripts in the formats that other programs read."""

import dataclasses
import html
import json
from collections.abc import Mapping
from typing import Any

import everlite
from everlite_cli import cues

FORMATS = ("text", "json", "srt", "vtt", "seglst")
_VTT_HEADER = "WEBVTT\n"


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def _vtt_cue(cue: cues.Cue) -> str:
    text = html.escape("\n".join(cue.lines), quote=False)
    if cue.speaker:
        text = f"<v {html.escape(cue.speaker, quote=False)}>{text}"
    return f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{text}\n"


def _srt_cue(cue: cues.Cue, number: int) -> str:
    text = cues.srt_escaped(cues.label(cue.speaker) + "\n".join(cue.lines))
    return f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{text}\n"


def _blocks(transcript: everlite.Transcript, kind: str, first_number: int = 1) -> list[str]:
    if kind == "vtt":
        return [_vtt_cue(cue) for cue in cues.cues(transcript)]
    return [_srt_cue(cue, number) for number, cue in enumerate(cues.cues(transcript), first_number)]


def subtitles(transcript: everlite.Transcript, kind: str) -> str:
    """`kind` is srt or vtt. Neither may take the words for markup."""
    if kind == "vtt":
        return "\n".join([_VTT_HEADER, *_blocks(transcript, kind)])
    return "\n".join(_blocks(transcript, kind))


def _seglst(session: str, segment: everlite.Span) -> dict[str, Any]:
    times = {"start_time": segment.start, "end_time": segment.end}
    return {"session_id": session, "speaker": segment.speaker or "speaker_0", **times, "words": segment.text}


def formatted(name: str, transcript: everlite.Transcript, kind: str) -> str:
    """JSON is one line, so that several files give JSON Lines."""
    if kind == "json":
        return json.dumps({"file": name, **dataclasses.asdict(transcript)}, ensure_ascii=False) + "\n"
    if kind == "seglst":
        return seglst({name: transcript})
    if kind == "text":
        return transcript.text + "\n"
    return subtitles(transcript, kind)


def seglst(transcripts: Mapping[str, everlite.Transcript]) -> str:
    """By session."""
    rows = [_seglst(session, segment) for session, transcript in transcripts.items() for segment in transcript.segments]
    return json.dumps(rows, ensure_ascii=False, indent=1) + "\n"


class LiveFormat:
    """The text for each utterance, whole as it stands: a reader never waits for the next to see where one ends."""

    def __init__(self, kind: str, word_by_word: bool) -> None:
        """`word_by_word` is for a terminal, and for the format `text`."""
        self._kind = kind
        self._word_by_word = word_by_word and kind == "text"
        self._count = 0  # of cues or rows so far
        self.opening = {"vtt": _VTT_HEADER + "\n", "seglst": "[\n"}.get(kind, "")
        self.closing = {"seglst": "]\n"}.get(kind, "")

    def of(self, utterance: everlite.Utterance) -> str:
        transcript = utterance.transcript
        if self._word_by_word:
            if transcript and utterance.text:
                return utterance.new_text + "\n"
            return utterance.new_text
        if not transcript or not transcript.text:
            return ""
        if self._kind == "text":
            return transcript.text + "\n"
        if self._kind == "json":
            record = {"file": "live", "start": utterance.start, "end": utterance.end, **dataclasses.asdict(transcript)}
            return json.dumps(record, ensure_ascii=False) + "\n"
        if self._kind == "seglst":
            return "".join(self._row(segment) for segment in transcript.segments)
        blocks = _blocks(transcript, self._kind, self._count + 1)
        self._count += len(blocks)
        return "".join(block + "\n" for block in blocks)

    def _row(self, segment: everlite.Span) -> str:
        """SegLST is one array, so each line but the first starts with its comma."""
        separator = "," if self._count else " "
        self._count += 1
        return separator + json.dumps(_seglst("live", segment), ensure_ascii=False) + "\n"

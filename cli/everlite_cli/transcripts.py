"""Writes transcripts in the formats that other programs read."""

import dataclasses
import html
import json
from collections.abc import Mapping
from typing import Any

import everlite

FORMATS = ("text", "json", "srt", "vtt", "seglst")
_SHORTEST_CUE = 1.0  # seconds; one word would otherwise flash by


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def _cue_times(transcript: everlite.Transcript, index: int, point: str) -> str:
    segment = transcript.segments[index]
    latest_end = transcript.seconds
    if index + 1 < len(transcript.segments):
        latest_end = transcript.segments[index + 1].start
    end = max(segment.end, min(segment.start + _SHORTEST_CUE, latest_end))
    return f"{_clock(segment.start, point)} --> {_clock(end, point)}"


def _vtt(transcript: everlite.Transcript) -> str:
    cues = ["WEBVTT\n"]
    for index, segment in enumerate(transcript.segments):
        text = html.escape(segment.text, quote=False)
        if segment.speaker:
            text = f"<v {html.escape(segment.speaker, quote=False)}>{text}"
        cues.append(f"{_cue_times(transcript, index, '.')}\n{text}\n")
    return "\n".join(cues)


def _srt(transcript: everlite.Transcript) -> str:
    cues = []
    for index, segment in enumerate(transcript.segments):
        text = segment.text
        if segment.speaker:
            text = f"{segment.speaker}: {text}"
        # SRT has no escapes, so an invisible joiner breaks what players would read as a tag or a time.
        text = text.replace("<", "<\u2060").replace("{\\", "{\u2060\\").replace("-->", "--\u2060>")
        cues.append(f"{index + 1}\n{_cue_times(transcript, index, ',')}\n{text}\n")
    return "\n".join(cues)


def subtitles(transcript: everlite.Transcript, kind: str) -> str:
    """`kind` is srt or vtt. Neither may take the words for markup."""
    if kind == "vtt":
        return _vtt(transcript)
    return _srt(transcript)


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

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


def subtitles(transcript: everlite.Transcript, kind: str) -> str:
    """`kind` is srt or vtt. Neither may take the words for markup."""
    cues, point, segments = [], "," if kind == "srt" else ".", transcript.segments
    for number, segment in enumerate(segments, 1):
        room = segments[number].start if number < len(segments) else transcript.seconds
        end = max(segment.end, min(segment.start + _SHORTEST_CUE, room))
        times = f"{_clock(segment.start, point)} --> {_clock(end, point)}"
        if kind == "vtt":
            voice = f"<v {html.escape(segment.speaker, False)}>" if segment.speaker else ""
            cues.append(f"{times}\n{voice}{html.escape(segment.text, False)}\n")
        else:  # SRT has no escapes, so an invisible joiner breaks what players would read as a tag or a time
            text = f"{segment.speaker}: {segment.text}" if segment.speaker else segment.text
            text = text.replace("<", "<\u2060").replace("{\\", "{\u2060\\").replace("-->", "--\u2060>")
            cues.append(f"{number}\n{times}\n{text}\n")
    return "\n".join(["WEBVTT\n", *cues] if kind == "vtt" else cues)


def _seglst(session: str, segment: everlite.Span) -> dict[str, Any]:
    times = {"start_time": segment.start, "end_time": segment.end}
    return {"session_id": session, "speaker": segment.speaker or "speaker_0", **times, "words": segment.text}


def formatted(name: str, transcript: everlite.Transcript, kind: str) -> str:
    """JSON is one line, so that several files give JSON Lines."""
    if kind == "json":
        return json.dumps({"file": name, **dataclasses.asdict(transcript)}, ensure_ascii=False) + "\n"
    if kind == "seglst":
        return seglst({name: transcript})
    return transcript.text + "\n" if kind == "text" else subtitles(transcript, kind)


def seglst(transcripts: Mapping[str, everlite.Transcript]) -> str:
    """By session."""
    rows = [_seglst(session, segment) for session, transcript in transcripts.items() for segment in transcript.segments]
    return json.dumps(rows, ensure_ascii=False, indent=1) + "\n"

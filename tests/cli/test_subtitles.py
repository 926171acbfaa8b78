"""A subtitle has at most two lines of 42 characters, and 7 seconds, and loses no text."""

import dataclasses
import io
import unicodedata

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

import everlite
from everlite_cli import transcripts


def spoken(words, speaker=None, joiner=" "):
    """One segment of (text, seconds before it, its seconds)."""
    spans, clock = [], 0
    for text, pause, length in words:
        spans.append(everlite.Span(text, clock + pause, clock + pause + length, speaker))
        clock = spans[-1].end
    segment = everlite.Span(joiner.join(span.text for span in spans), spans[0].start, clock, speaker)
    return everlite.Transcript(segment.text, [], [], spans, [segment], clock, None)


def cues(transcript):
    """(start, seconds, lines), as FFmpeg reads them."""
    with av.open(io.BytesIO(transcripts.subtitles(transcript, "srt").encode()), format="srt") as container:
        packets = [packet for packet in container.demux() if packet.size]
        return [(packet.pts / 1000, packet.duration / 1000, bytes(packet).decode().split("\n")) for packet in packets]


WORDS = st.one_of(
    st.text("abc,.<", min_size=1, max_size=9),
    st.text("ab\u0301", min_size=30, max_size=130),
    st.text("\u65e5\u672c\u3002\u0e01\u0e34", min_size=1, max_size=3),
)
TIMED = st.tuples(WORDS, st.sampled_from([0, 0, 0.5, 9]), st.sampled_from([0.1, 0.5, 2, 12]))


@given(st.lists(TIMED, min_size=1, max_size=40), st.sampled_from([None, "Ann", "A" * 60]), st.sampled_from([" ", ""]))
def test_every_cue_is_within_the_limits(words, speaker, joiner):
    transcript = spoken(words, speaker, joiner)
    found = cues(transcript)
    shown = ""
    for _, seconds, lines in found:
        assert 0 < seconds <= 7.001 and len(lines) <= 2 and all(0 < len(line) <= 42 for line in lines)
        assert lines[0].startswith("A") == bool(speaker)
        shown += "".join(lines).split(": ")[-1]
    assert shown.replace("\u2060", "").replace(" ", "") == transcript.text.replace(" ", "")
    assert transcripts.subtitles(transcript, "vtt").count(" --> ") == len(found)


def test_cuts_fall_between_words_at_clauses_and_take_the_words_times():
    text = "It was the middle of a long and rainy afternoon, and nobody in the house had thought to close the windows"
    found = cues(spoken([(word, 0, 0.25) for word in text.split()]))
    assert found == [
        (0, 2.5, ["It was the middle of a", "long and rainy afternoon,"]),
        (2.5, 2.75, ["and nobody in the house had", "thought to close the windows"]),
    ]
    whole = spoken([(word, 0, 0.25) for word in text.split()])
    halves = [everlite.Span(text[:76], 0, 4), everlite.Span(text[77:], 4, 5.25)]  # as a model's are cut
    assert cues(dataclasses.replace(whole, segments=halves)) == found
    paused = cues(spoken([("one", 0, 1), ("two", 8, 1), ("three", 0, 1), ("four", 0, 1)]))
    assert paused == [(0, 1, ["one"]), (9, 3, ["two three four"])]


@pytest.mark.parametrize("text", ["word " * 60, "\u0e01\u0e34" * 150])
def test_a_segment_with_no_word_times_is_shared_out(text):
    found = cues(everlite.Transcript(text, [], [], [], [everlite.Span(text, 10, 40)], 40, None))
    assert found[0][0] == 10 and sum(seconds for _, seconds, _ in found) == pytest.approx(30, abs=0.02)
    for _, seconds, lines in found:
        assert seconds <= 7 and all(len(line) <= 42 and unicodedata.category(line[0]) != "Mn" for line in lines)

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from everlite import Tokenizer
from everlite.text.stream import Detokenizer, StopStrings
from support import tiny


def sentencepiece_style():
    """Llama 2's arrangement: a marker for spaces, stripped at the start, and byte tokens for the rest."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a"]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {p: i for i, p in enumerate(pieces)},
            "merges": ["▁ a"],
        },
    }


BYTES, PIECES = (Tokenizer(json.dumps(spec), None, {}, 300) for spec in (tiny.tokenizer_json(), sentencepiece_style()))


def pieces(tokenizer, ids, continues=False):
    stream = Detokenizer(tokenizer.decode, tokenizer.encode("a", add_special_tokens=False), continues)
    return [*map(stream.push, ids), stream.flush()]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
@given(text=st.text(st.sampled_from("ab  é漢🙂\n")))
def test_characters_come_whole_and_at_once(tokenizer, text):
    parts = pieces(tokenizer, tokenizer.encode(text))
    assert "".join(parts) == text
    assert parts[-1] == ""


@given(st.lists(st.integers(0, 263) | st.sampled_from([0x80, 0xE2, 0xF0, 0x9F]), max_size=120))
def test_broken_bytes_stream_as_they_decode(ids):
    assert "".join(pieces(BYTES, ids)) == BYTES.decode(ids)


def test_an_endless_run_of_broken_bytes_is_not_held():
    parts = pieces(BYTES, [0x80] * 500 + list("é".encode()))
    assert "".join(parts) == "\ufffd" * 500 + "é"
    assert max(map(len, parts)) <= 4


def test_a_continuation_keeps_its_leading_space():
    assert "".join(pieces(PIECES, PIECES.encode("a"), continues=True)) == " a"


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_never_leak(parts, stops):
    whole = "".join(parts)
    ends = [(end, end - len(stop)) for end in range(len(whole) + 1) for stop in stops if whole[:end].endswith(stop)]
    matcher, shown = StopStrings(stops), ""
    for part in parts:
        shown += "" if matcher.found else matcher.push(part)
    shown += "" if matcher.found else matcher.push("", last=True)
    assert (shown, matcher.found) == (whole[: min(ends)[1]] if ends else whole, bool(ends))


def test_only_a_possible_stop_is_held_back():
    matcher = StopStrings(["END"])
    assert [matcher.push(part) for part in ("an E", "N", "T E")] == ["an ", "", "ENT "]

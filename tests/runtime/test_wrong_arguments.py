"""A wrong argument to a function about files, text or caches is an everlite.Error."""

import contextlib
import io

import numpy as np
import pytest

import everlite
from everlite import Rotary, kv_utils
from support import tiny

JUNK = [None, 3, -1.5, float("nan"), "", ".", "a\0b", "\ud800", b"a", [], [None], ["a"], [[1], 2], {"a": 1}, object()]


@pytest.mark.parametrize(
    "arguments",
    [
        [[]],
        [[float("nan")]],
        [[1e9]],
        [["1"]],
        [None],
        [[1.0], 0],
        [[1.0], "1"],
        [[1.0], 1, 64],
        [[1.0], 1, 64, [1.0, 2.0]],
        [[1.0], 1, "64", [1.0]],
    ],
)
def test_bad_rotary_settings_are_also_a_value_error(arguments):
    with pytest.raises(everlite.Error, match=r"rotary|long_after") as raised:
        Rotary(*arguments)
    assert isinstance(raised.value, ValueError)


def test_rotary_takes_any_sequence_of_numbers():
    for frequencies in ([1, 0.5], (1.0, 0.5), np.array([1, 0.5], np.float32)):
        assert list(Rotary(frequencies, np.float32(2)).frequencies) == [1, 0.5]


def test_junk_in_any_place_is_accepted_or_is_an_error(model, bundle, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffers = {"kv_cache_k_0": np.zeros((1, 1, 8, 4), np.float32)}
    tokenizer = model.tokenizer
    calls = [
        (everlite.describe_bundle, [bundle]),
        (everlite.find_bundle, [bundle]),
        (everlite.remove_bundle, ["a/b"]),
        (everlite.import_model, [bundle / "model.tflite", bundle]),
        (everlite.read_text, [bundle / "manifest.json"]),
        (Rotary, [[1.0], 1.0, 8, [1.0]]),
        (Rotary.from_base, [100, 4]),
        (kv_utils.is_kv_cache_tensor, ["k_cache_0"]),
        (kv_utils.delete_tokens_if_needed, [buffers, 2, 1, 7, 0, 8]),
        (
            lambda rotary, axes: kv_utils.delete_tokens_from_kv_cache(buffers, 2, 1, rotary=rotary, axes=axes),
            [None, (2, 3)],
        ),
        (tokenizer.encode, ["a", True]),
        (tokenizer.decode, [[1], True]),
        (tokenizer.encode_chat, [tiny.user("a"), {}]),
    ]
    escaped = []
    for function, good in calls:
        for place in range(len(good)):
            for junk in JUNK:
                arguments = [*good[:place], junk, *good[place + 1 :]]
                try:
                    with contextlib.suppress(everlite.Error):
                        function(*arguments)
                except Exception as error:
                    escaped.append((function.__name__, place, junk, error))
    assert not escaped


def test_read_text_refuses_a_file_in_text_mode_or_a_closed_one():
    closed = io.BytesIO(b"a")
    closed.close()
    for file in (io.StringIO("a"), closed):
        with pytest.raises(everlite.Error, match="open in binary mode"):
            everlite.read_text(file)

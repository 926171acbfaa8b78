"""Whisper's streams, on a tiny random model. tests/runtime/oracles compares its tokens with transformers'."""

import itertools
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import everlite
import everlite_export
from everlite._speech.whisper.alignment import best_path, median_filter
from everlite._speech.whisper.choosing import loop_start
from everlite._speech.whisper.clips import Cutter, Cutting
from support import detectors, interrupts, tiny_whisper
from support.paths import FIXTURES
from support.tiny_speech import sound


def silence(seconds):
    return np.zeros(round(16000 * seconds), np.float32)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Wide enough for the products on AMX."""
    return tiny_whisper.write_checkpoint(tmp_path_factory.mktemp("whisper") / "c", seed=1, d_model=64)


@pytest.fixture(scope="module")
def whisper(checkpoint, loudness):
    with detectors.using(loudness):
        bundle = everlite_export.export(checkpoint, checkpoint.parent / "bundle", "float32")
    with everlite.load(bundle, threads=1) as model:
        yield model


def pushed(stream, samples, size):
    texts = [stream.push(samples[at : at + size]) for at in range(0, len(samples), size)]
    return [*texts, stream.flush()]


def test_a_long_recording_is_the_same_however_it_comes_and_its_windows_share_steps(whisper):
    audio = sound(30)
    before = whisper.status()
    whole = whisper.transcribe(audio)
    steps = whisper.status().steps - before.steps
    stream = whisper.stream(live=False)

    assert "".join(pushed(stream, audio, 7001)) == whole.text
    assert stream.transcript == whole
    assert len(set(whole.tokens)) > 6
    assert steps < len(whole.tokens) / 2
    assert whole.times == sorted(whole.times) and whole.times[-1] > 27
    assert all(0 <= word.start <= word.end <= 30 for word in whole.words)
    assert " ".join(word.text for word in whole.words).split() == whole.text.split()
    assert len(whole.logprobs) == len(whole.tokens) and max(whole.logprobs) < 0


def test_threads_get_what_each_would_alone(whisper):
    sounds = [sound(2.5, seed) for seed in range(4)]
    alone = [whisper.transcribe(samples).tokens for samples in sounds]
    with ThreadPoolExecutor(4) as pool:
        assert [result.tokens for result in pool.map(whisper.transcribe, sounds)] == alone
    assert len(set(map(tuple, alone))) > 2


@pytest.mark.parametrize(
    ("weights", "variable", "value"),
    [
        ("float32", "KERNELS", "off"),
        ("int8", "KERNELS", "off"),
        ("int8", "PRODUCTS", "kernels"),
        ("int8", "PRODUCTS", "xnnpack"),
    ],
)
def test_every_path_agrees(whisper, checkpoint, monkeypatch, weights, variable, value):
    audio = sound(2.5)
    expected = whisper.transcribe(audio, "de", prompt="q r")
    monkeypatch.setenv(f"EVERLITE_{variable}", value)
    with everlite.load(everlite_export.export(checkpoint, weights=weights), threads=1) as model:
        found = model.transcribe(audio, "de", prompt="q r")
    count, tolerance = (len(expected.tokens), 1e-4) if weights == "float32" else (3, 0.15)
    assert found.tokens[:count] == expected.tokens[:count]
    np.testing.assert_allclose(found.logprobs[:count], expected.logprobs[:count], atol=tolerance)


def test_silence_is_left_out_and_times_stay_those_of_the_recording(whisper):
    before = whisper.status().steps
    assert whisper.transcribe(silence(40)).text == whisper.transcribe(silence(0)).text == ""
    assert whisper.status().steps == before
    late = whisper.transcribe(np.concatenate([silence(60), sound(0.9), silence(30)]))
    assert late.words and all(58.9 < word.start <= word.end < 62.1 for word in late.words)
    assert whisper.transcribe(silence(2), skip_silence=False).text


def test_live_text_is_never_taken_back_and_comes_before_the_end(whisper):
    audio = np.concatenate([sound(2.2), silence(1.5), sound(9, seed=1)])
    stream = whisper.stream()
    texts = pushed(stream, audio, 1600)
    transcript = stream.transcript

    assert "".join(texts[:37]), "the pause did not end the first utterance"
    assert "".join(texts) == transcript.text
    assert "".join(word.text for word in transcript.words).replace(" ", "") == "".join(texts).replace(" ", "")
    assert sum(map(bool, texts)) > 4


def test_a_loop_is_cut_short(tmp_path):
    others = [token for token in range(tiny_whisper.FIRST_TIMESTAMP) if token != 2]
    others += range(tiny_whisper.FIRST_TIMESTAMP + 1, tiny_whisper.CONFIG["vocab_size"])
    folder = tiny_whisper.write_checkpoint(
        tmp_path / "c", generation={"suppress_tokens": others}, max_source_positions=300
    )
    with everlite.load(everlite_export.export(folder), threads=1) as model:
        assert model.transcribe(sound(2)).text == "c"
        assert model.transcribe(sound(5)).text == "c c"  # each half was tried on its own


def test_loops_are_told_from_repeated_words():
    assert loop_start([9, 8, *[1, 2, 3] * 11]) == 5
    assert loop_start([*range(20)] * 4) == 20
    assert loop_start([*range(20)] * 3) is None
    assert loop_start([9, *[1, 2] * 10]) is None


def test_options_change_what_is_written(whisper):
    audio = sound(2.5)
    options = [{}, {"language": "fr-FR"}, {"translate": True}, {"prompt": "q r s"}, {"prompt": "<|de|> " + "q " * 9999}]
    results = [whisper.transcribe(audio, **given) for given in options]
    assert len({tuple(result.logprobs) for result in results}) == len(options)
    assert results[1].language == "fr"
    assert whisper.transcribe(audio, results[0].language) == results[0]


def test_what_it_cannot_do_is_refused_by_name(whisper, ears, tmp_path):
    english = tiny_whisper.write_checkpoint(tmp_path / "c", multilingual=False)
    with everlite.load(everlite_export.export(english), threads=1) as model:
        assert model.transcribe(sound(1)).language == "en"
        refusals = {
            "cannot translate": lambda: model.stream(translate=True),
            "does not know the language 'de'": lambda: model.stream("de"),
            "cannot tell speakers apart": lambda: whisper.stream(speakers=["a", "b"]),
            "no speakers' activity": lambda: whisper.stream().push(sound(1), np.ones((3, 2))),
            "prompt must be text": lambda: whisper.stream(prompt=3),
            "no look-ahead": lambda: everlite.load(whisper.path, lookahead=3),
            "is a speech model": lambda: whisper.embed(["a"]),
            "neither translate nor take a prompt": lambda: ears.stream(translate=True),
        }
        for message, act in refusals.items():
            with pytest.raises(everlite.Error, match=message):
                act()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"activation_function": "relu"}, "activation_function"),
        ("config.json", {"decoder_layers": 1}, "has no place"),
        ("config.json", {"encoder_attention_heads": 5}, "a divisor of d_model"),
        ("preprocessor_config.json", {"sampling_rate": 8000}, "sampling_rate"),
        ("tokenizer.json", {"added_tokens": []}, "not Whisper's"),
    ],
)
def test_a_checkpoint_that_cannot_be_right_is_refused(checkpoint, tmp_path, file, change, message):
    path = shutil.copytree(checkpoint, tmp_path / "c") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(everlite.Error, match=message):
        everlite_export.export(tmp_path / "c", tmp_path / "bundle")


def test_a_checkpoint_may_have_only_the_slow_tokenizer(whisper, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "c")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
    (folder / "merges.txt").write_bytes(b"#version: 0.2\r\n")
    added = {token.pop("id"): token for token in tokenizer["added_tokens"]}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    with everlite.load(everlite_export.export(folder, weights="float32"), threads=1) as model:
        assert model.transcribe(sound(2), prompt="q r").text == whisper.transcribe(sound(2), prompt="q r").text


def test_the_first_bundle_of_its_kind_still_opens():
    folder = FIXTURES / "format-2/whisper"
    with everlite.load(folder / "bundle", threads=1) as model:
        assert model.transcribe(sound(2.5)).tokens == json.loads((folder / "expected.json").read_text())["tokens"]


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 30000)), max_size=8), st.integers(300, 40000), st.booleans())
def test_clips_fit_their_window_and_keep_all_sound_however_it_comes(stretches, size, live):
    audio = np.concatenate([silence(0), *(np.full(count, 0.1 * loud, np.float32) for loud, count in stretches)])

    def cut(size):
        cutter = Cutter(Cutting(None, 20000, 0.5, margin_before=3, margin_after=5, ends_at_silence=live))
        clips = []
        for at in range(0, len(audio), size):
            cutter, new = cutter.after(audio[at : at + size], last=False)
            clips += new
        return clips + cutter.after(silence(0), last=True)[1]

    clips = cut(size)
    assert [clip.origins.tolist() for clip in clips] == [clip.origins.tolist() for clip in cut(1 << 20)]
    assert all(0 < len(clip.samples) <= 20000 for clip in clips)
    assert sum(np.count_nonzero(clip.samples) for clip in clips) == np.count_nonzero(audio)


def test_the_median_and_the_path_are_exact():
    scores = np.random.default_rng(0).standard_normal((4, 9)).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(scores, [(0, 0), (3, 3)], "reflect"), 7, axis=1)
    np.testing.assert_array_equal(median_filter(scores), np.median(windows, axis=-1))

    def total(starts):  # a row may or may not share its last frame with the next
        ends = [*starts[1:], 8]
        inner = sum(scores[row, start:end].sum() for row, (start, end) in enumerate(zip(starts, ends, strict=True)))
        shared = [max(scores[row, ends[row]], -math.inf if starts[row] == ends[row] else 0) for row in range(3)]
        return inner + sum(shared) + scores[3, 8]

    paths = [[0, *later] for later in itertools.combinations_with_replacement(range(9), 3)]
    assert best_path(scores) == max(paths, key=total)


@pytest.mark.slow
@pytest.mark.parametrize("live", [False, True])
def test_an_interrupt_at_any_line_loses_nothing(whisper, live):
    audio = sound(1 if live else 3.1)
    reference = whisper.stream(live=live)
    expected = reference.push(audio) + reference.flush()

    def act(subject):
        stream, texts = subject
        texts.append(stream.push(audio))

    def check(subject):
        stream, texts = subject
        if not stream.seconds:
            texts.append(stream.push(audio))
        assert "".join([*texts, stream.push(silence(0)), stream.flush()]) == expected

    assert interrupts.at_every_line(lambda: (whisper.stream(live=live), []), act, check, 1) > 200

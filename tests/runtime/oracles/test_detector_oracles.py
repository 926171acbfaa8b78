"""Silero's detector against its makers' own model, and on real voices."""

import functools
import importlib.metadata

import numpy as np
import pytest
import soundfile

import everlite
import everlite_export
from everlite._speech.detector import FRAME, RELAY_FRAMES
from everlite.format.detector import CONTEXT
from support import detectors, digits

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with detectors.using(detectors.SILERO):
        bundle = everlite_export.export(digits.CHECKPOINT, tmp_path_factory.mktemp("silero") / "bundle")
    with everlite.load(bundle, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def strings(data):
    return list(digits.strings(digits.clips(data / "speech/spoken-digits.tar.gz", "test")))


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 1e-4, round(16000 * seconds)).astype(np.float32)


def test_the_probabilities_are_those_of_the_packages_model(model, data, request):
    import torch

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # more only spin, on so small a model
    voices = [soundfile.read(path, dtype="float32")[0] for path in sorted(data.glob("speech/librispeech/*.wav"))]
    samples = np.concatenate([part for voice in voices for part in (voice, 100 * hiss(1), np.zeros(9000, np.float32))])
    samples = samples[: len(samples) // FRAME * FRAME]
    found = model.detector.run(model.detector.initial, samples)[1]
    assert 0.5 < np.mean(found > 0.5) < 0.9
    theirs = torch.jit.load(importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    checked = 0
    for start in range(0, len(found) - RELAY_FRAMES, RELAY_FRAMES):
        # A new state of theirs has zeros before its first frame, so this recording has them there too.
        piece = samples.copy()
        piece[max(0, start * FRAME - CONTEXT) : start * FRAME] = 0
        ours = model.detector.run(model.detector.initial, piece[: (start + 2 * RELAY_FRAMES) * FRAME])[1][start:]
        theirs.reset_states()
        with torch.no_grad():
            frames = torch.from_numpy(piece).reshape(-1, FRAME)[start : start + len(ours)]
            expected = [theirs(frame, 16000).item() for frame in frames]
        answering = slice(RELAY_FRAMES if start else 0, None)
        np.testing.assert_allclose(ours[answering], expected[answering], atol=1e-4)
        checked += len(ours[answering])
    assert checked == len(found)
    assert (model.path / "detector.LICENSE").read_text().startswith("MIT License")


def test_a_download_gives_the_same_detector_and_is_kept(model, home, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda **_: [])
    for name in ("downloaded", "kept"):
        with detectors.using(detectors.SILERO):
            bundle = everlite_export.export(digits.CHECKPOINT, tmp_path / name)
        assert (bundle / "detector.tflite").read_bytes() == (model.path / "detector.tflite").read_bytes()
        monkeypatch.setenv("PIP_NO_INDEX", "1")


def test_noise_and_tones_start_no_utterance(model):
    chord = sum(0.1 * np.sin(2 * np.pi * hertz * np.arange(80000) / 16000) for hertz in (262, 330, 392))
    listener = everlite.Listener(model)
    assert listener.push(np.concatenate([1000 * hiss(5), chord, hiss(5)])) + listener.flush() == []


def test_short_words_are_heard_for_minutes_on_end(model, data):
    """One LSTM state that ran on would miss most of these."""
    clips = [clip for _, _, clip in digits.clips(data / "speech/spoken-digits.tar.gz", "test")]
    state, missed = model.detector.initial, 0
    for index in np.random.default_rng(0).permutation(len(clips)):
        state, probabilities = model.detector.run(state, np.concatenate([hiss(0.2), clips[index], hiss(0.06)]))
        missed += probabilities[6:].max() < 0.5
    print(f"missed {missed} of {len(clips)} words")
    assert missed <= 0.03 * len(clips)


def test_skipping_silence_and_cutting_at_pauses_lose_no_words(model, strings):
    samples = np.concatenate([part for _, string in strings for part in (string, hiss(6))])
    said = [word for words, _ in strings for word in words]
    skipped = model.transcribe(samples)
    listener = everlite.Listener(model, pause=1.5)
    utterances = [update for update in listener.push(samples) + listener.flush() if update.transcript]
    heard = {
        "all of the recording": model.transcribe(samples, skip_silence=False).text.split(),
        "silence skipped": skipped.text.split(),
        "utterances": " ".join(utterance.text for utterance in utterances).split(),
    }
    rates = {name: digits.word_errors(said, words) / len(said) for name, words in heard.items()}
    print(", ".join(f"{name}: {rate:.1%}" for name, rate in rates.items()))
    assert rates["silence skipped"] <= rates["all of the recording"] + 0.02
    assert rates["utterances"] <= rates["all of the recording"] + 0.02
    clock = 0
    for (_, string), utterance in zip(strings, utterances, strict=True):
        first, last = clock + np.flatnonzero(string)[[0, -1]] / 16000
        assert first - 0.5 < utterance.start <= first and last < utterance.end < last + 2
        clock += len(string) / 16000 + 6
    for word in skipped.words:
        assert any(utterance.start <= word.start <= utterance.end for utterance in utterances)

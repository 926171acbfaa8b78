"""Live audio as utterances, and silence that a transducer skips. The detector here takes any sound for speech."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import soxr

import everlite
from everlite._speech.detector import FRAME
from support import interrupts
from support.detectors import bursts
from support.tapped_speech import TappedModel

TALK = bursts(1, 2, 1.5, 1.2, 0.4, 1, 2)  # two utterances, the second with a short pause inside


@pytest.fixture(scope="module")
def model(detecting):
    with TappedModel(detecting) as loaded:
        yield loaded


def listened(listener, samples, size):
    updates = [update for at in range(0, len(samples), size) for update in listener.push(samples[at : at + size])]
    return updates + listener.flush()


def finished(updates):
    return [(update.start, update.end, update.transcript) for update in updates if update.transcript]


def test_the_detector_gives_the_same_for_any_cuts_threads_and_processes(model):
    detector = model.detector

    def run(size):
        state, found = detector.initial, []
        for at in range(0, len(TALK), size):
            state, probabilities = detector.run(state, TALK[at : at + size])
            found += probabilities.tolist()
        return found

    whole = run(len(TALK))
    assert len(whole) == len(TALK) // FRAME and 0.4 < np.mean(np.array(whole) > 0.5) < 0.6
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(run, [300, FRAME, 2500, 20000]):
            np.testing.assert_allclose(found, whole, atol=1e-5)
    if hasattr(os, "fork"):
        child = os.fork()
        if not child:
            os._exit(run(len(TALK)) != whole)
        assert os.waitpid(child, 0)[1] == 0


def test_an_utterance_is_its_audio_transcribed_alone_on_the_recordings_clock(model):
    updates = listened(everlite.Listener(model), TALK, 1234)
    done = finished(updates)
    np.testing.assert_allclose([times[:2] for times in done], [(0.7, 3.87), (4.2, 7.97)], atol=0.05)
    for start, end, transcript in done:
        alone = model.transcribe(TALK[round(start * 16000) : round(end * 16000)])
        assert transcript.tokens == alone.tokens != []
        np.testing.assert_allclose(transcript.times, np.array(alone.times) + start, atol=1e-3)
        assert transcript.words[-1].end == pytest.approx(alone.words[-1].end + start, abs=1e-3)
        own = [update for update in updates if update.start == start]
        assert len(own) > 2 and "".join(update.new_text for update in own) == own[-1].text == alone.text
    assert finished(listened(everlite.Listener(model), TALK, len(TALK))) == done
    at_48k = finished(listened(everlite.Listener(model, rate=48000), soxr.resample(TALK, 16000, 48000), 5000))
    assert [times[:2] for times in at_48k] == [times[:2] for times in done]


def test_the_settings_move_the_ends(model):
    def ends(samples, **settings):
        return [times[:2] for times in finished(listened(everlite.Listener(model, **settings), samples, 16000))]

    np.testing.assert_allclose(ends(TALK, pause=0.2, padding=0), [(1, 3.27), (4.5, 5.97), (6.1, 7.37)], atol=0.05)
    assert ends(TALK, pause=None) == [(0, len(TALK) / 16000)]
    assert ends(bursts(1, 0.01, 1), threshold=0.9999) == ends(np.zeros(32000)) == []
    unbroken = ends(bursts(0, 5), longest=2)
    assert len(unbroken) == 3 and all(end - start <= 2 for start, end in unbroken)
    assert [start for start, _ in unbroken[1:]] == [end for _, end in unbroken[:-1]]
    assert ends(bursts(0, 2.2, 0.3, 1), longest=3)[0][1] < 2.5  # at the breath
    for name, value in {"pause": -1, "threshold": 2, "padding": "a", "longest": 0, "rate": 5, "prompt": "a"}.items():
        with pytest.raises(everlite.Error, match=name):
            everlite.Listener(model, **{name: value})


def test_silence_costs_no_step_and_no_memory(model):
    listener = everlite.Listener(model)
    steps = model.status().steps
    silence = np.zeros(160_000, np.float32)
    tracemalloc.start()
    try:
        assert not any(listener.push(silence) for _ in range(6))
        assert tracemalloc.get_traced_memory()[0] < silence.nbytes
    finally:
        tracemalloc.stop()
    assert (model.status().steps, listener.seconds) == (steps, 60)
    assert finished(listened(listener, TALK, 16000))[0][0] == pytest.approx(60.7, abs=0.05)


def test_with_no_detector_the_model_hears_everything(ears):
    assert ears.detector is None
    done = finished(listened(everlite.Listener(ears, longest=3), TALK, 16000))
    assert len(done) > 1
    firsts = [0] + [end for _, end, _ in done]
    for first, (start, end, transcript) in zip(firsts, done, strict=False):
        assert transcript.tokens == ears.transcribe(TALK[round(first * 16000) : round(end * 16000)]).tokens
        assert start == pytest.approx(transcript.words[0].start)


def test_speakers_keep_the_recordings_clock(model, tmp_path):
    (tmp_path / "who.rttm").write_text("SPEAKER talk 1 1 2 - - ann\nSPEAKER talk 1 4.5 2.6 - - bo\n")
    done = finished(listened(everlite.Listener(model, speakers=tmp_path / "who.rttm"), TALK, 4000))
    assert [{word.speaker for word in transcript.words} for _, _, transcript in done] == [{"ann"}, {"bo"}]


@pytest.mark.slow
def test_an_interrupt_at_any_line_loses_no_utterance(model):
    samples = soxr.resample(bursts(0, 0.15, 0.2, 0.15), 16000, 8000)

    def prepare():
        return SimpleNamespace(listener=everlite.Listener(model, rate=8000, pause=0.05), results=[])

    def act(subject):
        subject.results.append(subject.listener.push(samples))
        subject.results.append(subject.listener.flush())

    def outcome(subject):
        updates = [update for result in subject.results for update in result]
        return [times[:2] for times in finished(updates)], "".join(update.new_text for update in updates)

    whole = prepare()
    act(whole)
    assert len(outcome(whole)[0]) == 2 and outcome(whole)[1]

    def check(subject):
        if not subject.listener.seconds:
            subject.results.append(subject.listener.push(samples))
        subject.results.append(subject.listener.flush())
        assert outcome(subject) == outcome(whole)

    assert interrupts.at_every_line(prepare, act, check, most_repeats=1) > 300


def test_a_transducer_skips_long_silences_and_keeps_the_clock(model):
    long = bursts(0.2, 1.4, 20, 1.6, 10, 1)
    result, frames = model.with_frames(model.transcribe, long)
    assert result.seconds == 34.2 and 9 < len(frames) * 0.08 < 10.5
    for start, end in [(0.2, 1.6), (21.6, 23.2), (33.2, 34.2)]:
        assert any(start <= time < end for time in result.times)
    assert not [time for time in result.times if 3.8 < time < 21 or 25.4 < time < 32.6]
    later = model.transcribe(np.insert(long, 160_000, np.zeros(8 * 16000)))
    assert later.tokens == result.tokens
    assert later.times == pytest.approx([time + 8 * (time > 10) for time in result.times])
    stream = model.stream()
    for at in range(0, len(long), 3333):
        stream.push(long[at : at + 3333])
    assert stream.finish() == result
    assert len(model.with_frames(model.transcribe, long, skip_silence=False)[1]) * 0.08 > 34


def test_short_pauses_are_heard_whole(model, ears):
    assert model.transcribe(TALK) == ears.transcribe(TALK)

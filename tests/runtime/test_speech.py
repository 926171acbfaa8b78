"""Speech streams against each other. test_speech_oracles.py holds them to transformers."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soxr

import everlite
import everlite_export
from everlite._speech.transcript import transcript
from everlite._speech.writer import Writer, find_anchor
from support import tiny, tiny_speech
from support.delegation import outside_xnnpack
from support.streams import RTTM, SOUND, activity, streamed
from support.tapped_speech import TappedModel
from support.tiny_speech import LOOKAHEADS, PIECES, VOCABULARY, sound


def rttm_text(recording="talk", gap=" "):
    rows = [
        ["SPEAKER", recording, 1, start, length, "<NA>", "<NA>", name, "<NA>", "<NA>"] for name, start, length in RTTM
    ]
    return [gap.join(map(str, row)) for row in rows]


@pytest.mark.parametrize("lookahead", LOOKAHEADS)
def test_a_whole_file_equals_a_stream_in_fewer_steps(speech, lookahead):
    model = TappedModel(speech().bundle, lookahead)
    whole, frames = model.with_frames(model.transcribe, SOUND)
    assert model.status().steps == 2
    live, live_frames = model.with_frames(streamed, model, SOUND, 4096)
    np.testing.assert_allclose(frames, live_frames, atol=1e-3)
    assert whole == live and len(set(whole.tokens)) > 5 and whole.seconds == 7
    assert " ".join(word.text for word in whole.words) == whole.text == " ".join(s.text for s in whole.segments)


@pytest.mark.parametrize("weights", ["float32", "int8"])
@pytest.mark.parametrize("length", [0, 1, 199, 200, 4039, 4040, 4041, 5119, 5120, 5121, 20000])
def test_the_size_of_the_pieces_changes_nothing(speech, weights, length):
    model = TappedModel(speech(weights=weights).bundle)
    results = [model.with_frames(streamed, model, SOUND[:length], size) for size in (1, 159, 161, 4096)]
    assert all(result == results[0][0] and np.array_equal(frames, results[0][1]) for result, frames in results)
    assert bool(len(results[0][1])) == (length >= 160)
    assert weights == "int8" or model.transcribe(SOUND[:length]) == results[0][0]


def test_text_comes_as_soon_as_its_chunk_is_complete(ears):
    whole = ears.transcribe(SOUND)
    stream = ears.stream()
    chunk = 4 * 1280
    first = 3 * 1280 + 200
    for index, end in enumerate(range(first, len(SOUND), chunk)):
        stream.push(SOUND[max(0, end - chunk) : end - 1])
        assert stream.transcript.times == [time for time in whole.times if time < index * 0.32 - 0.01]
        stream.push(SOUND[end - 1 : end])
        assert stream.transcript.times == [time for time in whole.times if time < (index + 1) * 0.32 - 0.01]
    assert any(round(time / 0.08) % 4 == 3 for time in whole.times)  # a token on a chunk's last frame


@pytest.mark.parametrize("length", [12800, 12801, 13500])
def test_what_is_written_after_the_end_is_timed_within_the_audio(ears, length):
    result = ears.transcribe(SOUND[:length])
    later = ears.transcribe(np.pad(SOUND[:length], (0, 16000)))
    count = sum(time < 1.28 for time in later.times)  # of the chunks that are complete in both
    assert result.tokens[:count] == later.tokens[:count]
    assert later.times[count - 1] > result.seconds == length / 16000
    assert max(result.times) < result.seconds
    assert all(span.start < span.end <= result.seconds for span in result.words + result.segments)


def test_sound_after_a_minute_of_digital_silence(tapped):
    late, soon = (np.concatenate([np.zeros(chunks * 5120, np.float32), SOUND]) for chunks in (188, 20))
    result, frames = tapped.with_frames(streamed, tapped, late, 4096)
    assert result == tapped.transcribe(late) and result.times[-1] > 60
    _, frames_soon = tapped.with_frames(tapped.transcribe, soon)
    np.testing.assert_allclose(frames[-80:], frames_soon[-80:], atol=1e-3)


def test_streams_share_steps_and_equal_each_alone(ears):
    clips = [sound(seconds, seed) for seed, seconds in enumerate([3, 5, 1.3, 4])]
    languages = [None, "de", "en_us", None]
    before = ears.status().steps
    streams = [ears.stream(language) for language in languages]
    for tick in range(20):  # the last joins late
        starts = [tick * 5120] * 3 + [(tick - 3) * 5120]
        ears.push({s: clip[at : at + 5120] for s, clip, at in zip(streams, clips, starts, strict=True) if at >= 0})
    assert ears.status().steps - before < 20
    alone = [ears.transcribe(clip, language) for clip, language in zip(clips, languages, strict=True)]
    assert [stream.finish() for stream in streams] == alone
    assert alone[1].tokens != ears.transcribe(clips[1]).tokens  # the language has an effect
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda c, n: streamed(ears, c, 999, language=n), clips, languages)) == alone


def test_speakers_come_and_go_and_silence_costs_nothing(ears):
    before = ears.status().rows
    together = ears.transcribe(SOUND, speakers=activity())
    assert ears.status().rows - before == 4 * (6 + 8 + 6 + 4)  # each turn's chunks, and the one after
    for index in range(3):
        alone = ears.transcribe(SOUND, speakers=activity()[:, index : index + 1])
        own = [(word.text, word.start) for word in together.words if word.speaker == f"speaker_{index}"]
        assert own == [(word.text, word.start) for word in alone.words] != []
    assert all(5.1 < word.start < 6.4 for word in together.words if word.speaker == "speaker_2")  # wall time
    assert ears.transcribe(SOUND, speakers=np.zeros((88, 2))).text == ""

    live = ears.stream()
    rows = activity()
    for tick in range(30):  # the activity lags
        live.push(SOUND[tick * 5000 :][:5000], activity=rows[tick * 3 :][:3])
    assert live.finish() == together


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(rttm_text()),
        "\ufeff;; made by hand\r\n" + "\r\n\r\n".join(rttm_text(gap="\t")[::-1]) + "\r\n# end",
        "\n".join(["SPKR-INFO talk 1 <NA> <NA> <NA> unknown ann <NA>", *rttm_text(gap="  ")]),
    ],
)
def test_rttm_files_as_people_save_them(ears, tmp_path, text):
    (tmp_path / "who.rttm").write_bytes(text.encode())
    named = ears.stream(speakers=["ann", "bo", "cy"])
    named.push(SOUND, activity())
    assert ears.transcribe(SOUND, speakers=tmp_path / "who.rttm") == named.finish()


@pytest.mark.parametrize(
    "line",
    ["SPEAKER a 1 x 1 <NA> <NA> b", "SPEAKER a 1 1 -1 - - b", "SPEAKER a 1 nan 1 - - b", "SPEAKER a 1 0", "hello"],
)
def test_a_malformed_rttm_line_is_named(ears, tmp_path, line):
    (tmp_path / "who.rttm").write_text("\n".join([*rttm_text()[:2], line]))
    with pytest.raises(everlite.Error, match="line 3 of"):
        ears.stream(speakers=tmp_path / "who.rttm")


def test_tags_are_hidden_and_words_have_times(ears):
    writer = Writer.empty(ears.tokenizer, find_anchor(ears.tokenizer, VOCABULARY))
    pieces = [("▁a", 0), ("k", 2), (".", 2), ("▁", 3), ("<de-DE>", 3), ("▁b", 4), ("▁c", 30)]
    writer, text = writer.extended([(PIECES.index(piece) + 1, frame) for piece, frame in pieces])
    assert text == "ak. b c"
    result = transcript({None: writer}, 3)
    assert (result.language, len(result.tokens), result.words[0]) == ("de-DE", 7, everlite.Span("ak.", 0, 0.24))
    assert [segment.text for segment in result.segments] == ["ak.", "b", "c"]


@pytest.mark.parametrize(("weights", "least"), [("int8", 0.99), ("int4", 0.75)])
def test_quantised_encoders_are_close_and_run_in_xnnpack(speech, tapped, weights, least):
    made = speech(weights=weights)
    quantised = TappedModel(made.bundle)
    _, exact = tapped.with_frames(tapped.transcribe, SOUND)
    _, rounded = quantised.with_frames(quantised.transcribe, SOUND)
    assert least < np.corrcoef(exact.ravel(), rounded.ravel())[0, 1] < 1
    assert outside_xnnpack(made.bundle) == (1, 7)  # the predictor's look-up


@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_stream_at_another_rate_equals_its_resampled_audio(ears, rate):
    samples = soxr.resample(SOUND, 16000, rate)
    assert streamed(ears, samples, 3001, rate=rate) == ears.transcribe(soxr.resample(samples, rate, 16000))


def test_bad_input_is_refused_and_changes_nothing(speech, ears, tapped, model, bundle):
    finished = ears.stream()
    finished.finish()
    stream = ears.stream()
    stream.push(SOUND[:9000])
    for work, saying in [
        (lambda: stream.push(np.array([0, np.nan])), "NaN"),
        (lambda: stream.push(SOUND * 32768), "full scale"),
        (lambda: stream.push(np.zeros((9, 2))), "mix several channels"),
        (lambda: stream.push("words"), "flat array"),
        (lambda: stream.push(SOUND, activity()), "from the first push"),
        (lambda: finished.push(SOUND), "finished"),
        (lambda: ears.stream("fr"), "it knows auto, de-DE, en-US"),
        (lambda: ears.stream(speakers=np.full((3, 2), 2)), "probabilities"),
        (lambda: ears.stream(speakers=["a", "b"]).push(SOUND, activity()), "has 3 speakers"),
        (lambda: ears.stream(rate=5), "rate"),
        (lambda: ears.stream(rate=None), "rate"),
        (lambda: ears.stream(live="no"), "True or False"),
        (lambda: ears.stream(3), "does not know the language"),
        (lambda: ears.stream(speakers=3), "activity must be numbers"),
        (lambda: ears.stream(speakers=["a", None]), "activity must be numbers"),
        (lambda: ears.stream(speakers="a\0b"), "must be a path"),
        (lambda: stream.push(None), "flat array"),
        (lambda: stream.push(SOUND, "ann"), "activity must be numbers"),
        (lambda: ears.push(None), "takes a dictionary"),
        (lambda: ears.push({"stream": SOUND}), "a stream of this model"),
        (lambda: ears.push({stream: SOUND, tapped.stream(): SOUND}), "a stream of this model"),
        (lambda: ears.push({stream: SOUND, finished: SOUND}), "finished"),
        (lambda: ears.push({stream: SOUND, ears.stream(): None}), "flat array"),
        (lambda: ears.prepare("2"), "whole number"),
        (lambda: ears.transcribe(None), "flat array"),
        (lambda: ears.transcribe("a\0b"), "must be a path"),
        (lambda: ears.transcribe(io.StringIO("RIFF")), "open for reading bytes"),
        (lambda: ears.transcribe(SOUND, progress=True), "must be a function"),
        (lambda: everlite.load(speech().bundle, lookahead=2), "choose from 0, 1, 3, 6"),
        (lambda: everlite.load(bundle, lookahead=3), "is a text model"),
        (lambda: model.transcribe(SOUND), "is a text model"),
        (lambda: ears.generate("hi"), "is a speech model"),
        (lambda: everlite_export.export(speech().checkpoint, calibrate=True), "is a speech model"),
    ]:
        with pytest.raises(everlite.Error, match=saying):
            work()
    stream.push(SOUND[9000:])
    assert stream.finish() == ears.transcribe(SOUND)


def test_audio_far_ahead_of_its_activity_is_refused_until_that_catches_up(ears):
    names = ["ann", "bo", "cy"]
    ahead = np.pad(SOUND, (0, 55 * 16000))
    rows = activity(frames=775)
    stream = ears.stream(speakers=names)
    stream.push(ahead)
    with pytest.raises(everlite.Error, match="ahead of its activity"):
        stream.push(SOUND, rows[:10])
    assert (stream.seconds, stream.activity_frames) == (62, 0)
    stream.push([], rows[:10])
    stream.push([], rows[10:])
    together = ears.stream(speakers=names)
    together.push(ahead, rows)
    assert stream.finish() == together.finish()
    assert {word.speaker for word in stream.transcript.words} == set(names)


def test_an_unknown_encoder_option_is_refused(tmp_path):
    config = tiny_speech.config_for(False)
    tiny.write_json(
        tmp_path / "config.json", config | {"encoder_config": config["encoder_config"] | {"hidden_act": "gelu"}}
    )
    tiny_speech.write_processor(tmp_path, PIECES, 24, LOOKAHEADS)
    with pytest.raises(everlite.Error, match="hidden_act"):
        everlite_export.export(tmp_path)

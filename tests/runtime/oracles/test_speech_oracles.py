"""Speech against transformers, and on real voices."""

import base64

import numpy as np
import pytest

import everlite
import everlite_export
from everlite._speech.chunks import Chunk
from everlite._speech.front_end import TRAILING_SILENCE
from support import digits
from support.realtime import connect, until
from support.serving import serving
from support.streams import SOUND, activity, streamed
from support.tapped_speech import TappedModel
from support.their_speech import Theirs
from support.tiny_speech import LANGUAGES, LOOKAHEADS

pytestmark = pytest.mark.oracle


def timed(transcript):
    return [(token, round(time / 0.08)) for token, time in zip(transcript.tokens, transcript.times, strict=True)]


def within(tokens, samples):
    """A transcript times the tokens of the added silence at the audio's last frame."""
    last = (len(samples) - 1) // 1280
    return [(token, min(frame, last)) for token, frame in tokens]


@pytest.mark.parametrize("lookahead", LOOKAHEADS)
@pytest.mark.parametrize("prompted", [False, True])
def test_offline_and_streaming(speech, prompted, lookahead):
    made = speech(prompted)
    language = "de-DE" if prompted else None
    theirs = Theirs(made.checkpoint, lookahead, LANGUAGES.get(language))
    ours = TappedModel(made.bundle, lookahead)
    mels = theirs.mels(SOUND)
    expected = theirs.tokens(mels)
    assert len({token for token, _ in expected}) > 4 and 10 < len({frame for _, frame in expected}) < 80
    for work in (lambda: ours.transcribe(SOUND, language), lambda: streamed(ours, SOUND, 161, language=language)):
        result, frames = ours.with_frames(work)
        np.testing.assert_allclose(frames, theirs.frames(mels), atol=1e-3)
        assert timed(result) == within(expected, SOUND)
    size = 8 * (lookahead + 1)
    ends = range(size - 7, mels.shape[1] + 1, size)
    in_chunks = theirs.tokens(mels[:, max(0, end - size) : end] for end in ends)
    assert in_chunks == [(token, frame) for token, frame in expected if frame < len(ends) * (lookahead + 1)]


def test_every_length_of_the_last_chunk(speech, tapped):
    theirs = Theirs(speech().checkpoint, 3, LANGUAGES["auto"])
    for length in [199, 320, *range(9000, 14500, 157)]:
        _, frames = tapped.with_frames(streamed, tapped, SOUND[:length], 4096)
        np.testing.assert_allclose(frames, theirs.frames(theirs.mels(SOUND[:length])), atol=1e-3)


@pytest.mark.parametrize("lookahead", [0, 3])
def test_pad_and_drop_equals_the_hook(speech, monkeypatch, lookahead):
    import torch

    theirs = Theirs(speech().checkpoint, lookahead, LANGUAGES["auto"])
    ours = TappedModel(speech().bundle, lookahead)
    theirs.model.encoder.subsampling.register_forward_hook(lambda _, __, output: output[:, 2:])
    monkeypatch.setattr(Chunk, "of_speaker", lambda self, _: self)
    samples = SOUND[: 160 * (696 if lookahead == 0 else 691) - TRAILING_SILENCE]
    _, frames = ours.with_frames(ours.transcribe, samples, speakers=np.ones((88, 1)))
    np.testing.assert_allclose(
        frames, theirs.frames(torch.nn.functional.pad(theirs.mels(samples), (0, 0, 9, 0))), atol=1e-3
    )


@pytest.mark.parametrize("speaker", [0, 1])
def test_a_masked_speaker(speech, tapped, speaker):
    """Chunks are masked, subsampled and gated one by one, as NeMo does, and the encoder then reads them offline."""
    import torch

    theirs = Theirs(speech().checkpoint, 3, LANGUAGES["auto"])
    active = activity(frames=96)[:, speaker] > 0.5
    mels = torch.nn.functional.pad(theirs.mels(SOUND), (0, 0, 9, 0))
    subsampling = theirs.model.encoder.subsampling
    parts = []
    for first in range(0, 96, 4):
        if active[max(0, first - 4) : first + 4].any():
            chunk = mels[:, 8 * first : 8 * first + 41]
            mask = torch.tensor([False] * 9 + active[first : first + 4].repeat(8).tolist())[: chunk.shape[1], None]
            parts.append(subsampling(torch.where(chunk == 0, -16.6355, chunk * mask))[:, 2:])
    subsampling.register_forward_hook(lambda *_: torch.cat(parts, 1))
    _, frames = tapped.with_frames(tapped.transcribe, SOUND, speakers=active[:, None])
    np.testing.assert_allclose(frames, theirs.frames(mels), atol=1e-3)


@pytest.fixture(scope="module")
def spoken(data):
    return digits.clips(data / "speech/spoken-digits.tar.gz", "test")


def test_real_digits(spoken):
    theirs = Theirs(digits.CHECKPOINT, 6)
    ours = everlite.load(everlite_export.export(digits.CHECKPOINT), lookahead=6)
    our_errors = their_errors = 0
    for words, samples in digits.strings(spoken):
        our_errors += digits.word_errors(words, streamed(ours, samples, 4096).text.split())
        their_errors += digits.word_errors(words, [digits.WORDS[t - 1] for t, _ in theirs.tokens(theirs.mels(samples))])
    print(f"word error rate: {our_errors / len(spoken):.1%}, and in transformers {their_errors / len(spoken):.1%}")
    assert our_errors / len(spoken) < 0.1 and abs(our_errors - their_errors) / len(spoken) <= 0.01


def test_a_clip_that_ends_with_its_word_gives_the_word(spoken):
    model = everlite.load(everlite_export.export(digits.CHECKPOINT), lookahead=6)
    empty = errors = 0
    for digit, _, samples in spoken:
        result = model.transcribe(samples)
        assert result.seconds == len(samples) / 16000
        assert all(word.start < word.end <= result.seconds for word in result.words)
        empty += not result.text
        errors += digits.word_errors([digits.WORDS[digit]], result.text.split())
    print(f"one-word clips: {empty} of {len(spoken)} are empty, word error rate {errors / len(spoken):.1%}")
    assert empty == 0 and errors / len(spoken) < 0.05


def test_two_mixed_speakers_are_told_apart(spoken):
    """They take turns of three digits, each starting 0.2 s before the other has ended."""
    model = everlite.load(everlite_export.export(digits.CHECKPOINT), lookahead=6)
    errors = count = 0
    names = sorted({speaker for _, speaker, _ in spoken})
    for pair in zip(names[::2], names[1::2], strict=True):
        turns = zip(*(digits.strings([clip for clip in spoken if clip[1] == name], 3) for name in pair), strict=True)
        mix = np.zeros(1280 * 1000, np.float32)
        active = np.zeros((1000, 2))
        said = ([], [])
        at = 0
        for who, (words, samples) in (turn for both in turns for turn in enumerate(both)):
            mix[at : at + len(samples)] += samples
            active[at // 1280 : (at + len(samples) - 3200) // 1280, who] = 1
            said[who].extend(words)
            at += len(samples) - 6400 - 3200
        heard = model.transcribe(mix, speakers=active).words
        for words, name in zip(said, dict.fromkeys(word.speaker for word in heard), strict=True):
            errors += digits.word_errors(words, [word.text for word in heard if word.speaker == name])
            count += len(words)
    print(f"word error rate of two mixed speakers: {errors / count:.1%}")
    assert errors / count < 0.5  # with the tags ignored or swapped, it would be about 100%


def test_a_pause_ends_a_realtime_turn(spoken):
    bundle = everlite_export.export(digits.CHECKPOINT)
    _, samples = next(digits.strings(spoken))
    pcm = (np.concatenate([samples, np.zeros(48000)]) * 32767).astype("<i2")
    with serving(bundle) as server, connect(server) as connection:
        connection.session.update(session={"type": "transcription", "audio": {"input": {"format": {"rate": 16000}}}})
        for piece in np.array_split(pcm, 40):
            connection.input_audio_buffer.append(audio=base64.b64encode(piece.tobytes()).decode())
        assert until(connection, "completed")[-1].transcript == streamed(everlite.load(bundle), pcm, 4096).text != ""

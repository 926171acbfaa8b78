"""Odd audio files are read whole and at the right speed, and cut or damaged ones are refused."""

import io
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import everlite
from support import recordings
from support.interrupts import at_every_line
from support.recordings import BEYOND_FFMPEG, HERTZ, JOINED, SECONDS, SHOW_A_CUT, SINGLE, cut, overwritten, read, tone

RATE = 16000
WHOLE = {name: (make, SECONDS) for name, make in SINGLE.items()}
WHOLE |= {name: (make, 2 * SECONDS) for name, make in JOINED.items()}
WHOLE |= BEYOND_FFMPEG


def wav(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, "FLOAT", format="WAV")
    return file.getvalue()


def ffmpeg(*arguments, stdin=None):
    command = ["ffmpeg", "-v", "quiet", *map(str, arguments), "-"]
    return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_file_is_read_whole_at_its_own_speed(name):
    make, seconds = WHOLE[name]
    samples = read(make())
    assert samples.dtype == np.float32
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.12)
    for second in range(seconds):
        half = samples[second * RATE + 4000 :][:8000]
        assert 2 * np.abs(np.fft.rfft(half)).argmax() == HERTZ
        assert half.std() == pytest.approx(0.4 / np.sqrt(2), rel=0.1)


def test_an_amr_voice_note():
    assert len(read(recordings.amr())) == SECONDS * RATE


@pytest.mark.parametrize("name", ["16-bit WAV", "W64", "CAF", "Ogg Vorbis", "MP3", "WebM whose clock starts at 30 s"])
def test_the_length_is_known_before_decoding(name):
    with everlite.open_audio(io.BytesIO(SINGLE[name]())) as audio:
        assert audio.seconds == pytest.approx(SECONDS, abs=0.1)


@pytest.mark.parametrize("name", SHOW_A_CUT)
def test_a_cut_file_is_refused(name):
    with pytest.raises(everlite.Error, match=r"truncated|cut short"):
        read(cut(SHOW_A_CUT[name]()))


@pytest.mark.parametrize(
    ("data", "saying"),
    [
        (lambda: cut(recordings.written()), "2.1 s of 3.0"),
        (lambda: recordings.written()[:-3200], "2.9 s of 3.0"),
        (lambda: cut(recordings.written() * 2), "4.2 s of 6.0"),
        (lambda: cut(recordings.opus("webm", start=30)), "2.1 s of 3.0"),
        (lambda: cut(recordings.opus()), "after 2.0 s"),
    ],
)
def test_the_error_says_where_the_cut_is(data, saying):
    with pytest.raises(everlite.Error, match=saying):
        read(data())


@pytest.mark.parametrize("filler", [bytes, recordings.noise])
@pytest.mark.parametrize(
    "name",
    ["FLAC", "Ogg Opus", "MP3", "M4A", "WebM", "Matroska whose video is longer", "WMA", "AVI", "FLV", "MPEG-TS"],
)
def test_damage_in_the_middle_is_refused_with_its_place(name, filler):
    with pytest.raises(everlite.Error, match="damaged") as refusal:
        read(overwritten(SINGLE[name](), filler))
    assert 0.5 < float(re.search(r"([\d.]+) s", str(refusal.value))[1]) < 2.7


def test_lost_pages_of_a_long_ogg_are_not_a_pause():
    file = io.BytesIO()
    soundfile.write(file, tone(RATE, 30), RATE, format="OGG")
    with pytest.raises(everlite.Error, match="damaged after"):
        read(overwritten(file.getvalue()))


@pytest.mark.parametrize(
    ("gains", "mixed"),
    [((1, -1), 1), ((-0.8, 1), -0.9), ((1, 1, -1, -1), 1), ((1, 0), 0.5), ((1, 0.5), 0.75), ((1, -0.2), 0.4)],
)
def test_channels_are_averaged_unless_they_cancel(gains, mixed):
    offset = 0.2  # a constant in each channel, which must not hide that they cancel
    samples = read(wav(tone(RATE)[:, None] * gains + offset))
    np.testing.assert_allclose(samples - samples.mean(), mixed * tone(RATE), atol=1e-4)


def test_channels_that_cancel_only_later_and_unrelated_ones():
    left = tone(RATE, 12)
    right = np.concatenate([left[: 6 * RATE], -left[6 * RATE :]])
    loudness = read(wav(np.stack([left, right], axis=1))).reshape(-1, 1600).std(axis=1)
    assert (loudness < 0.25).sum() <= 5  # tenths of a second, at the change
    unrelated = np.random.default_rng(0).normal(0, 0.1, (RATE, 2))
    np.testing.assert_allclose(read(wav(unrelated)), unrelated.mean(axis=1), atol=1e-6)


def test_a_playlist_opens_no_file_and_no_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(recordings.mp3())
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        playlists = {
            "list.ffconcat": "ffconcat version 1.0\nfile other.mp3\n",
            "local.m3u8": hls.format("other.mp3"),
            "remote.m3u8": hls.format(f"http://127.0.0.1:{server.getsockname()[1]}/other.mp3"),
        }
        for name, text in playlists.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(everlite.Error, match="is not WAV"):
                read(tmp_path / name)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_closed_file_is_not_read():
    with everlite.open_audio(io.BytesIO(recordings.mp3())) as audio:
        blocks = iter(audio)
        next(blocks)
    with pytest.raises(everlite.Error, match="closed"):
        next(blocks)


def test_what_is_not_a_binary_file_is_refused(tmp_path):
    closed = io.BytesIO()
    closed.close()
    with (tmp_path / "out.wav").open("wb") as written:
        for wrong in (None, 3, b"RIFF", io.StringIO("RIFF"), closed, written):
            with pytest.raises(everlite.Error, match="open for reading bytes"):
                everlite.open_audio(wrong)


def test_an_object_with_only_read_will_do():
    data = recordings.written()
    np.testing.assert_array_equal(read(SimpleNamespace(read=io.BytesIO(data).read)), read(data))


def test_a_file_does_not_seem_to_end_after_a_failure():
    with everlite.open_audio(io.BytesIO(cut(recordings.written()))) as audio:
        with pytest.raises(everlite.Error, match="truncated"):
            list(audio)
        with pytest.raises(everlite.Error, match="earlier read"):
            list(audio)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_read_skips_nothing():
    data = recordings.written()
    whole = read(data)
    outcomes = set()

    def read_on(subject):
        for block in subject.audio:
            subject.blocks.append(block)

    def check(subject):
        try:
            other_thread.submit(read_on, subject).result(60)  # so the lock is free
        except everlite.Error as error:
            assert "interrupted" in str(error)
            outcomes.add("refused")
        else:
            np.testing.assert_array_equal(np.concatenate(subject.blocks), whole)
            outcomes.add("whole")
        subject.audio.close()

    def prepare():
        return SimpleNamespace(audio=everlite.open_audio(io.BytesIO(data)), blocks=[])

    with ThreadPoolExecutor(1) as other_thread:
        assert at_every_line(prepare, read_on, check, most_repeats=2) > 100
    assert outcomes == {"refused", "whole"}


def test_closing_in_the_middle_of_a_read():
    """FFmpeg calls back to read the file, and a signal handler can run there."""

    class ClosingFile(io.BytesIO):
        audio = None

        def read(self, count):
            if self.audio:
                self.audio.close()
            return super().read(count)

    file = ClosingFile(wav(tone(RATE, 60)))
    file.audio = everlite.open_audio(file)
    with pytest.raises(everlite.Error, match="closed"):
        list(file.audio)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_does_not_move_its_parent_in_a_file(tmp_path):
    path = tmp_path / "long.wav"
    path.write_bytes(wav(tone(RATE, 60)))
    with everlite.open_audio(path) as audio:
        child = os.fork()
        if not child:
            try:
                list(audio)
            except everlite.Error as error:
                os._exit("before os.fork()" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        np.testing.assert_array_equal(np.concatenate(list(audio)), tone(RATE, 60).astype(np.float32))


def test_soundfile_is_not_needed(monkeypatch):
    data = recordings.written("FLAC")
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert len(read(data)) == SECONDS * RATE


def assert_equals_ffmpeg(path):
    """Its version trims a codec's padding differently, so each half second is compared where it fits best."""
    ours = read(path)
    # The first channel, since all are alike, and the command's own mix is not a plain mean.
    theirs = np.frombuffer(ffmpeg("-i", path, "-vn", "-af", "pan=mono|c0=c0", "-ar", RATE, "-f", "f32le"), np.float32)
    assert len(ours) == pytest.approx(len(theirs), abs=0.1 * RATE)
    for start in range(4000, len(ours) - 10000, RATE):
        windows = np.lib.stride_tricks.sliding_window_view(theirs[start - 200 : start + 8200], 8000)
        assert np.abs(windows - ours[start : start + 8000]).mean(axis=1).min() < 0.005


@pytest.mark.oracle
@pytest.mark.parametrize("name", [*SINGLE, *JOINED])
def test_the_samples_are_those_of_the_ffmpeg_command(tmp_path, name):
    path = tmp_path / "recording"
    path.write_bytes(WHOLE[name][0]())
    assert_equals_ffmpeg(path)


@pytest.mark.oracle
@pytest.mark.parametrize("container", ["wav", "au", "caf", "flac", "ogg", "mp3", "webm", "avi", "asf"])
def test_what_ffmpeg_writes_to_a_pipe_has_no_length_and_is_whole(tmp_path, container):
    path = tmp_path / "recording"
    path.write_bytes(ffmpeg("-i", "-", "-f", container, stdin=recordings.written()))
    assert_equals_ffmpeg(path)

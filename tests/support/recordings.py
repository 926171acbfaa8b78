"""Audio files as recorders, editors and `cat` leave them. Each holds a tone of 440 Hz, so a wrong speed shows."""

import functools
import io
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import soundfile

import everlite

HERTZ = 440
SECONDS = 3


def tone(rate, seconds=SECONDS):
    return (0.4 * np.sin(2 * np.pi * HERTZ * np.arange(seconds * rate) / rate)).astype(np.float32)


@functools.cache
def encoded(container, codec, rate, layout="mono", *, start=0, pause=0, video=0, title="", **options):
    """By FFmpeg. Its clock begins at `start` and skips `pause` half way; `video` is the seconds of a picture track."""
    with tempfile.TemporaryDirectory() as folder:  # `faststart` opens the file again by its name
        path = Path(folder, "recording")
        _encode(av.open(str(path), "w", container, options=options), codec, rate, layout, start, pause, video, title)
        return path.read_bytes()


def _encode(output, codec, rate, layout, start, pause, video, title):
    with output:
        if title:
            output.metadata["title"] = title
        stream = output.add_stream(codec, rate, layout=layout)
        stream.bit_rate = 64000
        if video:
            pictures = output.add_stream("mpeg4", 5, width=32, height=32)
        samples = np.tile(tone(rate), (len(stream.layout.channels), 1))
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate = rate
        frame.time_base = Fraction(1, rate)
        frame.pts = start * rate
        packets = [*stream.encode(frame), *stream.encode()]
        if pause:
            for packet in packets[len(packets) // 2 :]:
                packet.pts += round(pause / packet.time_base)
                packet.dts = packet.pts
        for _ in range(5 * video):
            packets += pictures.encode(av.VideoFrame.from_ndarray(np.zeros((48, 32), np.uint8), "yuv420p"))
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))


@functools.cache
def written(container="WAV", subtype=None, rate=16000, channels=1, **options):
    """By libsndfile."""
    file = io.BytesIO()
    soundfile.write(file, np.tile(tone(rate)[:, None], channels), rate, subtype, format=container, **options)
    return file.getvalue()


def mp3(rate=44100, layout="mono", **options):
    return encoded("mp3", "libmp3lame", rate, layout, **options)


def aac(rate=44100, layout="mono"):
    return encoded("adts", "aac", rate, layout)


def opus(container="ogg", layout="mono", **options):
    return encoded(container, "libopus", 48000, layout, **options)


def amr():
    """PyAV has no encoder for it, so these are frames of 20 ms with arbitrary bits, and not the tone."""
    return b"#!AMR\n" + (b"\x3c" + noise(31)) * (50 * SECONDS)


def noise(size):
    return np.random.default_rng(0).bytes(size)


def wav_with_sizes(riff, data):
    whole = written()
    return whole[:4] + riff.to_bytes(4, "little") + whole[8:40] + data.to_bytes(4, "little") + whole[44:]


def wav_with_last_chunk(size):
    whole = written() + b"_PMX" + size.to_bytes(4, "little") + noise(size)
    return whole[:4] + (len(whole) - 8).to_bytes(4, "little") + whole[8:]


def id3_tag(size):
    """Of padding only. Its size has seven bits to a byte."""
    return b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + bytes(size)


def without_end_flag(ogg):
    """As Android's recorder and Telegram write it."""
    at = ogg.rfind(b"OggS")
    page = bytearray(ogg[at:])
    page[5] &= ~4
    page[22:26] = bytes(4)
    checksum = 0
    for byte in page:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = checksum << 1 ^ 0x104C11DB7 * (checksum >> 31)
    page[22:26] = checksum.to_bytes(4, "little")
    return ogg[:at] + page


def cut(data):
    return data[: len(data) * 7 // 10]


def overwritten(data, filler=bytes):
    """From 45% to 65% of the way through."""
    start = len(data) * 45 // 100
    size = len(data) // 5
    return data[:start] + filler(size) + data[start + size :]


# These say how long they are, or end in a unit that a cut leaves unfinished.
SHOW_A_CUT = {
    "8-bit WAV": lambda: written("WAV", "PCM_U8", 8000),
    "16-bit WAV": written,
    "24-bit WAV": lambda: written("WAV", "PCM_24", 44100, 2),
    "WAV of six channels": lambda: written("WAV", "PCM_32", 96000, 6),
    "WAV of eleven channels": lambda: written("WAV", "PCM_16", 8000, 11),
    "float WAV": lambda: written("WAV", "FLOAT", 22050),
    "mu-law WAV": lambda: written("WAV", "ULAW", 8000),
    "ADPCM WAV": lambda: written("WAV", "IMA_ADPCM"),
    "GSM WAV": lambda: written("WAV", "GSM610", 8000),
    "WAV titled Big data talk": lambda: encoded("wav", "pcm_s16le", 16000, title="Big data talk"),
    "RF64": lambda: written("RF64"),
    "W64": lambda: written("W64"),
    "AIFF": lambda: written("AIFF"),
    "AU": lambda: written("AU"),
    "CAF": lambda: written("CAF"),
    "NIST SPHERE": lambda: written("NIST"),
    "FLAC": lambda: written("FLAC", "PCM_16", 48000, 2),
    "Ogg Vorbis": lambda: written("OGG", "VORBIS", 32000),
    "Ogg Opus": opus,
    "Ogg Opus with no end flag": lambda: without_end_flag(opus()),
    "MP3": lambda: mp3(layout="stereo"),
    "MP3 of variable bit rate": lambda: written("MP3", None, 44100, 2),
    "M4A": lambda: encoded("ipod", "aac", 44100, "stereo"),
    "Apple Lossless": lambda: encoded("ipod", "alac", 44100),
    "M4A whose index comes first": lambda: encoded("ipod", "aac", 44100, movflags="faststart"),
    "MP4 whose video is longer": lambda: encoded("mp4", "aac", 44100, video=6),
    "WebM": lambda: opus("webm", "stereo"),
    "WebM whose clock starts at 30 s": lambda: opus("webm", start=30),
    "WebM with a pause": lambda: opus("webm", pause=5),
    "Matroska whose video is longer": lambda: opus("matroska", video=6),
    "WMA": lambda: encoded("asf", "wmav2", 44100),
    "AVI": lambda: encoded("avi", "libmp3lame", 44100, video=3),
    "FLV": lambda: encoded("flv", "aac", 44100),
    "WavPack": lambda: encoded("wv", "wavpack", 16000),
}
SINGLE = SHOW_A_CUT | {
    "GSM AIFF": lambda: written("AIFF", "GSM610", 8000),
    "ADTS": aac,
    "AC-3": lambda: encoded("ac3", "ac3", 48000),
    "MPEG-TS": lambda: encoded("mpegts", "aac", 48000, video=3),
    "MPEG-TS with a pause": lambda: encoded("mpegts", "mp2", 48000, pause=5),
    "MPEG-PS": lambda: encoded("mpeg", "mp2", 44100),
    "fragmented MP4": lambda: encoded("mp4", "aac", 48000, movflags="empty_moov", frag_duration="500000"),
    "M4A whose clock starts at 30 s": lambda: encoded("ipod", "aac", 44100, start=30),
    "Ogg whose clock starts at 30 s": lambda: opus(start=30),
    "Ogg with a pause": lambda: opus(pause=5),
    "Ogg, then stray bytes": lambda: opus() + noise(3000),
    "WebM with no length, as browsers record": lambda: opus("webm", live="1"),
    "FLAC, then an ID3v1 tag": lambda: written("FLAC") + b"TAG" + bytes(125),
    "MP3 with no length": lambda: mp3(write_xing="0"),
    "MP3, then zeros": lambda: mp3() + bytes(3000),
    "MP3, then stray bytes": lambda: mp3() + noise(30000),
    "stray bytes, then MP3": lambda: noise(700) + mp3(),
    "piped WAV": lambda: wav_with_sizes(0xFFFFFFFF, 0xFFFFFFFF),
    "WAV piped by SoX": lambda: wav_with_sizes(0x7FFFF024, 0x7FFFF000),
    "WAV whose sizes are zero": lambda: wav_with_sizes(0, 0),
    "WAV whose outer size is too small": lambda: wav_with_sizes(36, 96000),
    "WAV whose outer size is too large": lambda: wav_with_sizes(500_000, 96000),
    "WAV whose sizes count the header": lambda: wav_with_sizes(96044, 96044),
    "WAV that ends in metadata": lambda: wav_with_last_chunk(40000),
    "WAV, then an ID3v2 tag": lambda: written() + id3_tag(40000),
    "WAV, then stray bytes": lambda: written() + noise(3000),
}
JOINED = {
    "two MP3s": lambda: mp3() * 2,
    "two MP3s, with a large tag between": lambda: mp3() + id3_tag(40000) + mp3(),
    "two MP3s of different rates and layouts": lambda: mp3(22050) + mp3(48000, "stereo"),
    "two MP3s of different bit rates": lambda: written("MP3", None, 44100) + mp3(),
    "ADTS whose rate changes": lambda: aac() + aac(22050),
    "ADTS whose layout changes": lambda: aac() + aac(layout="stereo"),
    "ADTS with stray bytes between": lambda: aac() + bytes(3000) + aac(),
    "chained Ogg Opus": lambda: opus() + opus(title="second"),
    "chained Ogg Vorbis": lambda: written("OGG") + written("OGG", compression_level=0.5),
    "chained Ogg whose clock jumps": lambda: opus() + opus(start=30, title="long " * 500),
    "two WebMs": lambda: opus("webm", live="1") * 2,
    "two MPEG-TSs": lambda: encoded("mpegts", "aac", 48000) + encoded("mpegts", "aac", 24000, "stereo"),
}
# With their seconds. The ffmpeg command stops early in these, or garbles them.
BEYOND_FFMPEG = {
    "WAV whose header was last updated at 1 s": (lambda: wav_with_sizes(32036, 32000), SECONDS),
    "two WAVs": (lambda: wav_with_last_chunk(100) + written("WAV", "PCM_24", 44100, 2), 2 * SECONDS),
    "two FLACs": (lambda: written("FLAC") * 2, 2 * SECONDS),
    "two WebMs of different layouts": (lambda: opus("webm") + opus("webm", "stereo"), 2 * SECONDS),
    "big-endian WAV": (lambda: written(endian="BIG"), SECONDS),
    "two M4As": (lambda: encoded("ipod", "aac", 44100) + encoded("ipod", "aac", 22050), 2 * SECONDS),
    "chained Ogg whose rate changes": (lambda: written("OGG") + written("OGG", None, 44100, 2), 2 * SECONDS),
    "chained Ogg whose layout changes": (lambda: opus() + opus(layout="stereo"), 2 * SECONDS),
    "two FLACs of different rates": (lambda: written("FLAC") + written("FLAC", None, 44100, 2), 2 * SECONDS),
}


def read(file):
    if isinstance(file, bytes):
        file = io.BytesIO(file)
    with everlite.open_audio(file) as audio:
        return np.concatenate(list(audio))

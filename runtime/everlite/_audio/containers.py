"""Opens a recording with FFmpeg, and learns what FFmpeg keeps to itself: the declared length, and where it ends."""

import os
import re
from contextlib import suppress
from typing import Any, BinaryIO

from everlite.common.errors import extra

# These name other files or addresses. With no protocol allowed FFmpeg could open none, so this is a second guard.
_PLAYLISTS = {"concat", "dash", "hls", "image2", "imf", "lavfi", "rtp", "rtsp", "sap", "sdp", "vobsub"}
# How a file begins, in the formats where FFmpeg may stop at a second one joined to the first, or garble it.
_SIGNATURES = {
    "flac": rb'fLaC.\0\0"',
    "matroska": rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86",
    "mov": rb"\0\0\0.ftyp",
    "ogg": rb"OggS\0\x02",
    "wav": rb"RIFF....WAVE",
}
_LONGEST_SIGNATURE = 16
_SEARCH_BYTES = 1 << 20  # read at once
_ENDLESS_BYTES = 1 << 46
_LONGEST_SECONDS = 1000 * 3600
_SIZES_THAT_KEEP_THE_HEADER = {"mp3": 1, "asf": 0}  # these two distrust a header once the file seems much longer
_PLACEHOLDER_BYTES = (range(0x7E000000, 0x81000000), range(0xFE000000, 0x101000000))  # of writers that cannot seek
_OGG_HEADER_BYTES = 27
_LARGEST_OGG_PAGE = 65307


class Part:
    """A range of a file's bytes, with a position of its own, for FFmpeg to read as a file."""

    def __init__(self, file: BinaryIO, name: str, start: int, size: int, apparent_size: int | None = None) -> None:
        self._file = file
        self.name = name  # FFmpeg takes its suffix as a hint
        self._start = start
        self.size = size
        self._apparent_size = size if apparent_size is None else apparent_size
        self._position = 0

    def split(self, offset: int) -> tuple["Part", "Part"]:
        before = Part(self._file, self.name, self._start, offset)
        after = Part(self._file, self.name, self._start + offset, self.size - offset)
        return before, after

    def seeming(self, size: int) -> "Part":
        """The same bytes, but FFmpeg is told that there are `size` of them."""
        return Part(self._file, self.name, self._start, self.size, apparent_size=size)

    def find(self, pattern: bytes, offset: int) -> int | None:
        for start in range(offset, self.size, _SEARCH_BYTES):
            found = re.search(pattern, self.read_at(start, _SEARCH_BYTES + _LONGEST_SIGNATURE), re.DOTALL)
            if found:
                return start + found.start()
        return None

    def read_at(self, offset: int, count: int) -> bytes:
        if not 0 <= offset < self.size:
            return b""
        self._file.seek(self._start + offset)
        return self._file.read(min(count, self.size - offset))

    def read(self, count: int) -> bytes:
        data = self.read_at(self._position, count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._apparent_size)[whence]
        if not 0 <= position < 1 << 63:
            return -1  # FFmpeg's sign of failure; PyAV would keep an exception and raise it in some later call
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


def open_container(part: Part, **options: str) -> Any:
    av = extra("av", "speech")
    formats = [name for name in av.formats_available if name not in _PLAYLISTS]
    guards = {"format_whitelist": ",".join(formats), "protocol_whitelist": "none"}
    part.seek(0)
    return av.open(part, "r", container_options=guards | options, metadata_errors="ignore")


def format_of(container: Any) -> str:
    return str(container.format.name).partition(",")[0]


def duration_of(container: Any) -> float | None:
    """In seconds, as FFmpeg reports it: of the first audio stream, or else of the longest stream."""
    stream = container.streams.audio[0]
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if container.duration:
        return float(container.duration / 1e6)
    return None


def declared_seconds(part: Part, container: Any) -> float | None:
    """The length that the file itself states, if it states one.

    FFmpeg does not say whether its duration is read or estimated from the file's size, and it shortens that of a cut
    WAV to fit. So it is asked again about a file that seems endless: only a stated length is then a likely one.
    """
    kind = format_of(container)
    stream = container.streams.audio[0]
    if kind == "ogg":  # its last page gives the time, but FFmpeg may prefer an estimate if it knows a bit rate
        if stream.bit_rate:
            return None
        return duration_of(container)
    is_pcm = stream.codec_context.name.startswith("pcm")
    if kind == "aiff" and not is_pcm:  # some writers count samples, and others packets
        return None
    seconds: float | None = None
    if kind == "caf" and is_pcm and stream.frames:
        seconds = float(stream.frames / stream.rate)
    elif kind == "w64":  # FFmpeg reports its size in no form
        seconds = (duration_of(container) or 0) * int.from_bytes(part.read_at(16, 8), "little") / part.size
    else:
        disguised = part.seeming(_SIZES_THAT_KEEP_THE_HEADER.get(kind, _ENDLESS_BYTES))
        with suppress(extra("av", "speech").FFmpegError, IndexError), open_container(disguised) as again:
            seconds = duration_of(again)
    if not seconds or not 0 < seconds < _LONGEST_SECONDS:
        return None
    size = round(seconds * (stream.bit_rate or 0) / 8)
    if any(size in placeholders for placeholders in _PLACEHOLDER_BYTES):
        return None
    return seconds


def find_joined_file(part: Part, kind: str, offset: int) -> int | None:
    """Where another file of this format begins, from `offset` on."""
    return part.find(_SIGNATURES[kind], offset)


def is_metadata(part: Part, offset: int) -> bool:
    """Whether a tag or a whole chunk follows a WAV's samples, which may have one byte of padding."""
    head = part.read_at(offset, 9)
    if re.match(rb"\0?(ID3|TAG|APETAGEX|LIST|RIFF)", head):
        return True
    chunk = re.match(rb"\0?[\w ]{4}(....)", head, re.DOTALL)
    return chunk is not None and int.from_bytes(chunk[1], "little") <= part.size - offset


def ends_inside_a_page(part: Part) -> bool:
    """An Ogg file states no length, and phones leave out its end flag, so this is the only sign of a cut."""
    tail = part.read_at(max(0, part.size - _LARGEST_OGG_PAGE), _LARGEST_OGG_PAGE)
    start = tail.rfind(b"OggS\0")
    if start < 0:
        return False
    header = tail[start : start + _OGG_HEADER_BYTES]
    body = tail[start + _OGG_HEADER_BYTES :]
    segments = header[-1]
    return len(header) < _OGG_HEADER_BYTES or len(body) < segments + sum(body[:segments])

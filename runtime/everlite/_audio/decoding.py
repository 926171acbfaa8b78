"""Decodes a recording with FFmpeg, and tells the oddities that lose no sound from the damage that does."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from everlite._audio import containers
from everlite._audio.containers import Part
from everlite.common.errors import Error, extra, first_line

_SLACK_SECONDS = 0.25  # codecs add and trim this much, and less holds hardly a word
_SLACK_SHARE = 0.002  # of a declared length, for the drift of a recorder's clock
_WAV_SLACK_SECONDS = 0.05  # a WAV counts its samples, and at worst its header among them
_FRAMING_BYTES = 1024  # the most that a container puts between one packet and the next
_DAMAGE_REACH_SECONDS = 2.5  # of sound between unreadable bytes and the clock's jump; in Ogg that is a page late
_BARE_FORMATS = {"aac", "ac3", "eac3", "mp3"}  # FFmpeg makes packets of their stray bytes too
_UNORDERED_FORMATS = {"mov", "mpeg", "mpegts"}  # where a packet's position says nothing of the bytes before it
_REMEDY = "get a whole copy, or convert it with ffmpeg to keep what is left"


class Decoder:
    """The first audio stream of one file. `next_part` is then whatever is joined to its end."""

    def __init__(self, part: Part, seconds_before: float = 0) -> None:
        self._av = extra("av", "speech")
        self._part = part
        self._seconds_before = seconds_before
        self.seconds = 0.0  # decoded so far
        self.next_part: Part | None = None
        self._container = self._open()
        try:
            self._format = containers.format_of(self._container)
            self._split_off_joined_file()
            self._declared = containers.declared_seconds(self._part, self._container)
            if self._format == "wav":
                self._find_end_of_wav()
        except BaseException:
            self.close()
            raise
        self._stream = self._container.streams.audio[0]
        self._codec = self._choose_codec()
        self._start = float((self._stream.start_time or 0) * self._stream.time_base)
        self._position = 0  # of the last packet; in Ogg, of its page
        self._read_to = 0  # the byte after the last packet
        self._reached = -math.inf  # the latest time of any packet that the declared length covers
        self._due: float | None = None  # the time of the next audio packet
        self._stumbled_at = -math.inf  # the seconds decoded when bytes were last unreadable
        self._jumped_at = math.inf  # and when the clock last jumped
        self._lost = 0.0  # seconds
        self._first_loss = 0.0

    def _open(self, **options: str) -> Any:
        try:
            container = containers.open_container(self._part, **options)
        except (self._av.FFmpegError, ValueError):
            if self._seconds_before:
                raise self._damaged(0, "the file joined on there cannot be opened") from None
            raise Error(
                f"{self._part.name} is damaged at its start, is cut short, or is not WAV, MP3 or any other recording "
                "that FFmpeg reads; check that it plays"
            ) from None
        streams = container.streams.audio
        if streams and streams[0].codec_context:
            return container
        has_sound = bool(streams)
        container.close()
        if has_sound:
            raise Error(f"{self._part.name} has sound in a codec that FFmpeg lacks; convert it to WAV")
        raise Error(f"{self._part.name} has no sound track")

    def _reopen(self, **options: str) -> None:
        self._container.close()
        self._container = self._open(**options)

    def _split_off_joined_file(self) -> None:
        """In these formats FFmpeg would go on, and decode the second file with the settings of the first."""
        if self._format in ("flac", "matroska", "ogg"):
            joined = containers.find_joined_file(self._part, self._format, self._first_packet_position())
            if joined:
                self._part, self.next_part = self._part.split(joined)
            self._reopen()

    def _first_packet_position(self) -> int:
        """The file's own signature and tags all come before it."""
        with suppress(self._av.FFmpegError):
            for packet in self._container.demux(audio=0):
                if packet.pos is not None:
                    return int(packet.pos)
        return self._part.size

    def _find_end_of_wav(self) -> None:
        """A recorder that is killed leaves the length that it last wrote, and FFmpeg would stop there."""
        stream = self._container.streams.audio[0]
        slack = _SLACK_SECONDS * (stream.bit_rate or 0) / 8
        end = self._part.size
        with suppress(self._av.FFmpegError):  # decoding will meet it again, and say where
            for packet in self._container.demux(stream):
                if packet.size and packet.pos is not None:
                    end = packet.pos + packet.size
        if self._part.size - end > slack and not containers.is_metadata(self._part, end):
            self._declared = None
            self._reopen(ignore_length="1")
        else:
            self._reopen()

    def _choose_codec(self) -> Any:
        """FFmpeg opens a big-endian WAV, but takes its samples for little-endian ones, which gives noise."""
        chosen = self._stream.codec_context
        if self._part.read_at(0, 4) != b"RIFX" or not re.fullmatch(r"pcm_[sf](16|24|32|64)le", chosen.name):
            return chosen
        swapped = self._av.CodecContext.create(chosen.name.removesuffix("le") + "be", "r")
        swapped.sample_rate = chosen.sample_rate
        swapped.layout = chosen.layout
        return swapped

    def _from_start(self, seconds: float) -> float:
        """Where the clock does not start at zero, some formats state its last reading, and others the length."""
        return seconds - self._start if seconds > self._start else seconds

    @property
    def expected_seconds(self) -> float | None:
        if self.next_part:
            return None
        seconds = self._declared
        if not seconds and self._format in ("caf", "ogg", "wav"):  # FFmpeg's estimate is good in these
            seconds = containers.duration_of(self._container)
        return seconds and self._from_start(seconds)

    def frames(self) -> Iterator[Any]:
        """PyAV's, whose rate and layout may change. Raises Error once sound is known to be missing."""
        failure = None
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                self._note_position(packet)
                if packet.stream.index == self._stream.index:
                    yield from self._decode(packet)
                elif not self._stream.duration or self._format == "asf":  # the length is that of the longest stream
                    self._note_end(packet)
        except (self._av.FFmpegError, IndexError) as error:  # PyAV raises IndexError at a stream that begins late
            failure = getattr(error, "strerror", None) or first_line(error)
        yield from self._decoded(None) or []
        self._check_end(failure)

    def _decoded(self, packet: Any) -> list[Any] | None:
        try:
            frames = list(self._codec.decode(packet))
        except self._av.FFmpegError:
            return None
        self.seconds += sum(frame.samples / max(frame.sample_rate, 1) for frame in frames)
        return frames

    def _decode(self, packet: Any) -> list[Any]:
        """As the ffmpeg command does, goes on after a packet that cannot be decoded."""
        before = self.seconds
        frames = self._decoded(packet)
        duration = float((packet.duration or 0) * packet.time_base)
        if self._format not in _BARE_FORMATS:
            if frames is None or packet.is_corrupt:
                self._stumbled_at = before
            if frames is None:
                self._lose(duration)
        if packet.pts is not None:
            time = float(packet.pts * packet.time_base)
            if self._due is not None and time - self._due > _SLACK_SECONDS:
                self._jumped_at = before
            # Alone, a jump of the clock is a pause in the recording, and unreadable bytes are stray ones.
            if abs(self._jumped_at - self._stumbled_at) < _DAMAGE_REACH_SECONDS:
                raise self._damaged(min(self._jumped_at, self._stumbled_at), "a stretch cannot be read")
            self._due = time + max(duration, self.seconds - before)
        self._note_end(packet)
        return frames or []

    def _note_position(self, packet: Any) -> None:
        if packet.pos is not None and packet.pos > self._position:
            skipped = packet.pos - self._read_to
            if self._position and skipped > _FRAMING_BYTES and self._format not in _UNORDERED_FORMATS:
                self._stumbled_at = self.seconds
            self._position = packet.pos
            self._read_to = packet.pos + packet.size
        elif packet.pos in (None, self._position):
            self._read_to += packet.size

    def _note_end(self, packet: Any) -> None:
        if packet.pts is not None:
            self._reached = max(self._reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))

    def _lose(self, seconds: float) -> None:
        if not self._lost:
            self._first_loss = self.seconds
        self._lost += seconds
        if self._lost > _SLACK_SECONDS + _SLACK_SHARE * self.seconds:
            raise self._damaged(self._first_loss, "a stretch cannot be decoded")

    def _check_end(self, failure: str | None) -> None:
        if self._format in ("mov", "wav") and self.seconds:  # FFmpeg stops at the end of the first
            joined = containers.find_joined_file(self._part, self._format, self._read_to)
            if joined:
                _, self.next_part = self._part.split(joined)
        if self._declared:
            declared = self._from_start(self._declared)
            found = max(self.seconds, self._reached - self._start)
            slack = _SLACK_SECONDS + _SLACK_SHARE * declared
            if self._format == "wav":
                slack = _WAV_SLACK_SECONDS
            if found < declared - slack:
                before = self._seconds_before
                lengths = f"it has {before + found:.1f} s of {before + declared:.1f}"
                raise Error(f"{self._part.name} is truncated or damaged: {lengths}; {_REMEDY}")
        elif failure:
            raise self._damaged(self.seconds, failure)
        if self._format == "ogg" and containers.ends_inside_a_page(self._part):
            raise self._damaged(self.seconds, "its last page is unfinished")

    def _damaged(self, seconds: float, cause: str) -> Error:
        where = f"after {self._seconds_before + seconds:.1f} s ({cause})"
        return Error(f"{self._part.name} is truncated or damaged {where}; {_REMEDY}")

    def close(self) -> None:
        self._container.close()

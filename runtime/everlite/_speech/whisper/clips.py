"""Cuts a stream into clips that each fit a window: long silences are left out, and a cut falls in a pause."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from everlite._speech.detector import FRAME, Detector, DetectorState
from everlite.common.arrays import Array
from everlite.format.manifest import RATE

SPEECH = 0.5  # the probability from which a frame counts as speech
_SMOOTHED_FRAMES = 9  # a pause is the least speech in so many frames
_DISTANCE_COST = 0.1  # in probability, for a cut as far as can be from where it is wanted
_AUDIBLE = 1e-4  # a root mean square


@dataclass(frozen=True, eq=False)
class Clip:
    """Frames of the stream, which need not follow each other there. Only the stream's last can be short."""

    samples: Array
    origins: Array  # of each frame, its index in the stream
    probabilities: Array  # of speech in each frame

    def __len__(self) -> int:
        return len(self.origins)

    def __add__(self, later: "Clip") -> "Clip":
        samples = np.concatenate([self.samples, later.samples])
        origins = np.concatenate([self.origins, later.origins])
        return Clip(samples, origins, np.concatenate([self.probabilities, later.probabilities]))

    def part(self, start: int, stop: int | None = None) -> "Clip":
        frames = slice(start, stop)
        samples = self.samples[start * FRAME : stop and stop * FRAME]
        return Clip(samples, self.origins[frames], self.probabilities[frames])

    def where(self, kept: Array) -> "Clip":
        samples = self.samples[kept.repeat(FRAME)[: len(self.samples)]]
        return Clip(samples, self.origins[kept], self.probabilities[kept])

    def pause(self, wanted: int, reach: int) -> int:
        """The best frame to cut before, from `wanted - reach` to `wanted + reach`."""
        smoothing = np.ones(_SMOOTHED_FRAMES) / _SMOOTHED_FRAMES
        speech = np.convolve(np.pad(self.probabilities, _SMOOTHED_FRAMES // 2, "edge"), smoothing, "valid")
        frames = np.arange(max(1, wanted - reach), min(len(self), wanted + reach + 1))
        return int(frames[np.argmin(speech[frames] + _DISTANCE_COST * np.abs(frames - wanted) / reach)])

    def stream_seconds(self, sample: int) -> float:
        """When one of its samples came."""
        frame = min(sample // FRAME, len(self) - 1)
        return float((self.origins[frame] - frame) * FRAME + sample) / RATE


EMPTY = Clip(np.zeros(0, np.float32), np.zeros(0, np.int64), np.zeros(0, np.float32))


@dataclass(frozen=True)
class Cutting:
    detector: Detector | None
    window: int  # samples
    threshold: float  # the probability from which a frame is kept, with its margins
    margin_before: int  # frames of silence that are kept before speech
    margin_after: float  # and after it; infinite to keep all silence
    ends_at_silence: bool  # whether a clip ends with the margin after it, or waits to be filled


def _loudness(samples: Array) -> Array:
    """Stands in for a detector's probabilities. It tells only sound from silence, and the quieter from the louder."""
    levels = np.sqrt(np.square(samples.reshape(-1, FRAME)).mean(axis=1))
    return np.asarray(np.log1p(levels / _AUDIBLE) / (np.log1p(levels / _AUDIBLE) + math.log(2)))


@dataclass(frozen=True)
class Cutter:
    """The way that the audio is divided between calls changes no clip."""

    cutting: Cutting
    detector_state: DetectorState | None = None
    rest: Array = field(default_factory=lambda: EMPTY.samples)  # less than a frame
    next_frame: int = 0
    last_speech: float = -math.inf  # frame
    silence: Clip = EMPTY  # the latest frames that are not kept, in case speech follows
    open: Clip = EMPTY  # the next clip, so far

    def after(self, samples: Array, last: bool) -> tuple["Cutter", list[Clip]]:
        """Also returns the clips that are now complete."""
        cutter, new = self._detected(samples, last)
        heard = self.silence + new
        speech = heard.probabilities >= self.cutting.threshold
        latest = np.maximum.accumulate(np.where(speech, heard.origins, self.last_speech))
        following = np.minimum.accumulate(np.where(speech, heard.origins, math.inf)[::-1])[::-1]
        since = heard.origins - latest
        kept = (since <= self.cutting.margin_after) | (following - heard.origins <= self.cutting.margin_before)

        clips = []
        current = self.open
        start = 0
        if self.cutting.ends_at_silence:
            ends = np.flatnonzero(np.isfinite(since) & (since == self.cutting.margin_after)) + 1
            for end in map(int, ends):
                clips += self._fitted(current + heard.part(start, end).where(kept[start:end]))
                current = EMPTY
                start = end
        *full, current = self._fitted(current + heard.part(start).where(kept[start:]))
        clips += full
        if last and len(current):
            clips.append(current)
            current = EMPTY

        undecided = max(np.flatnonzero(kept).max(initial=-1) + 1, len(heard) - self.cutting.margin_before)
        last_speech = float(latest.max(initial=self.last_speech))
        return replace(cutter, last_speech=last_speech, silence=heard.part(undecided), open=current), clips

    def _detected(self, samples: Array, last: bool) -> tuple["Cutter", Clip]:
        samples = np.concatenate([self.rest, samples])
        frames = math.ceil(len(samples) / FRAME) if last else len(samples) // FRAME
        taken = samples[: frames * FRAME]
        whole = np.pad(taken, (0, frames * FRAME - len(taken)))
        detector = self.cutting.detector
        state = None
        if detector:
            state, probabilities = detector.run(self.detector_state or detector.initial, whole)
        else:
            probabilities = _loudness(whole)
        cutter = replace(self, detector_state=state, rest=samples[len(taken) :], next_frame=self.next_frame + frames)
        return cutter, Clip(taken, self.next_frame + np.arange(frames), probabilities)

    def _fitted(self, clip: Clip) -> list[Clip]:
        clips = []
        frames = self.cutting.window // FRAME
        while len(clip.samples) > self.cutting.window:
            cut = clip.part(0, frames + 1).pause(frames, frames // 2)
            clips.append(clip.part(0, cut))
            clip = clip.part(cut)
        return [*clips, clip]

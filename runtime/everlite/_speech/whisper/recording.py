"""One Whisper stream's place in its audio, and the steps that move it on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from everlite._audio.resampling import ResumableResampler
from everlite._speech.detector import FRAME
from everlite._speech.recogniser import is_at_speaking_pace
from everlite._speech.transcript import Span, Transcript, segments_of
from everlite._speech.whisper.clips import SPEECH, Clip
from everlite._speech.whisper.state import WhisperState, Window, spaced
from everlite._speech.whisper.task import Heard, Instruction, WindowTask
from everlite._speech.whisper.words import Word, skipped_speech, words_of
from everlite.format.manifest import RATE
from everlite.format.seq2seq import Seq2SeqManifest
from everlite.text.tokenizer import Tokenizer

_PASS_FRAMES = 25  # of new live audio, 0.8 s, before its clip is heard again
_LEAST_SPEECH_FRAMES = 3  # in a clip that is worth a window
_LEAST_SPLIT_FRAMES = 125  # 4 s
_MOST_SPLITS = 3
_SPLIT_REACH = 16  # frames
_UNSURE_LOGPROB = -1.0  # text under this mean is taken for invented,
_NO_SPEECH = 0.6  # if the model also gives this probability that nothing is said,
_LITTLE_VOICE = 0.05  # or the detector heard a voice in under this share of the clip


@dataclass(frozen=True)
class Settings:
    manifest: Seq2SeqManifest
    tokenizer: Tokenizer
    instruction: Instruction
    live: bool
    skip_silence: bool
    batch_size: int


@dataclass(frozen=True)
class Step:
    number: int  # of the steps committed before it
    tasks: dict[int, WindowTask]  # by the index of a window
    passing: Clip | None = None  # for a pass over live audio, whose one task has no window yet


class WhisperRecording:
    """Every change is one assignment to `state`, under the transcriber's lock. Reading it needs no lock."""

    activity_frames = 0
    chunk_seconds = _PASS_FRAMES * FRAME / RATE

    def __init__(self, settings: Settings, resampler: ResumableResampler, state: WhisperState) -> None:
        self._settings = settings
        self._resampler = resampler
        self.rate = resampler.rate
        self.state = state
        self.returned = 0

    def plan(self) -> Step | None:
        state = self.state
        settings = self._settings
        waiting = {index: window.clip for index, window in enumerate(state.windows) if window.words is None}
        is_due = state.drained or len(state.windows) >= settings.batch_size or (settings.live and not self.can_read)
        if state.windows and is_due:
            return Step(state.steps, self._tasks(state, waiting))
        clip = state.cutter.open
        is_longer = len(clip) >= state.passed + _PASS_FRAMES
        if settings.live and is_longer and not self.can_read and self._has_speech(clip):
            return Step(state.steps, self._tasks(state, {0: clip}), passing=clip)
        return None

    def commit(self, step: Step) -> None:
        state = self.state
        if state.steps != step.number:  # another thread pushes to this stream too, and was first
            return
        language = state.language
        windows = list(state.windows)
        for index, task in reversed(step.tasks.items()):
            heard = task.heard
            clip = step.passing or windows[index].clip
            is_given = bool(state.agreed) and not index
            words = self._words(clip, heard, is_given)
            if step.passing:
                state = state.after_pass(words, len(clip))
            elif not is_given and (parts := self._parts_to_retry(windows[index], heard)):
                windows[index : index + 1] = parts
            else:
                windows[index] = Window(clip, words)
            if words and language == state.language and (state.agreed or not step.passing):
                language = heard.language
        self.state = replace(state, windows=tuple(windows), language=language, steps=state.steps + 1).after_windows()

    @property
    def can_read(self) -> bool:
        state = self.state
        return bool(state.unread) or state.ended != state.drained

    def read(self) -> None:
        if not self.can_read:
            return
        state = self.state
        last = not state.unread
        block = np.zeros(0, np.float32) if last else state.unread[0]
        samples, checkpoint = self._resampler(state.checkpoint, block, last)
        cutter, clips = state.cutter.after(samples, last)
        windows = self._windows(clips)
        if state.agreed and windows and not state.windows:
            windows[0] = self._without_later_words(windows[0].clip, state.agreed)
        self.state = replace(
            state,
            cutter=cutter,
            unread=state.unread[1:],
            checkpoint=checkpoint,
            drained=last,
            windows=(*state.windows, *windows),
        )

    def end(self) -> None:
        self.state = replace(self.state, ended=True)

    @property
    def seconds(self) -> float:
        return self.state.taken / self.rate

    def transcript(self) -> Transcript:
        state = self.state
        words = [*state.words.items(), *state.agreed]
        spans = [Span(word.text, word.times[0], word.end) for word in words if word.text.strip()]
        return Transcript(
            text="".join(state.text.items()),
            tokens=[token for word in words for token in word.tokens],
            times=[seconds for word in words for seconds in word.times],
            words=[replace(span, text=span.text.strip()) for span in spans],
            segments=segments_of(spans),
            seconds=self.seconds,
            language=state.language,
            logprobs=[logprob for word in words for logprob in word.logprobs],
        )

    def _has_speech(self, clip: Clip) -> bool:
        return not self._settings.skip_silence or (clip.probabilities >= SPEECH).sum() >= _LEAST_SPEECH_FRAMES

    def _windows(self, clips: Sequence[Clip], splits: int = 0) -> list[Window]:
        return [Window(clip, None if self._has_speech(clip) else (), splits) for clip in clips]

    def _parts_to_retry(self, window: Window, heard: Heard) -> list[Window]:
        """The model seldom loops, or passes over some speech, in the parts of a clip as it did in the whole."""
        clip = window.clip
        if len(clip) < _LEAST_SPLIT_FRAMES or window.splits == _MOST_SPLITS:
            return []
        skipped = skipped_speech(clip, heard) if self.state.cutter.cutting.detector else None
        if heard.cut:
            cut = clip.pause(len(clip) // 2, len(clip) // 4)
        elif skipped:
            cut = clip.pause(min(skipped, key=lambda frame: abs(frame - len(clip) // 2)), _SPLIT_REACH)
        else:
            return []
        return self._windows([clip.part(0, cut), clip.part(cut)], window.splits + 1)

    def _without_later_words(self, clip: Clip, agreed: Sequence[Word]) -> Window:
        """Live speech that outgrows a window is cut in an earlier pause, and words after that may be out already."""
        end = clip.stream_seconds(len(clip.samples))
        inside = [word for word in agreed if word.times[0] + word.end < 2 * end]
        return Window(clip, None if len(inside) == len(agreed) else inside)

    def _tasks(self, state: WhisperState, clips: dict[int, Clip]) -> dict[int, WindowTask]:
        settings = self._settings
        live = settings.live and is_at_speaking_pace(self.seconds, state.began or 0)
        tasks = {}
        earlier = None
        if state.windows and state.windows[0].words is not None:  # a step with no task writes it first
            return {}
        # As in transformers. Without timestamps, the model often stops early in a full window.
        is_whole_recording = state.drained and not state.steps and len(state.windows) == 1
        instruction = settings.instruction._replace(timestamps=not settings.live and not is_whole_recording)
        for index, clip in list(clips.items())[: settings.batch_size]:
            given = () if index else state.agreed
            tokens = tuple(token for word in given for token in word.tokens)
            logprobs = tuple(logprob for word in given for logprob in word.logprobs)
            heard = Heard(tokens, logprobs, state.language)
            earlier = WindowTask(settings.manifest, clip.samples, instruction, heard, earlier, live)
            tasks[index] = earlier
        return tasks

    def _words(self, clip: Clip, heard: Heard, is_given: bool) -> list[Word]:
        mean_logprob = (sum(heard.logprobs) + (heard.ending or 0)) / (len(heard.tokens) + 1)
        is_unsure = mean_logprob < _UNSURE_LOGPROB or heard.cut
        has_little_voice = self._settings.skip_silence and (clip.probabilities >= SPEECH).mean() < _LITTLE_VOICE
        if is_unsure and not is_given and ((heard.no_speech or 0) > _NO_SPEECH or has_little_voice):
            return []
        return spaced(words_of(self._settings.tokenizer, clip, heard, self._settings.manifest.tokens.end))

"""Moves the streams of one model on: takes their audio, has the scheduler run their chunks, and commits them.

Nothing is tidied up after a failure or an interrupt. The next call plans again whatever was not committed.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from everlite._engine.lock import StepLock
from everlite._engine.scheduler import Scheduler
from everlite._speech.front_end import copied_blocks
from everlite._speech.recogniser import AnyRecording, AnyStep
from everlite.common.arrays import Array
from everlite.common.errors import Error

T = TypeVar("T")


class Transcriber:
    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self._scheduler = scheduler
        self._locks: dict[int, StepLock] = {}  # by process, so that a forked child starts with a free one

    def take(self, samples: Mapping[AnyRecording, Array], activity: Array | None = None) -> None:
        """If any stream refuses its input, none takes any."""
        if self._scheduler.closed:
            raise Error("the model is closed; load it again")
        blocks = {recording: copied_blocks(values) for recording, values in samples.items()}

        def take_all() -> None:
            states = {}
            for recording, own in blocks.items():
                states[recording] = recording.state.after_push(own, activity, recording.rate)
            for recording, state in states.items():
                recording.state = state

        self._locked(take_all)

    def end(self, recording: AnyRecording) -> None:
        self._locked(recording.end)

    def advance(self, recordings: Sequence[AnyRecording]) -> None:
        """Runs all the chunks that the streams have the audio for, side by side."""
        while True:
            steps = {}
            for recording in recordings:
                step = self._next_step(recording)
                if step:
                    steps[recording] = step
            if not steps:
                return
            self._scheduler.complete([task for step in steps.values() for task in step.tasks.values()])
            for recording, step in steps.items():
                self._locked(functools.partial(recording.commit, step))

    def new_text(self, recordings: Mapping[T, AnyRecording]) -> dict[T, str]:
        """The text that no call has returned. Return it in the same statement, so no interrupt can come between."""
        marks: dict[AnyRecording, int] = {}

        def take_all() -> dict[T, str]:
            texts = {}
            for key, recording in recordings.items():
                log = recording.state.text
                marks[recording] = recording.returned
                texts[key] = "".join(log.items(recording.returned))
                recording.returned = log.length
            return texts

        try:
            return self._locked(take_all)
        except BaseException:  # this one change is complete only when the caller has the text
            for recording, mark in marks.items():
                recording.returned = mark
            raise

    def _next_step(self, recording: AnyRecording) -> AnyStep | None:
        """One that has tasks to run, or None if the stream needs more input."""
        while True:
            step = recording.plan()
            if step and step.tasks:
                return step
            if step:
                self._locked(functools.partial(recording.commit, step))
            elif recording.can_read:
                self._locked(recording.read)
            else:
                return None

    def _locked(self, work: Callable[[], T]) -> T:
        """It is not the scheduler's lock, so a push that completes no chunk never waits for another's step."""
        process = os.getpid()
        lock = self._locks.get(process) or self._locks.setdefault(process, StepLock())
        return lock.run(work)

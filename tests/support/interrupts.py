"""Presses Ctrl-C at the Nth line that everlite runs, for every N."""

import math
import os
import sys
from collections import Counter
from pathlib import Path

import everlite

PACKAGE = str(Path(everlite.__file__).parent) + os.sep
# Of each line of the source, in the slow tests. A sweep with no limit grows as the square of a run, and takes minutes.
MOST_REPEATS = math.inf if os.environ.get("EVERLITE_FUZZ") else 4


class _Interrupter:
    """A trace function. It raises at the first line after `skip` of them that has not been tried too often."""

    def __init__(self, skip, tried, most_repeats):
        self._skip = skip
        self._tried = tried
        self._most_repeats = most_repeats
        self.lines = 0
        self.place = None  # where it raised
        self.interrupt = KeyboardInterrupt()

    def on_call(self, frame, event, argument):
        if frame.f_code.co_filename.startswith(PACKAGE):
            return self._on_line
        return None

    def _on_line(self, frame, event, argument):
        if event == "line":
            self.lines += 1
            place = (frame.f_code.co_filename, frame.f_lineno)
            if self.lines > self._skip and self._tried[place] < self._most_repeats:
                self.place = place
                raise self.interrupt  # Python then stops tracing
        return self._on_line


def _run(interrupter, act, subject):
    """Returns whether the interrupt came out of `act`, or fell in a finalizer, where Python itself drops it."""
    dropped = []
    trace = sys.gettrace()
    hook = sys.unraisablehook

    def on_unraisable(event):
        if event.exc_value is interrupter.interrupt:
            dropped.append(True)
        else:
            hook(event)

    sys.unraisablehook = on_unraisable
    try:
        sys.settrace(interrupter.on_call)
        act(subject)
    except KeyboardInterrupt as error:
        if error is not interrupter.interrupt:  # a real one
            raise
        return True
    finally:
        sys.settrace(trace)
        sys.unraisablehook = hook
        interrupter.interrupt.__traceback__ = None  # frees the interrupted frames now, and not in a later run
    return bool(dropped)


def at_every_line(prepare, act, check, most_repeats=math.inf):
    """For every N, interrupts `act(prepare())` at its Nth line in everlite, and then calls `check` on that subject.

    It ends with a run that is not interrupted, which is checked too, and returns how many lines were tried. Only this
    thread is traced. `most_repeats` thins the sweep, by trying each line of the source at most that many times.
    """
    tried = Counter()
    skip = 0
    while True:
        subject = prepare()
        interrupter = _Interrupter(skip, tried, most_repeats)
        try:
            surfaced = _run(interrupter, act, subject)
            assert surfaced or not interrupter.place, "the interrupt was swallowed"
            check(subject)
        except BaseException as error:
            if interrupter.place:
                file, line = interrupter.place
                error.add_note(f"after an interrupt at {file}:{line}, which was line {interrupter.lines} of the run")
            raise
        if not interrupter.place:
            return tried.total()
        tried[interrupter.place] += 1
        skip = interrupter.lines

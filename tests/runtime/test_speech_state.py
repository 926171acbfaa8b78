"""Speech streams survive interrupts, failures, signals, forks and exits, and live ones go ahead of other work."""

import itertools
import math
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import soxr

import everlite
from everlite._engine import arbiter
from support.interrupts import MOST_REPEATS, at_every_line
from support.streams import SOUND, activity

PATIENCE_SECONDS = 60  # after which something has hung
CLIP = SOUND[:14000]
NAMES = ["ann", "bo", "cy"]


class Caller:
    """Pushes a clip in two parts. After an exception, it learns from the stream what is left to push."""

    def __init__(self, model, samples=CLIP, rows=None, rate=16000, **options):
        self.stream = model.stream(rate=rate, **options)
        self.samples = samples
        self.rows = rows
        self.rate = rate
        self.text = ""

    @property
    def taken(self):
        return round(self.stream.seconds * self.rate)

    def push(self, end):
        if self.taken >= end:
            return
        buffer = self.samples[self.taken : end].copy()
        rows = None
        if self.rows is not None:
            rows = self.rows[self.stream.activity_frames : end // 1280]
        try:
            self.text += self.stream.push(buffer, rows)
        finally:
            buffer[:] = 0  # as a microphone's callback reuses it

    def run(self):
        self.push(len(self.samples) // 2)
        self.push(len(self.samples))
        self.text += self.stream.flush()
        return self.text, self.stream.transcript


class Pair:
    """Two streams that share their steps, through `SpeechModel.push`."""

    def __init__(self, model):
        self.model = model
        self.callers = [Caller(model), Caller(model, SOUND[20000:34000])]

    def run(self):
        texts = self.model.push({caller.stream: caller.samples[caller.taken :] for caller in self.callers})
        for caller in self.callers:
            caller.text += texts[caller.stream]
        return [(caller.text, caller.stream.transcript) for caller in self.callers]


CALLERS = {
    "live": Caller,
    "wide steps": lambda model: Caller(model, SOUND[:90000], live=False),
    "resampled": lambda model: Caller(model, soxr.resample(CLIP, 16000, 24000), rate=24000),
    "speakers": lambda model: Caller(model, rows=activity([("ann", 0, 0.5), ("bo", 0.4, 0.4)]), speakers=NAMES),
    "two streams": Pair,
}


@pytest.fixture
def other_thread():
    pool = ThreadPoolExecutor(2)
    yield pool
    pool.shutdown(wait=False)


@contextmanager
def held_in_a_step(model, pool, work):
    """Meanwhile another thread is in the middle of the first step of `work`. Gives that thread's future."""
    inside = threading.Event()
    leave = threading.Event()

    def hold():
        model.backend.after_call = lambda: None
        inside.set()
        leave.wait(PATIENCE_SECONDS)

    model.backend.after_call = hold
    future = pool.submit(work)
    try:
        assert inside.wait(PATIENCE_SECONDS)
        yield future
    finally:
        leave.set()
    future.result(PATIENCE_SECONDS)


QUICK_SWEEPS = [("two streams", 1)]
FULL_SWEEPS = [pytest.param(kind, MOST_REPEATS, marks=pytest.mark.slow) for kind in CALLERS]


@pytest.mark.parametrize(("kind", "most_repeats"), QUICK_SWEEPS + FULL_SWEEPS)
def test_an_interrupt_at_any_line_loses_nothing(tapped, other_thread, kind, most_repeats):
    expected = CALLERS[kind](tapped).run()
    assert "Span(" in repr(expected)

    def check(caller):
        assert tapped.status().running == 0
        assert other_thread.submit(caller.run).result(PATIENCE_SECONDS) == expected  # so no lock is held

    assert at_every_line(lambda: CALLERS[kind](tapped), lambda caller: caller.run(), check, most_repeats) > 300


@pytest.mark.parametrize("fault", [everlite.Error, MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("kind", CALLERS)
def test_a_failure_of_any_call_of_the_backend_loses_nothing(tapped, kind, fault):
    expected = CALLERS[kind](tapped).run()
    for failing in itertools.count():
        calls = itertools.count()

        def fail(failing=failing, calls=calls):
            if next(calls) == failing:
                raise fault("injected")

        tapped.backend.after_call = fail
        caller = CALLERS[kind](tapped)
        try:
            caller.run()
        except (everlite.Error, KeyboardInterrupt) as error:
            assert "injected" in str(error) or "out of memory" in str(error)
        else:
            break
        assert caller.run() == expected
    assert next(calls) == failing >= 4


def test_streams_outlast_a_release_but_not_a_close(tapped):
    tapped.prepare(2)
    expected = Caller(tapped).run()
    caller = Caller(tapped)
    caller.push(7000)
    tapped.release()
    assert not tapped.backend.loaded
    assert caller.run() == expected

    unfinished = tapped.stream()
    unfinished.push(CLIP)
    before = unfinished.transcript
    tapped.close()
    for work in (lambda: unfinished.push(CLIP), lambda: tapped.transcribe(CLIP)):
        with pytest.raises(everlite.Error, match="closed"):
            work()
    assert unfinished.transcript == before
    assert not tapped.backend.loaded


def test_a_signal_handler_closes_the_model_in_the_middle_of_a_step(tapped):
    stream = tapped.stream()
    seen = []

    def handler(*_):
        seen.append(stream.transcript.seconds)
        tapped.close()
        assert tapped.backend.loaded  # the step is still using it

    tapped.backend.after_call = lambda: signal.raise_signal(signal.SIGTERM)
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(everlite.Error, match="closed"):
            stream.push(SOUND)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen[0] == 7
    assert not tapped.backend.loaded


def test_two_threads_that_advance_one_stream_write_each_word_once(tapped, other_thread):
    expected = tapped.transcribe(SOUND)
    stream = tapped.stream()
    with held_in_a_step(tapped, other_thread, lambda: stream.push(SOUND)) as pushing:
        flushing = other_thread.submit(stream.flush)
    texts = [pushing.result(), flushing.result(PATIENCE_SECONDS)]
    assert stream.transcript == expected
    assert sorted("".join(texts)) == sorted(expected.text)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_goes_on_with_a_stream_that_another_thread_was_running(tapped, other_thread):
    expected = tapped.transcribe(SOUND)
    stream = tapped.stream()
    with held_in_a_step(tapped, other_thread, lambda: stream.push(SOUND)):
        child = os.fork()
        if not child:
            try:
                signal.alarm(PATIENCE_SECONDS)
                os._exit(stream.finish() != expected)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert stream.finish() == expected


EXITING = """
import sys, threading, numpy, everlite
model = everlite.load(sys.argv[1], threads=2)
stream = model.stream(rate=44100)
working = threading.Event()

def listen():
    while True:
        stream.push(numpy.zeros(44100))
        working.set()

threading.Thread(target=listen, daemon=True).start()
working.wait()
"""


def test_exit_while_a_thread_is_transcribing(speech):
    command = [sys.executable, "-c", EXITING, speech().bundle]
    done = subprocess.run(command, capture_output=True, timeout=2 * PATIENCE_SECONDS)
    assert done.returncode == 0
    ours, _, _ = done.stderr.partition(b"nanobind: leaked")  # soxr lists the resampler that the thread still has
    assert ours == b""


@pytest.fixture(params=["text", "a file"])
def other_work(request, model, ears):
    """Of another model."""
    if request.param == "text":
        return model, lambda: model.session().generate("a", 2)
    return ears, lambda: ears.transcribe(CLIP)


def test_other_models_wait_for_live_speech(tapped, other_work, other_thread, monkeypatch):
    other, work = other_work
    monkeypatch.setattr(arbiter, "LONGEST_WAIT_SECONDS", PATIENCE_SECONDS)
    before = other.status().steps
    with held_in_a_step(tapped, other_thread, lambda: tapped.stream().push(CLIP)):
        working = other_thread.submit(work)
        with pytest.raises(TimeoutError):
            working.result(0.3)
    working.result(PATIENCE_SECONDS)
    assert other.status().steps > before


@pytest.mark.parametrize(("live", "longest_wait"), [(False, math.inf), (True, 0.01)])
def test_they_wait_for_no_file_and_not_for_ever(tapped, other_work, other_thread, monkeypatch, live, longest_wait):
    _, work = other_work
    monkeypatch.setattr(arbiter, "LONGEST_WAIT_SECONDS", longest_wait)
    with held_in_a_step(tapped, other_thread, lambda: tapped.stream(live=live).push(SOUND)) as pushing:
        other_thread.submit(work).result(PATIENCE_SECONDS / 2)
        assert not pushing.done()

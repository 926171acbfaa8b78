"""Text models under `os.fork()` and signal handlers. Each runs in a process of its own, with a time limit."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no fork and no interval timer")

START = """
import os, signal, sys, threading, warnings
import numpy as np
import everlite
warnings.simplefilter("ignore")
IDS = list(range(3, 90))

def in_child(work):
    child = os.fork()
    if not child:
        work()
        sys.exit(0)  # with every handler and finalizer
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
"""


def run(script, bundle):
    command = [sys.executable, "-c", START + textwrap.dedent(script), bundle]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_child_neither_reads_nor_deletes_its_parents_swap_files(bundle, home):
    script = """
        model = everlite.load(sys.argv[1], 64, threads=2, memory=1)
        sessions = [model.session() for _ in range(3)]
        for index, session in enumerate(sessions):
            session.feed(IDS[index:])
        expected = [model.session().logits([*IDS[index:], 1])[-1:] for index in range(3)]

        def work(replays):
            rows = model.status().rows
            for session, logits in zip(sessions, expected):
                np.testing.assert_allclose(session.logits([1]), logits, atol=2e-4)
            assert (model.status().rows - rows > 3) == replays
            model.close()

        in_child(lambda: work(replays=True))
        work(replays=False)
    """
    run(script, bundle)
    assert list((home / "sessions").iterdir()) == []


def test_a_child_works_though_another_thread_was_in_a_step(bundle):
    script = """
        model = everlite.load(sys.argv[1], 64, threads=2)
        expected = model.generate(IDS, 20).tokens
        endless = model.stream([1], None, ignore_stop_tokens=True)
        thread = threading.Thread(target=lambda: all(endless))
        thread.start()

        def work():
            assert model.generate(IDS, 20).tokens == expected

        for _ in range(5):
            in_child(work)
        endless.close()
        thread.join()
    """
    run(script, bundle)


def test_close_from_a_signal_handler_ends_the_answer(bundle):
    script = """
        for trial in range(40):
            model = everlite.load(sys.argv[1], 64, threads=1)
            signal.signal(signal.SIGALRM, lambda *_: (model.status(), model.close()))
            signal.setitimer(signal.ITIMER_REAL, 0.002 + trial * 0.00013)
            try:
                model.generate([1], None, ignore_stop_tokens=True)
            except everlite.Error as error:
                assert "closed" in str(error) and model.closed
    """
    run(script, bundle)

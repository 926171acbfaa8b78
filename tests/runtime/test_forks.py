"""Compiled models and staging folders across a fork and an exit, and what a load does to standard error."""

import os

import pytest

from support.programs import run_program

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")

HEAD = """
import os, signal, sys, threading, numpy as np
from everlite._native import litert, weight_cache
from everlite.format.bundle import open_bundle

bundle = open_bundle(sys.argv[1])
model = weight_cache.compile_cached(bundle.folder / "model.tflite", bundle.packed_folder, 2)
hidden = litert.Tensors.zeros(["hidden"], (64, bundle.manifest.width), free=[0])
logits = litert.Tensors.zeros(["logits"], (64, bundle.manifest.vocabulary), free=[0])
hidden.stack[...] = np.random.default_rng(0).normal(size=hidden.stack.shape)
head = model.bind("head", [hidden, logits])
head()
expected = logits.stack.copy()
assert expected.any()

def work():
    while True:
        head()
"""

FORKS = """
threading.Thread(target=work, daemon=True).start()
for runs in (True, False):
    if not os.fork():
        signal.alarm(60)
        if runs:
            logits.stack[...] = 0
            head()
            assert np.array_equal(logits.stack, expected)
        model.close()
        sys.exit()
    assert os.wait()[1] == 0
"""

EXITS = """
import atexit
threading.Thread(target=work, daemon=True).start()
atexit.register(print, "exited")
"""

CLOSES_UNDER_A_RUN = """
import everlite
from concurrent.futures import ThreadPoolExecutor, wait
working = ThreadPoolExecutor().submit(work)
wait([working], 0.05)
model.close()
assert isinstance(working.exception(), everlite.Error)
print(working.exception())
"""

STAGING = """
import gc, os, sys, pathlib
from everlite.common import files

parent = pathlib.Path(sys.argv[1])
with files.staging(parent) as ours:
    (ours / "kept").touch()
    if not os.fork():
        with files.staging(parent) as own:
            assert own != ours
        sys.exit()
    assert os.wait()[1] == 0
    files.remove_abandoned(parent)
    assert (ours / "kept").exists()
assert not list(parent.iterdir())
"""

LOGS_DURING_LOADS = """
import everlite, sys, threading, time

loads = 0
def log():
    lines = 0
    while loads < 5:
        sys.stderr.write("mine\\n")
        lines += 1
        time.sleep(0.0002)
    print(lines)

threading.Thread(target=log).start()
for loads in range(1, 6):
    everlite.load(sys.argv[1], threads=1).close()
"""


@needs_fork
def test_a_forked_child_runs_and_closes_a_model_whose_threads_it_lacks(bundle):
    run_program(HEAD + FORKS, bundle)


def test_an_exit_while_a_thread_is_in_a_run(bundle):
    done = run_program(HEAD + EXITS, bundle)
    assert (done.stdout, done.stderr) == ("exited\n", "")


def test_a_close_while_a_thread_is_in_a_run(bundle):
    assert "the model is closed" in run_program(HEAD + CLOSES_UNDER_A_RUN, bundle).stdout


@needs_fork
def test_a_forked_child_leaves_its_parents_staging_folder_there_and_locked(tmp_path):
    run_program(STAGING, tmp_path)


def test_a_load_adds_nothing_to_standard_error_and_takes_nothing_away(bundle, home):
    done = run_program(LOGS_DURING_LOADS, bundle)
    assert int(done.stdout) > 0
    assert done.stderr == "mine\n" * int(done.stdout)

"""Stops one job at each of its writes, in a forked process, and checks what is left: crashing.py JOB FAULT FOLDER

It is a script so that it forks a process with no threads. FOLDER has two checkpoints, `old` and `new`.
"""

import errno
import itertools
import os
import re
import resource
import shutil
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

import everlite
import everlite_export._pipeline
from everlite.common import files

WRITES = {"write", "fsync", "rename", "replace", "mkdir"}
REPEATS = int(os.environ.get("EVERLITE_FUZZ", 1)) ** 2 * 2  # of a write in a loop
job, fault, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
bundle, saved, home = folder / "out/bundle", folder / "out/session", folder / "out/home"
filler = folder / "out/filler"
os.environ["EVERLITE_HOME"] = str(home)
files.GRACE_SECONDS = -1
everlite.common.machine.default_threads = lambda: 1


def export(name):
    everlite_export.export(folder / name, bundle, "float32")


def answer():
    with everlite.load(bundle) as model:
        return model.generate([1, 2], 5).tokens


def save(name):
    with everlite.load(bundle) as model:
        (session := model.session()).feed(list(name.encode()) * 100)
        session.save(saved)


def restored():
    with everlite.load(bundle) as model:
        return model.restore(saved).tokens


def pack(name):
    shutil.rmtree(home / "packed", ignore_errors=True) if name == "old" else answer()


def arm(n):
    """Native code writes the weight cache, and a limit on a file's size stops that too."""
    if fault == "size":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (n * 30_000, n * 30_000))
    if fault == "disk":  # `out` is a small file system of its own
        filler.write_bytes(bytes(max(0, shutil.disk_usage(filler.parent).free - 4096 * n * n)))
    writes, seen = itertools.count(), Counter()

    def watch(frame, event, function):
        if event != "c_call" or function.__name__ not in WRITES:
            return
        seen[place := (frame.f_lineno, frame.f_back.f_lineno)] += 1
        if seen[place] <= REPEATS and next(writes) == n:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            os.write(mark, b"!")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.setprofile(watch if fault in ("kill", "full") else None)


work, state = {"export": (export, answer), "save": (save, restored), "pack": (pack, answer)}[job]
export("old")
states = [(work(name), state())[1] for name in ("new", "old")]
assert job == "pack" or states[0] != states[1]
mark = os.open(folder / "mark", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
for n in itertools.count():
    work("old")
    assert job == "pack" or not list(folder.rglob(".everlite-partial-*")), n
    if not (child := os.fork()):
        try:
            arm(n)
            work("new")
            if fault == "disk" and not list(home.rglob("*.xnnpack")):  # it ran with its packed weights in memory
                os.write(mark, b"!")
        except everlite.Error as error:
            os.write(mark, b"!" * (fault == "disk"))
            os._exit(0 if re.search("No space left|disk is full", str(error)) else print(error, file=sys.stderr) or 1)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    filler.unlink(missing_ok=True)
    assert status in (0, -signal.SIGKILL, -signal.SIGXFSZ), (n, status)
    assert state() in states, n
    assert job != "pack" or not list(folder.rglob(".everlite-partial-*")), n
    if not status and os.fstat(mark).st_size <= n:
        break
print(n)

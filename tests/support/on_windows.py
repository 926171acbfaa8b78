"""What test_windows.py runs under Wine: on_windows.py LOCALAPPDATA SCENE ARGUMENT... prints its findings as JSON.

Commands are started from here, so that their pipes are Windows' own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import everlite
import everlite_export

COMMAND = [sys.executable, "-m", "everlite_cli"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
GREEDY = {"temperature": 0, "ignore_stop_tokens": True}


def stored(pattern):
    """The names of files in the default home."""
    home = Path(os.environ["LOCALAPPDATA"], "everlite")
    return sorted(path.name for path in home.rglob(pattern) if path.is_file())


def refusal(function, *arguments):
    try:
        function(*arguments)
    except everlite.Error as error:
        return str(error)
    return None


def answer(bundle):
    with everlite.load(bundle, 32, 4, 4, threads=2) as model:
        session = model.session()
        return [session.generate(list(range(40, 70)), 24, **GREEDY).tokens, session.evictions]


def life(checkpoint):
    """From export to removal."""
    bundle = everlite_export.export(checkpoint, weights="float32")
    found = {"platform": sys.platform, "package": everlite.__file__, "bundle": str(bundle)}
    found["caches"] = [stored("*.xnnpack")]
    found["answers"] = []
    for _ in range(2):
        found["answers"].append(answer(bundle))
        found["caches"].append(stored("*.xnnpack"))
    found["unfinished"] = stored(".everlite-partial-*/**/*")
    with everlite.load(bundle) as model:  # it is closed but not collected when its files go
        model.generate([1], 1)
        found["kernels"] = model.kernels
    found["rm"] = subprocess.run([*COMMAND, "rm", *everlite.list_bundles()], capture_output=True).returncode
    found["left"] = stored("*")
    return found


def replacement(first, second):
    """An export over a bundle that has been loaded."""
    answers = []
    for checkpoint in (first, second):
        answers.append(answer(everlite_export.export(checkpoint, "modèle", "float32")))
    return {"answers": answers, "caches": len(stored("*.xnnpack")), "folder": sorted(os.listdir())}  # noqa: PTH208


def removal_in_use(checkpoint, other):
    """Windows refuses to move the folder. Wine moves it, and refuses only to delete the open files."""
    bundle = everlite_export.export(checkpoint, weights="float32")
    with everlite.load(bundle, threads=1) as model:
        answers = [model.generate([1, 2], 8, **GREEDY).tokens]
        refusal(everlite.remove_bundle, str(bundle))
        answers.append(model.generate([1, 2], 8, **GREEDY).tokens)
    everlite_export.export(other, weights="float32")
    for name in everlite.list_bundles():
        everlite.remove_bundle(name)
    return {"answers": answers, "left": stored("*")}


def heard(model, folder):
    stream = model.stream()
    stream.push(np.load(Path(folder, "sound.npy")))
    return list(stream.finish().tokens)


def transcription(checkpoint, folder):
    bundle = everlite_export.export(checkpoint, weights="float32")
    with everlite.load(bundle, threads=1) as model:
        tokens = heard(model, folder)
    everlite.remove_bundle(str(bundle))
    return {"tokens": tokens, "left": stored("*")}


def memory_guard(bundle, context):
    return refusal(everlite.load, bundle, int(context))


def sessions(bundle):
    """With no memory to spare, each is swapped out whenever it is idle."""
    with everlite.load(bundle, 80, threads=1, memory=1) as model:
        three = [model.session() for _ in range(3)]
        for index, session in enumerate(three):
            session.feed([index + 5] * 20)
        found = {"swapped": len(stored("sessions/*/work/*"))}
        rows_before = model.status().rows
        found["answers"] = [session.generate([1], 8, draft="off", **GREEDY).tokens for session in three]
        found["rows"] = model.status().rows - rows_before

        three[0].save("séance")
        restored = model.restore("séance")
        found["answers"].append(restored.generate([2], 8, **GREEDY).tokens)
        restored.save("séance")
        with Path("séance").open("rb"):
            found["in use"] = refusal(three[1].save, "séance")
        found["saved"] = list(model.restore("séance").tokens)
    found["left"] = stored("sessions/**/*")
    return found


def pipes(bundle):
    command = [*COMMAND, "run", bundle, "Ça va ?", "--temp", "0", "-t", "1", "-q"]
    with subprocess.Popen([*command, "-n", "8"], **PIPES) as process:  # its input stays open
        try:
            process.wait(120)
        finally:
            process.kill()
        found = {"silent": process.stdout.read().decode(), "notice": process.stderr.read().decode()}
    done = subprocess.run([*command, "-n", "8"], input="Voilà\r\n".encode(), capture_output=True)
    found["piped"] = done.stdout.decode()
    with subprocess.Popen([*command, "-n", "-1", "--ignore-stop-tokens"], **PIPES) as process:
        process.stdin.close()
        process.stdout.read(1)
        process.stdout.close()
        found["reader left"] = [process.stderr.read().decode(), process.wait()]
    return found


def killed_writer(bundle):
    """Its swapped sessions stay while it lives, and the next process to swap removes them."""
    swap = (
        "import sys, everlite; model = everlite.load(sys.argv[1], threads=1, memory=1)\n"
        "both = [model.session(), model.session()]\n"
        "for session in both: session.generate([1, 2], 2)\n"
        "print(flush=True); sys.stdin.read(); model.close()"
    )
    command = [sys.executable, "-c", swap, bundle]
    counts = []
    with subprocess.Popen(command, **PIPES) as process:
        process.stdout.readline()
        subprocess.run(command, input=b"", capture_output=True, check=True)
        counts.append(len(stored("sessions/*/work/*")))
        process.kill()
    subprocess.run(command, input=b"", capture_output=True, check=True)
    counts.append(len(stored("sessions/**/*")))
    return counts


if __name__ == "__main__":
    os.environ["LOCALAPPDATA"] = sys.argv[1]  # Wine overrides one that it inherits
    scene = globals()[sys.argv[2]]
    print(json.dumps(scene(*sys.argv[3:])))

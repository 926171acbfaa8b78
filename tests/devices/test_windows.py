"""The installed wheel on Windows' own Python and LiteRT, under Wine, for a user whose name is not ASCII."""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import everlite
import wine
from everlite._native import kernels
from support import on_windows, tiny, tiny_speech

pytestmark = pytest.mark.device

USER = "José 李"  # one letter that code page 1252 has, and one that it lacks


@pytest.fixture(scope="module")
def windows():
    with tempfile.TemporaryDirectory() as folder, wine.windows(Path(folder)) as system:  # it is too large to keep
        yield system


@pytest.fixture
def scene(windows):
    """Runs a function of on_windows.py in a new profile. Folders among its arguments are copied there."""
    profile = windows.drive / "users" / USER
    (profile / "Documents").mkdir(parents=True)

    def play(function, *arguments):
        words = []
        for index, argument in enumerate(arguments):
            if isinstance(argument, Path):
                words.append(windows.path(shutil.copytree(argument, profile / f"données {index}")))
            else:
                words.append(str(argument))
        local = windows.path(profile / "AppData/Local")
        command = [*windows.python, on_windows.__file__, local, function.__name__, *words]
        done = subprocess.run(
            command, cwd=profile / "Documents", env=windows.environment, input=b"", capture_output=True, timeout=400
        )
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return json.loads(done.stdout)

    yield play
    shutil.rmtree(profile)


def test_a_model_from_export_to_removal(scene, make):
    found = scene(on_windows.life, make().checkpoint)
    assert found["platform"] == "win32"
    assert found["kernels"] == kernels.instruction_sets(kernels.library())[0] != kernels.PLAIN
    assert found["package"].endswith(r"\site\everlite\__init__.py")
    assert found["bundle"].startswith(rf"C:\users\{USER}\AppData\Local\everlite\models")
    tokens, evictions = on_windows.answer(make().bundle)
    assert evictions > 2 and len(set(tokens)) > 5
    assert found["answers"] == [[tokens, evictions]] * 2
    (cache,) = found["caches"][0]
    assert found["caches"] == [[cache]] * 3
    assert found["unfinished"] == []
    assert (found["rm"], found["left"]) == (0, [])


def test_an_export_replaces_a_bundle_that_was_loaded(scene, make):
    found = scene(on_windows.replacement, make().checkpoint, make(seed=1).checkpoint)
    assert found["answers"] == [on_windows.answer(make().bundle), on_windows.answer(make(seed=1).bundle)]
    assert found["answers"][0] != found["answers"][1]
    assert (found["caches"], found["folder"]) == (1, ["modèle"])


def test_removing_a_model_in_use_leaks_nothing(scene, make, model):
    found = scene(on_windows.removal_in_use, make().checkpoint, make(seed=1).checkpoint)
    assert found["answers"] == [model.generate([1, 2], 8, **on_windows.GREEDY).tokens] * 2
    assert found["left"] == []


def test_a_speech_model(scene, speech, ears, tmp_path):
    np.save(tmp_path / "sound.npy", tiny_speech.sound(3))
    expected = on_windows.heard(ears, tmp_path)
    assert len(set(expected)) > 3
    assert scene(on_windows.transcription, speech().checkpoint, tmp_path) == {"tokens": expected, "left": []}


def test_the_memory_guard(scene, make):
    context = 1 << 24
    message = scene(
        on_windows.memory_guard,
        make(max_position_embeddings=context, head_dim=256, num_hidden_layers=32).bundle,
        context,
    )
    megabytes = re.search(r"this device has ([\d,]+) MB; use a lower context", message)[1]
    assert int(megabytes.replace(",", "")) == pytest.approx(psutil.virtual_memory().total / 1e6, rel=0.01)


def test_sessions_are_swapped_saved_and_restored(scene, bundle):
    found = scene(on_windows.sessions, bundle)
    with everlite.load(bundle, 80, threads=1) as model:
        three = [model.session() for _ in range(3)]
        expected = [s.generate([i + 5] * 20 + [1], 8, **on_windows.GREEDY).tokens for i, s in enumerate(three)]
        expected.append(three[0].generate([2], 8, **on_windows.GREEDY).tokens)
        assert found["saved"] == list(three[0].tokens)
    assert found["answers"] == expected
    assert found["swapped"] == 3
    assert found["rows"] == 3 * 8  # they came back from their files, and were not read again
    assert re.fullmatch("cannot write séance: it is in use.*close any program that has it open", found["in use"])
    assert found["left"] == []


def test_a_killed_process_is_swept_up_after_and_a_live_one_is_not(scene, bundle):
    assert scene(on_windows.killed_writer, bundle) == [2, 0]


def test_pipes(scene, bundle, model):
    def expected(prompt):
        return model.generate(tiny.user(prompt), 8, temperature=0).text.split()

    found = scene(on_windows.pipes, bundle)
    assert found["silent"].split() == expected("Ça va ?")
    assert "standard input is silent" in found["notice"]
    assert found["piped"].split() == expected("Voilà\n\nÇa va ?") != expected("Ça va ?")
    assert found["reader left"] == ["", 141]

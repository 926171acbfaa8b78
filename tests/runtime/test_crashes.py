"""Killed writers, full disks, rival processes, and unfriendly surroundings."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest

import everlite
from support import tiny
from support.commands import COMMAND
from support.paths import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and drops a Linux capability")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "fault"),
    [*((job, fault) for job in ("export", "save", "pack") for fault in ("kill", "full", "disk")), ("pack", "size")],
)
def test_a_stop_at_each_write(tmp_path, job, fault):
    tiny.write_checkpoint(tmp_path / "old", num_hidden_layers=1)
    tiny.write_checkpoint(tmp_path / "new", num_hidden_layers=1, tie_word_embeddings=False)
    command = [sys.executable, ROOT / "tests/support/crashing.py", job, fault, tmp_path]
    if fault == "disk":  # a real one, mounted in a namespace that ends with the process
        if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
            pytest.skip("this system allows no user namespaces")
        mount = 'mkdir "$0" && mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"'
        command = ["unshare", "-rm", "sh", "-c", mount, tmp_path / "out", *command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert not done.returncode, done.stderr
    assert int(done.stdout) >= 4


def answers(*arguments, count=1, **options):
    command = [*COMMAND, "run", *arguments, "-n", "8", "-t", "1", "-q"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen(command, **pipes, **options) for _ in range(count)]
    outputs = [process.communicate(timeout=120) for process in processes]
    assert not any(process.returncode for process in processes), outputs
    return [out.decode().strip() for out, _ in outputs]


def expected(model, prompt):
    return model.generate(tiny.user(prompt), 8).text.strip()


@pytest.mark.slow
def test_rivals_export_and_load_one_model(make, model, home):
    assert answers(f"{make().checkpoint}:float32", "Hi", count=3) == [expected(model, "Hi")] * 3
    shutil.rmtree(home / "packed")
    assert answers(*everlite.list_bundles(), "Hi", count=3) == [expected(model, "Hi")] * 3
    assert not list(home.rglob(".everlite-partial-*"))


@pytest.mark.slow
def test_a_read_only_bundle_and_home(bundle, model, home, tmp_path):
    def obey_permissions():  # root does not, until it gives up CAP_DAC_OVERRIDE
        ctypes.CDLL(None).prctl(24, 1)

    folders = shutil.copytree(bundle, tmp_path / "bundle"), home
    for folder in folders:
        folder.mkdir(exist_ok=True)
        folder.chmod(0o555)
    assert answers(folders[0], "Hi", preexec_fn=obey_permissions) == [expected(model, "Hi")]
    assert not list(home.iterdir())


@pytest.mark.slow
def test_spaces_accents_and_the_c_locale(make, model, tmp_path):
    folder = tmp_path / 'mes modèles "été"'
    plain = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "EVERLITE_HOME": str(folder / "à moi")}
    checkpoint, flags = shutil.copytree(make().checkpoint, folder / "modèle"), ["--session", folder / "séance"]
    assert answers(f"{checkpoint}:float32", "Ça va ?", *flags, env=os.environ | plain) == [expected(model, "Ça va ?")]
    answers(f"{checkpoint}:float32", "Oui", *flags, env=os.environ | plain)
    assert model.restore(folder / "séance").messages[0]["content"] == "Ça va ?"

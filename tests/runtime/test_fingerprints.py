"""A folder is exported again exactly when a file that the export reads has changed."""

import os
import shutil
import time

import numpy as np
import pytest

import everlite
from everlite.common import files
from everlite.common.fingerprints import fingerprint
from everlite_export import export
from support import tiny

ARCHIVE_TIME = 315_532_800


def unpack(folder, **options):
    shutil.rmtree(folder, ignore_errors=True)
    tiny.write_checkpoint(folder, **options)
    for file in folder.iterdir():
        os.utime(file, (ARCHIVE_TIME, ARCHIVE_TIME))
    return folder


def logits(bundle):
    with everlite.load(bundle, threads=1) as model:
        return model.session().logits(tiny.tokens(9))


@pytest.mark.parametrize("shards", [1, 2])
def test_new_weights_of_the_same_size_and_time_are_exported(tmp_path, home, shards):
    folder = tmp_path / "my modèl"
    first = export(unpack(folder, shards=shards))
    assert first.is_relative_to(home)
    second = export(unpack(folder, shards=shards, seed=1))
    assert np.abs(logits(second) - logits(first)).max() > 0.1
    assert export(unpack(folder, shards=shards, template="{{ messages }}")) not in (first, second)


def test_other_files_and_new_times_change_nothing(tmp_path, home):
    folder = unpack(tmp_path / "checkpoint")
    first = export(folder)
    written = (first / "model.tflite").stat().st_mtime_ns
    for name in ("training.log", "trainer_state.json", "optimizer.safetensors"):
        (folder / name).write_text("{}")
    (folder / "model.safetensors").touch()
    assert export(folder) == first
    assert (first / "model.tflite").stat().st_mtime_ns == written
    assert len(everlite.list_bundles()) == 1


def test_a_large_file_is_hashed_once_until_one_byte_changes(tmp_path, home, monkeypatch):
    hashed = []
    sha256 = files.sha256
    monkeypatch.setattr(files, "sha256", lambda path: hashed.append(path) or sha256(path))
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    path = tmp_path / "weights"
    path.write_bytes(bytes(2 << 20))
    os.utime(path, (ARCHIVE_TIME, ARCHIVE_TIME))
    first = fingerprint(path)
    assert fingerprint(path) == first
    assert len(hashed) == 1
    time.sleep(0.02)  # a tick of the file system's clock
    with path.open("r+b") as file:
        file.write(b"x")
    os.utime(path, (ARCHIVE_TIME, ARCHIVE_TIME))
    assert fingerprint(path) != first

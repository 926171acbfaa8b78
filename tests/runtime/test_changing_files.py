"""A model whose files change gives the old answers, the new ones or an error."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import everlite
from everlite._native import weight_cache
from everlite.common.pinned import PinnedFile
from everlite.format.bundle import open_bundle
from everlite.format.tables import Table
from support import foreign, tiny, tiny_drafter
from support.programs import run_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses leases and /proc")
IDS = tiny.tokens(20)

REPLACED_AT_EACH_OPEN = """
import itertools, os, shutil, sys, numpy as np, everlite

old, new, folder = sys.argv[1:]
opens_left = 0

def logits(path):
    with everlite.load(path, threads=1) as model:
        return model.session().logits([5, 6, 7])

def replace(event, arguments):
    global opens_left
    if event == "open" and opens_left and str(arguments[0]).startswith(folder + "/model/"):
        opens_left -= 1
        if not opens_left:
            os.rename(folder + "/model", folder + "/gone")
            os.rename(folder + "/next", folder + "/model")

expected = [logits(old), logits(new)]
sys.addaudithook(replace)
for n in itertools.count(1):
    shutil.rmtree(folder, ignore_errors=True)
    os.environ["EVERLITE_HOME"] = folder + "/home"
    shutil.copytree(old, folder + "/model")
    shutil.copytree(new, folder + "/next")
    opens_left = n
    try:
        found = logits(folder + "/model")
        print([np.array_equal(found, one) for one in expected].index(True))
    except everlite.Error:
        print("refused")
    if opens_left:
        break
    assert np.array_equal([logits(old), logits(new)], expected), "the weight cache is another model's"
"""

COPIED_OVER_WHILE_RUNNING = """
import subprocess, sys, numpy as np, everlite

folder, other = sys.argv[1:]
model = everlite.load(folder, threads=1)
ids = list(range(200))
expected = model.session().logits(ids)
copying = subprocess.Popen(["cp", other, folder + "/model.tflite"])
try:
    while True:
        ended = copying.poll() is not None
        assert np.array_equal(model.session().logits(ids), expected) and not ended
except everlite.Error as error:
    print(error)
assert copying.wait() == 0
"""

REPLACED_DURING_AN_IMPORT = """
import os, sys, everlite

file, other, tokenizer = sys.argv[1:]

def replace(event, arguments):
    if event == "os.mkdir" and os.path.exists(other):  # the file has its name in the home, and is not copied yet
        os.replace(other, file)

sys.addaudithook(replace)
try:
    everlite.import_model(file, tokenizer)
except everlite.Error as error:
    print(error)
"""


@pytest.fixture
def copy(bundle, tmp_path, home):
    return Path(shutil.copytree(bundle, tmp_path / "copy"))


@pytest.fixture
def other(make):
    return make(seed=1).bundle


def test_a_bundle_replaced_at_any_moment_of_a_load(bundle, other, tmp_path):
    outcomes = run_program(REPLACED_AT_EACH_OPEN, bundle, other, tmp_path / "work").stdout.split()
    assert set(outcomes) == {"0", "1", "refused"}


def test_weights_are_not_packed_under_another_graphs_hash(bundle, other, home):
    with pytest.raises(everlite.Error, match="changed while it was in use"):
        weight_cache.compile_cached(other / "model.tflite", open_bundle(bundle).packed_folder, 1)
    assert not list(home.glob("packed/*/*.xnnpack"))


def test_a_file_replaced_during_its_import_is_not_kept_under_the_old_name(make, home, tmp_path):
    old = foreign.tflite(tmp_path / "old.tflite", foreign.graphs(make().checkpoint))
    new = foreign.tflite(tmp_path / "new.tflite", foreign.graphs(make(seed=1).checkpoint))
    assert "changed while it was in use" in run_program(REPLACED_DURING_AN_IMPORT, old, new, make().checkpoint).stdout
    assert not everlite.list_bundles()


def test_a_note_does_not_vouch_for_files_that_replaced_an_export(copy, other):
    exported = open_bundle(copy)
    shutil.copytree(other, copy, dirs_exist_ok=True)
    exported.note_checked()
    with pytest.raises(everlite.Error, match="replaced by another model"):
        exported.open("model.tflite")


def test_a_loaded_model_outlives_a_rename_over_it(copy, other, tmp_path):
    with everlite.load(copy, threads=1) as model:
        expected = model.session().logits(IDS)
        Path(shutil.copy(other / "model.tflite", tmp_path)).replace(copy / "model.tflite")
        np.testing.assert_array_equal(model.session().logits(IDS), expected)


def test_a_copy_over_a_loaded_model_is_an_error_until_the_content_is_back(copy, bundle, other):
    with everlite.load(copy, threads=1) as model:
        expected = model.session().logits(IDS)
        for content in [(other / "model.tflite").read_bytes(), b""]:
            (copy / "model.tflite").write_bytes(content)
            with pytest.raises(everlite.Error, match=r"model\.tflite changed while it was in use"):
                model.session().logits(IDS)
        shutil.copyfile(bundle / "model.tflite", copy / "model.tflite")
        np.testing.assert_array_equal(model.session().logits(IDS), expected)


def test_a_copy_in_the_middle_of_a_step_does_not_crash(copy, other):
    assert "changed while it was in use" in run_program(COPIED_OVER_WHILE_RUNNING, copy, other / "model.tflite").stdout


def test_a_table_that_is_cut_short_or_closed_is_an_error(tmp_path):
    values = np.arange(40_000, dtype=np.float32).reshape(-1, 4)
    np.save(tmp_path / "table.npy", values)
    table = Table(PinnedFile(tmp_path / "table.npy"), values.shape, "f")
    np.testing.assert_array_equal(table[np.array([9_000, 2])], values[[9_000, 2]])
    (tmp_path / "table.npy").write_bytes(b"")
    with pytest.raises(everlite.Error, match="changed while it was in use"):
        table[9_000]
    table.close()
    with pytest.raises(everlite.Error, match="closed"):
        table[0]


def test_closing_a_model_unmaps_its_drafters_tables(make_drafted, tmp_path):
    copy = shutil.copytree(make_drafted(**tiny_drafter.SECOND).bundle, tmp_path / "copy")
    with everlite.load(copy, threads=1) as model:
        model.generate(IDS, max_tokens=4, draft="dflash")
        assert str(copy / "successors.npy") in Path("/proc/self/maps").read_text()
    assert str(copy) not in Path("/proc/self/maps").read_text()

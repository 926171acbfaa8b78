"""Our own kernels: each against NumPy, and the fused signatures against the built-in ones."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import everlite
from everlite._native import kernels
from everlite._state.kv import KVGroup
from support import tiny
from support.kernel_cases import SHAPES, Case, Shape
from support.operators import BAD_SHAPE

LIBRARY = kernels.library()
SETS = kernels.instruction_sets(LIBRARY)


@pytest.fixture(autouse=True)
def _fastest(monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, SETS[0])


def test_the_library_is_built_and_has_plain_c():
    assert SETS[-1] == "plain"


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_instruction_set_matches_numpy(shape, dtype):
    case = Case(SHAPES[shape], dtype)
    outputs = [case.check(LIBRARY, name) for name in SETS]
    assert np.abs(outputs[0]).max() > 0.05


@pytest.mark.parametrize("name", SETS)
def test_neither_threads_nor_neighbours_change_a_bit(name):
    case = Case(Shape(sequences=((2500, 2), (900, 1), (300, 60)), context=3000), "int8")
    outputs = [case.run(LIBRARY, name, threads)[1] for threads in (1, 2, 7)]
    np.testing.assert_array_equal(outputs[0], outputs[1])
    np.testing.assert_array_equal(outputs[0], outputs[2])
    del case.parts[1:]
    np.testing.assert_array_equal(case.run(LIBRARY, name, 2)[1][:2], outputs[0][:2])


@pytest.mark.parametrize("matrix", range(8))
@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_a_matrix_that_is_too_small_is_refused(matrix, axis):
    def shrink(attention):
        setattr(attention.matrices[matrix], axis, getattr(attention.matrices[matrix], axis) - 1)

    status, output, _ = Case(SHAPES["a draft tree"], "int8").run(LIBRARY, SETS[0], 1, shrink)
    assert status == BAD_SHAPE
    assert np.isnan(output).all()


@pytest.mark.parametrize(
    ("field", "value"), [("state", 1), ("state", -1), ("layer", 2), ("layer", -1), ("columns", (3, -1, 2))]
)
def test_settings_out_of_range_are_refused(field, value):
    status, _, _ = Case(Shape(), "int8").run(LIBRARY, SETS[0], 1, lambda attention: setattr(attention, field, value))
    assert status == BAD_SHAPE


@pytest.mark.parametrize(
    "change",
    [
        {"runs": [(0, 0, 201)]},
        {"runs": [(0, -1, 5)]},
        {"first_row": 1},
        {"cache": kernels.Cache(np.zeros((4, 2, 200, 64), np.float32), None)},
    ],
)
def test_a_step_out_of_bounds_never_reaches_native_code(change):
    case = Case(Shape(), "int8")
    case.parts[0] = case.parts[0]._replace(**change)
    with pytest.raises(ValueError, match="the kernels cannot take"):
        case.run(LIBRARY, SETS[0], 1)


@pytest.mark.parametrize("size", [1, 17, 64])
def test_rows_are_stored_as_numpy_rounds_them(size):
    rows = np.random.default_rng(0).standard_normal((9, 4, 3, size), np.float32).transpose(1, 2, 0, 3)
    rows[0, 0, 0] = 0
    rows[1, 0, 0] = np.resize([127, 0.5, 1.5, -2.5], size)  # ties
    groups = [KVGroup(np.zeros((4, 3, 16, size), np.int8), np.zeros((4, 3, 16), np.float32)) for _ in range(2)]
    groups[0].write(5, rows)
    groups[1].write(5, rows, with_kernels=True)
    assert groups[0].values[:, :, 5:14].any()
    np.testing.assert_array_equal(groups[0].values, groups[1].values)
    np.testing.assert_array_equal(groups[0].scales, groups[1].scales)
    with pytest.raises(ValueError, match="slots outside the cache"):
        groups[1].write(8, rows, with_kernels=True)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_fused_and_built_in_signatures_agree_across_evictions(make, monkeypatch, family):
    bundle = make(**tiny.FAMILIES[family]).bundle
    ids = tiny.tokens(90)
    logits = {}
    for setting in ("off", *SETS):
        monkeypatch.setenv(kernels.VARIABLE, setting)
        with everlite.load(bundle, 40, 3, 7, threads=1) as model:
            session = model.session()
            logits[model.kernels] = np.concatenate([session.logits(ids[:80]), *(session.logits([i]) for i in ids[80:])])
            assert session.evictions
            assert everlite.describe_bundle(bundle).kernels == model.kernels
    assert list(logits) == ["built-in", *SETS]
    for name in SETS:
        np.testing.assert_allclose(logits[name], logits["built-in"], atol=5e-4)


def test_a_session_saved_on_one_path_goes_on_with_the_other(make, monkeypatch, tmp_path):
    bundle = make(cache="int8").bundle
    session = everlite.load(bundle, 40).session()
    session.feed(tiny.tokens(100))
    session.save(tmp_path / "saved")
    monkeypatch.setenv(kernels.VARIABLE, "off")
    restored = everlite.load(bundle, 40).restore(tmp_path / "saved")
    expected = session.logits([1])
    np.testing.assert_allclose(restored.logits([1]), expected, atol=0.02 * expected.std())


def edited(bundle, folder, edit):
    shutil.copytree(bundle, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_a_bundle_that_needs_a_later_operator_runs_its_built_in_signatures(bundle, model, tmp_path):
    later = edited(bundle, tmp_path / "later", lambda manifest: manifest["fused"]["operators"].append("everlite.new"))
    with everlite.load(later) as loaded:
        assert loaded.kernels == "built-in"
        np.testing.assert_allclose(loaded.session().logits([1, 2]), model.session().logits([1, 2]), atol=2e-4)


def test_a_manifest_that_disagrees_with_the_kernels_settings_is_refused(bundle, tmp_path):
    wrong = edited(bundle, tmp_path / "wrong", lambda manifest: manifest["cache"]["layers"].pop())
    with pytest.raises(everlite.Error, match="disagree about a custom operator"):
        everlite.load(wrong).generate([1, 2], 1)


def test_an_unknown_setting_is_refused_with_the_choices(bundle, monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, "sse")
    with pytest.raises(everlite.Error, match=r"EVERLITE_KERNELS is 'sse'; here it can be auto, off, .*plain"):
        everlite.load(bundle)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("products", ["xnnpack", "kernels"])
def test_the_helpers_keep_to_the_thread_count_sleep_and_end(make, monkeypatch, count, products):
    monkeypatch.setenv("EVERLITE_PRODUCTS", products)

    def threads():
        return set(Path("/proc/self/task").iterdir())

    def is_asleep(thread):
        return (thread / "stat").read_text().rpartition(")")[2].split()[0] == "S"

    with everlite.load(make("int8").bundle, threads=count) as model:
        before = threads()  # with XNNPACK's
        model.session().logits(tiny.tokens(500))
        helpers = threads() - before
        assert len(helpers) == count - 1
        wait_until(lambda: all(map(is_asleep, helpers)))
    wait_until(lambda: not helpers & threads())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


FORKED = """
import os, sys, numpy as np, everlite
model = everlite.load(sys.argv[1], threads=3)
ids = list(range(250)) * 2
expected = model.session().logits(ids)
if not os.fork():
    os._exit(not np.array_equal(model.session().logits(ids), expected) or len(os.listdir("/proc/self/task")) < 5)
assert os.wait()[1] == 0
assert np.array_equal(model.session().logits(ids), expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
def test_a_forked_child_starts_helpers_of_its_own(bundle):
    subprocess.run([sys.executable, "-c", FORKED, bundle], check=True, timeout=60)

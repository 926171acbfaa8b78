"""Our own products: the kernel against NumPy, and the direct signatures against XNNPACK's."""

import numpy as np
import pytest

import everlite
import everlite_export
from everlite._native import kernels
from everlite._native.selection import PRODUCTS_VARIABLE
from support import linear_cases, tiny
from support.linear_cases import SHAPES, Case
from support.operators import BAD_SHAPE
from support.reference import kl
from support.tapped_speech import TappedModel

LIBRARY = kernels.library()
SETS = kernels.instruction_sets(LIBRARY)


@pytest.fixture(autouse=True)
def _own_products(monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, SETS[0])
    monkeypatch.setenv(PRODUCTS_VARIABLE, "kernels")


@pytest.mark.parametrize("name", SETS)
def test_each_instruction_set_matches_numpy(name):
    linear_cases.check_all(LIBRARY, name)


def test_neither_threads_nor_neighbours_change_a_bit():
    case = Case(linear_cases.Shape(23, 1024, 151, "silu", 1e-5, 32), 8)
    alone = case.run(LIBRARY, SETS[0], 1)[1]
    np.testing.assert_array_equal(case.run(LIBRARY, SETS[0], 5)[1], alone)
    case.x = case.x[9:10]
    np.testing.assert_array_equal(case.run(LIBRARY, SETS[0], 2)[1], alone[9:10])


@pytest.mark.parametrize("index", range(7))
def test_a_tensor_that_is_too_small_or_missing_or_of_another_type_is_refused(index):
    case = Case(SHAPES["many panels"], 8)
    inputs = case.inputs()
    whole = inputs[index]
    for wrong in ([whole[:-1]], [whole[:, :-1].copy()], [whole.astype(np.int8)], []):
        status, output = case.run(LIBRARY, SETS[0], 1, [*inputs[:index], *wrong, *inputs[index + 1 :]])
        assert status == BAD_SHAPE
        assert np.isnan(output).all()


@pytest.mark.parametrize(("word", "value"), [(0, 16), (1, -1), (1, 2000), (2, 2000), (3, 0), (3, 3), (3, 2048), (4, 0)])
def test_settings_out_of_range_are_refused(word, value):
    case = Case(SHAPES["many panels"], 8)
    inputs = case.inputs()
    inputs[1][0, word] = value
    assert case.run(LIBRARY, SETS[0], 1, inputs)[0] == BAD_SHAPE


@pytest.mark.parametrize(
    ("family", "weights"), [("llama3", "int8"), ("gemma3", "int8"), ("granite", "int8"), ("qwen3", "int4")]
)
def test_own_products_are_as_near_to_float32_as_xnnpacks(make, monkeypatch, tmp_path, family, weights):
    exact = make(**tiny.FAMILIES[family])
    bundle = everlite_export.export(exact.checkpoint, tmp_path / "bundle", weights, calibrate=False)
    ids = tiny.tokens(90)

    def logits(folder, products):
        with everlite.load(folder, 40, 3, 7, threads=2) as model:
            assert model.products == everlite.describe_bundle(folder).products == products
            session = model.session()
            return np.concatenate([session.logits(ids[:80]), *(session.logits([i]) for i in ids[80:])])

    expected = logits(exact.bundle, "xnnpack")  # float32 has no direct signatures
    ours = logits(bundle, "kernels")
    monkeypatch.setenv(PRODUCTS_VARIABLE, "xnnpack")
    theirs = logits(bundle, "xnnpack")
    assert 0 < kl(expected, ours) < 1.1 * kl(expected, theirs)


def test_speech_encodes_the_same_frames_with_either_products(speech, monkeypatch):
    sound = np.random.default_rng(0).standard_normal(16_000).astype(np.float32) / 10

    def frames(weights):
        with TappedModel(speech(weights=weights).bundle) as model:
            return model.with_frames(model.transcribe, sound)[1]

    expected = frames("float32")
    ours = frames("int8")
    monkeypatch.setenv(PRODUCTS_VARIABLE, "xnnpack")
    theirs = frames("int8")
    assert not np.array_equal(ours, theirs)
    assert np.abs(ours - expected).mean() < 1.1 * np.abs(theirs - expected).mean()


def test_an_unknown_setting_is_refused_with_the_choices(make, monkeypatch):
    bundle = make("int8").bundle
    monkeypatch.setenv(PRODUCTS_VARIABLE, "blas")
    with pytest.raises(everlite.Error, match="EVERLITE_PRODUCTS is 'blas'; it can be auto, kernels or xnnpack"):
        everlite.load(bundle)

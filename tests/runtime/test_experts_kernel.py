"""The kernel for experts, against NumPy."""

import numpy as np
import pytest

from everlite._native import kernels
from support import experts_cases
from support.experts_cases import SHAPES, Case, Shape
from support.operators import BAD_SHAPE

LIBRARY = kernels.library()
SETS = kernels.instruction_sets(LIBRARY)


@pytest.mark.parametrize("name", SETS)
def test_each_instruction_set_matches_numpy(name):
    experts_cases.check_all(LIBRARY, name)


def test_neither_threads_nor_neighbours_change_a_bit():
    case = Case(Shape(40, 256, 128), 8)
    together = case.run(LIBRARY, SETS[0], 1)[1]
    np.testing.assert_array_equal(case.run(LIBRARY, SETS[0], 5)[1], together)
    case.x = case.x[9:10]
    case.logits = case.logits[9:10]
    np.testing.assert_array_equal(case.run(LIBRARY, SETS[0])[1], together[9:10])


def test_only_the_chosen_experts_are_read():
    case = Case(Shape(), 32)
    expected = case.run(LIBRARY, SETS[0])[1]
    inputs = case.inputs()
    unchosen = np.setdiff1d(np.arange(case.shape.experts), case.chosen(0)[0])
    for matrix in inputs[4::2]:
        matrix.view(np.float32).reshape(case.shape.experts, -1)[unchosen] = np.nan
    np.testing.assert_array_equal(case.run(LIBRARY, SETS[0], inputs=inputs)[1], expected)


def test_logits_that_are_not_numbers_choose_some_expert():
    case = Case(SHAPES["many rows"], 8)
    case.logits[3] = np.nan
    status, output = case.run(LIBRARY, SETS[0])
    assert status == 0
    assert np.isfinite(output[4:]).all()


@pytest.mark.parametrize("index", range(10))
def test_a_tensor_that_is_too_small_or_missing_or_of_another_type_is_refused(index):
    case = Case(SHAPES["sigmoids"], 8)
    inputs = case.inputs()
    whole = inputs[index]
    for wrong in ([whole[:-1]], [whole[:, :-1].copy()], [whole.astype(np.int8)], []):
        status, output = case.run(LIBRARY, SETS[0], inputs=[*inputs[:index], *wrong, *inputs[index + 1 :]])
        assert status == BAD_SHAPE
        assert np.isnan(output).all()


@pytest.mark.parametrize(("word", "value"), [(0, 4), (2, 16), (3, 0), (3, 6), (7, 0), (7, 3), (7, 32)])
def test_settings_out_of_range_are_refused(word, value):
    case = Case(Shape(), 8)
    inputs = case.inputs()
    inputs[2][0, word] = value
    assert case.run(LIBRARY, SETS[0], inputs=inputs)[0] == BAD_SHAPE

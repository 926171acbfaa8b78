"""The kernels of recurrent layers, against NumPy."""

import numpy as np
import pytest

from everlite._native import kernels
from everlite._state.recurrent import fold
from support.operators import BAD_SHAPE
from support.recurrent_cases import SHAPES, Case, Shape

LIBRARY = kernels.library()
SETS = kernels.instruction_sets(LIBRARY)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_instruction_set_matches_numpy(shape):
    case = Case(SHAPES[shape])
    for name in SETS:
        case.check(LIBRARY, name)


def test_the_fold_in_numpy_is_the_recurrence():
    case = Case(SHAPES["a prefill chunk"])
    matrices, logs = case.states[0]
    folded = np.empty_like(matrices)
    fold(folded, matrices, logs, case.parts[0].logged)
    np.testing.assert_allclose(folded, case.matrices_after_log(0), atol=1e-5)


def test_neither_threads_nor_neighbours_change_a_bit():
    case = Case(Shape(((50, 3), (7, 60)), key_size=64, value_size=64))
    alone = case.run(LIBRARY, SETS[0], "scan", threads=1)[1]
    np.testing.assert_array_equal(case.run(LIBRARY, SETS[0], "scan", threads=5)[1], alone)
    del case.parts[1:]
    np.testing.assert_array_equal(case.run(LIBRARY, SETS[0], "scan")[1][:3], alone[:3])


@pytest.mark.parametrize(("name", "indices"), [("convolution", range(4)), ("scan", [0, 1, 2, 3, 4, 6])])
def test_a_tensor_that_is_too_small_or_of_another_type_is_refused(name, indices):
    case = Case(SHAPES["a draft tree"])
    inputs = case.inputs(name)
    for index in indices:
        whole = inputs[index]
        for wrong in (whole[:-1], whole[:, :-1].copy(), whole.astype(np.int8)):
            status, output, _ = case.run(LIBRARY, SETS[0], name, inputs=[*inputs[:index], wrong, *inputs[index + 1 :]])
            assert status == BAD_SHAPE
            assert np.isnan(output).all()


@pytest.mark.parametrize(("name", "index"), [("convolution", 1), ("scan", 4)])
@pytest.mark.parametrize(("word", "value"), [(0, 2), (0, -1), (1, -1), (1, 4)])
def test_settings_out_of_range_are_refused(name, index, word, value):
    case = Case(Shape())
    inputs = case.inputs(name)
    inputs[index][0, word] = value
    assert case.run(LIBRARY, SETS[0], name, inputs=inputs)[0] == BAD_SHAPE


@pytest.mark.parametrize("name", ["convolution", "scan"])
@pytest.mark.parametrize(("row", "parent"), [(0, 0), (1, -1), (2, 2)])
def test_rows_that_are_no_tree_are_refused(name, row, parent):
    case = Case(SHAPES["a draft tree"])
    case.parts[0].parents[row] = parent
    assert case.run(LIBRARY, SETS[0], name)[0] == BAD_SHAPE


@pytest.mark.parametrize("change", [{"logged": 10}, {"logged": -1}, {"first_row": 1}])
def test_a_step_out_of_bounds_never_reaches_native_code(change):
    case = Case(Shape())
    case.parts[0] = case.parts[0]._replace(**change)
    with pytest.raises(ValueError, match="the kernels cannot take"):
        case.run(LIBRARY, SETS[0], "scan")

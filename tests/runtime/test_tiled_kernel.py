"""`everlite.tiled_linear`, in plain C and, where the processor has it, on AMX."""

import numpy as np
import pytest

from everlite._native import kernels
from support.tiled_cases import SHAPES, Case, Shape

LIBRARY = kernels.library()
SETS = kernels.instruction_sets(LIBRARY)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("instruction_set", sorted({SETS[0], kernels.PLAIN}))
def test_it_equals_numpy(name, instruction_set):
    Case(SHAPES[name]).check(LIBRARY, instruction_set)


def test_threads_change_no_bit():
    for name in ("17 rows", "many tasks"):
        case = Case(SHAPES[name])
        alone = case.run(LIBRARY, SETS[0], 1)[1]
        assert alone.any()
        assert all(np.array_equal(case.run(LIBRARY, SETS[0], threads)[1], alone) for threads in (2, 5))


def test_tensors_that_do_not_fit_are_refused():
    case = Case(SHAPES["17 rows"])
    good = case.inputs()
    wrong = [good[:5], good[:7]]
    wrong += [[*good[:at], np.ascontiguousarray(good[at][:, :-1]), *good[at + 1 :]] for at in range(len(good))]
    for inputs in wrong:
        assert case.run(LIBRARY, SETS[0], 1, inputs)[0] != 0
    for shape in (Shape(channels=96), Shape(outputs=48), Shape(block=8), Shape(block=128)):
        assert Case(shape).run(LIBRARY, SETS[0], 1)[0] != 0

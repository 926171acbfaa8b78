"""Checks every instruction set of a library against NumPy, and prints their names.

It needs only NumPy, so it also runs under emulation and the address sanitiser.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from everlite._native import kernels
from support import experts_cases, kernel_cases, linear_cases, recurrent_cases, tiled_cases

library = kernels.open_library(Path(sys.argv[1])) if sys.argv[1:] else kernels.library()
for name in kernels.instruction_sets(library):
    for cases in (kernel_cases, linear_cases, recurrent_cases, experts_cases, tiled_cases):
        cases.check_all(library, name)
    print(name)

import ctypes

import pytest

from everlite._native import api, litert
from everlite._native.selection import Selection


def outside_xnnpack(bundle, fused=False):
    """LiteRT's own counts of the operators that XNNPACK did not take, and of the pieces that it took the rest in."""
    library = api.library()
    if not hasattr(ctypes.CDLL(str(library.path)), "LiteRtCompiledModelGetDelegationMetrics"):
        pytest.skip("LiteRT reports delegation from 2.4 on")
    path = bundle / "model.tflite"
    names = [name for name in litert.CompiledModel(path, 1).signatures if not name.startswith("direct_")]
    names = [name for name in names if name.startswith("fused_") == fused]
    model = litert.CompiledModel(path, 1, selection=Selection(names))
    metrics = library.create("CompiledModelGetDelegationMetrics", model.handle)
    xnnpack = library.create("GetDelegationMetricsAccelerator", metrics, ctypes.c_size_t(0))
    total, taken, pieces = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    library.call("GetDelegationMetricsTotalNodeCount", metrics, ctypes.byref(total))
    library.call("GetAcceleratorDelegationMetricsDelegatedNodeCount", xnnpack, ctypes.byref(taken))
    library.call("GetAcceleratorDelegationMetricsPartitionCount", xnnpack, ctypes.byref(pieces))
    return total.value - taken.value, pieces.value

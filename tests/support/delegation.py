import ctypes

import pytest

from everlite._native import litert


def outside_xnnpack(bundle):
    """LiteRT's own counts of the operators that XNNPACK did not take, and of the pieces that it took the rest in."""
    if not hasattr(litert._library(), "LiteRtCompiledModelGetDelegationMetrics"):
        pytest.skip("LiteRT reports delegation from 2.4 on")
    model = litert.CompiledModel(bundle / "model.tflite", 1)
    metrics = litert._create("CompiledModelGetDelegationMetrics", model._compiled)
    xnnpack = litert._create("GetDelegationMetricsAccelerator", metrics, ctypes.c_size_t(0))
    total, taken, pieces = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    litert._call("GetDelegationMetricsTotalNodeCount", metrics, ctypes.byref(total))
    litert._call("GetAcceleratorDelegationMetricsDelegatedNodeCount", xnnpack, ctypes.byref(taken))
    litert._call("GetAcceleratorDelegationMetricsPartitionCount", xnnpack, ctypes.byref(pieces))
    return total.value - taken.value, pieces.value

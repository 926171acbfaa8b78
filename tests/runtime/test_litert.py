"""The graphs under LiteRT itself."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import everlite
from support import tiny
from support.delegation import outside_xnnpack

STOCK_RUN = """
import json, sys, numpy as np
from ai_edge_litert.compiled_model import CompiledModel

model = CompiledModel.from_file(sys.argv[1])

def run(signature, values, output, size):
    inputs, outputs = {}, {}
    for name, details in model.get_input_tensor_details(signature).items():
        inputs[name] = model.create_input_buffer_by_name(signature, name)
        value = values.get(name.rstrip("_0123456789"), 0)
        inputs[name].write(np.resize(value, details["shape"]).astype(details["dtype"]))
    for name in model.get_output_tensor_details(signature):
        outputs[name] = model.create_output_buffer_by_name(signature, name)
    model.run_by_name(signature, inputs, outputs)
    return outputs[output].read(size, np.float32)

results = []
for signature, mask in [("prefill", [-1e30] * 16 + [0, -1e30] + [-1e30] * 16 + [0, 0]), ("decode", [-1e30] * 16 + [0])]:
    hidden = run(signature, {"tokens": [7, 9], "cos": 1, "mask": mask}, "hidden", 64)
    results.append(run("head", {"hidden": hidden}, "logits", 264).tolist())
print(json.dumps(results))
"""


@pytest.mark.parametrize("weights", ["float32", "int8"])
@pytest.mark.usefixtures("xnnpack_products")
def test_the_stock_compiled_model_gives_the_same_logits(make, weights):
    bundle = make(weights).bundle
    done = subprocess.run([sys.executable, "-c", STOCK_RUN, bundle / "model.tflite"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = everlite.load(bundle).session().logits([7])
    np.testing.assert_allclose(json.loads(done.stdout), [expected[0]] * 2, atol=1e-4)


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_everything_but_the_lookup_runs_in_one_xnnpack_partition(make, weights):
    assert outside_xnnpack(make(weights, num_hidden_layers=7, num_attention_heads=8).bundle) == (
        3,
        4,
    )  # a look-up for each kind of step; four signatures


def test_the_fused_signature_leaves_xnnpack_only_for_attention(make):
    assert outside_xnnpack(make("int8", num_hidden_layers=7).bundle, fused=True) == (3 * (1 + 7), 3 * (1 + 7))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_thread_count_reaches_xnnpack(bundle):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    with everlite.load(bundle, threads=1):
        before = threads()
        with everlite.load(bundle, threads=4):
            assert len(threads() - before) == 3


def test_litert_reads_the_cache_in_place(model):
    ids = tiny.tokens(10)
    clean, changed = model.session(), model.session()
    for session in (clean, changed):
        session.feed(ids)
        session.feed([1])  # binds the buffers
    changed._sequence.state.export()["values_0"][...] = 0
    assert np.abs(clean.logits([2]) - changed.logits([2])).max() > 0.1

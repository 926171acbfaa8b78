"""The choice of a device, as far as it needs no GPU. tests/gpu has the rest."""

import os
import subprocess
import sys

import numpy as np
import pytest

import everlite
import everlite_export
from everlite._native import adapter
from everlite.common import children
from support import commands, tiny


@pytest.fixture
def for_gpu(make):
    return make(device="gpu").bundle


def test_a_gpu_export_runs_on_the_cpu_and_shares_sessions_with_a_plain_one(for_gpu, model, tmp_path):
    assert everlite.describe_bundle(for_gpu).gpu
    assert not everlite.describe_bundle(model.path).gpu
    assert everlite.describe_bundle(for_gpu).format_version == 1
    session = everlite.load(for_gpu).session()
    session.feed(tiny.tokens(20))
    session.save(tmp_path / "saved")
    np.testing.assert_allclose(model.restore(tmp_path / "saved").logits([5]), session.logits([5]), atol=1e-5)


def test_with_no_adapter_gpu_is_an_error_and_auto_is_the_cpu(for_gpu):
    no_driver = os.environ | {"VK_ICD_FILENAMES": os.devnull, "VK_DRIVER_FILES": os.devnull}
    commands.refused("run", for_gpu, "Hi", "--device", "gpu", env=no_driver, saying="no GPU adapter was found")
    bench = commands.everlite("bench", for_gpu, "-p", 4, "-n", 1, "--json", "--device", "auto", env=no_driver)
    assert '"device": "cpu"' in bench.stdout


def test_a_library_that_crashes_harms_no_one(monkeypatch):
    monkeypatch.setattr(children, "run_function", lambda *_: children.Finished(-4, "", ""))
    with pytest.raises(everlite.Error, match="crashes on this machine"):
        adapter.find_adapter.__wrapped__()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_cpu_never_loads_a_gpu_library(for_gpu):
    code = "import everlite, sys; everlite.load(sys.argv[1]).generate('a', 2); print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", code, for_gpu], capture_output=True, text=True, check=True).stdout
    assert "libLiteRt.so" in maps
    assert "Accelerator" not in maps
    assert "liblitert-lm" not in maps


def test_what_cannot_use_the_gpu_says_so(make, speech, tmp_path):
    with pytest.raises(everlite.Error, match="exported without the GPU's graphs"):
        everlite.load(make().bundle, device="gpu")
    assert everlite.load(make().bundle, device="auto").device == "cpu"
    with pytest.raises(everlite.Error, match="only text models run on the GPU"):
        everlite.load(speech().bundle, device="gpu")
    with pytest.raises(everlite.Error, match="device must be"):
        everlite.load(make().bundle, device="cuda")
    with pytest.raises(everlite.Error, match="device cannot be 'auto'"):
        everlite_export.export(make().checkpoint, tmp_path / "bundle", device="auto")

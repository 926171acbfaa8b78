"""How an export gets its voice detector. pip is given a folder, and no index."""

import importlib.metadata
import os
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import everlite
import everlite_export
from support import detectors


@pytest.mark.slow
@pytest.mark.parametrize("saying", ["pip could not download", "not the one that its makers published"])
def test_without_the_package_there_is_one_warning(speech, home, tmp_path, monkeypatch, saying):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda **_: [])
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(tmp_path)}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    if "makers" in saying:
        with zipfile.ZipFile(tmp_path / "silero_vad-6.3-py3-none-any.whl", "w") as wheel:
            wheel.writestr("silero_vad-6.3.dist-info/METADATA", "Metadata-Version: 2.1\nName: silero-vad\nVersion: 6.3")
            wheel.writestr("silero_vad-6.3.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    checkpoint = speech().checkpoint
    with detectors.using(detectors.SILERO), pytest.warns(everlite_export.ExportWarning, match=saying) as caught:
        bundle = everlite_export.export(checkpoint, tmp_path / "bundle")
    assert len(caught) == 1 and "pip install --no-deps silero-vad" in str(caught[0].message)
    assert not list(bundle.glob("detector*")) and not list((home / "packages").iterdir())
    with everlite.load(bundle) as model:
        assert model.detector is None


def test_weights_of_another_layout_are_refused(speech, loudness, tmp_path):
    checkpoint = speech().checkpoint
    save_file(load_file(loudness) | {"conv2.bias": np.zeros(3, np.float32)}, tmp_path / "other")
    for name, saying in {"other": "conv2.bias has shape", "missing": "cannot read"}.items():
        with detectors.using(tmp_path / name), pytest.raises(everlite.Error, match=saying):
            everlite_export.export(checkpoint, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()

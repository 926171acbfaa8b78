"""The Python product under qemu, as a Raspberry Pi 3, 4 and 5; and the wheels for other systems."""

import difflib
import json
import shutil
import zipfile

import numpy as np
import pytest

import everlite
import sysroot
from fetch import pip, run
from support import on_device, tiny, tiny_speech

pytestmark = pytest.mark.device

INSTRUCTION_SETS = {"cortex-a53": "neon", "cortex-a72": "neon", "cortex-a76": "neon-dot"}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, make, make_drafted, speech):
    folder, made = tmp_path_factory.mktemp("device"), {name: make(name) for name in ("float32", "int8", "int4")}
    for name, one in (
        made | {"drafted": make_drafted(), "speech": speech(), "speech-int8": speech(weights="int8")}
    ).items():
        shutil.copytree(one.bundle, folder / name)
    np.save(folder / "sound.npy", tiny_speech.sound(3))
    return folder


def test_each_processor_gives_the_hosts_results(bundles, home, xnnpack_products):
    """They share one home, as when a card is moved between boards."""
    expected = on_device.results(bundles)
    assert expected["dflash"][1] and expected["ngram"][2] and len(set(expected["speech"])) > 3
    for count, processor in enumerate(sysroot.PROCESSORS, 2):
        found = json.loads(run(*sysroot.python(processor), on_device.__file__, bundles))
        assert found["machine"] == "aarch64"
        assert found["kernels"] == [INSTRUCTION_SETS[processor]] * 4
        for name in ("float32 answer", "ngram", "dflash", "speech"):
            assert found[name] == expected[name], (processor, name)
        np.testing.assert_allclose(found["float32"], expected["float32"], atol=2e-3)
        assert difflib.SequenceMatcher(None, found["speech-int8"], expected["speech-int8"]).ratio() > 0.8
        for name in ("int8", "int4"):
            step = 0.25 * np.std(expected[name])  # a last digit can tip the rounding of an activation
            np.testing.assert_allclose(found[name], expected[name], atol=step)
            (ours, evictions), (hosts, _) = found[f"{name} answer"], expected[f"{name} answer"]
            assert evictions == expected[f"{name} answer"][1] > 10
            if ours != hosts:  # they may part only at a near tie
                at = next(i for i in range(len(ours)) if ours[i] != hosts[i])
                session = everlite.load(bundles / name, 32, 4, 4).session()
                logits = session.logits([*(7 * i % 250 for i in range(60)), 1, *ours[:at]])[-1]
                assert logits.max() - logits[ours[at]] < step
        assert {len(list(folder.glob("*.xnnpack"))) for folder in home.glob("packed/*")} == {count}


def test_an_export_on_the_device(make, tmp_path):
    command = [*sysroot.python("cortex-a53"), "-m", "everlite_cli"]
    run(*command, "export", make().checkpoint, "-o", tmp_path / "bundle", "--weights", "float32")
    expected = everlite.load(make().bundle).generate(tiny.user("Hello"), 12, temperature=0).text
    assert run(*command, "run", tmp_path / "bundle", "Hello", "-n", "12").strip() == expected.strip() != ""


@pytest.mark.parametrize(
    ("platform", "name"), [("macosx_14_0_arm64", "libLiteRt.dylib"), ("win_amd64", "libLiteRt.dll")]
)
def test_other_systems_wheels_hold_the_library(tmp_path, platform, name):
    pip("download", [platform], "--no-deps", "-d", tmp_path, "ai-edge-litert>=2.3.0,<2.5")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert b"LiteRtRunCompiledModel" in wheel.read(f"ai_edge_litert/{name}")

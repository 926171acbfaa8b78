"""Trials, kept programs, and what happens when the GPU is of no use."""

import dataclasses
import os
import shutil

import numpy as np
import pytest

import everlite
import everlite_export
from everlite._api import device, gpu_trial
from everlite._native import adapter, api
from everlite.common import files
from everlite.format import manifest
from everlite.format.kinds import read_manifest
from support import commands, tiny
from support.families import IDS, RULE

pytestmark = pytest.mark.gpu
LLAMA = tiny.FAMILIES["llama3"]


@pytest.fixture
def bundle(make):
    return make(device="gpu", **LLAMA).bundle


@pytest.fixture
def trials(monkeypatch):
    """The precision of each trial so far."""
    tried = []
    try_in_child = gpu_trial.try_in_child

    def noted(bundle, rule, threads, settings):
        tried.append(settings.precision)
        return try_in_child(bundle, rule, threads, settings)

    monkeypatch.setattr(gpu_trial, "try_in_child", noted)
    return tried


@pytest.fixture
def hardware(monkeypatch):
    """The adapter passes for a real one."""
    found = dataclasses.replace(adapter.find_adapter(), is_software=False)
    monkeypatch.setattr(device, "find_adapter", lambda: found)


def test_the_command_exports_and_runs_and_prints_nothing_else(make, home):
    arguments = ["run", make(**LLAMA).checkpoint, "Hello", "-n", 8, "-c", 64, "--temperature", 0, "-q"]
    arguments[1] = f"{arguments[1]}:float32"
    on_gpu = commands.everlite(*arguments, "--device", "gpu")
    assert on_gpu.stdout == commands.everlite(*arguments).stdout
    assert on_gpu.stderr == ""
    (name,) = everlite.list_bundles()
    assert name.endswith(":float32+gpu")


def test_auto_never_picks_a_software_adapter(bundle):
    found = adapter.find_adapter()
    assert everlite.find_gpu() == (None if found.is_software else found.name)
    assert everlite.load(bundle, *RULE, device="auto").device == ("cpu" if found.is_software else "gpu")


def test_a_trial_is_made_once_and_again_if_its_programs_are_damaged(bundle, home, trials, hardware):
    for _ in range(2):
        assert everlite.load(bundle, *RULE, device="auto").device == "gpu"
    assert len(trials) == 1
    (programs,) = home.glob("packed/*/*.programs")
    assert programs.stat().st_size > 10_000
    programs.write_bytes(programs.read_bytes()[:5000])
    everlite.load(bundle, *RULE, device="gpu")
    assert len(trials) == 2


def test_the_gpu_runs_without_litert_lm(bundle, monkeypatch):
    stock = dataclasses.replace(adapter.find_adapter(), library=api.library_path())
    assert stock != adapter.find_adapter()
    monkeypatch.setattr(device, "find_adapter", lambda: stock)
    logits = [everlite.load(bundle, *RULE, device=each).session().logits(IDS[:20]) for each in ("cpu", "gpu")]
    np.testing.assert_allclose(logits[1], logits[0], atol=1e-3)


def test_wrong_results_are_refused(bundle, tmp_path, hardware):
    """The graph's constant for the scaled norm, which only the GPU's signatures have, is made far too large."""
    broken = shutil.copytree(bundle, tmp_path / "broken")
    graph = broken / manifest.GRAPH
    constant = np.float32(tiny.CONFIG["rms_norm_eps"] ** 0.5).tobytes()
    assert constant in graph.read_bytes()
    graph.write_bytes(graph.read_bytes().replace(constant, np.float32(50).tobytes()))
    described = read_manifest(broken)
    described.files[manifest.GRAPH] = manifest.File(graph.stat().st_size, files.sha256(graph))
    described.write(broken)
    with pytest.raises(everlite.Error, match="its results in float32 are not the CPU's"):
        everlite.load(broken, *RULE, device="gpu")
    assert everlite.load(broken, *RULE, device="auto").device == "cpu"


def test_caches_that_do_not_fit_the_gpu_are_refused(make, hardware):
    bundle = make(device="gpu", **LLAMA | {"max_position_embeddings": 1 << 24}).bundle
    with pytest.raises(everlite.Error, match="too little memory"):
        everlite.load(bundle, 1 << 23, device="gpu")
    assert everlite.load(bundle, 1 << 23, device="auto").device == "cpu"


def loud(token, factor):
    def edit(weights):
        weights["model.embed_tokens.weight"][token] *= factor

    return {"edit": edit, "tie_word_embeddings": False}


def exported_loud(folder, token, factor):
    checkpoint = tiny.write_checkpoint(folder / "checkpoint", **LLAMA | loud(token, factor))
    return everlite_export.export(checkpoint, folder / "bundle", device="gpu")


def test_values_whose_squares_overflow_float16_are_right(tmp_path):
    bundle = exported_loud(tmp_path, 200, 20_000)
    with everlite.load(bundle, *RULE, device="gpu") as model:
        assert model.adapter.endswith("float16")
        logits = model.session().logits([200, 5, 200])
    np.testing.assert_allclose(logits, everlite.load(bundle).session().logits([200, 5, 200]), atol=0.2)


def test_a_model_that_overflows_in_its_trial_gets_float32(tmp_path, trials):
    assert everlite.load(exported_loud(tmp_path, ord("e"), 1e7), *RULE, device="gpu").adapter.endswith("float32")
    assert trials == ["float16", "float32"]


def test_a_later_overflow_is_an_error_and_the_next_load_gets_float32(tmp_path):
    bundle = exported_loud(tmp_path, 200, 1e7)
    model = everlite.load(bundle, *RULE, device="gpu")
    for token in (200, 5):
        with pytest.raises(everlite.Error, match="overflowed the GPU's float16"):
            model.session().logits([token])
    again = everlite.load(bundle, *RULE, device="gpu")
    assert again.adapter.endswith("float32")
    assert np.isfinite(again.session().logits([200])).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_and_a_closed_model_get_errors(bundle):
    model = everlite.load(bundle, *RULE, device="gpu")
    session = model.session()
    session.feed(IDS[:9])
    child = os.fork()
    if not child:
        try:
            session.logits([1])
        except everlite.Error as error:
            os._exit(7 * ("forked process" in str(error)))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    model.close()
    with pytest.raises(everlite.Error, match="closed"):
        session.logits([1])

"""The equivalences that every feature must keep, on every family, across evictions."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import everlite
from everlite_export import export
from everlite_export._families import BUILT_IN
from support import tiny, tiny_drafter
from support.families import GREEDY, IDS, NAMES, RULE, Family
from support.reference import kl

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")


@pytest.fixture(scope="module", params=NAMES)
def family(request, make):
    made = Family(make, request.param)
    with made.model:
        yield made


@pytest.fixture(params=["auto", "off"], ids=["fused", "built-in"])
def model(request, family, monkeypatch):
    monkeypatch.setenv("EVERLITE_KERNELS", request.param)
    with everlite.load(family.made.bundle, *RULE, threads=1) as loaded:
        assert (loaded.kernels == "built-in") == (request.param == "off")
        yield loaded


def test_the_table_has_every_family():
    covered = {tiny.ALL_FAMILIES[name].get("model_type", "llama") for name in NAMES}
    wrappers = {"gemma3", "gemma3n", "gemma4", "qwen3_5", "mistral3"}
    assert covered == BUILT_IN.keys() - wrappers - {"ministral"}


def test_any_chunks_equal_the_reference(family, model):
    session = model.session()
    for count in (1, 4, 40, 1, 1, 70, 3, 33, *[1] * 9):
        family.assert_continues(session, count)
    assert session.evictions > 10
    fed = model.session()
    fed.feed(IDS[:150])
    family.assert_continues(fed)


def test_a_fork_a_rewind_and_a_restore_equal_a_fresh_run(family, tmp_path):
    session = family.model.session()
    session.feed(IDS[:130])
    twin = session.fork()
    session.feed(tiny.tokens(32, seed=1))
    family.assert_continues(twin)

    session.rewind(32)
    assert session.fork().generate(IDS[130:131], 1).stats.replayed_tokens == 0
    session.save(tmp_path / "saved")
    family.assert_continues(session)
    restored = family.model.restore(tmp_path / "saved")
    assert restored.fork().generate(IDS[130:131], 1).stats.replayed_tokens == 0
    family.assert_continues(restored)

    session.rewind(100)
    family.assert_continues(session)


def test_interleaved_and_drafted_answers_equal_plain_ones(family, model):
    prompts = [IDS[:45], IDS[50:53], IDS[60:130]]
    plain = [family.model.session().generate(prompt, 30, draft="off", **GREEDY) for prompt in prompts]
    assert all(len(set(result.tokens)) > 15 for result in plain)
    together = model.generate(prompts, 30, draft="off", **GREEDY)
    assert [result.tokens for result in together] == [result.tokens for result in plain]

    with everlite.load(family.made.bundle, 9, 1, 1, threads=1) as forgetful:
        alone = model.session().generate(prompts[0], 30, draft=forgetful, **GREEDY)
        drafted = model.generate(prompts, 30, draft=forgetful, **GREEDY)
    assert [result.tokens for result in drafted] == [result.tokens for result in plain]
    assert alone.tokens == plain[0].tokens
    assert alone.stats.evictions
    assert 0 < sum(result.stats.accepted for result in drafted) < sum(result.stats.drafted for result in drafted)


def test_a_swapped_session_and_a_reused_prefix_equal_fresh_ones(family):
    with everlite.load(family.made.bundle, *RULE, threads=1, memory=1) as small:
        sessions = [small.session(), small.session()]
        sessions[0].feed(IDS[:100])
        sessions[1].feed(IDS[:70])
        family.assert_continues(sessions[0])
        family.assert_continues(sessions[1])
        assert small.status().set_aside >= 2

    model = family.model
    model.generate(IDS[:120], 5, **GREEDY)
    branching = [*IDS[:110], 7, 8]
    reused = model.generate(branching, 12, draft="off", **GREEDY)
    assert reused.stats.cached_tokens == 110
    assert reused.tokens == model.session().generate(branching, 12, draft="off", **GREEDY).tokens


def test_an_adapter_equals_its_merged_weights(family, tmp_path):
    weights = load_file(family.made.checkpoint / "model.safetensors")
    random = np.random.default_rng(0)
    factors = {}
    for name, weight in weights.items():
        if weight.ndim == 2 and ".layers." in name:
            a = random.standard_normal((2, weight.shape[1]), np.float32) * weight.shape[1] ** -0.5
            b = random.standard_normal((len(weight), 2), np.float32) / 5
            module = "base_model.model." + name.removesuffix(".weight")
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weights[name] = weight + b @ a
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    tiny.write_json(adapter / "adapter_config.json", {"r": 2, "lora_alpha": 2})
    merged = tiny.write_checkpoint(tmp_path / "merged", edit=lambda own: own.update(weights), **family.options)
    with everlite.load(export(family.made.checkpoint, tmp_path / "bundle", "float32", lora=adapter), *RULE) as model:
        logits = model.session().logits(IDS[:60])
    np.testing.assert_allclose(logits, family.reference(merged).logits(IDS[:60]), atol=1e-3, rtol=0)
    assert kl(logits, family.expected[:60]) > 0.01


def divergence(family, bundle):
    with everlite.load(bundle, *RULE, threads=1) as model:
        session = model.session()
        logits = [session.logits(IDS[:160]), *(session.logits([token]) for token in IDS[160:])]
    return kl(family.expected, np.concatenate(logits))


def test_int8_stays_close_on_every_path(family, make, monkeypatch):
    bundle = make("int8", **family.options).bundle
    for kernels, products in [("auto", "kernels"), ("auto", "xnnpack"), ("off", "xnnpack")]:
        monkeypatch.setenv("EVERLITE_KERNELS", kernels)
        monkeypatch.setenv("EVERLITE_PRODUCTS", products)
        assert 0 < divergence(family, bundle) < 0.02


@pytest.mark.slow
def test_calibration_brings_int4_closer(family, tmp_path, monkeypatch):
    checkpoint = family.made.checkpoint
    nearest = divergence(family, export(checkpoint, tmp_path / "nearest", "int4", calibrate=False))
    calibrated = export(checkpoint, tmp_path / "calibrated", "int4")
    for kernels in ("auto", "off"):
        monkeypatch.setenv("EVERLITE_KERNELS", kernels)
        assert divergence(family, calibrated) < nearest


@pytest.mark.slow
def test_a_dflash_drafter_changes_no_token(family, tmp_path, monkeypatch):
    layers = (tiny.CONFIG | family.options)["num_hidden_layers"]
    captures = {"target_layer_ids": sorted({layers - 2, 0}), "mask_token_id": tiny_drafter.MASK}
    drafter = tiny_drafter.write_checkpoint(tmp_path / "drafter", num_target_layers=layers, dflash_config=captures)
    bundle = export(family.made.checkpoint, tmp_path / "bundle", "float32", drafter=drafter)
    plain = family.model.session().generate(IDS[:45], 60, draft="off", **GREEDY)
    for kernels in ("auto", "off"):
        monkeypatch.setenv("EVERLITE_KERNELS", kernels)
        with everlite.load(bundle, *RULE, threads=1) as model:
            drafted = model.generate(IDS[:45], 60, draft="dflash", **GREEDY)
        assert drafted.tokens == plain.tokens
        assert drafted.stats.drafted > drafted.stats.accepted

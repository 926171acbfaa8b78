"""Each family against the slow reference. test_transformers.py holds them against transformers."""

import numpy as np
import pytest

import everlite
from everlite_export import _pipeline, export
from everlite_export._passes import basis, fold
from support import tiny
from support.delegation import outside_xnnpack
from support.reference import Reference, kl

IDS = tiny.tokens(150)


def mixed_steps(session):
    return np.concatenate([session.logits(IDS[:100]), *(session.logits([token]) for token in IDS[100:])])


# The windows are 10: far below the context, so that their ring wraps; just below; equal; and above.
@pytest.mark.parametrize(("context", "keep", "drop"), [(70, 4, 9), (12, 4, 3), (11, 0, 1), (10, 1, 1), (8, 2, 2)])
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_eviction_equals_the_reference(make, name, context, keep, drop):
    made = make(**tiny.FAMILIES[name])
    with everlite.load(made.bundle, context, keep, drop, threads=1) as model:
        logits = mixed_steps(session := model.session())
    expected = Reference(made.checkpoint, made.bundle, context, keep, drop).logits(IDS)
    np.testing.assert_allclose(logits, expected, atol=5e-4, rtol=0)
    assert session.evictions > 8


def test_kept_tokens_come_back_into_a_window_after_a_large_drop(make):
    made = make(**tiny.FAMILIES["gemma3"])
    logits = mixed_steps(everlite.load(made.bundle, 60, 4, 53).session())
    np.testing.assert_allclose(logits, Reference(made.checkpoint, made.bundle, 60, 4, 53).logits(IDS), atol=5e-4)


def test_sliding_layers_use_memory_for_their_window(make):
    sizes = []
    for name in ("mistral", "mistral-global"):
        model = everlite.load(make(**tiny.FAMILIES[name] | {"head_dim": 24}).bundle)
        (session := model.session()).feed(tiny.tokens(2000))
        assert session.held == 2000
        sizes.append(model.status().cache_bytes)
    assert sizes[1] == 32 * sizes[0] > 0


@pytest.mark.parametrize(
    "name", ["linear", "mistral", "qwen2", "qwen3", "gemma3", "phi4-mini", "smollm3", "granite", "ministral3"]
)
def test_the_change_of_basis_is_exact_in_float32_and_int8_stays_close(make, tmp_path, monkeypatch, name):
    def fold_and_change(network):
        real_fold(network)
        basis.change_basis(network)

    made, rounded, real_fold = make(**tiny.FAMILIES[name]), make("int8", **tiny.FAMILIES[name]), fold.fold_scales
    monkeypatch.setattr(_pipeline.fold, "fold_scales", fold_and_change)
    changed = export(made.checkpoint, tmp_path / "changed", "float32")
    assert (changed / "model.tflite").stat().st_size > (made.bundle / "model.tflite").stat().st_size
    exact, same, close = (mixed_steps(everlite.load(b, 70).session()) for b in (made.bundle, changed, rounded.bundle))
    np.testing.assert_allclose(same, exact, atol=5e-4, rtol=0)
    assert 0 < kl(exact, close) < 0.01
    assert outside_xnnpack(rounded.bundle) == (3, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (tiny.GEMMA | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (tiny.GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "a sliding_window that is in use"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            {"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}},
            "a list of 8",
        ),
    ],
)
def test_what_a_family_cannot_do_is_refused(tmp_path, options, message):
    with pytest.raises(everlite.Error, match=message):
        export(tiny.write_checkpoint(tmp_path / "checkpoint", **options), tmp_path / "bundle")

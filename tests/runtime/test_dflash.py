"""The exported drafter against a one-shot NumPy reference. Equal text would prove nothing about it."""

import numpy as np
import pytest

import everlite
import everlite_export
from everlite._speculative.planner import Choice
from support import tiny, tiny_drafter
from support.commands import everlite as command
from support.delegation import outside_xnnpack
from support.reference import kl
from support.tiny_drafter import MASK, SECOND, SLIDING, block_after, one_shot, watched

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")

IDS = tiny.tokens(30)
VARIED = {"repetition_penalty": 1.5, "ignore_stop_tokens": True}
EVERYTHING = {"gate": 3, "norms": True, "fused": True, "reduced": True, **SLIDING}
UNTIED = {"tie_word_embeddings": False}


def held(model, session, captures):
    """The captures of the tokens that the next one will see."""
    count = session.held - (model.drop if session.held == model.context else 0) - model.keep
    return captures[: model.keep] + captures[len(captures) - count :]


@pytest.mark.parametrize(
    "options",
    [{}, {"gate": 72, "context_kv_layer_norm": True, "target": UNTIED}, EVERYTHING]
    + [EVERYTHING | {"without": [part]} for part in ("norms", "gate", "windows")],
)
def test_the_block_matches_the_reference(make_drafted, options):
    made, without = make_drafted(**options), options.get("without", ())
    session, captures = watched(everlite.load(made.bundle, threads=1))
    for ids in (IDS[:1], IDS[1:3], IDS[3:]):
        session.feed(ids)
        outputs, proposal = block_after(session, 7)
        hidden, logits = one_shot(made, captures, 7, without)
        np.testing.assert_allclose(outputs["hidden"], hidden, atol=3e-4)
        np.testing.assert_allclose(outputs["logits"], logits, atol=1e-3)
        best = logits[1:].argmax(axis=1)
        assert proposal == list(3 + 3 * best if options.get("reduced") else best)[: len(proposal)] != []
    if without:
        assert np.abs(one_shot(made, captures, 7)[0] - hidden).max() > 0.05


@pytest.mark.parametrize("draft", ["dflash", "auto", "off"])
@pytest.mark.parametrize("options", [{}, EVERYTHING])
def test_the_cache_equals_one_shot_after_evictions_drafting_or_paused(make_drafted, options, draft):
    made = make_drafted(**options)
    model = everlite.load(made.bundle, context=40, drop=6, threads=1)
    session, captures = watched(model)
    settings = {"seed": 0, "logit_bias": dict.fromkeys(range(3, 250, 3), 3.0), **VARIED}
    result = session.generate(IDS, 150, draft=draft, **settings)
    assert result.tokens == model.generate(IDS, 150, draft="off", **settings).tokens and result.stats.evictions > 20
    assert result.stats.drafted > 250 if draft == "dflash" else result.stats.drafted < 100
    for token in range(7):  # one of these blocks comes with an eviction
        session.feed([token])
        assert len(captures) == len(session.tokens)  # no rejected row was appended
        expected = one_shot(made, held(model, session, captures), 9)[0]
        np.testing.assert_allclose(block_after(session, 9)[0]["hidden"], expected, atol=5e-4)


@pytest.mark.parametrize("target", [{}, UNTIED, tiny.FAMILIES["gemma3"] | tiny_drafter.TARGET])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantised_targets_share_their_embedding_and_head(make_drafted, make, weights, target):
    made = make_drafted(weights, target)
    session, captures = watched(everlite.load(made.bundle, threads=1))
    session.feed(IDS)
    assert kl(one_shot(made, captures, 7)[1], block_after(session, 7)[0]["logits"]) < 0.01
    exact, exact_captures = watched(everlite.load(make_drafted("float32", target).bundle, threads=1))
    exact.feed(IDS)
    assert np.corrcoef(np.ravel(captures), np.ravel(exact_captures))[0, 1] > (0.99 if weights == "int8" else 0.8)
    names = (made.bundle / "model.tflite").read_bytes()
    assert names.count(b"embed_tokens.weight") == 1 and names.count(b"lm_head.weight") == (target == UNTIED)


def test_a_calibrated_target_takes_a_drafter(make_drafted, tmp_path):
    made = make_drafted()
    (tmp_path / "text").write_text("".join(chr(97 + t % 26) for t in tiny.tokens(800)))
    bundle = everlite_export.export(made.checkpoint, weights="int4", calibrate=tmp_path / "text", drafter=made.drafter)
    session, captures = watched(everlite.load(bundle, threads=1))
    session.feed(IDS)
    assert kl(one_shot(made, captures, 7)[1], block_after(session, 7)[0]["logits"]) < 0.05


def test_the_whole_drafter_runs_in_xnnpack(make_drafted):
    assert outside_xnnpack(make_drafted("int8", **EVERYTHING, **SECOND).bundle) == (4, 5)


def test_cold_reused_restored_and_batched_prefixes_propose_the_same(make_drafted, tmp_path):
    model = everlite.load(make_drafted(**SECOND).bundle, context=64, threads=1)
    source = model._engine.draft_choice("dflash").sources[0]
    seen = {}

    class Watching:
        free = False

        def guess(self, steps, depths):
            results = source.guess(steps, depths)
            for step, depth, guesses in zip(steps, depths, results, strict=True):
                if depth >= 3:
                    seen.setdefault(tuple(step.sequence.tokens), []).append(list(guesses)[:3])
            return results

    options = {"draft": Choice([Watching()], always=True), **VARIED}
    model.generate(IDS, 60, **options)
    assert model.generate(IDS, 10, **options).stats.cached_tokens == len(IDS) - 1  # from overwritten rows
    assert model.generate(IDS, 60, **options).stats.cached_tokens == len(IDS) - 1
    session = model.session()
    session.feed(IDS)
    session.save(tmp_path / "saved")
    model.restore(tmp_path / "saved").generate([], 60, **options)
    model.generate([IDS[::-1], IDS], 60, **options)
    assert sum(len(proposals) >= 4 for proposals in seen.values()) > 30
    assert all(proposal == proposals[0] for proposals in seen.values() for proposal in proposals)


def test_real_output_may_hold_the_mask_token(make_drafted):
    model = everlite.load(make_drafted().bundle, threads=1)
    options = {"logit_bias": {MASK: 5.0}, "temperature": 1, "seed": 1, "ignore_stop_tokens": True}
    plain, drafted = (model.session().generate(IDS, 60, draft=draft, **options) for draft in ("off", "dflash"))
    assert drafted.tokens == plain.tokens and 3 < plain.tokens.count(MASK) < 57 and drafted.stats.drafted


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"hidden_size": 32}, "hidden_size 32, and the model 64"),
        ({"vocab_size": 300}, "vocab_size 300, and the model 264"),
        ({"num_target_layers": 6}, "num_target_layers 6, and the model 4"),
        ({"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 3]}}, "layers from 0 to 2"),
        ({"dflash_config": {"mask_token_id": 264}}, "mask_token_id"),
        ({"dflash_config": {}}, "not a DFlash drafter"),
        ({"sample_from_anchor": True}, "sample_from_anchor"),
        ({"edit": lambda weights: weights.pop("fc.weight")}, "fc.weight"),
        ({"edit": lambda weights: weights.update(extra=np.zeros(1))}, "extra"),
        ({"edit": lambda weights: weights.update(d2t=np.array([5, 900]))}, "d2t"),
    ],
)
def test_another_models_drafter_is_refused(make, tmp_path, options, saying):
    drafter = tiny_drafter.write_checkpoint(tmp_path / "drafter", **options)
    with pytest.raises(everlite.Error, match=saying):
        everlite_export.export(make(**tiny_drafter.TARGET).checkpoint, tmp_path / "out", drafter=drafter)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_commands(make_drafted):
    made = make_drafted(**EVERYTHING)
    bundle = command("export", made.checkpoint, "--drafter", made.drafter, "--drafter-without", "gate,norms").stdout
    assert "no-gate+no-norms" in bundle
    assert (
        "drafted" in command("run", bundle.strip(), "hi", "-n", 9, "--draft", "dflash", "--ignore-stop-tokens").stderr
    )

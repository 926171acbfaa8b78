import numpy as np
import pytest
from safetensors.numpy import save_file

import everlite
from everlite_export import _calibration_text as text
from everlite_export import _ops as ops
from everlite_export import _pipeline, export
from everlite_export._passes import basis, calibrate, quantize
from everlite_export._passes.rounding import Rounder
from support import tiny
from support.delegation import outside_xnnpack
from support.reference import kl

IDS = tiny.tokens(300)
Q = "model.layers.0.self_attn.q_proj"


def logits(bundle, ids=IDS):
    with everlite.load(bundle) as model:
        return model.session().logits(ids)


def usual(make, weights):
    """What rounding costs the ordinary tiny model. Random models lose far more by it than trained ones."""
    return kl(logits(make().bundle), logits(make(weights).bundle))


@pytest.fixture(autouse=True)
def _less_text(monkeypatch):
    monkeypatch.setattr(text, "LENGTH", 64)


def test_the_change_of_basis_tames_outlier_channels(tmp_path, monkeypatch):
    def outliers(weights):  # the function stays the same
        for layer in range(2):
            weights[f"model.layers.{layer}.mlp.up_proj.weight"][:3] *= 100
            weights[f"model.layers.{layer}.mlp.down_proj.weight"][:, :3] /= 100

    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", edit=outliers)
    exact, changed = (logits(export(checkpoint, tmp_path / kind, kind)) for kind in ("float32", "int8"))
    monkeypatch.setattr(basis, "change_basis", lambda network: None)
    assert kl(exact, changed) < kl(exact, logits(export(checkpoint, tmp_path / "plain"))) / 5


@pytest.mark.slow
def test_int4_calibrates_by_default_and_gains_by_it(tmp_path, monkeypatch):
    monkeypatch.undo()  # all of the usual text: with little of it, the gain is down to chance

    def like_a_trained_model(weights):
        """A few directions carry most of the signal, and attention is not so sharp that any error flips it."""
        turn = np.linalg.qr(np.random.default_rng(0).normal(size=(64, 64)))[0]
        squeeze = (turn * 2 * 0.9 ** np.arange(64) @ turn.T).astype("f4")
        for name, values in weights.items():
            if "embed" in name:
                weights[name] = values @ squeeze
            elif "o_proj" in name or "down_proj" in name:
                weights[name] = squeeze @ values
            elif "q_proj" in name:
                values *= 0.3

    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", edit=like_a_trained_model)
    rounded = export(checkpoint, tmp_path / "rounded", "int4", calibrate=False)
    calibrated, again = (export(checkpoint, tmp_path / name, "int4") for name in ("calibrated", "again"))
    exact = logits(export(checkpoint, weights="float32"))
    assert kl(exact, logits(calibrated)) < 0.8 * kl(exact, logits(rounded)) < 0.5
    assert (calibrated / "manifest.json").read_text() == (again / "manifest.json").read_text()
    assert everlite.describe_bundle(calibrated).options["calibrate"] == "self"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "calibrated", "checkpoint", "rounded"]
    assert outside_xnnpack(calibrated) == (3, 4)


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "phi4-mini"])
def test_calibration_runs_the_same_model_as_the_graph(make, tmp_path, monkeypatch, name):
    made, seen = make(**tiny.FAMILIES[name]), {}

    def spy(network, types, ids, scratch):
        values = {}
        for node in network.nodes():
            if isinstance(node, ops.Input):
                values[node] = ids
            else:
                values[node] = node.evaluate(*(values[source] for source in node.inputs))
        seen.update(ids=ids, logits=values[network.logits])
        return calibrate.calibrate(network, types, ids, scratch)

    monkeypatch.setattr(text, "LENGTH", 200)
    monkeypatch.setattr(_pipeline, "calibrate", spy)
    (tmp_path / "text").write_text("".join(map(chr, np.random.default_rng(0).integers(32, 127, 700))))
    bundle = export(made.checkpoint, tmp_path / "bundle", calibrate=tmp_path / "text")
    assert seen["ids"].shape == (3, 200)
    np.testing.assert_allclose(seen["logits"][2], logits(made.bundle, seen["ids"][2]), atol=5e-4)
    assert kl(logits(made.bundle), logits(bundle)) < 0.01


def test_rounding_uses_correlated_inputs_to_cancel_its_errors():
    random = np.random.default_rng(0)
    x = (random.normal(size=(2000, 12)) @ random.normal(size=(12, 80)) + random.normal(size=(2000, 80))).astype("f4")
    weights = random.normal(size=(50, 80)).astype("f4")
    integers, scales = Rounder(x, x).round(weights, "int4")
    nearest = np.rint(weights / scales[:, None]).clip(*quantize.LIMITS["int4"])
    ours, plain = (np.mean((x @ (q * scales[:, None] - weights).T) ** 2) for q in (integers, nearest))
    assert ours < plain / 3
    assert (integers.min(), integers.max()) == (-8, 7)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_widths_that_no_block_divides(make, tmp_path, weights):
    made = make(hidden_size=54, num_attention_heads=3, num_key_value_heads=3, intermediate_size=77, vocab_size=263)
    assert kl(logits(made.bundle), logits(export(made.checkpoint, tmp_path / "b", weights))) < 1.5 * usual(
        make, weights
    )


def test_dead_rows_and_channels_are_harmless(make, tmp_path):
    def deaden(weights):
        weights["model.layers.0.mlp.up_proj.weight"][:60] = 0
        weights["model.layers.1.input_layernorm.weight"][:] = 0
        weights["model.embed_tokens.weight"][260:] = 0

    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", edit=deaden)
    exact, small = (logits(export(checkpoint, tmp_path / kind, kind)) for kind in ("float32", "int4"))
    assert kl(exact, small) < 1.5 * usual(make, "int4")


def test_bad_calibration_is_refused(make, tmp_path):
    (tmp_path / "short").write_text("too little")
    for options, message in [
        ({"calibrate": tmp_path / "short"}, "has 10 tokens; calibration needs 512"),
        ({"calibrate": tmp_path / "absent"}, "is not a file"),
        ({"calibrate": True, "weights": "float32"}, "nothing to calibrate"),
    ]:
        with pytest.raises(everlite.Error, match=message):
            export(make().checkpoint, tmp_path / "bundle", **options)
    assert not (tmp_path / "bundle").exists()


def write_adapter(folder, tensors, **options):
    folder.mkdir()
    save_file(
        {f"base_model.model.{name}": value for name, value in tensors.items()}, folder / "adapter_model.safetensors"
    )
    tiny.write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 3, **options})
    return folder


A, B = (np.random.default_rng(n).normal(0, 0.2, shape).astype("f4") for n, shape in enumerate([(2, 64), (64, 2)]))
FACTORS = {f"{Q}.lora_A.weight": A, f"{Q}.lora_B.weight": B}
NEW_TOKEN = {"model.embed_tokens.token_adapter.trainable_tokens_delta": A[:1]}


def test_an_adapter_is_merged_and_kept_apart_in_the_home(make, tmp_path, home):
    merged = tiny.write_checkpoint(
        tmp_path / "merged", edit=lambda w: np.add(w[f"{Q}.weight"], 1.5 * B @ A, w[f"{Q}.weight"])
    )
    adapted = export(make().checkpoint, weights="float32", lora=write_adapter(tmp_path / "adapter", FACTORS))
    np.testing.assert_allclose(logits(adapted), logits(export(merged, weights="float32")), atol=1e-4)
    assert np.abs(logits(adapted) - logits(export(make().checkpoint, weights="float32"))).max() > 0.1


def test_an_adapter_alone_stands_for_its_model_and_brings_its_template(make, tmp_path, home):
    adapter = write_adapter(tmp_path / "adapter", FACTORS, base_model_name_or_path=str(make().checkpoint))
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    bundle = export(adapter, weights="float32")
    assert bundle == export(make().checkpoint, weights="float32", lora=adapter)
    tokenizer = everlite.load(bundle).tokenizer
    assert tokenizer.decode(tokenizer.encode_chat(tiny.user("Hi"))) == "Q: Hi A:"
    orphan = write_adapter(tmp_path / "orphan", FACTORS, base_model_name_or_path="/no/such/model")
    with pytest.raises(everlite.Error, match="is an adapter for '/no/such/model'"):
        export(orphan)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (FACTORS, {"peft_type": "IA3"}, "peft_type"),
        (FACTORS, {"fan_in_fan_out": True}, "fan_in_fan_out"),
        (FACTORS, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        (FACTORS | {f"{Q}.lora_B.weight": B[:9]}, {}, r"lora_B.weight has shape \[9, 2\]"),
        ({"model.layers.7.mlp.up_proj.lora_A.weight": A}, {}, "has no place in this model"),
        ({"model.embed_tokens.weight": np.zeros((264, 9), "f4")}, {}, r"has shape \[264, 9\]"),
        (NEW_TOKEN, {"trainable_token_indices": [264]}, "save_embedding_layers"),
    ],
)
def test_a_wrong_adapter_is_refused(make, tmp_path, tensors, options, message):
    with pytest.raises(everlite.Error, match=message):
        export(make().checkpoint, tmp_path / "bundle", lora=write_adapter(tmp_path / "adapter", tensors, **options))

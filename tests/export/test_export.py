import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import everlite
from everlite_export import ExportWarning, export
from everlite_export._checkpoint import matrix
from support import tiny
from support.paths import ROOT
from support.reference import Reference, kl

IDS = tiny.tokens(60)
Q = "model.layers.0.self_attn.q_proj.weight"


def logits(bundle):
    with everlite.load(bundle) as model:
        return model.session().logits(IDS)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_uncommon_options_equal_the_reference(make):
    made = make(head_dim=24, attention_bias=True, mlp_bias=True, tie_word_embeddings=False, num_key_value_heads=1)
    np.testing.assert_allclose(
        logits(made.bundle), Reference(made.checkpoint, made.bundle, 99, 0, 1).logits(IDS), atol=2e-4
    )


def test_int8_is_close_and_smaller(make):
    assert 0 < kl(logits(make().bundle), logits(make("int8").bundle)) < 0.01
    wide = {"intermediate_size": 2048}  # so that the weights outweigh the signatures
    small, large = (everlite.describe_bundle(make(weights, **wide).bundle).size for weights in ("int8", "float32"))
    assert small < 0.35 * large


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sharded_half_precision_equals_the_same_values_in_float32(tmp_path, dtype):
    half = tiny.write_checkpoint(tmp_path / "half", dtype=dtype, shards=3)
    full = tiny.write_checkpoint(
        tmp_path / "full", dtype=dtype, edit=lambda w: w.update({n: v.astype(np.float32) for n, v in w.items()})
    )
    a, b = (export(source, tmp_path / f"{source.name}.bundle", "float32") for source in (half, full))
    assert (a / "model.tflite").read_bytes() == (b / "model.tflite").read_bytes()


def test_exports_are_reproducible_and_keep_the_tokenizer_byte_for_byte(tmp_path, make):
    made = make("int8")
    again = export(made.checkpoint, tmp_path / "again")
    assert contents(again) == contents(made.bundle)
    assert (again / "tokenizer.json").read_bytes() == (made.checkpoint / "tokenizer.json").read_bytes()
    assert (again / "chat_template.jinja").read_text() == tiny.TEMPLATE


def test_the_size_of_a_band_changes_nothing(tmp_path, make, monkeypatch):
    monkeypatch.setattr(matrix, "BAND_VALUES", 700)
    np.testing.assert_allclose(
        logits(export(make().checkpoint, tmp_path / "b", "float32")), logits(make().bundle), atol=1e-5
    )


def test_a_stored_copy_of_a_tied_head_is_not_written_twice(tmp_path, make):
    copy = tiny.write_checkpoint(
        tmp_path / "c", edit=lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"]})
    )
    assert contents(export(copy, tmp_path / "b", "float32"))["model.tflite"] == contents(make().bundle)["model.tflite"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_bundle(tmp_path, make, encoding):
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint")
    (checkpoint / "config.json").write_text(json.dumps(tiny.CONFIG, indent=2), encoding, newline="\r\n")
    assert contents(export(checkpoint, tmp_path / "b", "float32")) == contents(make().bundle)


def refused(checkpoint, message, **options):
    parent = checkpoint.parent
    before = set(parent.rglob("*"))
    with pytest.raises(everlite.Error, match=message) as caught:
        export(checkpoint, parent / "new" / "bundle", **options)
    assert "\n" not in str(caught.value)
    assert set(parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type = "gpt2"; supported: .*"llama"'),
        ({"hidden_act": "relu"}, 'hidden_act = "relu"; supported: "silu"'),
        ({"rope_scaling": {"rope_type": "spiral"}}, 'rope_type = "spiral"; supported: "default"'),
        ({"rope_scaling": {"rope_type": "linear", "factor": 1e-320}}, "rope_scaling.*out of range"),
        ({"rope_parameters": {"mrope_section": [1, 2]}}, "unsupported option 'mrope_section'"),
        ({"rope_interleaved": True}, "rope_interleaved = true; supported: false"),
        ({"is_causal": False}, "is_causal = false; supported: true"),
        ({"edit": lambda w: w.update({"norm.weight": w["model.norm.weight"]})}, "one tensor twice"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"head_dim": 15}, "even head size"),
        ({"eos_token_id": 999}, "eos_token_id"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantised"),
        ({"edit": lambda w: w.pop(Q)}, f"lacks the tensor {Q}"),
        ({"edit": lambda w: w.update({Q: w[Q][:8]})}, rf"{Q} has shape \[8, 64\], and config.json implies \[64, 64\]"),
        ({"edit": lambda w: w.update({Q: w[Q].astype(np.int8)})}, f"{Q} has type I8"),
        ({"edit": lambda w: w.update({"model.layers.0.self_attn.q_proj.bias": w[Q][0]})}, "q_proj.bias, for which"),
        ({"edit": lambda w: w[Q].put(5, np.nan)}, f"{Q} holds NaN"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(tmp_path, options, message):
    refused(tiny.write_checkpoint(tmp_path / "checkpoint", **options), message)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", b"[" * 100_000, "config.json is not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"{}", "cannot read tokenizer.json"),
        ("model-00002-of-00002.safetensors", None, "model-00002-of-00002.safetensors"),
        ("model-00002-of-00002.safetensors", b"version https://git-lfs", "is damaged"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "files in its own folder"),
        ("model.safetensors.index.json", None, "pickled weights .* are never read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, content, message):
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", shards=2)
    (checkpoint / name).write_bytes(content) if content else (checkpoint / name).unlink()
    refused(checkpoint, message)


def test_each_unknown_option_gets_one_warning_and_changes_nothing(tmp_path, make):
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", trained_by="me", use_magic=False, use_mrope=False)
    with pytest.warns(ExportWarning) as caught:
        bundle = export(checkpoint, tmp_path / "bundle", "float32")
    assert [str(warning.message).split("'")[1] for warning in caught] == ["trained_by", "use_magic"]
    assert contents(bundle) == contents(make().bundle)


@pytest.mark.parametrize("prefix", ["", "language_model.model.", "model.language_model.", "language_model."])
def test_tensors_may_have_the_prefix_of_any_class(tmp_path, make, prefix):
    def rename(weights):
        for name in list(weights):
            weights[prefix + name.removeprefix("model.")] = weights.pop(name)

    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", edit=rename)
    assert contents(export(checkpoint, tmp_path / "bundle", "float32")) == contents(make().bundle)


def test_unknown_types_are_refused(make):
    refused(make().checkpoint, "weights cannot be 'int3'; supported: float32, int8", weights="int3")
    refused(make().checkpoint, "cache cannot be 'int4'", cache="int4")


def test_a_checkpoints_code_is_never_run(tmp_path):
    checkpoint = tiny.write_checkpoint(tmp_path / "c", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    (checkpoint / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    export(checkpoint, tmp_path / "b")
    assert not (tmp_path / "ran").exists()


def test_a_full_disk_is_noticed_before_writing(make, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    refused(make().checkpoint, "the disk is full")


def test_a_disk_that_fills_keeps_the_old_bundle(tmp_path, make, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    old = contents(export(make().checkpoint, tmp_path / "bundle"))
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(everlite.Error, match=r"cannot write .* No space left"):
        export(make().checkpoint, tmp_path / "bundle", "float32")
    assert contents(tmp_path / "bundle") == old
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


def test_only_an_empty_folder_or_a_bundle_is_replaced(tmp_path, make):
    (output := tmp_path / "bundle").mkdir()
    export(make().checkpoint, output)
    assert contents(export(make().checkpoint, output, "float32")) == contents(make().bundle)
    (output / "notes.txt").write_text("mine")
    for target, message in [(output, r"something else \(notes.txt\)"), (output / "notes.txt", "is a file")]:
        with pytest.raises(everlite.Error, match=message):
            export(make().checkpoint, target)
    assert contents(output) == contents(make().bundle) | {"notes.txt": b"mine"}


def test_the_example_script_runs_without_pytorch_or_tensorflow(tmp_path, make):
    script = ROOT / "export/export_model.py"
    code = "import runpy, sys; sys.modules.update(torch=None, tensorflow=None)\n"
    code += f"runpy.run_path({str(script)!r}, run_name='__main__')"
    flags = [f"--model={make().checkpoint}", f"--output={tmp_path / 'b'}", "--prompt=Once"]
    output = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, check=True).stdout
    assert b"\nOnce" in output
    assert (tmp_path / "b/model.tflite").exists()

"""`.litertlm` files under both LiteRT-LM and everlite, and users' models against eager TensorFlow."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import everlite
import everlite_export
from support import google_files, tiny
from support.oracles import SMOLLM2, litert_lm_answer
from support.paths import ROOT

pytestmark = pytest.mark.oracle


def test_litert_lm_chats_with_our_export(tmp_path):
    import litert_lm

    file = everlite_export.export(SMOLLM2, tmp_path, format="litertlm", context=512)
    questions = ["What is the capital of France?", "What is the capital of Italy?"]
    flags = ["--prompt", questions[0], "--top-k", "1", "--cache", "no"]
    done = subprocess.run(
        [Path(sys.executable).with_name("litert-lm"), "run", file, *flags],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert "The capital of France is Paris" in done.stdout, done.stderr
    session = everlite.load(file).session()
    with (
        litert_lm.Engine(str(file)) as engine,
        engine.create_conversation(sampler_config=litert_lm.SamplerConfig(top_k=1)) as chat,
    ):
        for question, city in zip(questions, ["Paris", "Rome"], strict=True):
            theirs = chat.send_message(question)["content"][0]["text"]
            assert city in theirs
            assert theirs[:30] == session.generate(tiny.user(question), temperature=0).text[:30]


@pytest.mark.parametrize("name", [name for name in google_files.NAMES if name != "qwen3_5_grouped"])
def test_litert_torch_files_give_the_tokens_of_litert_lm(tmp_path, name):
    """A token is a letter. The prompt ends in a padded chunk, and the ring buffers wrap twice in the answer.

    LiteRT-LM 0.18.1 itself departs from transformers where a chunk wraps Gemma 3's rings, and on grouped delta heads.
    """
    file = google_files.unpacked(name, tmp_path).file
    prompt = "abcdefghijklmnopqrstu"
    theirs = litert_lm_answer(file, prompt, 50)
    assert len(theirs) == 50
    assert len(set(theirs)) > 8
    assert everlite.load(file).generate(prompt, 50, temperature=0).text == theirs


@pytest.mark.parametrize("name", ["gemma4", "gemma3n"])
def test_litert_lm_runs_our_export_of_shared_caches(tmp_path, name):
    made = google_files.unpacked(name, tmp_path)
    imported = everlite.import_model(made.file)
    shutil.copy(imported / "tokenizer.json", tmp_path)
    file = everlite_export.export(tmp_path, tmp_path / "ours.litertlm", "float32", format="litertlm", context=80)
    prompt = "abcdefghijklmnopqrstuvwxyzABCDEFG"
    bundle = everlite.load(everlite_export.export(tmp_path, weights="float32"))
    assert litert_lm_answer(file, prompt, 40) == bundle.generate(prompt, 40, temperature=0).text


@pytest.fixture(scope="module")
def keras_example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/keras_decoder.py")))


@pytest.fixture(scope="module")
def decoder(keras_example):
    keras_example.keras.utils.set_random_seed(0)
    return keras_example.Decoder(tiny.VOCABULARY)


@pytest.fixture
def convert(keras_example, make, tmp_path):
    e = keras_example
    sizes = {"layers": e.LAYERS, "heads": e.HEADS, "head_size": e.HEAD_SIZE, "context": e.CONTEXT}
    return lambda model, **options: everlite_export.from_tensorflow(
        model, tmp_path / "bundle", tokenizer=make().checkpoint, **sizes | options
    )


def eager(e, decoder, ids, keep, drop):
    """StreamingLLM by the book: keys are kept unrotated, and numbered from zero at every step."""
    held = {f"{kind}_{i}": np.zeros((e.HEADS, 0, e.HEAD_SIZE), "f4") for kind in "kv" for i in range(e.LAYERS)}
    logits = []
    for token in ids:
        if held["k_0"].shape[1] == e.CONTEXT:
            held = {name: np.delete(rows, range(keep, keep + drop), 1) for name, rows in held.items()}
        count = held["k_0"].shape[1]
        inputs = {name: e.rotate(rows, np.arange(count)) if name[0] == "k" else rows for name, rows in held.items()}
        inputs |= {"tokens": [token], "positions": [count], "mask": np.zeros((1, count + 1), "f4")}
        new = decoder({name: e.tf.convert_to_tensor(value) for name, value in inputs.items()})
        for name in held:
            held[name] = np.hstack([held[name], e.rotate(new[name], [-count]) if name[0] == "k" else new[name]])
        logits.append(new["logits"][0])
    return np.array(logits)


def test_a_keras_model_runs_past_its_context(keras_example, decoder, convert):
    ids, expected = tiny.tokens(130), eager(keras_example, decoder, tiny.tokens(130), 4, 7)
    for weights, tolerance in [("float32", 1e-4), ("int8", 0.05)]:
        session = everlite.load(convert(decoder, weights=weights, rotary=keras_example.ROTARY), drop=7).session()
        session.feed(ids[:60])
        assert np.std(session.logits(ids[60:]) - expected[60:]) < tolerance * np.std(expected)
        assert session.evictions > 10


def test_a_module_and_a_saved_model(keras_example, decoder, convert, tmp_path):
    e, tf = keras_example, keras_example.tf
    expected = eager(e, decoder, tiny.tokens(20), 0, 1)
    specs = {f"{k}_{i}": ((e.HEADS, e.CONTEXT, e.HEAD_SIZE), tf.float32) for k in "kv" for i in range(e.LAYERS)}
    specs |= {"tokens": ([None], tf.int32), "positions": ([None], tf.int32), "mask": ([None, None], tf.float32)}
    module = tf.Module()
    module.weights, module.step = [variable.value for variable in decoder.variables], tf.function(lambda x: decoder(x))
    signature = module.step.get_concrete_function({name: tf.TensorSpec(*spec, name) for name, spec in specs.items()})
    tf.saved_model.save(module, str(tmp_path / "saved"), {"step": signature})
    for model in (module, tmp_path / "saved"):
        logits = everlite.load(convert(model, weights="float32")).session().logits(tiny.tokens(20))
        np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_a_broken_contract_is_named(keras_example, decoder, convert, tmp_path):
    def sees_everything(x):
        return decoder(x | {"mask": x["mask"] * 0})

    for model, options, saying in [
        (lambda x: decoder(x)["logits"], {}, "must return a dictionary"),
        (lambda x: {"logits": decoder(x)["logits"]}, {}, "returns no k_0"),
        (lambda x: decoder(x) | {"v_1": x["v_1"]}, {}, "returns v_1 as float32"),
        (decoder, {"heads": 3}, "the step fails on"),
        (sees_everything, {}, "slots that its mask hides"),
        (lambda x: decoder(x | {"positions": x["positions"] - x["positions"][0]}), {}, "token by token"),
        (tmp_path / "nothing", {}, "not a SavedModel"),
        (decoder, {"rotary": everlite.Rotary.from_base(20, 16)}, "do not turn"),
    ]:
        with pytest.raises(everlite.Error, match=saying):
            convert(model, **options)
    assert not list(tmp_path.iterdir())


def test_the_example_script(keras_example, make, tmp_path, capsys):
    keras_example.main(make().checkpoint, tmp_path / "bundle")
    assert capsys.readouterr().out.startswith("144 tokens, 38 evictions")

"""Embedding models against sentence-transformers."""

import functools
import re
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import everlite
from everlite_export import ExportWarning, export, nn
from everlite_export._checkpoint.tensors import AnyTensors
from everlite_export._families import ENCODERS
from support import tiny_embedders
from support.tiny_embedders import LAYOUTS, TEXTS, cosines

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore::everlite.ContextWarning")]

AWKWARD = [
    "",
    " ",
    "a",
    "?",
    "query: how much protein is in an egg",
    "Ünïcödé, 東京 and 🙂",
    "a [SEP] b",
    "x\ty\r\n",
    "word " * 600,
]


def theirs(checkpoint):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(checkpoint), device="cpu")


def assert_equal(bundle, expected, **options):
    with everlite.load(bundle, threads=1) as model:
        np.testing.assert_allclose(model.embed(TEXTS, **options), expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_in_old_and_new_files(tmp_path, monkeypatch, name):
    old = tiny_embedders.write_checkpoint(tmp_path / "old", name)
    reference = theirs(old)
    reference.save(str(tmp_path / "new"), create_model_card=False)
    assert "pooling_mode_" not in (tmp_path / "new/1_Pooling/config.json").read_text()
    for layout in ("old", "new"):
        with warnings.catch_warnings():
            warnings.simplefilter("error", ExportWarning)
            bundle = export(tmp_path / layout, tmp_path / f"{layout}-bundle", "float32")
        choices = [{}, {"prompt": "Ask: "}, *({"prompt_name": key} for key in everlite.describe_bundle(bundle).prompts)]
        for options in choices:
            expected = reference.encode(TEXTS, **options)
            assert expected.std(axis=0).mean() > 0.01
            for kernels in ("auto", "off"):
                monkeypatch.setenv("EVERLITE_KERNELS", kernels)
                assert_equal(bundle, expected, **options)


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_texts_longer_than_a_step_and_than_the_kernels_tiles(tmp_path, name):
    folder = tiny_embedders.write_checkpoint(
        tmp_path / "checkpoint", name, max_position_embeddings=700, sliding_window=75
    )
    (folder / "sentence_bert_config.json").unlink()
    texts = [" ".join(map(str, range(count))) for count in (50, 120, 400)]
    with everlite.load(export(folder, tmp_path / "bundle", "float32")) as model:
        assert model.context == 700 < model.count_tokens(texts)[-1]
        np.testing.assert_allclose(model.embed(texts), theirs(folder).encode(texts), atol=1e-5)


def test_a_plain_bert_with_old_names_and_a_head_is_pooled_by_the_mean(tmp_path):
    folder = tiny_embedders.write_checkpoint(tmp_path / "checkpoint")
    for name in ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"):
        (folder / name).unlink()
    weights = {"cls.predictions.bias": np.zeros(264, np.float32)}
    for name, values in load_file(folder / "model.safetensors").items():
        weights["bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = values
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.warns(ExportWarning, match="no modules.json"):
        bundle = export(folder, tmp_path / "bundle", "float32")
    assert_equal(bundle, theirs(folder).encode(TEXTS))


@pytest.mark.parametrize("kind", ENCODERS)
def test_no_option_of_a_config_class_is_unknown(kind):
    import transformers

    defaults = transformers.AutoConfig.for_model(kind, num_hidden_layers=1).to_dict()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ExportWarning)
        ENCODERS[kind](nn.Builder(AnyTensors), nn.Config(defaults))
        for key in (key for key, value in defaults.items() if not value):
            try:
                ENCODERS[kind](nn.Builder(AnyTensors), nn.Config(defaults | {key: True}))
            except everlite.Error as error:
                assert "supported" in str(error)


@pytest.mark.parametrize("source", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_published_weights(data, monkeypatch, source):
    book = " ".join(everlite.read_text(data / "text/time-machine.txt").split())
    texts = AWKWARD + re.split(r"(?<=[.!?]) ", book)[::25]
    bundles = {weights: export(source, weights=weights) for weights in ("float32", "int8")}
    expected = theirs(source).encode(texts)
    check = functools.partial(_check, texts, expected)
    check(bundles["float32"], 0.9999)
    check(bundles["int8"], 0.995)
    monkeypatch.setenv("EVERLITE_PRODUCTS", "xnnpack")
    check(bundles["int8"], 0.995)


def _check(texts, expected, bundle, least):
    with everlite.load(bundle, threads=1) as model:
        vectors = model.embed(texts)
    print(
        f"{bundle.name}, {model.products}: the least cosine of {len(texts)} is {cosines(vectors, expected).min():.7f}"
    )
    assert cosines(vectors, expected).min() >= least
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), np.linalg.norm(expected, axis=1), rtol=1e-4)

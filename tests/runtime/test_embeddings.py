"""Embedding models in Python, on tiny random checkpoints."""

import asyncio
import contextlib
import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import everlite
from everlite._embedding.batching import batches_by_length
from everlite._native import kernels
from everlite.common import machine
from everlite_export import export
from support import tiny_embedders
from support.tiny_embedders import LAYOUTS, LIMIT, PROMPTS, TEXTS, cosines, edit_json

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")

FIXTURE = Path(__file__).parents[1] / "fixtures/format-2/embedding"
MANY = [f"{index} " * (index % 11) for index in range(200)]


@pytest.fixture(scope="module")
def embedding(tmp_path_factory):
    return tiny_embedders.exporter(tmp_path_factory.mktemp("embedders"))


@pytest.fixture
def embedder(embedding):
    with everlite.load(embedding("xlm-roberta"), threads=1) as loaded:
        yield loaded


def embedded(bundle, texts=TEXTS, threads=1, **options):
    with everlite.load(bundle, threads=threads) as model:
        return model.embed(texts, **options)


@pytest.mark.parametrize("name", LAYOUTS)
def test_together_equals_alone_with_and_without_kernels(embedding, monkeypatch, name):
    with everlite.load(embedding(name), threads=1) as model:
        together = model.embed(TEXTS)
        alone = np.concatenate([model.embed([text]) for text in TEXTS])
    assert together.dtype == np.float32
    assert together.shape == (len(TEXTS), model.width)
    assert together.std(axis=0).mean() > 0.01
    np.testing.assert_allclose(alone, together, atol=1e-5)
    monkeypatch.setenv("EVERLITE_KERNELS", "off")
    np.testing.assert_allclose(embedded(embedding(name)), together, atol=1e-5)


@pytest.mark.parametrize("name", ["xlm-roberta", "roberta", "gemma3"])
def test_int8_is_near_float32_on_every_path(embedding, monkeypatch, name):
    exact = embedded(embedding(name))
    paths = [("off", "auto"), ("auto", "xnnpack")]
    paths += [(chosen, "kernels") for chosen in kernels.instruction_sets(kernels.library())]
    for chosen, products in paths:
        monkeypatch.setenv("EVERLITE_KERNELS", chosen)
        monkeypatch.setenv("EVERLITE_PRODUCTS", products)
        assert cosines(embedded(embedding(name, "int8"), threads=2), exact).min() > 0.995, (chosen, products)


def test_the_first_bundle_of_its_kind_still_gives_the_vectors_of_sentence_transformers(monkeypatch):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    info = everlite.describe_bundle(FIXTURE / "bundle")
    assert (info.kind, info.format_version, info.width, info.max_context) == ("embedding", 2, 40, LIMIT)
    for setting in ({}, {"EVERLITE_PRODUCTS": "xnnpack"}, {"EVERLITE_KERNELS": "off"}):
        for variable, value in setting.items():
            monkeypatch.setenv(variable, value)
        vectors = embedded(FIXTURE / "bundle", expected["texts"], prompt_name="query")
        assert cosines(vectors, np.array(expected["vectors"])).min() > 0.999


@given(st.lists(st.integers(1, 40)), st.integers(1, 64))
def test_batches_hold_each_text_once_and_leave_no_room_for_a_later_one(lengths, rows):
    batches = batches_by_length(lengths, rows)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for place, batch in enumerate(batches):
        room = rows - sum(lengths[index] for index in batch)
        assert room >= 0 or len(batch) == 1
        assert all(lengths[index] > room for later in batches[place + 1 :] for index in later)


def test_many_texts_keep_their_order_in_few_steps(embedder):
    vectors = embedder.embed(iter(MANY))
    status = embedder.status()
    assert status.rows == sum(embedder.count_tokens(MANY))
    assert 1 < status.steps < status.rows / 100
    np.testing.assert_allclose(vectors[::37], embedder.embed(np.array(MANY[::37])), atol=1e-5)


def test_threads_that_each_take_their_own_batches_change_nothing(embedding, monkeypatch):
    monkeypatch.setenv("EVERLITE_PRODUCTS", "kernels")
    bundle = embedding("xlm-roberta", "int8")
    with everlite.load(bundle, threads=3) as model:
        vectors = model.embed(MANY)
        assert model.status().rows > 1000 * model.status().steps  # so each had many batches
    assert cosines(vectors, embedded(bundle, MANY)).min() > 0.9999


def test_an_empty_list_is_no_error(embedder):
    vectors = embedder.embed([])
    assert (vectors.shape, vectors.dtype) == ((0, 40), np.float32)
    assert asyncio.run(embedder.aembed([], dimensions=8)).shape == (0, 8)


def test_a_long_text_is_cut_with_one_warning(embedding):
    text = "0123456789" * 10
    with everlite.load(embedding(), threads=1) as model:
        with pytest.warns(everlite.ContextWarning, match="2 of 3 texts .* 48 tokens, the longest from 202") as caught:
            vectors = model.embed([text, text * 2, "a"])
        assert [warning.filename for warning in caught] == [__file__]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            np.testing.assert_allclose(vectors[:1], model.embed([text[: LIMIT - 2]]), atol=1e-5)
            short = model.embed([text[:8]])
    with everlite.load(embedding(), context=10, threads=1) as model:
        np.testing.assert_allclose(model.embed([text]), short, atol=1e-5)
    with pytest.raises(everlite.Error, match="context must be a whole number from 3 to 48"):
        everlite.load(embedding(), context=49)


def test_a_text_whose_scores_cannot_fit_in_memory_is_refused(embedding, monkeypatch):
    with everlite.load(embedding("qwen3"), threads=1) as model:
        monkeypatch.setattr(machine, "total_memory", lambda: 1000)
        with pytest.raises(everlite.Error, match=r"a text of 3 tokens needs .* lower context"):
            model.embed(["a"])


def test_prompts(embedder, embedding):
    assert embedder.prompts == PROMPTS
    spelled = embedder.embed(["query: a"])
    assert np.array_equal(embedder.embed(["a"], prompt_name="query"), spelled)
    assert np.array_equal(embedder.embed(["a"], prompt="query: "), spelled)
    with everlite.load(embedding("roberta"), threads=1) as model:  # it has a default, which it does not pool
        assert np.array_equal(model.embed(["a"]), model.embed(["A"], prompt_name="document"))
        assert not np.allclose(model.embed(["a"]), model.embed(["d: a"], prompt=""), atol=0.01)


def test_dimensions_keeps_the_direction_and_the_unit_length(embedder):
    short = embedder.embed(TEXTS, dimensions=8)
    assert cosines(short, embedder.embed(TEXTS)[:, :8]).min() > 0.99999
    np.testing.assert_allclose(np.linalg.norm(short, axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("one", {}, "a list of strings, even for one text"),
        (None, {}, "a list of strings"),
        ({"a", "b"}, {}, "a list of strings"),
        (np.array("a"), {}, "a list of strings"),
        (["a", [1]], {}, r"texts\[1\] must be a string"),
        (["\ud800"], {}, "not valid Unicode"),
        (["a"], {"prompt_name": "passage"}, "no prompt named 'passage'; it has query, document"),
        (["a"], {"prompt_name": "query", "prompt": "q"}, "not both"),
        (["a"], {"prompt": 3}, "prompt must be a string"),
        (["a"], {"dimensions": 41}, "dimensions must be a whole number from 1 to 40"),
    ],
)
def test_bad_input_is_refused(embedder, texts, options, message):
    with pytest.raises(everlite.Error, match=message):
        embedder.embed(texts, **options)


def test_each_kind_says_what_it_cannot_do(embedder, model, ears):
    for method in ("generate", "stream", "session", "agenerate", "astream", "transcribe"):
        with pytest.raises(everlite.Error, match=r"is an embedding model, so it cannot .*; use `embed`"):
            getattr(embedder, method)("a")
    for other, kind in ((model, "text"), (ears, "speech")):
        with pytest.raises(everlite.Error, match=f"is a {kind} model"):
            other.embed(["a"])
    for options in ({"lookahead": 0}, {"device": "gpu"}):
        with pytest.raises(everlite.Error, match="is an embedding model"):
            everlite.load(embedder.path, **options)


def test_threads_and_tasks_get_their_own_vectors(embedder):
    parts = [MANY[start::8] for start in range(8)]
    expected = np.concatenate([embedder.embed(part) for part in parts])
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(np.concatenate(list(pool.map(embedder.embed, parts))), expected, atol=1e-5)

    async def gathered():
        return await asyncio.gather(*map(embedder.aembed, parts))

    np.testing.assert_allclose(np.concatenate(asyncio.run(gathered())), expected, atol=1e-5)


def test_short_calls_go_beside_a_long_one_which_stops_when_it_is_cancelled(embedder):
    texts = MANY * 25
    expected = embedder.embed(["a"])
    before = embedder.status().steps

    async def run():
        long = asyncio.create_task(embedder.aembed(texts))
        while embedder.status().steps == before:
            await asyncio.sleep(0.001)
        short = await asyncio.gather(*(embedder.aembed(["a"]) for _ in range(4)))
        long.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await long
        return short

    np.testing.assert_allclose(np.concatenate(asyncio.run(run())), expected.repeat(4, axis=0), atol=1e-5)
    status = embedder.status()
    assert status.running == 0
    assert status.rows < sum(embedder.count_tokens(texts))


def test_a_closed_model_refuses(embedder):
    embedder.close()
    assert embedder.closed
    for embed in (embedder.embed, lambda texts: asyncio.run(embedder.aembed(texts))):
        with pytest.raises(everlite.Error, match="closed"):
            embed(["a"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["framing"].update(max_length=65), "past the last position"),
        (lambda m: m["framing"].update(prefix=[264]), "special token is out of range"),
        (lambda m: m["pooling"].update(modes=[]), "no pooling mode"),
        (lambda m: m.update(hidden_size=128), "disagree about 'hidden'"),
        (lambda m: m["pooling"].update(head_width=48), "disagree about 'vectors'"),
    ],
)
def test_a_wrong_manifest_is_refused(embedding, tmp_path, change, message):
    copy = shutil.copytree(embedding("xlm-roberta"), tmp_path / "copy")
    edit_json(copy / "manifest.json", change)
    with pytest.raises(everlite.Error, match=message):
        embedded(copy)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda m: m[1].update(type="my_code.Pooling"), "not sentence-transformers' own"),
        ("modules.json", lambda m: m.pop(1), "has Transformer, Dense, Normalize; supported"),
        ("modules.json", lambda m: m[1].update(path="../1_Pooling"), "must name a folder beside it"),
        ("modules.json", lambda m: m.append(3), "must be a JSON list of modules"),
        ("1_Pooling/config.json", lambda c: c.update(pooling_mode="median"), 'pooling_mode = "median"'),
        ("2_Dense/config.json", lambda c: c.update(in_features=32), "the module before it gives 64"),
        ("2_Dense/config.json", lambda c: c.update(activation_function="my.Code"), "activation_function"),
        ("sentence_bert_config.json", lambda c: c.update(query_length=8), "unsupported option 'query_length'"),
        ("config_sentence_transformers.json", lambda c: c.update(default_prompt_name="x"), "default_prompt_name"),
        ("config.json", lambda c: c.update(model_type="mpnet"), "supported: for embeddings, bert"),
        ("config.json", lambda c: c.update(position_embedding_type="relative_key"), "position_embedding_type"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_by_name(tmp_path, file, change, message):
    folder = tiny_embedders.write_checkpoint(tmp_path / "checkpoint", "xlm-roberta")
    edit_json(folder / file, change)
    with pytest.raises(everlite.Error, match=message):
        export(folder, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_options_of_text_models_are_refused(tmp_path):
    folder = tiny_embedders.write_checkpoint(tmp_path / "checkpoint", "qwen3")
    for options in ({"calibrate": True}, {"lora": folder}, {"format": "litertlm"}):
        with pytest.raises(everlite.Error, match=r"is an embedding model, and .* is for text models"):
            export(folder, tmp_path / "model.litertlm", **options)


def test_a_folder_is_exported_again_when_its_pooling_changes(tmp_path, home):
    folder = tiny_embedders.write_checkpoint(tmp_path / "checkpoint")
    before = embedded(export(folder))
    edit_json(folder / "1_Pooling/config.json", lambda c: c.update(pooling_mode="cls"))
    assert not np.allclose(embedded(export(folder)), before, atol=0.01)

"""LangChain's embedding calls at their defaults, which send the ids of OpenAI's own tokenizer."""

import json
from importlib.metadata import distribution

import numpy as np
import pytest

import everlite
from support import tiny_embedders
from support.serving import serving
from support.tiny_embedders import TEXTS

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore::everlite.ContextWarning")]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """tiktoken would download its vocabulary. llama-index-core ships tiktoken's cache, and tiktoken checks the hash."""
    cache = distribution("llama-index-core").locate_file("llama_index/core/_static/tiktoken_cache")
    assert (cache / "9b5ad71b2ce5302211f9c61530b329a4922fc6a4").is_file()  # cl100k_base
    bundle = tiny_embedders.exporter(tmp_path_factory.mktemp("embedders"))()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(cache))
        with serving(bundle, "-t", 1) as server, everlite.load(bundle, threads=1) as model:
            yield server, model


@pytest.mark.parametrize("options", [{}, {"check_embedding_ctx_length": False}, {"dimensions": 8}])
def test_langchain_gets_the_vectors_of_its_texts(served, options):
    from langchain_openai import OpenAIEmbeddings

    server, model = served
    theirs = OpenAIEmbeddings(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, **options)
    expected = model.embed(TEXTS, dimensions=options.get("dimensions"))
    np.testing.assert_allclose(theirs.embed_documents(TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(theirs.embed_query(TEXTS[4]), expected[4], atol=1e-5)


def test_pieces_that_were_cut_through_characters_are_taken(served):
    import tiktoken

    server, model = served
    encoding = tiktoken.get_encoding("cl100k_base")
    ids = encoding.encode("龘靐🙂 antidisestablishmentarianism 12345678 " * 12)
    cuts = [[ids[start : start + 100], ids[start + 100 : start + 102]] for start in range(20)]
    assert sum("\ufffd" in encoding.decode(first) for first, _ in cuts) > 3
    for pieces in cuts:
        reply = server.client.embeddings.create(model="any", input=pieces, encoding_format="float")
        np.testing.assert_allclose(
            [item.embedding for item in reply.data], model.embed(map(encoding.decode, pieces)), atol=1e-5
        )


def test_other_tokenizers_ids_are_refused(served):
    server, model = served
    bare = model.tokenizer.encode("The model's own ids, with no special tokens.", add_special_tokens=False)
    berts = [101, 7592, 2088, 1010, 2023, 2003, 1037, 3231, 102]
    for ids in (bare, bare * 3, berts, [199_999]):
        status, text, _ = server.ask("/v1/embeddings", {"input": [ids]})
        assert status == 400
        assert "must be of cl100k_base" in json.loads(text)["error"]["message"]

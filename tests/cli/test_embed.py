"""`everlite embed` and /v1/embeddings, with the real openai client."""

import json
import time

import numpy as np
import openai
import pytest

import everlite
from support import commands, tiny_embedders
from support.serving import serving
from support.tiny_embedders import LIMIT, TEXTS

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    bundle = tiny_embedders.exporter(tmp_path_factory.mktemp("embedders"))("xlm-roberta")
    with everlite.load(bundle, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(embedder, bundle):
    with serving(embedder.path, bundle, "-t", 1, "-c", 256) as running:
        yield running


def test_lines_in_give_lines_out(embedder):
    lines = ["naïve", "", "long " * 20]
    done = commands.everlite(
        "embed", embedder.path, "--prompt-name", "query", stdin="\r\n".join([*lines, ""]).encode("utf-16")
    )
    vectors = [json.loads(line) for line in done.stdout.splitlines()]
    np.testing.assert_allclose(vectors, embedder.embed(lines, prompt_name="query"), atol=1e-5)
    assert done.stderr.startswith("everlite: warning: 1 of 3 texts had to be cut")


def test_arguments_give_an_array(embedder, tmp_path):
    commands.everlite("embed", embedder.path, "a", "b c", "--dimensions", 8, "-o", tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), embedder.embed(["a", "b c"], dimensions=8), atol=1e-5)


@pytest.mark.slow
def test_commands_name_the_one_that_fits_the_model(embedder, bundle, speech, tmp_path):
    for command in ("run", "transcribe"):
        commands.refused(command, embedder.path, __file__, saying="is an embedding model; use `everlite embed`")
    commands.refused("embed", bundle, "a", saying="is a text model; use `everlite run`")
    commands.refused("embed", speech().bundle, "a", saying="is a speech model; use `everlite transcribe`")
    commands.refused("embed", embedder.path, "-f", tmp_path / "none", saying="cannot read")
    commands.refused("embed", embedder.path, "a", "-o", tmp_path / "out.json", saying="must end in .npy")
    assert commands.everlite("embed", embedder.path, "-").stdout == ""
    shown = json.loads(commands.everlite("show", embedder.path, "--json").stdout)
    assert (shown["kind"], shown["width"], shown["prompts"]) == ("embedding", 40, embedder.prompts)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_the_openai_client(server, embedder, encoding):
    """Left to itself it asks for base64, which its strict mode cannot take from any server."""
    client = server.client_with("none", strict=bool(encoding))
    reply = client.embeddings.create(model="text-embedding-3-small", input=TEXTS, **encoding)
    np.testing.assert_allclose([item.embedding for item in reply.data], embedder.embed(TEXTS), atol=1e-5)
    counts = embedder.count_tokens(TEXTS)
    assert [(item.index, item.truncated) for item in reply.data] == [(i, n > LIMIT) for i, n in enumerate(counts)]
    assert reply.data[-1].truncated
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(min(count, LIMIT) for count in counts)


def test_one_text_with_a_prompt_and_dimensions_and_no_text(server, embedder):
    options = {"model": "any", "encoding_format": "float"}
    reply = server.client.embeddings.create(input="a", dimensions=8, extra_body={"prompt_name": "query"}, **options)
    expected = embedder.embed(["query: a"], dimensions=8)
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
    status, text, _ = server.ask("/v1/embeddings", {"input": []})
    assert (status, json.loads(text)["data"]) == (200, [])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "input: Field required"),
        ({"input": ["a", 1]}, "input"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"input": "a", "dimensions": 0}, "from 1 to 40"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "prompt_name": "x"}, "no prompt named"),
        ({"input": "a", "normalize": False}, "cannot honour normalize"),
        ({"input": [256, 97, 258]}, "must be of cl100k_base, as in OpenAI's API, and not the model's"),
    ],
)
def test_a_bad_request_is_refused(server, body, message):
    status, text, _ = server.ask("/v1/embeddings", body)
    assert status == 400
    assert message in json.loads(text)["error"]["message"]


def test_each_route_refuses_the_other_kind(server, embedder, bundle):
    assert [card.kind for card in server.client.models.list()] == ["embedding", "text"]
    with pytest.raises(openai.BadRequestError, match="is a text model, which this route cannot use"):
        server.client.embeddings.create(model=str(bundle), input="a")
    with pytest.raises(openai.BadRequestError, match="is an embedding model, which this route cannot use"):
        server.client.responses.create(model=str(embedder.path), input="a")


def test_clients_that_leave_stop_their_work(server):
    """Requests take turns, so those that went on would have ended before a later one of their size."""
    body = {"input": ["a" * LIMIT] * 1000, "dimensions": 1}
    rows = server.metric("rows_total")
    connections = [server.send("/v1/embeddings", body) for _ in range(8)]
    while server.metric("rows_total") == rows:
        time.sleep(0.001)
    for connection in connections:
        connection.close()
    assert server.ask("/v1/embeddings", body)[0] == 200
    assert server.metric("requests_running") == 0
    assert server.metric("rows_total") - rows < 8 * LIMIT * 1000

"""`serve` with no model, and the context that it chooses."""

import base64
import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest

import everlite
from support import tiny, tiny_embedders
from support.commands import refused
from support.realtime import connect, until
from support.recordings import written
from support.serving import serving

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
HELLO = tiny.user("hello")
PCM = np.random.default_rng(0).integers(-9000, 9000, 16000, "<i2")


def install(home, name, bundle):
    """In one rename, as an export does."""
    folder = home / "models" / name / "int8"
    shutil.copytree(bundle, folder.with_name(".partial")).rename(folder)
    return folder


def answer(server, model):
    reply = server.client.chat.completions.create(model=model, messages=HELLO, max_tokens=9)
    return reply.model, reply.choices[0].message.content


def expected(bundle):
    with everlite.load(bundle, threads=1) as model:
        return model.generate(HELLO, 9).text


def loaded(server):
    return {card.id for card in server.client.models.list() if card.loaded}


@pytest.fixture(scope="module")
def server(tmp_path_factory, bundle, speech):
    home = tmp_path_factory.mktemp("installed")
    install(home, "acme/Talker", bundle)
    install(home, "acme/ears", speech().bundle)
    install(home, "acme/vectors", tiny_embedders.exporter(tmp_path_factory.mktemp("embedders"))("bert"))
    environment = os.environ | {"EVERLITE_HOME": str(home), "HF_HUB_OFFLINE": "1"}
    with serving("-t", 1, "--alias", "gpt-5=talker", env=environment, cwd=bundle.parent) as running:
        running.home = home
        running.at_start = [(card.id, card.kind, card.loaded) for card in running.client.models.list()]
        yield running


def test_every_kind_loads_on_demand_and_once(server, bundle, ears):
    kinds = {"acme/Talker:int8": "text", "acme/ears:int8": "speech", "acme/vectors:int8": "embedding", "gpt-5": "text"}
    assert server.at_start == [(name, kind, False) for name, kind in kinds.items()]
    names = ["acme/Talker:int8", "acme/Talker", "talker", "hf.co/acme/Talker", "gpt-5", None]
    with ThreadPoolExecutor(len(names)) as threads:
        answers = set(threads.map(lambda name: answer(server, name), names))
    assert answers == {("acme/Talker:int8", expected(bundle))}
    assert server.logged("Loaded acme/Talker:int8 in").endswith("with a context of 8192 tokens")
    assert server.log.read_text().count("Loaded acme/Talker") == 1
    assert len(server.client.embeddings.create(model="vectors", input=["a", "b"], encoding_format="float").data) == 2
    heard = server.client.audio.transcriptions.create(model="ears", file=("a.wav", written()))
    assert heard.text == ears.transcribe(io.BytesIO(written())).text
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    assert client.messages.count_tokens(model="talker", messages=HELLO).input_tokens == 25
    assert loaded(server) >= set(kinds)
    assert server.metric("steps_total") > 0
    with pytest.raises(openai.BadRequestError, match="is a speech model"):
        answer(server, "ears")


def test_a_name_is_never_a_path_or_something_to_export(server, make):
    before = set(server.home.glob("models/*/*/*"))
    paths = [make().bundle, make().checkpoint, server.home / "models/acme/Talker/int8", "bundle", "checkpoint"]
    for name in [*paths, "../acme/Talker", "acme/other", "talker:int4", "any", "\0", "x" * 100_000]:
        status, text, _ = server.ask(CHAT, {"model": str(name), "messages": HELLO})
        assert (status, json.loads(text)["error"]["code"]) == (404, "model_not_found")
    with pytest.raises(openai.NotFoundError, match="did you mean acme/Talker"):
        answer(server, "talkr")
    assert set(server.home.glob("models/*/*/*")) == before


def test_models_come_change_and_go_while_it_runs(server, make, bundle):
    other = make(seed=1).bundle
    assert expected(other) != expected(bundle)
    for source in (other, bundle):
        folder = install(server.home, "late/comer", source)
        assert answer(server, "comer") == ("late/comer:int8", expected(source))
        assert "late/comer:int8" in loaded(server)
        shutil.rmtree(folder)
    with pytest.raises(openai.NotFoundError):
        answer(server, "comer")
    assert "late/comer:int8" not in [card.id for card in server.client.models.list()]
    twin = install(server.home, "late/talker", other)
    with pytest.raises(openai.BadRequestError, match="could be acme/Talker or late/talker"):
        answer(server, "talker")
    shutil.rmtree(twin)


@pytest.mark.parametrize("file", ["model.tflite", "manifest.json"])
def test_a_damaged_model_says_why_and_harms_no_other(server, bundle, file):
    folder = install(server.home, "late/broken", bundle)
    os.truncate(folder / file, 100)
    with pytest.raises(openai.InternalServerError, match=f"late/broken:int8 cannot be loaded: .*{file}"):
        answer(server, "broken")
    assert answer(server, "talker")[1] == expected(bundle)
    assert "acme/Talker:int8" in loaded(server)
    shutil.rmtree(folder)


def test_a_stream_and_a_socket_keep_their_models_while_an_idle_one_goes(bundle, speech, tmp_path):
    home = tmp_path / "home"
    flags = ["-t", 1, "-c", 100_000, "--unload-after", 0]
    with serving(*flags, env=os.environ | {"EVERLITE_HOME": str(home)}) as server:
        server.logged("has none yet")
        assert server.ask(CHAT, {"messages": HELLO})[0] == 404
        for name, source in {"a/busy": bundle, "a/idle": bundle, "a/ears": speech().bundle}.items():
            install(home, name, source)
        body = {"model": "busy", "messages": HELLO, "max_tokens": -1, "ignore_eos": True, "stream": True}
        connection = server.send(CHAT, body)
        stream = connection.getresponse()
        with connect(server) as socket:
            settings = {"transcription": {"model": "ears"}, "turn_detection": None}
            socket.session.update(session={"type": "transcription", "audio": {"input": settings}})
            until(socket, "updated")
            answer(server, "idle")
            server.logged("Unloaded a/idle:int8: it was idle")
            assert loaded(server) == {"a/busy:int8", "a/ears:int8"}
            socket.input_audio_buffer.append(audio=base64.b64encode(PCM.tobytes()).decode())
            socket.input_audio_buffer.commit()
            until(socket, "completed")
        server.logged("Unloaded a/ears")
        stream.close()
        connection.close()
        server.logged("Unloaded a/busy")
        assert answer(server, "busy")[1] == expected(bundle)


def test_total_memory_bounds_what_is_loaded(home, bundle):
    for name in ("a/one", "a/two"):
        install(home, name, bundle)
    with serving("-t", 1, "--memory", 10, "--total-memory", 15, "--unload-after", -1) as server:
        answer(server, "one")
        answer(server, "two")
        server.logged("Unloaded a/one:int8: memory was short")
        assert loaded(server) == {"a/two:int8"}
    refused("serve", "--port", 0, "--alias", "mini", saying="--alias takes NAME=MODEL")
    refused("serve", "--port", 0, "--alias", "one=two", saying="a new name")
    refused("serve", "--port", 0, "--revision", "v1", saying="--revision is about one model")


@pytest.mark.parametrize(("flags", "context"), [([], 8192), (["--memory", 3], 2048), (["-c", 0], 20_000)])
def test_the_context_is_chosen_and_printed(make, flags, context):
    bundle = make(max_position_embeddings=20_000).bundle
    with serving(bundle, "-t", 1, *flags) as server:
        assert server.logged("has a context") == f"{bundle} has a context of {context} tokens"
        assert json.loads(server.ask("/tokenize", {"prompt": "a"})[1])["max_model_len"] == context

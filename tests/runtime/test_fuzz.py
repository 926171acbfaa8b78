"""Our parsers on damaged input: each case works, or raises everlite.Error. Anything else fails the test."""

import io
import json
import shutil
import zipfile
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy

import everlite
import everlite_export
from everlite.format import saved_session
from support import recordings, tiny
from support.fuzzing import cases, damaged_bytes, damaged_json
from support.serving import serving
from support.tiny_speech import sound

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning", "error::RuntimeWarning")


def fuzz(count, attempt):
    outcomes = Counter()
    for chance in cases(count):
        try:
            attempt(chance)
            outcomes["accepted"] += 1
        except everlite.Error as error:
            assert "\n" not in str(error)
            outcomes["refused"] += 1
    assert outcomes["accepted"] and outcomes["refused"], outcomes


def use(path):
    with everlite.load(path, 16, threads=1) as model:
        if isinstance(model, everlite.SpeechModel):
            model.transcribe(sound(0.4))
        else:
            model.generate([1, 2, 3] * 4, 8, ignore_stop_tokens=True)


@pytest.fixture(scope="module")
def litertlm(make, tmp_path_factory):
    return everlite_export.export(make().checkpoint, tmp_path_factory.mktemp("lm"), format="litertlm", context=160)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "speech", "static"])
def test_manifests(make_drafted, speech, litertlm, tmp_path, kind):
    source = {"text": make_drafted().bundle, "speech": speech().bundle, "static": everlite.import_model(litertlm)}[kind]
    file = shutil.copytree(source, tmp_path / "bundle") / "manifest.json"
    fields = json.loads(file.read_text())

    def attempt(chance):
        whole = json.dumps(fields).encode()
        file.write_bytes(
            damaged_bytes(whole, chance) if chance.random() < 0.2 else json.dumps(damaged_json(fields, chance)).encode()
        )
        use(file.parent)

    fuzz(150, attempt)


def test_saved_sessions(bundle, tmp_path):
    """Most cases get a fresh checksum, or it alone would refuse them."""
    model, file = everlite.load(bundle, 48, threads=1), tmp_path / "session"
    (session := model.session()).generate(tiny.user("Hello"), 50, ignore_stop_tokens=True)
    session.save(file)
    whole, (header, arrays) = file.read_bytes(), saved_session.read(file)
    fields = json.loads(json.dumps(header, default=vars))

    def attempt(chance):
        text = json.dumps(damaged_json(fields, chance))
        sealed = safetensors.numpy.save(
            arrays, {"everlite_session": text, "sha256": saved_session.digest(text, arrays)}
        )
        file.write_bytes(damaged_bytes(whole, chance, 1500) if chance.random() < 0.3 else sealed)
        model.restore(file).generate(tiny.user("More"), 2)

    fuzz(150, attempt)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["litertlm", "task"])
def test_containers(litertlm, home, tmp_path, kind):
    if kind == "task":
        with zipfile.ZipFile(source := tmp_path / "whole.task", "w") as archive:
            archive.write(everlite.import_model(litertlm) / "model.tflite", "TF_LITE_PREFILL_DECODE")
    whole, tokenizer = (source if kind == "task" else litertlm).read_bytes(), everlite.import_model(litertlm)

    def attempt(chance):
        (file := tmp_path / f"{chance.getrandbits(48)}.{kind}").write_bytes(
            damaged_bytes(whole, chance, 1000 if kind == "litertlm" else 90)
        )
        try:
            shutil.rmtree(everlite.import_model(file, tokenizer))
        finally:
            file.unlink()

    fuzz(100, attempt)


@pytest.mark.slow
def test_recordings():
    files = [make() for make in (recordings.SINGLE | recordings.JOINED).values()]

    def attempt(chance):
        with everlite.open_audio(io.BytesIO(damaged_bytes(chance.choice(files), chance, 200))) as audio:
            assert all(np.isfinite(block).all() for block in audio)

    fuzz(300, attempt)


def test_rttm(ears, tmp_path):
    whole = b"".join(b"SPEAKER talk 1 %.2f 0.30 <NA> <NA> s%d <NA> <NA>\n" % (i / 5, i % 2) for i in range(3))

    def attempt(chance):
        (tmp_path / "talk.rttm").write_bytes(damaged_bytes(whole, chance))
        ears.transcribe(np.zeros(3000), speakers=tmp_path / "talk.rttm")

    fuzz(200, attempt)


@pytest.mark.slow
def test_requests(bundle):
    schema = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
    shared = {"max_tokens": 2, "n": 2, "seed": 1, "temperature": 1, "top_p": 0.9, "top_k": 4, "stop": ["x"]}
    shared |= {"logit_bias": {"3": 1}, "stream": False, "stream_options": {"include_usage": True}, "priority": 1}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "tool_calls": [call]},
    ]
    chat = shared | {"messages": messages, "logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"a": True}}
    chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    bodies = [("/v1/chat/completions", chat), ("/v1/completions", shared | {"prompt": [[1, 2]], "logprobs": 1})]

    def attempt(chance):
        path, body = chance.choice(bodies)
        data = damaged_bytes(json.dumps(body).encode(), chance) if chance.random() < 0.2 else damaged_json(body, chance)
        status, text, _ = server.ask(path, data, {"Content-Type": "application/json"})
        if status != 200:
            assert 400 <= status < 500, (data, text)
            raise everlite.Error(json.loads(text)["error"]["message"].replace("\n", " "))

    with serving(bundle, "-t", "1", "-n", "4") as server:
        fuzz(300, attempt)

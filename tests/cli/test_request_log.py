"""The server's line for each request."""

import base64
import os
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest

import everlite
from everlite_cli.server.stderr import MAX_WAITING_LINES
from support import tiny, tiny_embedders
from support.commands import COMMAND
from support.realtime import connect, until
from support.recordings import SECONDS, written
from support.serving import Server, serving

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
KEY = {"authorization": "Bearer secret-key"}
PCM = np.random.default_rng(0).integers(-9000, 9000, 24000, "<i2")
LINE = re.compile(r'\d{4}-\d\d-\d\dT[\d:]{8}[+-]\d{4} (\S+ \S+ \d{3})((?: \w+=(?:"[^"]*"|\S+))+)')


@pytest.fixture(scope="module")
def server(bundle, speech, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    shutil.copytree(bundle, folder / "my model")
    shutil.copytree(speech().bundle, folder / "ears")
    shutil.copytree(tiny_embedders.exporter(folder)("bert"), folder / "vectors")
    with serving("my model", "ears", "vectors", "-t", 1, "-c", 64, "--api-key", "secret-key", cwd=folder) as running:
        running.client = running.client_with("secret-key")
        yield running


@pytest.fixture
def line(server):
    """The next line's request and status, and its fields."""
    seen = len(server.log.read_text())

    def take():
        nonlocal seen
        text = server.logged("seconds=", seen)
        assert server.log.read_text()[seen:] == f"{text}\n"
        assert "secret" not in text.lower()
        seen += len(text) + 1
        request, fields = LINE.fullmatch(text).groups()
        return request, dict(re.findall(r' (\w+)=("[^"]*"|\S+)', fields))

    return take


@pytest.mark.filterwarnings("ignore::everlite.ContextWarning")
def test_an_answer(server, line, bundle):
    messages = [*tiny.user("A secret."), {"role": "assistant", "content": "Yes."}, *tiny.user("secret " * 20)]
    with everlite.load(bundle, 64, threads=1) as model:
        *_, last = model.stream(messages, 12, ignore_stop_tokens=True)
    assert last.evictions > 1
    body = {"model": "secret\nname", "messages": messages, "max_tokens": 12, "ignore_eos": True}
    for stream in (False, True):
        assert server.ask(f"{CHAT}?secret=1", body | {"stream": stream}, KEY)[0] == 200
        request, fields = line()
        assert (request, fields.pop("model")) == (f"POST {CHAT} 200", '"my model"')
        assert min(float(fields.pop(name)) for name in ("prefill_rate", "decode_rate")) > 0
        del fields["seconds"], fields["cached_tokens"]
        assert {name: int(value) for name, value in fields.items()} == {
            "prompt_tokens": last.stats.prompt_tokens,
            "completion_tokens": 12,
            "evictions": last.evictions,
            "forgotten_tokens": last.forgotten.tokens,
            "forgotten_messages": 2,
            "cut_messages": 1,
        }


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "expected"),
    [
        ("GET", "/health", None, {}, "GET /health 200"),
        ("GET", "/v1/models", None, {"authorization": "Bearer secret-guess"}, "GET /v1/models 401"),
        ("GET", "/", None, {"host": "secret.example"}, "GET / 403"),
        ("GET", "/v1/responses/secret%0D%0Aforged", None, KEY, "GET /v1/responses/{id} 404"),
        ("GET", "/secret%0A%1B[2K?secret", None, KEY, "GET - 404"),
        ("SECRET", "/health", None, KEY, "- /health 405"),
        ("POST", "/v1/messages", b"secret", KEY, "POST /v1/messages 400"),
        ("POST", CHAT, {"messages": tiny.user("secret"), "top_p": 2}, KEY, f"POST {CHAT} 400"),
    ],
)
def test_refusals_and_odd_requests_leave_none_of_their_words(server, line, method, path, body, headers, expected):
    server.ask(path, body, headers, method)
    assert line()[0] == expected


def test_clients_that_leave(server, line):
    body = {"messages": tiny.user("secret"), "max_tokens": -1, "ignore_eos": True, "stream": True}
    connection = server.send(CHAT, body, KEY)
    with connection.getresponse() as stream:
        stream.readline()
    connection.close()
    request, fields = line()
    assert request == f"POST {CHAT} 499"
    assert int(fields["completion_tokens"]) > 0
    server.send(CHAT, b"{", KEY | {"content-length": "99"}).close()
    assert line()[0] == f"POST {CHAT} 499"


def test_speech_and_embeddings(server, line):
    reply = server.client.embeddings.create(model="any", input=["secret", "secret " * 40], encoding_format="float")
    request, fields = line()
    assert (request, fields["model"], fields["texts"]) == ("POST /v1/embeddings 200", "vectors", "2")
    assert int(fields["prompt_tokens"]) == reply.usage.prompt_tokens
    assert int(fields["cut_tokens"]) > 0
    server.client.audio.transcriptions.create(model="any", file=("secret.wav", written()))
    request, fields = line()
    assert (request, fields["model"], fields["audio_seconds"]) == (
        "POST /v1/audio/transcriptions 200",
        "ears",
        f"{SECONDS:.2f}",
    )
    assert float(fields["speed"]) > 0
    with connect(server, "secret-key") as socket:
        socket.input_audio_buffer.append(audio=base64.b64encode(PCM.tobytes()).decode())
        socket.send({"type": "secret"})
        while socket.recv().type != "error":
            pass
        socket.input_audio_buffer.clear()
        until(socket, "cleared")
    request, fields = line()
    assert (request, fields["model"], fields["errors"]) == ("GET /v1/realtime 101", "ears", "1")
    assert float(fields["audio_seconds"]) == pytest.approx(1, abs=0.05)
    with pytest.raises(Exception, match="403"), connect(server, "secret-guess"):
        pass
    assert line()[0] == "GET /v1/realtime 403"


def test_quiet_logs_no_request_even_with_verbose(bundle):
    with serving(bundle, "-t", 1, "-q", "--verbose") as server:
        assert server.ask(f"{CHAT}?secret", {"messages": tiny.user("a"), "max_tokens": 1})[0] == 200
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert CHAT not in server.log.read_text()


@pytest.mark.parametrize("reader", ["stalls", "leaves", "returns"])
def test_a_log_that_nobody_reads_stops_nothing(home, reader):
    fcntl = pytest.importorskip("fcntl")
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    requests = MAX_WAITING_LINES + 200
    with os.fdopen(reading) as log, subprocess.Popen([*COMMAND, "serve", "--port", "0"], stderr=writing) as process:
        try:
            os.close(writing)
            server = Server(int(re.search(r":(\d+)/v1", log.readline())[1]), process)
            if reader == "leaves":
                log.close()
            assert {server.ask("/health")[0] for _ in range(requests)} == {200}
            process.send_signal(signal.SIGINT)
            if reader == "returns":
                text = log.read()
                lost = int(re.search(r"(\d+) lines were lost", text)[1])
                assert 0 < lost == requests - text.count("GET /health 200")
            assert process.wait(30) == 130
        finally:
            process.kill()

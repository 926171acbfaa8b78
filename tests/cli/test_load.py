"""The server when clients stall, ask for too much, or are cut off by a signal."""

import json
import signal
import socket

import pytest

from support import dialects, tiny
from support.serving import serving

CHAT = "/v1/chat/completions"
ENDLESS = {"messages": tiny.user("x"), "max_tokens": 10**6, "ignore_eos": True, "stream": True, "draft": "off"}
LOGPROBS = {"logprobs": True, "top_logprobs": 20}


def raw_post(server, path, head, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{head}\r\n\r\n{body}".encode())
    return connection


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_each_stream_with_an_error_event(bundle, number, status):
    with serving(bundle, "-t", 1) as server:
        bodies = {CHAT: ENDLESS, "/v1/messages": ENDLESS, "/v1/responses": ENDLESS | {"input": "x"}}
        streams = [server.send(path, body).getresponse() for path, body in bodies.items()]
        whole = server.send(CHAT, ENDLESS | {"stream": False})
        server.until("requests_running", 4)
        server.process.send_signal(number)
        for stream in streams:
            last = [line for line in stream if line.startswith(b"data: {")][-1]
            assert "shutting down" in json.loads(last.removeprefix(b"data: "))["error"]["message"]
        assert whole.getresponse().status == 503
        assert server.process.wait(30) == status


@pytest.mark.slow
def test_a_signal_removes_the_swap_files_of_readers_that_stall(bundle, home):
    body = json.dumps(ENDLESS | LOGPROBS)
    with serving(bundle, "-t", 1, "-c", 2048, "--memory", 1) as server:
        readers = [raw_post(server, CHAT, f"Content-Length: {len(body)}", body) for _ in range(3)]
        for _ in range(60_000):
            if list(home.glob("sessions/.*/*")):
                break
            server.ask("/health")
        assert list(home.glob("sessions/.*/*"))
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert not list(home.glob("sessions/.*/*"))
        for reader in readers:
            reader.close()


@pytest.mark.slow
def test_stalled_uploads_time_out_and_free_their_places(speech, bundle):
    head = "Content-Type: multipart/form-data; boundary=B\r\nContent-Length: 900"
    with serving(speech().bundle, bundle, "-t", 1) as server:
        stalled = [raw_post(server, "/v1/audio/transcriptions", head, "--B\r\n") for _ in range(16)]
        stalled.append(raw_post(server, CHAT, "Content-Length: 900", "{"))
        assert {connection.recv(12) for connection in stalled} == {b"HTTP/1.1 408"}
        assert server.ask("/v1/audio/transcriptions", "junk")[0] == 400


@pytest.mark.slow
def test_a_whole_answer_past_the_limit_is_refused_and_forgotten(bundle):
    with serving(bundle, "-t", 1, "-c", 64) as server:
        status, text, _ = server.ask(CHAT, ENDLESS | LOGPROBS | {"stream": False, "n": 16})
        assert (status, "128 MB" in text, server.metric("held_bytes")) == (400, True, 0)


def test_choices_wait_for_each_other_when_memory_fills_the_queue(bundle):
    with serving(bundle, "-t", 1, "-c", 2048, "--memory", 1, "--queue", 1) as server:
        body = {"messages": tiny.user("x" * 1200), "n": 8, "max_tokens": 40, "ignore_eos": True}
        assert json.loads(server.ask(CHAT, body)[1])["usage"]["completion_tokens"] == 8 * 40


def test_an_answer_keeps_its_place_through_a_call(scripted):
    with serving(scripted, "-t", 1, "--max-sessions", 1, "-c", 256) as server:
        body = {"messages": tiny.user("x" * 5000), "tools": [dialects.tool("now", {})], "stream": True}
        first = server.send(CHAT, body).getresponse()
        endless = server.send(CHAT, ENDLESS | {"stream": False})
        assert b'"finish_reason": "tool_calls"' in first.read()
        endless.close()

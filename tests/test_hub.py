"""Exports by hub id, against a stand-in for the hub on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest

import tiny
from commands import everlite, refused

COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, home, monkeypatch):
    folder = tiny.write_checkpoint(tmp_path / "served", shards=2)
    for name in ("pytorch_model.bin", "modeling.py"):
        (folder / name).write_text("never to be fetched")
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = urlparse(self.path).path
            requests.append(path)
            if "/acme/gated" in path:
                return 403, {"X-Error-Code": "GatedRepo"}, b""
            if "/acme/tiny" not in path:
                return 404, {"X-Error-Code": "RepoNotFound"}, b""
            files = {file.name: file.read_bytes() for file in folder.iterdir()}
            hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if "/tree/" in path:
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": hashes[n]} for n in files]
                return 200, {}, json.dumps(tree).encode()
            if path.startswith("/api/"):
                info = {"id": "acme/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                return 200, {}, json.dumps(info).encode()
            name = path.rsplit("/", 1)[1]
            return 200, {"X-Repo-Commit": COMMIT, "ETag": hashes[name]}, files[name]

        def do_GET(self):
            status, headers, body = self.answer()
            self.send_response(status)
            for key, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield SimpleNamespace(server=server, requests=requests, folder=folder)
        server.shutdown()


@pytest.mark.slow
def test_a_hub_id_is_exported_once_and_then_needs_no_network(hub):
    first = everlite("run", "acme/tiny", "hello", "-n", "8")
    assert not [path for path in hub.requests if path.endswith((".bin", ".py"))]
    hub.requests.clear()
    assert everlite("run", "acme/tiny", "hello", "-n", "8").stdout == first.stdout != ""
    assert hub.requests == []
    assert json.loads(everlite("show", "acme/tiny", "--json").stdout)["revision"] == COMMIT


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    tiny.write_json(hub.folder / "config.json", tiny.CONFIG | {"num_experts": 8})
    refused("export", "acme/tiny", saying="num_experts")
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.slow
def test_unknown_gated_and_unreachable_models(hub, home):
    refused("run", "acme/missing", "hi", saying="neither a folder nor a model on the hub")
    refused("run", "acme/gated", "hi", saying="is gated")
    refused("run", "./no/such/folder", "hi", saying="neither a folder nor a hub id")
    hub.server.shutdown()
    hub.server.server_close()
    refused("run", "acme/tiny", "hi", saying="cannot reach the hub")
    assert not home.exists()

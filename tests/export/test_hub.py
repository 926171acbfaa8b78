"""Exports by hub id, against a stand-in for the hub on the loopback address."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest

from support import tiny
from support.commands import everlite, refused

COMMIT = "a" * 40
OLD_COMMIT = "b" * 40


@pytest.fixture
def hub(tmp_path, home, monkeypatch):
    folder = tiny.write_checkpoint(tmp_path / "served", shards=2)
    for name in ("pytorch_model.bin", "modeling.py"):
        (folder / name).write_text("never to be fetched")
    old_folder = tiny.write_checkpoint(tmp_path / "old", seed=1)
    requests = []
    state = SimpleNamespace(requests=requests, folder=folder, old_folder=old_folder, failure=None, stale=False)

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = urlparse(self.path).path
            requests.append(path)
            if state.failure:
                return state.failure, {"Retry-After": 0}, b""
            if "nowhere" in path:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            if "/acme/gated" in path:
                return 403, {"X-Error-Code": "GatedRepo"}, b""
            if "/acme/tiny" not in path:
                return 404, {"X-Error-Code": "RepoNotFound"}, b""
            if state.stale and OLD_COMMIT in path:
                return 404, {}, b""
            stale_record = state.stale and "/revision/" in path
            old = "/v1" in path or OLD_COMMIT in path or stale_record
            commit = OLD_COMMIT if old else COMMIT
            files = {file.name: file.read_bytes() for file in (old_folder if old else folder).iterdir()}
            hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if "/tree/" in path:
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": hashes[n]} for n in files]
                return 200, {}, json.dumps(tree).encode()
            if path.startswith("/api/"):
                info = {"id": "acme/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
                return 200, {}, json.dumps(info).encode()
            name = path.rsplit("/", 1)[1]
            if name not in files:
                return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
            return 200, {"X-Repo-Commit": commit, "ETag": hashes[name]}, files[name]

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
        state.server = server
        state.cached = tmp_path / "hf/hub/models--acme--tiny"
        yield state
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
    tiny.write_json(hub.folder / "config.json", tiny.CONFIG | {"hidden_act": "relu"})
    refused("export", "acme/tiny", saying="hidden_act")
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


@pytest.mark.slow
@pytest.mark.parametrize("listed", [True, False], ids=["with the list of files", "filled by another client"])
@pytest.mark.parametrize("lost", ["tokenizer_config.json", "model-00002-of-00002.safetensors"])
def test_a_partly_filled_cache_makes_no_bundle(hub, home, tmp_path, listed, lost):
    everlite("export", "acme/tiny", "-o", tmp_path / "whole")
    (hub.cached / "snapshots" / COMMIT / lost).unlink()
    if not listed:
        shutil.rmtree(hub.cached / "trees")
    hub.failure = 429
    refused("export", "acme/tiny", saying="the hub is busy")
    assert not list(home.glob("models/*"))
    hub.failure = None
    everlite("export", "acme/tiny")
    assert json.loads(everlite("show", "acme/tiny", "--json").stdout)["chat"]


@pytest.mark.slow
def test_a_mirror_whose_record_of_the_branch_is_stale(hub):
    hub.stale = True
    everlite("export", "acme/tiny")
    assert json.loads(everlite("show", "acme/tiny", "--json").stdout)["revision"] == COMMIT


@pytest.mark.slow
def test_a_whole_cache_needs_no_hub(hub):
    everlite("export", "acme/tiny")
    hub.failure = 503
    everlite("export", "acme/tiny", "--weights", "float32")
    refused("export", "acme/other", saying="the hub is busy")


@pytest.mark.slow
def test_a_revision_has_its_own_bundle(hub):
    def answer(*arguments):
        return everlite("run", *arguments, "hello", "-n", "8").stdout

    newest = answer("acme/tiny")
    for revision in ("v1", OLD_COMMIT):
        assert answer("acme/tiny", "--revision", revision) == answer(hub.old_folder) != newest
    assert answer("acme/tiny", "--revision", "main") == answer("acme/tiny") == newest
    hub.requests.clear()
    bundle = everlite("export", "acme/tiny", "--revision", "v1").stdout.strip()
    assert hub.requests == []
    assert json.loads(everlite("show", bundle, "--json").stdout)["revision"] == OLD_COMMIT
    refused("export", "acme/tiny", "--revision", "nowhere", saying="has no branch, tag or commit 'nowhere'")
    refused("export", hub.folder, "--revision", "v1", saying="only a hub id has revisions")

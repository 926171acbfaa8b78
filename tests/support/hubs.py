"""A stand-in for the hub on the loopback address."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

from support import tiny

COMMIT = "a" * 40
OLD_COMMIT = "b" * 40


@contextmanager
def serving_hub(tmp_path, monkeypatch):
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
            if path == "/api/models/acme/small-GGUF":
                info = {"id": "acme/small-GGUF", "siblings": [{"rfilename": "a.gguf"}]}
                return 200, {}, json.dumps(info | {"cardData": {"base_model": ["acme/tiny"]}}).encode()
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

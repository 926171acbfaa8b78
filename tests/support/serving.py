"""Starts the real server in a process of its own."""

import http.client
import json
import re
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import openai

from support.commands import COMMAND


class Server:
    def __init__(self, port, process, log=None):
        self.log = log
        self.process = process
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = self.client_with("none")

    def client_with(self, key, strict=True):
        options = {"max_retries": 0, "timeout": 60, "_strict_response_validation": strict}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, **options)

    def send(self, path, body=None, headers=(), method=None):
        """Returns the open connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)  # filling 128 MB takes a minute
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
        return connection

    def ask(self, *arguments, **options):
        response = self.send(*arguments, **options).getresponse()
        return response.status, response.read().decode(), response.headers

    def metric(self, name):
        """The sum over its labels."""
        samples = re.findall(rf"^everlite_{name}(?:{{.*}})? (\S+)$", self.ask("/metrics")[1], re.MULTILINE)
        assert samples, f"there is no metric {name}"
        return sum(map(float, samples))

    def until(self, name, value):
        for _ in range(3000):
            if self.metric(name) == value:
                return
            time.sleep(0.01)
        raise AssertionError(f"{name} never became {value}")

    def logged(self, pattern, after=0):
        """The first line past `after` characters of the log that matches. It may come a little after its reply."""
        for _ in range(3000):
            match = re.search(rf"^.*{pattern}.*(?=\n)", self.log.read_text()[after:], re.MULTILINE)
            if match:
                return match[0]
            time.sleep(0.01)
        raise AssertionError(f"no {pattern} in {self.log.read_text()[after:]}")


@contextmanager
def serving(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as errors:
        process = subprocess.Popen([*COMMAND, "serve", *map(str, arguments), "--port", "0"], stderr=errors, **options)
        try:
            while not (match := re.search(r"127\.0\.0\.1:(\d+)/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.02)
            yield Server(int(match[1]), process, log)
            process.send_signal(signal.SIGINT)
            process.wait(30)
            assert "Traceback" not in log.read_text(), log.read_text()
        finally:
            process.kill()
            process.wait()

"""Mixed requests to the real server, each checked against the Python API; and a long chat's turns. Linux only.

The model is the tests' tiny one in float32, so that every answer is exact and no graph hides the server's own cost.
"""

import http.client
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from absl import app, flags

import everlite
import everlite_export
from common import COMMAND, print_table, resident_megabytes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import dialects, tiny  # type: ignore[import-not-found]

REQUESTS = flags.DEFINE_integer("requests", 20_000, "Requests in all.")

CLIENTS = 16
PROMPTS = 40
CHAT = "/v1/chat/completions"
TOOL = dialects.tool("set", {"n": {"type": "integer", "minimum": 0, "maximum": 99}}, ["n"])
SCHEMA = {"type": "string", "maxLength": 6}

Json = dict[str, Any]


@dataclass(frozen=True)
class Case:
    path: str
    body: Json
    read: Callable[[str], str]  # the answer in a response's text
    expected: str


def streamed(text: str) -> str:
    events = [json.loads(line) for line in re.findall(r"^data: (\{.*)$", text, re.MULTILINE)]
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


def at(*path: str | int) -> Callable[[str], str]:
    def read(text: str) -> str:
        value = json.loads(text)
        for step in path:
            value = value[step]
        return str(value)

    return read


def cases(model: everlite.Model, number: int) -> list[Case]:
    words = f"Request {number}. " * (1 + number % 4)
    messages = tiny.user(words)
    options: Any = {"seed": number, "temperature": 1, "logit_bias": dict.fromkeys(range(97, 123), 30)}
    body = {"messages": messages, "max_tokens": 8, **options}
    text = model.generate(messages, 8, **options).text
    shaped = model.generate(messages, 8, json_schema=SCHEMA, **options).text
    calling: Any = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 80}
    (call,) = model.generate(messages, **calling, **options).tool_calls
    message = "choices", 0, "message"
    return [
        Case(CHAT, body, at(*message, "content"), text),
        Case(CHAT, body | {"stream": True}, streamed, text),
        Case(CHAT, body | {"json_schema": SCHEMA}, at(*message, "content"), shaped),
        Case(CHAT, body | calling, at(*message, "tool_calls", 0, "function", "arguments"), call.arguments),
        Case("/v1/messages", body, at("content", 0, "text"), text),
        Case("/v1/responses", body | {"input": words}, at("output", 0, "content", 0, "text"), text),
        Case(
            "/v1/completions",
            body | {"prompt": words},
            at("choices", 0, "text"),
            model.generate(words, 8, **options).text,
        ),
    ]


def post(port: int, path: str, body: Json, cancel: bool = False) -> str:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        assert response.status == 200, response.read()
        with response:
            return (response.readline() if cancel else response.read()).decode()


def soak(port: int, process: int, pool: list[Case]) -> list[str]:
    sizes = []

    def is_wrong(index: int) -> bool:
        case = pool[index * 11 % len(pool)]
        sizes.append(resident_megabytes(process))
        if index // len(pool) % 5 == index % 5:  # a fifth, and in time each case
            post(port, case.path, case.body | {"stream": True, "max_tokens": 5000}, cancel=True)
            return False
        return case.read(post(port, case.path, case.body)) != case.expected

    with ThreadPoolExecutor(CLIENTS) as threads:
        wrong = sum(threads.map(is_wrong, range(REQUESTS.value)))
    quarters = [statistics.median(sizes[len(sizes) * n // 4 : len(sizes) * (n + 1) // 4]) for n in range(4)]
    label = f"{REQUESTS.value:,} requests from {CLIENTS} clients, a fifth cancelled: wrong answers; MB in each quarter"
    return [label, f"{wrong}; {', '.join(f'{size:.0f}' for size in quarters)}"]


def long_chat(port: int) -> list[str]:
    messages = []
    seconds = []
    for turn in range(306):
        messages += tiny.user(f"This is question number {turn}, which is of an ordinary length.")
        start = time.perf_counter()
        body = {"messages": messages, "max_tokens": 8, "logit_bias": dict.fromkeys(range(97, 123), 30)}
        messages.append(json.loads(post(port, CHAT, body))["choices"][0]["message"])
        seconds.append(time.perf_counter() - start)
    early, late = (1e3 * statistics.median(seconds[turn - 5 : turn + 6]) for turn in (10, 300))
    return ["A chat's turn 10 and turn 300", f"{early:.1f} and {late:.1f} ms ({late / early:.1f}x)"]


def main(argv: list[str]) -> None:
    warnings.simplefilter("ignore", everlite.ContextWarning)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = tiny.write_checkpoint(Path(folder, "checkpoint"), template=dialects.TEMPLATES["tagged JSON"])
        bundle = everlite_export.export(checkpoint, Path(folder, "bundle"), "float32")
        with everlite.load(bundle, 512, threads=1) as model:
            pool = [case for number in range(PROMPTS) for case in cases(model, number)]
        command = [*COMMAND, "serve", str(bundle), "--port=0", "-t=1", "-c=512", "--memory=16"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr
                port = int(re.findall(r":(\d+)/v1", process.stderr.readline())[0])
                rows = [long_chat(port), soak(port, process.pid, pool)]
            finally:
                process.terminate()
    print_table(["", "Measured"], rows)


if __name__ == "__main__":
    app.run(main)

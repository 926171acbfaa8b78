"""The real server on loopback, with the `openai` client: its overhead and its worst gap."""

import itertools
import re
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import openai
from absl import app

import everlite
from common import (
    COMMAND,
    CONTEXT,
    DECODED,
    THREADS,
    exported,
    interleaved,
    measure,
    print_machine,
    print_table,
    prompt,
)


class Server:
    def __init__(self, process: subprocess.Popen[str], model: str) -> None:
        assert process.stderr
        match = re.search(r"(http://\S+)/v1", process.stderr.readline())
        assert match, "the server did not start"
        self.url = match[1]
        self.model = model
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.seeds = itertools.count()  # no two prompts share a prefix

    def arrivals(self, length: int, count: int) -> Iterator[float]:
        """When each token of a greedy answer reaches the client."""
        # With include_cache there is a chunk for every token.
        options = {"ignore_eos": True, "draft": "off", "stream_options": {"include_cache": True}}
        ids = prompt(length, next(self.seeds))
        with self.client.completions.create(
            model=self.model, prompt=ids, max_tokens=count, temperature=0, stream=True, extra_body=options
        ) as stream:
            for _ in stream:
                yield time.perf_counter()

    def rate(self) -> float:
        first, *_, last = self.arrivals(64, DECODED + 1)
        return DECODED / (last - first)


def overhead(server: Server, model: everlite.Model) -> str:
    http, direct = interleaved({"HTTP": server.rate, "Python": lambda: measure(model, 64).decode_rate}).values()
    return f"{http / direct:.2f}x"


def during_a_long_prompt(server: Server) -> list[list[str]]:
    arrivals = server.arrivals(64, 100_000)
    step = statistics.median(b - a for a, b in itertools.pairwise(itertools.islice(arrivals, 48)))
    times = [next(arrivals)]
    waits = []
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: list(server.arrivals(4000, 1)))
        while not reading.done():
            times.append(next(arrivals))
            with urllib.request.urlopen(f"{server.url}/health"):
                waits.append(time.perf_counter() - times[-1])
        reading.result()
    gap = max(b - a for a, b in itertools.pairwise(times))
    return [
        ["Longest gap in a stream while 4,000 tokens are read", f"{gap / step:.0f} decode steps ({gap * 1e3:.0f} ms)"],
        ["Slowest `/health` meanwhile", f"{max(waits) * 1e3:.0f} ms"],
    ]


def main(argv: list[str]) -> None:
    bundle = str(exported())
    rows = []
    command = [*COMMAND, "serve", bundle, "--port=0", f"-t={THREADS.value}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process, bundle)
            model = everlite.load(bundle, CONTEXT, threads=THREADS.value)
            rows.append(["One stream over HTTP, against the Python API", overhead(server, model)])
            for _ in range(7):  # their caches stay, for their prefixes
                list(server.arrivals(1500, 1))
            rows.append(["The same with seven idle conversations of 1,500 tokens", overhead(server, model)])
            rows += during_a_long_prompt(server)
        finally:
            process.terminate()
    print_table(["", "Measured"], rows)
    print_machine()


if __name__ == "__main__":
    app.run(main)

"""Counts for /metrics."""

from collections.abc import Collection, Mapping

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge

import everlite
from everlite_cli.server.replies import Usage

CONTENT_TYPE = "text/plain; version=0.0.4"
_REQUEST_COUNTERS = {
    "request_seconds": "Time that requests took.",
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Tokens in prompts that were not read again.",
    "completion_tokens": "Tokens written.",
}
_MODEL_COUNTERS = {"steps": "Passes through the weights.", "rows": "Tokens carried by those passes."}
_MODEL_GAUGES = {  # by the field of a status
    "running": ("requests_running", "Answers being written now."),
    "waiting": ("requests_waiting", "Answers waiting for a place."),
    "cache_bytes": ("cache_bytes", "Memory in caches."),
}


class Metrics:
    def __init__(self, models: Collection[str]) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        meaning = "Requests that reached a model, by status; 499 is a client that left."
        self._requests = Counter("requests", meaning, ["model", "status"], "everlite", registry=self._registry)
        self._totals = _counters(_REQUEST_COUNTERS, self._registry)
        for counter in self._totals.values():
            for model in models:
                counter.labels(model)

    def record(self, model: str, status: int, seconds: float, usage: Usage) -> None:
        self._requests.labels(model, status).inc()
        for counter, amount in zip(self._totals.values(), (seconds, *usage), strict=True):
            counter.labels(model).inc(amount)

    def text(self, statuses: Mapping[str, everlite.Status], stored_bytes: int, held_bytes: int) -> bytes:
        now = CollectorRegistry()
        for field, counter in _counters(_MODEL_COUNTERS, now).items():
            for model, status in statuses.items():
                counter.labels(model).inc(getattr(status, field))
        for field, (name, meaning) in _MODEL_GAUGES.items():
            gauge = Gauge(name, meaning, ["model"], "everlite", registry=now)
            for model, status in statuses.items():
                gauge.labels(model).set(getattr(status, field))
        Gauge("everlite_stored_bytes", "Memory in stored responses.", registry=now).set(stored_bytes)
        Gauge("everlite_held_bytes", "Memory in answers that are not whole yet.", registry=now).set(held_bytes)
        return prometheus_client.generate_latest(self._registry) + prometheus_client.generate_latest(now)


def _counters(meanings: Mapping[str, str], registry: CollectorRegistry) -> dict[str, Counter]:
    return {name: Counter(name, text, ["model"], "everlite", registry=registry) for name, text in meanings.items()}

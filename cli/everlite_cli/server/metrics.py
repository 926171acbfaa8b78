"""Counts for /metrics, in Prometheus's text format."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import everlite
from everlite_cli.server.bodies import Json

_METRICS = {
    "requests_total": "Requests that reached a model, by status; 499 is a client that left.",
    "request_seconds_total": "Time that those requests took.",
    "prompt_tokens_total": "Tokens in prompts.",
    "cached_tokens_total": "Tokens in prompts that were not read again.",
    "completion_tokens_total": "Tokens written.",
    "steps_total": "Passes through the weights.",
    "rows_total": "Tokens carried by those passes.",
    "requests_running": "Answers being written now.",
    "requests_waiting": "Answers waiting for a place.",
    "cache_bytes": "Memory in caches.",
}


def _label(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


class Metrics:
    def __init__(self) -> None:
        self._totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._statuses: Counter[tuple[str, int]] = Counter()

    def record(self, model: str, status: int, seconds: float, usage: Json) -> None:
        self._statuses[model, status] += 1
        counts = {"request_seconds": seconds, **usage, **usage["prompt_tokens_details"]}
        for name in ("request_seconds", "prompt_tokens", "cached_tokens", "completion_tokens"):
            self._totals[f"{name}_total", model] += counts[name]

    def text(self, models: Mapping[str, everlite.Status]) -> str:
        values = self._totals.copy()
        for model, status in models.items():
            values["requests_running", model] = status.running
            values["requests_waiting", model] = status.waiting
            values["cache_bytes", model] = status.cache_bytes
            values["steps_total", model] = status.steps
            values["rows_total", model] = status.rows
        lines = []
        for name, meaning in _METRICS.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            lines.append(f"# HELP everlite_{name} {meaning}")
            lines.append(f"# TYPE everlite_{name} {kind}")
            if name == "requests_total":
                for (model, code), count in self._statuses.items():
                    lines.append(f'everlite_{name}{{model="{_label(model)}",status="{code}"}} {count}')
            else:
                for model in models:
                    lines.append(f'everlite_{name}{{model="{_label(model)}"}} {values[name, model]:.15g}')
        return "\n".join(lines) + "\n"

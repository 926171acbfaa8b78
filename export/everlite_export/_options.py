"""The choices of an export."""

from dataclasses import dataclass
from typing import Any, Literal

from everlite import Error

WEIGHTS, CACHES = ("float32", "int8"), ("float32", "int8")


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> Any:
    if value not in choices:
        raise Error(f"{name} cannot be {value!r:.40}; supported: {', '.join(choices)}")
    return value


def _default_cache(weights: str) -> str:
    return "float32" if weights == "float32" else "int8"


@dataclass(frozen=True)
class Options:
    weights: Literal["float32", "int8"]
    cache: Literal["float32", "int8"]

    @classmethod
    def checked(cls, weights: str, cache: str | None) -> "Options":
        return cls(_one_of("weights", weights, WEIGHTS), _one_of("cache", cache or _default_cache(weights), CACHES))

    @property
    def variant(self) -> str:
        """Tells this export from the same checkpoint's others in EVERLITE_HOME."""
        return self.weights + ("" if self.cache == _default_cache(self.weights) else f"+{self.cache}-cache")

    def recorded(self) -> dict[str, str]:
        return {"weights": self.weights, "cache": self.cache}

"""Typed access to `config.json`. It notes what was read, so that no option is ignored in silence."""

import fnmatch
import json
import math
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from everlite import Error
from everlite._store.records import read_json
from everlite_export._checkpoint.source import Source

T = TypeVar("T")

# These do not change what a model computes when it generates.
_WITHOUT_EFFECT = [
    "_*", "*_version", "*_token_id", "*dropout*", "*_pdrop", "*dtype", "*.js_config", "unsloth*", "output_*",
    "architectures", "auto_map", "attn_implementation", "cache_implementation", "chunk_size_feed_forward",
    "finetuning_task", "gradient_checkpointing", "id2label", "initializer_range", "is_decoder", "is_llama_config",
    "label2id", "max_length", "max_sequence_length", "max_window_layers", "model_max_length", "model_name",
    "name_or_path", "pretraining_tp", "problem_type", "return_dict", "task_specific_params", "tokenizer_class",
    "use_cache", "use_flash_attention*", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty",
]  # fmt: skip
_LARGEST = 1 << 31


class Config:
    def __init__(self, values: dict[str, Any], where: str = "config.json") -> None:
        self.values, self.where = values, where
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def refuse(self, key: str, wanted: str) -> Error:
        if self.values.get(key) is None:
            return Error(f"{self.where} lacks {key}, which must be {wanted}")
        return Error(f"{self.where} has {key} = {json.dumps(self.values[key]):.60}; supported: {wanted}")

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int = _LARGEST) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            raise self.refuse(key, f"a whole number from {low} to {high}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30 or math.isnan(value):
            raise self.refuse(key, "a positive number")
        return float(value)

    def choice(self, key: str, choices: Collection[T], default: T | None = None) -> T:
        value = self.get(key, default)
        for choice in choices:
            if value == choice:
                return choice
        raise self.refuse(key, ", ".join(map(json.dumps, choices)))

    def flag(self, key: str, default: bool = False) -> bool:
        return self.choice(key, (False, True), default)

    def each(self, key: str, count: int, default: list[Any] | None = None, choices: Sequence[Any] = ()) -> list[Any]:
        value = self.get(key, default)
        if not isinstance(value, list) or len(value) != count or (choices and any(v not in choices for v in value)):
            raise self.refuse(key, f"a list of {count}" + (f" from {json.dumps(choices)}" if choices else ""))
        return value

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "an object")
        return Config(value, f"{key} in {self.where}")

    def require_all_read(self) -> None:
        """An option that is null, false or empty asks for nothing, and passes."""
        for key, value in self.values.items():
            known = key in self._read or any(fnmatch.fnmatchcase(key, pattern) for pattern in _WITHOUT_EFFECT)
            if not known and value is not False and value not in (None, {}, []):
                raise Error(
                    f"{self.where} has the unsupported option {key!r:.60} (remove it if it has no effect);"
                    f" supported: {', '.join(sorted(self._read))}"
                )


def read_config(source: Source, also_fetch: Sequence[str] = ()) -> Config:
    path = source.fetch(["config.json", *also_fetch]) / "config.json"
    if not path.is_file():
        raise Error(f"{source.name} has no config.json, so it is not a Hugging Face checkpoint")
    config = Config(read_json(path))
    if config.get("quantization_config") or config.get("quantization"):
        raise Error(f"{source.name} is already quantised (quantization_config); export the original weights")
    return config

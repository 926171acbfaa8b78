"""Typed access to `config.json`. It notes what was read, so that no option is ignored in silence."""

import fnmatch
import json
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

from everlite import Error
from everlite.common.records import read_json
from everlite_export._checkpoint.source import CONFIG, Source
from everlite_export._notices import warn

T = TypeVar("T")

# These do not change what a model computes when it generates.
_WITHOUT_EFFECT = [
    "_*", "*_version", "*_token_id", "*_token_index", "*dropout*", "*_pdrop", "*dtype", "*.js_config",
    "unsloth*", "output_*", "*suppress_tokens", "model_type",
    "architectures", "auto_map", "attn_implementation", "cache_implementation", "chunk_size_feed_forward",
    "finetuning_task", "gradient_checkpointing", "id2label", "initializer_range", "is_decoder", "is_llama_config",
    "label2id", "max_length", "max_sequence_length", "max_window_layers", "model_max_length", "model_name",
    "name_or_path", "pretraining_tp", "problem_type", "return_dict", "task_specific_params", "tokenizer_class",
    "router_aux_loss_coef", "logits_to_keep",
    "use_cache", "use_flash_attention*", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty",
    "attention_bias", "mlp_bias", "lm_head_bias",  # where a family has no such option, the tensors tell
]  # fmt: skip
# These change the computation in ways that no family implements. Each has the value that asks for nothing.
_UNIMPLEMENTED: dict[str, object] = {
    "add_cross_attention": False,
    "attn_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "per_layer_config": {},
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
_EMPTY: tuple[object, ...] = (None, {}, [])
_LARGEST = 1 << 31


class Config:
    def __init__(self, values: dict[str, Any], where: str = "config.json") -> None:
        self.values = values
        self.where = where
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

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

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.get(key) else None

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

    def indices(self, key: str, default: Iterable[int]) -> set[int]:
        value = self.get(key, list(default))
        if not isinstance(value, list) or any(type(index) is not int for index in value):
            raise self.refuse(key, "a list of whole numbers")
        return set(value)

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "an object")
        return Config(value, f"{key} in {self.where}")

    def _unread(self) -> list[str]:
        """The keys that have a value and might have an effect."""
        keys = [key for key, value in self.values.items() if key not in self._read and value not in _EMPTY]
        return [key for key in keys if not any(fnmatch.fnmatchcase(key, pattern) for pattern in _WITHOUT_EFFECT)]

    def warn_of_unread(self) -> None:
        """For a model's config, which often has keys that no code reads. Call it after reading every option."""
        for key in self._unread():
            if key in _UNIMPLEMENTED:
                self.choice(key, [_UNIMPLEMENTED[key]])
            else:
                warn(f"{self.where} has the unknown option {key!r:.60}, which is ignored")

    def require_all_read(self) -> None:
        """For a section in which nearly every key changes the result. One that is false asks for nothing."""
        for key in self._unread():
            if self.values[key] is not False:
                raise Error(
                    f"{self.where} has the unsupported option {key!r:.60} (remove it if it has no effect);"
                    f" supported: {', '.join(sorted(self._read))}"
                )


def read_config(source: Source, also_fetch: Sequence[str] = ()) -> Config:
    path = source.fetch([CONFIG, *also_fetch]) / CONFIG
    if not path.is_file():
        raise Error(f"{source.name} has no config.json, so it is not a Hugging Face checkpoint")
    config = Config(read_json(path))
    if config.get("quantization_config") or config.get("quantization"):
        raise Error(f"{source.name} is already quantised (quantization_config); export the original weights")
    return config

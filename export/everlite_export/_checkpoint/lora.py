"""A PEFT adapter, merged into the checkpoint's tensors as they are read."""

import math
import re
from collections.abc import Iterator

import numpy as np

from everlite import Error
from everlite._store.records import read_json
from everlite_export._checkpoint.config import Config
from everlite_export._checkpoint.source import Source
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._tflite.graph import Array

_CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# These chose what was trained, or how. The adapter's tensors show the outcome.
_TRAINING_OPTIONS = [
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "inference_mode", "layers_pattern", "layers_to_transform", "megatron_core", "modules_to_save", "qalora_group_size",
    "r", "rank_pattern", "revision", "target_modules", "task_type",
]  # fmt: skip


class MergedFiles(TensorFiles):
    """Reads as the merged model would."""

    def __init__(self, base: TensorFiles, source: Source) -> None:
        folder = source.fetch([_CONFIG, _WEIGHTS])
        if missing := [name for name in (_CONFIG, _WEIGHTS) if not (folder / name).is_file()]:
            raise Error(f"the adapter {source.name} has no {missing[0]}; give a PEFT adapter saved as safetensors")
        super().__init__(base.paths)
        self._adapter = TensorFiles([folder / _WEIGHTS])
        c = Config(read_json(folder / _CONFIG), _CONFIG)
        c.choice("peft_type", ["LORA"], "LORA")
        # Other starting points, such as PiSSA's, also change the base weights.
        c.choice("init_lora_weights", [True, False, "gaussian", "eva", "orthogonal"], True)
        self._alpha, self._alphas = c.number("lora_alpha", 8), c.section("alpha_pattern")
        self._stabilised, self._dora = c.flag("use_rslora"), c.flag("use_dora")
        for key in _TRAINING_OPTIONS:
            c.get(key)
        c.require_all_read()
        # Checkpoint's name -> the adapter's tensor that replaces it, or the two whose product is added to it.
        self._whole: dict[str, str] = {}
        self._factors: dict[str, tuple[str, str]] = {}
        for name in sorted(base.unclaimed):
            self._match(name)
        if not self._whole and not self._factors and not self._adapter.unclaimed:
            raise Error(f"the adapter {source.name} holds no tensors")
        if unused := sorted(self._adapter.unclaimed):
            raise Error(f"the adapter's tensor {unused[0]} has no place in this model; check that they belong together")

    def _match(self, name: str) -> None:
        adapter, shape = self._adapter, self.shape(name)
        module, _, kind = f"{_PREFIX}{name}".rpartition(".")
        for whole in (f"{module}.{kind}", f"{module}.base_layer.{kind}"):
            if whole in adapter:
                adapter.claim(whole, shape)
                self._whole[name] = whole
        for a, b, (outputs, inputs) in self._candidates(module, shape) if kind == "weight" and len(shape) == 2 else ():
            if a in adapter:
                rank = (adapter.shape(a) or (1,))[0]
                adapter.claim(a, (rank, inputs))
                adapter.claim(b, (outputs, rank))
                self._factors[name] = a, b
                if self._dora:
                    adapter.claim(f"{module}.lora_magnitude_vector", shape[:1])

    def _candidates(self, module: str, shape: tuple[int, ...]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        yield f"{module}.lora_A.weight", f"{module}.lora_B.weight", shape
        if not self._dora:
            yield f"{module}.lora_embedding_A", f"{module}.lora_embedding_B", shape[::-1]

    def _strength(self, module: str, rank: int) -> float:
        try:
            key = next((key for key in self._alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise Error(f"alpha_pattern in {_CONFIG} is malformed: {error}") from None
        return (self._alphas.number(key) if key else self._alpha) / (math.sqrt(rank) if self._stabilised else rank)

    def adapted(self, name: str) -> bool:
        return name in self._whole or name in self._factors

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        adapter, module = self._adapter, name.removesuffix(".weight")
        values = (
            adapter.read(self._whole[name], start, stop) if name in self._whole else super().read(name, start, stop)
        )
        if name in self._factors:
            a, b = map(adapter.read, self._factors[name])
            left, right = (a.T, b.T) if "lora_embedding" in self._factors[name][0] else (b, a)
            values += left[start:stop] @ right * self._strength(module, len(a))
            if self._dora:
                lengths = adapter.read(f"{_PREFIX}{module}.lora_magnitude_vector", start, stop)
                values *= (lengths / np.maximum(np.linalg.norm(values, axis=1), 1e-30))[:, None]
        return values

"""A PEFT adapter, merged into the checkpoint's tensors as they are read. The result is what PEFT computes unmerged."""

import functools
import math
import re
from dataclasses import dataclass

import numpy as np

from everlite import Error
from everlite.common.arrays import Array
from everlite.common.records import read_json
from everlite_export._checkpoint.config import Config
from everlite_export._checkpoint.names import text_name
from everlite_export._checkpoint.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from everlite_export._checkpoint.tensors import TensorFiles

_PREFIX = "base_model.model."
_BAND_ROWS = 1024
# These chose what was trained, or how. The adapter's tensors show the outcome.
_TRAINING_OPTIONS = [
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "inference_mode", "layers_pattern", "layers_to_transform", "lora_bias", "megatron_core", "qalora_group_size",
    "r", "rank_pattern", "revision", "target_modules", "task_type",
]  # fmt: skip
# Where PEFT saves a module's own tensor, inside each of its wrappers.
_WRAPPED = ("base_layer.", "token_adapter.base_layer.", "original_module.")


@dataclass
class _Change:
    """What an adapter does to one tensor, as the names of its own tensors."""

    base: str | None = None  # replaces the tensor, and any that is tied to it
    copy: str | None = None  # replaces this tensor alone
    factors: tuple[str, str] | None = None  # A and B
    transposed: bool = False  # the factors are an embedding's
    magnitudes: str | None = None  # DoRA's
    token_rows: str | None = None  # replace the rows at `token_ids`
    token_ids: Array | None = None


def _adapter_name(stored: str) -> str | None:
    return text_name(stored.removeprefix(_PREFIX))


class MergedFiles(TensorFiles):
    """Reads as the adapted model would."""

    def __init__(self, base: TensorFiles, source: Source) -> None:
        folder = source.fetch([ADAPTER_CONFIG, ADAPTER_WEIGHTS])
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            if not source.has(name):
                raise Error(f"the adapter {source.name} has no {name}; give a PEFT adapter saved as safetensors")
        super().__init__(base.paths, base.rename)
        self._adapter = TensorFiles([folder / ADAPTER_WEIGHTS], _adapter_name)
        if not self._adapter.unclaimed:
            raise Error(f"the adapter {source.name} holds no tensors for the text model")
        self._read_options(Config(read_json(folder / ADAPTER_CONFIG), ADAPTER_CONFIG))
        self._changes: dict[str, _Change] = {}
        self._ties: dict[str, str] = {}  # both ways
        self._column_norms = functools.cache(self._measure_columns)

    def _read_options(self, config: Config) -> None:
        config.choice("peft_type", ["LORA"], "LORA")
        # Other starting points, such as PiSSA's, also change the base weights.
        config.choice("init_lora_weights", [True, False, "gaussian", "eva", "orthogonal"], True)
        self._alpha = config.number("lora_alpha", 8)
        self._alpha_pattern = config.section("alpha_pattern")
        self._rank_stabilised = config.flag("use_rslora")
        self._dora = config.flag("use_dora")
        copied = config.get("modules_to_save", [])
        if not isinstance(copied, list) or not all(isinstance(module, str) for module in copied):
            raise config.refuse("modules_to_save", "a list of names")
        self._copied_modules = tuple(copied)
        self._token_indices = config.get("trainable_token_indices")
        config.ignore(*_TRAINING_OPTIONS)
        config.require_all_read()

    def rows(self, name: str, expected: int) -> int:
        """A table that was resized for added tokens is saved whole."""
        module, _, kind = name.rpartition(".")
        for wrapper in ("", *_WRAPPED):
            whole = f"{module}.{wrapper}{kind}"
            if whole in self._adapter and self._adapter.shape(whole):
                return self._adapter.shape(whole)[0]
        return expected

    def claim(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        change = self._match(name, shape)
        self._changes[name] = change
        replaced = self._replacement(name) is not None
        if replaced and len(shape) == 2 and self.shape(name):
            shape = self.shape(name)[0], shape[1]
        super().claim(name, shape, integers)

    def _match(self, name: str, shape: tuple[int, ...]) -> _Change:
        module, _, kind = name.rpartition(".")
        change = _Change()
        for wrapper in _WRAPPED:
            change.base = self._take(f"{module}.{wrapper}{kind}", shape) or change.base
        self._take(f"{module}.modules_to_save.{kind}", shape)  # the same as the next
        whole = self._take(name, shape)
        if whole and self._stored_module(whole).endswith(self._copied_modules):
            change.copy = whole
        elif whole:
            change.base = whole
        if kind == "weight" and len(shape) == 2:
            self._match_factors(change, module, shape)
            self._match_tokens(change, module, shape)
        return change

    def _take(self, name: str, shape: tuple[int, ...]) -> str | None:
        if name not in self._adapter:
            return None
        self._adapter.claim(name, shape)
        return name

    def _stored_module(self, tensor: str) -> str:
        """The module's name as PEFT knew it, which its patterns match."""
        stored = self._adapter.stored_name(tensor).removeprefix(_PREFIX)
        return re.sub(r"\.(lora_|token_adapter|weight$|bias$).*", "", stored)

    def _match_factors(self, change: _Change, module: str, shape: tuple[int, ...]) -> None:
        outputs, inputs = shape
        if f"{module}.lora_A.weight" in self._adapter:
            change.factors = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        elif f"{module}.lora_embedding_A" in self._adapter:
            change.factors = f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"
            change.transposed = True
            inputs, outputs = shape
        else:
            return
        a, b = change.factors
        rank = max(1, next(iter(self._adapter.shape(a)), 1))
        self._adapter.claim(a, (rank, inputs))
        self._adapter.claim(b, (outputs, rank))
        if self._dora:
            change.magnitudes = f"{module}.lora_magnitude_vector"
            self._adapter.claim(change.magnitudes, (outputs,))

    def _match_tokens(self, change: _Change, module: str, shape: tuple[int, ...]) -> None:
        rows = f"{module}.token_adapter.trainable_tokens_delta"
        if rows not in self._adapter:
            return
        indices = self._token_indices
        if isinstance(indices, dict):
            own = [ids for key, ids in indices.items() if self._stored_module(rows).endswith(key)]
            indices = next(iter(own or indices.values()), None)  # a tied head has the embedding's
        if not isinstance(indices, list) or not all(type(i) is int and 0 <= i < shape[0] for i in indices):
            raise Error(
                f"trainable_token_indices in {ADAPTER_CONFIG} must be ids below {shape[0]};"
                " if tokens were added, save the adapter with save_embedding_layers=True"
            )
        self._adapter.claim(rows, (len(indices), shape[1]))
        change.token_rows = rows
        change.token_ids = np.array(indices, np.int64)

    def tie(self, head: str, table: str) -> bool:
        if not super().tie(head, table):
            return False
        self._ties |= {head: table, table: head}
        shape = self.rows(table, self.shape(table)[0]), self.shape(table)[1]
        self.claim(head, shape)
        of_head = self._changes[head]
        of_table = self._changes[table]
        if not of_head.token_rows and not of_head.copy:
            of_head.token_rows = of_table.token_rows
            of_head.token_ids = of_table.token_ids
        return of_head == of_table or self.equal(head, table, shape[0])

    def bias(self, module: str, width: int, stored: bool) -> Array | None:
        """`lora_bias` gives one even to a layer that had none."""
        bias = super().bias(module, width, stored)
        added = self._take(f"{module}.lora_B.bias", (width,))
        if added is None:
            return bias
        a = f"{module}.lora_A.weight"
        rank = max(1, next(iter(self._adapter.shape(a)), 1))
        offsets = self._adapter.read(added) * self._strength(a, rank)
        return offsets if bias is None else bias + offsets

    def require_all_claimed(self) -> None:
        super().require_all_claimed()
        if self._adapter.unclaimed:
            unused = self._adapter.stored_name(min(self._adapter.unclaimed))
            raise Error(f"the adapter's tensor {unused} has no place in this model; check that they belong together")

    def _strength(self, tensor: str, rank: int) -> float:
        module = self._stored_module(tensor)
        try:
            keys = [key for key in self._alpha_pattern.values if re.fullmatch(rf"(.*\.)?({key})", module)]
        except re.error as error:
            raise Error(f"alpha_pattern in {ADAPTER_CONFIG} is malformed: {error}") from None
        alpha = self._alpha_pattern.number(keys[0]) if keys else self._alpha
        return alpha / math.sqrt(rank) if self._rank_stabilised else alpha / rank

    def _replacement(self, name: str) -> str | None:
        """The adapter's tensor that is read in place of the checkpoint's."""
        change = self._changes[name]
        tied = self._changes.get(self._ties.get(name, ""), change)
        return change.copy or change.base or tied.base

    def _with_factors(self, name: str, start: int, stop: int | None) -> Array:
        change = self._changes[name]
        replacement = self._replacement(name)
        values = self._adapter.read(replacement, start, stop) if replacement else super().read(name, start, stop)
        if change.factors:
            a, b = map(self._adapter.read, change.factors)
            product = a.T[start:stop] @ b.T if change.transposed else b[start:stop] @ a
            values += product * self._strength(change.factors[0], len(a))
        return values

    def _measure_columns(self, name: str) -> Array:
        rows = self.rows(name, self.shape(name)[0])
        squares = np.zeros(self.shape(name)[1])
        for start in range(0, rows, _BAND_ROWS):
            band = self._with_factors(name, start, min(start + _BAND_ROWS, rows))
            squares += np.square(band).sum(axis=0)
        return np.sqrt(squares)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        change = self._changes[name]
        values = self._with_factors(name, start, stop)
        if change.magnitudes and change.transposed:
            values *= self._adapter.read(change.magnitudes) / np.maximum(self._column_norms(name), 1e-30)
        elif change.magnitudes:
            norms = np.maximum(np.linalg.norm(values, axis=1), 1e-30)
            values *= (self._adapter.read(change.magnitudes, start, stop) / norms)[:, None]
        if change.token_rows and change.token_ids is not None:
            here = (change.token_ids >= start) & (change.token_ids < start + len(values))
            values[change.token_ids[here] - start] = self._adapter.read(change.token_rows)[here]
        return values

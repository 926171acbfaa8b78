"""The part of a manifest that describes another exporter's graph."""

import math
from dataclasses import dataclass
from typing import Any

from everlite.common.records import require
from everlite.format.layout import CacheLayout, Layer, Rotary

PORT_TYPES = {"float32": 4, "int32": 4, "float16": 2, "int16": 2, "int8": 1, "bool": 1}  # -> bytes


@dataclass(frozen=True)
class Port:
    """An input or an output of a static graph."""

    name: str
    shape: list[int]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_sane(self) -> bool:
        if not 0 < len(self.shape) < 8 or min(self.shape) < 1:
            return False
        return self.size < 1 << 32 and self.dtype in PORT_TYPES


@dataclass(frozen=True)
class StaticSignature:
    inputs: dict[str, Port]  # by role: tokens or embeddings, positions, and perhaps mask
    outputs: list[Port]  # other than the caches

    @property
    def rows(self) -> int:
        return self.inputs["positions"].size


@dataclass(frozen=True)
class StaticGraph:
    """A graph in LiteRT-LM's contract: it has a fixed number of slots, and writes its own cache."""

    signatures: dict[str, StaticSignature]
    keys: list[Port]  # by layer
    values: list[Port]
    key_axis: int  # of the tokens
    value_axis: int
    embedder: dict[str, list[Port]] | None  # its signature's name -> its input and its output
    rotary: list[Rotary | None] | None = None  # by layer, if known
    start_token: int | None = None
    stop_strings: list[str] | None = None

    def __post_init__(self) -> None:
        caches = self.keys + self.values
        ports = list(caches)
        for signature in self.signatures.values():
            ports += [*signature.inputs.values(), *signature.outputs]
        require(all(port.is_sane for port in ports), "a tensor is misshapen")
        require(all(len(port.shape) == 4 for port in caches), "a cache tensor is misshapen")
        require(bool(self.keys) and {self.key_axis, self.value_axis} <= {1, 2, 3}, "the cache has no layout")
        require("decode" in self.signatures, "there is no decode signature")
        for signature in self.signatures.values():
            self._check_signature(signature)
        require(any(port.name == "logits" for port in self.signatures["decode"].outputs), "there are no logits")

    def _check_signature(self, signature: StaticSignature) -> None:
        require("positions" in signature.inputs, "a signature is incomplete")
        mask = signature.inputs.get("mask")
        require(not mask or mask.shape == [1, 1, signature.rows, self.length], "a mask is misshapen")
        ids = signature.inputs.get("embeddings" if self.embedder else "tokens")
        require(bool(ids and ids.shape[:2] == [1, signature.rows]), "the tokens are misshapen")

    def format_1_fields(self) -> dict[str, Any]:
        """Every reader of format 1 demands these fields of a manifest, though they describe our own graphs.

        Only the counts of layers and heads, and the head size, are true of this one.
        """
        heads, head_size = (size for axis, size in enumerate(self.keys[0].shape) if axis not in (0, self.key_axis))
        layers = [Layer(rotary=None, window=None)] * len(self.keys)
        return {"width": 1, "signatures": {}, "cache": CacheLayout("float32", heads, head_size, layers, [])}

    @property
    def slot_bytes(self) -> int:
        """Of one token in all layers."""
        return self.nbytes // self.length

    @property
    def length(self) -> int:
        return self.keys[0].shape[self.key_axis]

    @property
    def nbytes(self) -> int:
        return sum(port.size * PORT_TYPES[port.dtype] for port in self.keys + self.values)

    @property
    def prefills(self) -> list[int]:
        return sorted(signature.rows for signature in self.signatures.values() if signature.rows > 1)

    @property
    def logits(self) -> Port:
        return next(port for port in self.signatures["decode"].outputs if port.name == "logits")

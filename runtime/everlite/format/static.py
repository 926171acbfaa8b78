"""The part of a manifest that describes another exporter's graph."""

import math
from dataclasses import dataclass

from everlite.common.records import require
from everlite.format.layout import Rotary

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
        ports = [
            *self.keys,
            *self.values,
            *(p for s in self.signatures.values() for p in (*s.inputs.values(), *s.outputs)),
        ]
        sane = (0 < len(p.shape) < 8 and min(p.shape) > 0 and p.size < 1 << 32 and p.dtype in PORT_TYPES for p in ports)
        require(all(sane) and all(len(port.shape) == 4 for port in self.keys + self.values), "a tensor is misshapen")
        require(bool(self.keys) and {self.key_axis, self.value_axis} <= {1, 2, 3}, "the cache has no layout")
        complete = all("positions" in signature.inputs for signature in self.signatures.values())
        require(complete and "decode" in self.signatures, "a signature is incomplete")
        for signature in self.signatures.values():
            mask, ids = signature.inputs.get("mask"), signature.inputs.get("embeddings" if self.embedder else "tokens")
            require(not mask or mask.shape == [1, 1, signature.rows, self.length], "a mask is misshapen")
            require(bool(ids and ids.shape[:2] == [1, signature.rows]), "the tokens are misshapen")
        require(any(port.name == "logits" for port in self.signatures["decode"].outputs), "there are no logits")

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

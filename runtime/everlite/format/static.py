"""The part of a manifest that describes another exporter's graph."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from everlite.common.records import require
from everlite.format.layout import CacheLayout, Layer, Rotary

PORT_TYPES = {"float32": 4, "int32": 4, "float16": 2, "int16": 2, "int8": 1, "bool": 1}  # -> bytes
PARAMETERS = 7  # numbers in a `param_tensor`
DELTA_UPDATE = "gated_delta_update"  # a custom operator of LiteRT-LM's, which our kernels have too
_FORMAT_2_ROLES = {"per_layer_embeddings", "local_mask", "parameters"}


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
    def nbytes(self) -> int:
        return self.size * PORT_TYPES[self.dtype]

    @property
    def is_sane(self) -> bool:
        if not 0 < len(self.shape) < 8 or min(self.shape) < 1:
            return False
        return self.size < 1 << 32 and self.dtype in PORT_TYPES


@dataclass(frozen=True)
class StaticSignature:
    inputs: dict[str, Port]  # by role: tokens or embeddings, positions, and perhaps mask and the roles of format 2
    outputs: list[Port]  # other than the caches

    @property
    def rows(self) -> int:
        return self.inputs["positions"].size


@dataclass(frozen=True)
class Rings:
    """Sliding layers whose caches are ring buffers: the token at position p is in slot p % size."""

    caches: list[str]  # their names
    size: int  # slots
    window: int  # tokens that a row sees, with itself


@dataclass(frozen=True)
class StaticGraph:
    """A graph in LiteRT-LM's contract: it has a fixed number of slots, and writes its own cache."""

    signatures: dict[str, StaticSignature]
    keys: list[Port]  # of each layer that has a cache of its own
    values: list[Port]
    key_axis: int  # of the tokens
    value_axis: int
    embedder: dict[str, list[Port]] | None  # its signature's name -> its input and its output
    rotary: list[Rotary | None] | None = None  # by layer, if known
    start_token: int | None = None
    stop_strings: list[str] | None = None
    # The rest need format 2.
    per_layer_embedder: dict[str, list[Port]] | None = None
    rings: Rings | None = None
    recurrent: list[Port] | None = None  # states that each step replaces whole
    pad_token: int | None = None  # by which a graph that takes tokens may tell the padding of a chunk
    operators: list[str] | None = None  # the custom ones

    def __post_init__(self) -> None:
        caches = self.keys + self.values
        ports = caches + (self.recurrent or [])
        for embedder in (self.embedder, self.per_layer_embedder):
            for pair in (embedder or {}).values():
                require(len(pair) == 2, "an embedder is incomplete")
                ports += pair
        for signature in self.signatures.values():
            ports += [*signature.inputs.values(), *signature.outputs]
        require(all(port.is_sane for port in ports), "a tensor is misshapen")
        require(all(len(port.shape) == 4 for port in caches), "a cache tensor is misshapen")
        require(bool(self.keys) and {self.key_axis, self.value_axis} <= {1, 2, 3}, "the cache has no layout")
        require("decode" in self.signatures, "there is no decode signature")
        for port in caches:
            slots = self.rings.size if self.rings and port.name in self.rings.caches else self.length
            require(port.shape[self.token_axis(port)] == slots, "a cache has the wrong length")
        if self.rings:
            require(0 < self.rings.window <= self.rings.size, "the window does not fit the ring buffers")
            require(set(self.rings.caches) <= {port.name for port in caches}, "a ring buffer is not a cache")
        for signature in self.signatures.values():
            self._check_signature(signature)
        require(any(port.name == "logits" for port in self.signatures["decode"].outputs), "there are no logits")
        require(0 <= (self.pad_token or 0) < self.logits.size, "the pad token is out of range")

    def _check_signature(self, signature: StaticSignature) -> None:
        require("positions" in signature.inputs, "a signature is incomplete")
        mask = signature.inputs.get("mask")
        require(not mask or mask.shape == [1, 1, signature.rows, self.length], "a mask is misshapen")
        ids = signature.inputs.get("embeddings" if self.embedder else "tokens")
        require(bool(ids and ids.shape[:2] == [1, signature.rows]), "the tokens are misshapen")
        for role, embedder in [("embeddings", self.embedder), ("per_layer_embeddings", self.per_layer_embedder)]:
            port = signature.inputs.get(role)
            sizes = [signature.rows * output.size for _, output in (embedder or {}).values()]
            require(sizes == ([port.size] if port else []), f"the {role} do not fit their embedder")
        parameters = signature.inputs.get("parameters")
        require(not parameters or parameters.size == PARAMETERS, "a param_tensor is misshapen")
        local_mask = signature.inputs.get("local_mask")
        require(bool(local_mask) == bool(self.rings), "ring buffers and local masks go together")
        if local_mask and self.rings:
            shapes = [[1, 1, signature.rows, self.rings.size + signature.rows], [1, 1, 1, self.rings.size]]
            fits = local_mask.shape in shapes and local_mask.shape[2] == signature.rows
            require(fits, "a local mask is misshapen")

    def token_axis(self, cache: Port) -> int:
        return self.key_axis if cache in self.keys else self.value_axis

    @property
    def needs_format_2(self) -> bool:
        roles = {role for signature in self.signatures.values() for role in signature.inputs}
        return bool(self.recurrent or roles & _FORMAT_2_ROLES)

    def format_1_fields(self) -> dict[str, Any]:
        """Every reader of format 1 demands these fields of a manifest, though they describe our own graphs.

        Only the counts of layers and heads, and the head size, are true of this one.
        """
        heads, head_size = (size for axis, size in enumerate(self.keys[0].shape) if axis not in (0, self.key_axis))
        layers = [Layer(rotary=None, window=None)] * len(self.keys)
        return {"width": 1, "signatures": {}, "cache": CacheLayout("float32", heads, head_size, layers, [])}

    @property
    def length(self) -> int:
        """Of a cache that is not a ring buffer."""
        mask = self.signatures["decode"].inputs.get("mask")
        if mask:
            return mask.shape[-1]
        return self.keys[0].shape[self.key_axis]

    @functools.cached_property
    def unrolled(self) -> list[Port]:
        """The keys and the values as a session stores them, with a slot for every token even in a ring buffer."""
        ports = []
        for port in self.keys + self.values:
            shape = list(port.shape)
            shape[self.token_axis(port)] = self.length
            ports.append(Port(port.name, shape, port.dtype))
        return ports

    @property
    def nbytes(self) -> int:
        """Of one session's keys and values."""
        return sum(port.nbytes for port in self.unrolled)

    @property
    def prefills(self) -> list[int]:
        """A chunk that is longer than the ring buffers would write some of their slots twice."""
        sizes = sorted(signature.rows for signature in self.signatures.values() if signature.rows > 1)
        return [rows for rows in sizes if not self.rings or rows <= self.rings.size]

    @property
    def logits(self) -> Port:
        return next(port for port in self.signatures["decode"].outputs if port.name == "logits")

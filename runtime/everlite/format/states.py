"""What a model carries from one step to the next. A manifest declares its states, and a backend stores them."""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from typing import Literal

from everlite.format.layout import CacheLayout, Rotary

REMEMBERED_EVICTIONS = 128


@dataclass(frozen=True)
class KVSpec:
    """The keys and values of layers that share a shape and a window. Eviction frees slots, and a rewind truncates."""

    prefix: str  # of its tensors' names
    index: int  # among the states with that prefix
    dtype: Literal["float32", "int8"]
    heads: int
    head_size: int
    window: int | None
    layers: list[int]  # that use it
    rotaries: list[Rotary | None]  # of each of those layers

    @property
    def name(self) -> str:
        return f"{self.prefix}kv_{self.index}"

    @property
    def slot_bytes(self) -> int:
        """Of one token in all its layers. An int8 row also has a float32 scale."""
        row = self.head_size + 4 if self.dtype == "int8" else 4 * self.head_size
        return 2 * len(self.layers) * self.heads * row


@dataclass(frozen=True)
class RecurrentSpec:
    """A float32 array that each step replaces, such as a convolution's last inputs. Eviction leaves it untouched."""

    name: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)


def kv_states(cache: CacheLayout, prefix: str) -> list[KVSpec]:
    """A manifest lists layers, and implies one state for each of their forms."""
    rotaries = cache.by_layer
    return [
        KVSpec(prefix, index, cache.dtype, heads, head_size, window, layers, [rotaries[i] for i in layers])
        for index, ((window, heads, head_size), layers) in enumerate(cache.layers_by_form.items())
    ]


def uncached_states(layout: CacheLayout) -> list[KVSpec]:
    """For an encoder's attention. Nothing outlives a layer, so all the layers of a form use the rows of one."""
    return [dataclasses.replace(spec, layers=[0], rotaries=[None]) for spec in kv_states(layout, "")]


@dataclass(frozen=True)
class Eviction:
    dropped: int  # tokens in all
    evicted_at: int


@dataclass(frozen=True)
class Progress:
    """How far a state has read. It is replaced whole, so an interrupt cannot leave half of it."""

    length: int = 0  # tokens read
    dropped: int = 0
    evictions: int = 0
    evicted_at: int = 0  # `length` at the last eviction
    written: int = 0  # the greatest `length` that the slots have seen
    restorable: int = 0  # of the tokens written, the last so many have the rows that they overwrote kept
    earlier: list[Eviction] = field(default_factory=list)  # how it stood before each of the latest evictions

    @property
    def held(self) -> int:
        return self.length - self.dropped

    @property
    def is_ordered(self) -> bool:
        """Whether a state could have reached it."""
        evictions = [*self.earlier, Eviction(self.dropped, self.evicted_at)]
        rising = all(a.dropped < b.dropped and a.evicted_at <= b.evicted_at for a, b in itertools.pairwise(evictions))
        in_range = all(0 <= eviction.dropped <= eviction.evicted_at <= self.length for eviction in evictions)
        counted = len(self.earlier) <= self.evictions and self.restorable >= 0
        return rising and in_range and counted and self.length <= self.written

    def advanced(self, length: int) -> "Progress":
        written = max(self.written, length)
        return Progress(length, self.dropped, self.evictions, self.evicted_at, written, self.restorable, self.earlier)

    def evicted(self, dropped: int) -> "Progress":
        if dropped == self.dropped:
            return self
        earlier = [*self.earlier[1 - REMEMBERED_EVICTIONS :], Eviction(self.dropped, self.evicted_at)]
        return Progress(self.length, dropped, self.evictions + 1, self.length, self.written, self.restorable, earlier)

    def rewound(self, length: int) -> "Progress | None":
        """As it was at that length, but for what the slots have seen since. None if that is no longer known."""
        then = Eviction(self.dropped, self.evicted_at)
        earlier = list(self.earlier)
        while length < then.evicted_at:
            if not earlier:
                return None
            then = earlier.pop()
        evictions = self.evictions - (len(self.earlier) - len(earlier))
        return dataclasses.replace(
            self, length=length, dropped=then.dropped, evictions=evictions, evicted_at=then.evicted_at, earlier=earlier
        )

"""The part of a manifest that describes recurrent layers: short convolutions, and scans that keep a matrix."""

from dataclasses import dataclass
from typing import NamedTuple

from everlite.common.records import require

MOST_PORTABLE_ROWS = 32  # of one session, in a step of built-in operators that has a scan


@dataclass(frozen=True)
class Convolutions:
    layers: int
    width: int
    taps: int

    def __post_init__(self) -> None:
        in_range = 0 < self.layers <= 1024 and 0 < self.width <= 1 << 17 and 1 < self.taps <= 64
        require(in_range, "the convolutions' shape is out of range")


@dataclass(frozen=True)
class Scans:
    """Each head keeps a matrix S [key_size, value_size]. A token makes it decay * S + key @ delta'."""

    layers: int
    heads: int
    key_heads: int  # consecutive heads share a key
    key_size: int
    value_size: int

    def __post_init__(self) -> None:
        sizes = self.layers, self.heads, self.key_heads, self.key_size, self.value_size
        require(all(0 < size <= 1024 for size in sizes), "the scans' shape is out of range")
        require(self.heads % self.key_heads == 0, "the scans' heads do not share their keys evenly")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of all the matrices."""
        return self.layers, self.heads, self.key_size, self.value_size


class LogSpec(NamedTuple):
    """One kind of row that a step returns for each token, as `new_{name}`: float32 [layers, heads, size]."""

    name: str
    layers: int
    heads: int
    size: int
    lead: int = 0  # rows before a token that it needs


@dataclass(frozen=True)
class Recurrence:
    convolutions: Convolutions | None
    scans: Scans | None

    def __post_init__(self) -> None:
        require(bool(self.convolutions or self.scans), "the recurrence has no layers")

    @property
    def logs(self) -> list[LogSpec]:
        logs = []
        convolutions = self.convolutions
        if convolutions:
            logs.append(LogSpec("inputs", convolutions.layers, 1, convolutions.width, convolutions.taps - 1))
        scans = self.scans
        if scans:
            logs.append(LogSpec("keys", scans.layers, scans.key_heads, scans.key_size))
            logs.append(LogSpec("deltas", scans.layers, scans.heads, scans.value_size))
            logs.append(LogSpec("decays", scans.layers, scans.heads, 1))
        return logs


def halvings(rows: int | None) -> int:
    """How often a step of that many rows, or of any number, can be halved. The graph takes a mask for each time."""
    return ((rows or MOST_PORTABLE_ROWS) - 1).bit_length()

"""The part of a manifest that describes the GPU's signatures. docs/gpu.md lists their tensors."""

from dataclasses import dataclass

from everlite.common.records import require

EMBED = "gpu_embed"  # runs on the CPU, so that no table goes to the GPU
HEAD = "gpu_head"
DRAFT = "gpu_draft"
RESIDENT = "resident_"  # begins the name of each tensor that stays on the GPU
LOGITS_ROWS = 8  # a step of up to so many rows gives their logits, and the head takes so many
TRANSFER_ROWS = 64  # that one call reads from a cache, or writes to it
MASK_VALUE = -30000.0  # float16 can hold it, with any score added


def step_name(rows: int) -> str:
    return f"gpu_step_{rows}"


def read_name(state: str) -> str:
    return f"gpu_read_{state}"


def write_name(state: str) -> str:
    return f"gpu_write_{state}"


def cache_name(prefix: str, kind: str, layer: int) -> str:
    """`kind` is k or v."""
    return f"{RESIDENT}{prefix}{kind}_{layer}"


def matrix_name(layer: int) -> str:
    return f"{RESIDENT}matrix_{layer}"


@dataclass(frozen=True)
class GpuGraphs:
    rows: list[int]  # of each step's signature, rising from 1
    slots: dict[str, int]  # by the name of a KV state: the prime that stands for its slots until it is compiled
    cpu_sha256: str  # of the graph that the same export has without these signatures

    def __post_init__(self) -> None:
        rising = self.rows == sorted(set(self.rows))
        require(rising and self.rows[:1] == [1] and self.rows[-1] <= 1024, "the GPU's rows are out of range")
        require(all(1 < prime < 1 << 20 for prime in self.slots.values()), "a placeholder is out of range")

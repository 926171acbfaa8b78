"""Refuses a model that this device has too little memory for."""

from everlite.common import machine
from everlite.common.errors import Error
from everlite.format.manifest import Contents

_OWN_BYTES = 100_000_000  # Python, LiteRT and the tokenizer


def require_memory(manifest: Contents, cache_bytes: int) -> None:
    """The weights are mapped and could be paged, but each step reads all of them."""
    weights = manifest.resident_bytes
    needed = weights + cache_bytes + _OWN_BYTES
    total = machine.total_memory()
    if total and needed > total:
        shorter = "a lower context, " * (weights + _OWN_BYTES < total)
        raise Error(
            f"{manifest.source} needs {needed / 1e6:,.0f} MB ({weights / 1e6:,.0f} for its weights and"
            f" {cache_bytes / 1e6:,.0f} for a full cache), and this device has {total / 1e6:,.0f} MB;"
            f" use {shorter}a smaller model, or int4 weights"
        )

"""Reads a checkpoint's safetensors files, a band of rows at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from everlite import Error
from everlite.common.arrays import Array
from everlite.common.errors import file_errors, first_line
from everlite_export._checkpoint.source import WEIGHT_INDEX, WEIGHTS, Source

_FLOATS = ("F32", "F16", "BF16")
_BAND_ROWS = 1024

Rename = Callable[[str], str | None]  # a stored name -> the name that it is read by, or None to skip it


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The library maps the file, so it is opened for each read: what was read then leaves memory."""
    try:
        with file_errors(f"read {path}"), safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise Error(f"{path} is damaged ({first_line(error)}); download it again") from None


@dataclass(frozen=True)
class _Entry:
    path: Path
    stored_name: str
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    def __init__(self, paths: list[Path], rename: Rename = str) -> None:
        self.paths = paths
        self.rename = rename
        self.skipped: list[str] = []
        self._entries: dict[str, _Entry] = {}
        for path in paths:
            with _opened(path) as file:
                for stored in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(stored)
                    self._add(_Entry(path, stored, tuple(view.get_shape()), view.get_dtype()))
        self.unclaimed = set(self._entries)

    def _add(self, entry: _Entry) -> None:
        name = self.rename(entry.stored_name)
        if name is None:
            self.skipped.append(entry.stored_name)
            return
        if name in self and self.stored_name(name) != entry.stored_name:
            raise Error(f"the checkpoint has one tensor twice, as {self.stored_name(name)} and {entry.stored_name}")
        self._entries[name] = entry

    @classmethod
    def of(cls, source: Source, rename: Rename = str) -> "TensorFiles":
        names = source.weight_files()
        if not names:
            raise Error(f"{source.name} has no {WEIGHTS}; pickled weights (.bin, .pt) are never read, so convert them")
        folder = source.fetch(names)
        return cls([folder / name for name in names if name != WEIGHT_INDEX], rename)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def stored_name(self, name: str) -> str:
        return self._entries[name].stored_name

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._entries:
            raise Error(
                f"the checkpoint lacks the tensor {name}; check that its weights and config.json belong together"
            )
        return self._entries[name].shape

    def rows(self, name: str, expected: int) -> int:
        """Of an embedding table. Only an adapter can change the number that config.json gives."""
        return expected

    def claim(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        """Checks a tensor against the model's description, without reading it."""
        found = self.shape(name)
        dtype = self._entries[name].dtype
        if dtype not in _FLOATS and not (integers and dtype in ("I32", "I64")):
            raise Error(f"{name} has type {dtype}; supported: float32, float16, bfloat16 (export an unquantised model)")
        if found != shape:
            raise Error(f"{name} has shape {list(found)}, and config.json implies {list(shape)}")
        self.unclaimed.discard(name)

    def tie(self, head: str, table: str) -> bool:
        """Whether the head reads as the table does. As in transformers, a stored head that differs from it wins."""
        if head in self:
            stored = TensorFiles(self.paths, self.rename)
            stored.claim(head, stored.shape(table))
            if not stored.equal(head, table, stored.shape(table)[0]):
                return False
        self._entries[head] = self._entries[table]
        self.unclaimed.discard(head)
        return True

    def equal(self, a: str, b: str, rows: int) -> bool:
        bands = [(start, min(start + _BAND_ROWS, rows)) for start in range(0, rows, _BAND_ROWS)]
        return all(np.array_equal(self.read(a, *band), self.read(b, *band)) for band in bands)

    def bias(self, module: str, width: int, stored: bool) -> Array | None:
        """Of a linear layer. `stored` says that the model's description gives it one."""
        if not stored:
            return None
        self.claim(f"{module}.bias", (width,))
        return self.read(f"{module}.bias")

    def require_all_claimed(self) -> None:
        unused = [self.stored_name(name) for name in self.unclaimed if not name.endswith(".inv_freq")]
        if unused:
            raise Error(f"the checkpoint has the tensor {min(unused)}, for which its config.json has no place")

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """Rows of a tensor, as a float32 array that the caller owns."""
        entry = self._entries[name]
        if entry.dtype == "BF16":
            import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16, and is slow to import)
        if stop is None:
            stop = entry.shape[0]
        with _opened(entry.path) as file:
            values = np.array(file.get_slice(entry.stored_name)[start:stop], np.float32)
        if not np.isfinite(values).all():
            raise Error(f"{name} holds NaN or infinite values; the checkpoint is broken")
        return values


class AnyTensors(TensorFiles):
    """Has whatever a family asks for, so that a network can be described from its config.json alone."""

    def __init__(self) -> None:
        super().__init__([])

    def claim(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        self._entries[name] = _Entry(Path(), name, shape, "F32")

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        return np.ones(self.shape(name), np.float32)[start:stop]

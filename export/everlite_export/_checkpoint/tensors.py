"""Reads a checkpoint's safetensors files, a band of rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from everlite import Error
from everlite._errors import file_errors, first_line
from everlite._store.records import read_json
from everlite_export._checkpoint.source import Source
from everlite_export._tflite.graph import Array

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F32", "F16", "BF16")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The library maps the file, so it is opened for each read: what was read then leaves memory."""
    try:
        with file_errors(f"read {path}"), safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise Error(f"{path} is damaged ({first_line(error)}); download it again") from None


class TensorFiles:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._entries: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(name)
                    self._entries[name] = path, tuple(view.get_shape()), view.get_dtype()
        self.unclaimed = set(self._entries)

    @classmethod
    def of(cls, source: Source) -> "TensorFiles":
        folder = source.fetch([_SINGLE, _INDEX])
        if (folder / _SINGLE).is_file():
            return cls([folder / _SINGLE])
        if not (folder / _INDEX).is_file():
            raise Error(f"{source.name} has no {_SINGLE}; pickled weights (.bin, .pt) are never read, so convert them")
        shards = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
            raise Error(f"{folder / _INDEX} must have a weight_map that names files in its own folder")
        names = sorted(set(shards.values()))
        folder = source.fetch(names)
        return cls([folder / name for name in names])

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def adapted(self, name: str) -> bool:
        """Whether `read` gives something other than what the files hold."""
        return False

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._entries:
            raise Error(
                f"the checkpoint lacks the tensor {name}; check that its weights and config.json belong together"
            )
        return self._entries[name][1]

    def claim(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        """Checks a tensor against the model's description, without reading it."""
        found, dtype = self.shape(name), self._entries[name][2]
        if dtype not in _FLOATS and not (integers and dtype in ("I32", "I64")):
            raise Error(f"{name} has type {dtype}; supported: float32, float16, bfloat16 (export an unquantised model)")
        if found != shape:
            raise Error(f"{name} has shape {list(found)}, and config.json implies {list(shape)}")
        self.unclaimed.discard(name)

    def require_all_claimed(self) -> None:
        if unused := sorted(name for name in self.unclaimed if not name.endswith(".inv_freq")):
            raise Error(f"the checkpoint has the tensor {unused[0]}, for which its config.json has no place")

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """Rows of a tensor, as a float32 array that the caller owns."""
        path, shape, _ = self._entries[name]
        with _opened(path) as file:
            values = np.array(file.get_slice(name)[start : shape[0] if stop is None else stop], np.float32)
        if not np.isfinite(values).all():
            raise Error(f"{name} holds NaN or infinite values; the checkpoint is broken")
        return values


class AnyTensors(TensorFiles):
    """Has whatever a family asks for, so that a network can be described from its config.json alone."""

    def __init__(self) -> None:
        super().__init__([])

    def claim(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        self._entries[name] = Path(), shape, "F32"

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        return np.ones(self.shape(name), np.float32)[start:stop]

"""LiteRT's C API through ctypes. No other module calls LiteRT.

The wheel's Python `CompiledModel` holds the GIL during a run, wraps only flat buffers without copying, and loads a
GPU library that crashes older Arm cores. The C library beside it does none of that.
"""

import ctypes
import functools
import importlib.util
import logging
import math
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from everlite.common import gate
from everlite.common.arrays import Array
from everlite.common.errors import Error, file_errors

log = logging.getLogger("everlite.litert")

_ALIGNMENT = 64  # LiteRT refuses host memory on any lesser boundary
_OVERREAD = 128  # XNNPACK's kernels may read this far past the end of a tensor
_MAPPED_FROM = 1 << 19
_ELEMENT_TYPES = {"float32": 1, "int32": 2, "bool": 6, "int16": 7, "int8": 9, "float16": 10}
_CPU = 1
_OPTION_ACCELERATORS, _OPTION_LOG_SEVERITY, _ANY_INT = 24, 25, 2
_OPTION_MAGIC_NUMBERS = 16
_ANY_POINTER = 9
_LOG_INFO, _LOG_SILENT = 1, 4
# LiteRT 2.3 looks for the CPU's settings under the first key and 2.4 under the second. Each ignores the other
# without a word, and then runs on one thread with no weight cache.
_SETTINGS_KEYS = (b"xnnpack", b"cpu_options")


class _TensorType(ctypes.Structure):
    _fields_ = (("element", c_int), ("rank", c_uint32), ("dimensions", c_int32 * 8), ("strides", c_uint32 * 8))


class _EnvironmentOption(ctypes.Structure):
    _fields_ = (("tag", c_int), ("_padding", c_int), ("type", c_int), ("value", c_int64))


class _MagicNumber(ctypes.Structure):
    _fields_ = (("placeholder", c_int64), ("size", c_int64), ("signature_prefix", c_char_p))


def _magic_numbers(sizes: Mapping[int, int]) -> ctypes.Structure:
    """LiteRtMagicNumberConfigs, for every signature."""

    class Configs(ctypes.Structure):
        _fields_ = (("count", c_int64), ("configs", _MagicNumber * len(sizes)))

    return Configs(len(sizes), tuple(_MagicNumber(*pair) for pair in sizes.items()))


_keep_payload = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: None)  # Python owns the options' text


def _allocate(size: int) -> Array:
    """Large buffers are mapped. A cache grows by replacement, and the heap would keep each old size."""
    if size < _MAPPED_FROM or sys.platform != "linux":
        return np.zeros(size, np.uint8)
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError from None
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def zeros(count: int, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Array:
    """[count, *shape], padded so that LiteRT can use each item in place while NumPy writes all of them at once."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    step = -(-size // _ALIGNMENT) * _ALIGNMENT
    memory = _allocate(count * step + _ALIGNMENT + _OVERREAD)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + count * step].reshape(count, step)[:, :size].view(dtype).reshape(count, *shape)


def library_path() -> Path:
    spec = importlib.util.find_spec("ai_edge_litert")  # found, not imported: importing it is slow
    name = {"darwin": "libLiteRt.dylib", "win32": "libLiteRt.dll"}.get(sys.platform, "libLiteRt.so")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, name)).exists():
            return path
    raise Error(f"LiteRT's {name} is not installed; run: pip install 'ai-edge-litert>=2.3,<2.5'")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path()))


def _call(function: str, *arguments: object) -> None:
    if status := gate.call(getattr(_library(), "LiteRt" + function), *arguments):
        raise Error(f"LiteRT failed in {function} with status {status}; --verbose shows its log")


def _create(function: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    _call(function, *arguments, byref(handle))
    return handle


def _destroy(handles: list[tuple[str, c_void_p]]) -> None:
    while handles:
        kind, handle = handles.pop()
        gate.call(getattr(_library(), "LiteRtDestroy" + kind), handle)


def _map_graph(path: Path, writable: bool) -> Array:
    """LiteRT is given memory, since on Windows it cannot open a path that has letters outside ASCII.

    The mapping lasts as long as the array. What is written to it stays in this process.
    """
    access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
    with file_errors(f"read {path}"), path.open("rb") as file:
        try:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.uint8)
        except ValueError:
            raise Error(f"{path} is empty; copy or export the model again") from None


def _close_model(handles: list[tuple[str, c_void_p]], mappings: list[Array]) -> None:
    _destroy(handles)
    mappings.clear()  # now, and not when the model is collected: Windows cannot move or delete a mapped file


_stderr_lock = threading.Lock()


@contextmanager
def stderr_to_log() -> Iterator[None]:
    """The interpreter inside LiteRT prints to descriptor 2 while it compiles, whatever the log level."""
    with _stderr_lock:
        try:
            sink, saved = tempfile.TemporaryFile(), os.dup(2)  # noqa: SIM115
        except OSError:  # nowhere to write, or no standard error to protect
            yield
            return
        with sink:
            os.dup2(sink.fileno(), 2)
            try:
                yield
            finally:
                os.dup2(saved, 2)
                os.close(saved)
                sink.seek(0)
                for line in sink.read().decode(errors="replace").splitlines():
                    log.debug("%s", line)


# A tensor's element type, and its sizes. Of a buffer, -1 is an axis that the graph lets vary.
_Form = tuple[int, tuple[int, ...]]


def _declared(side: str, signature: c_void_p) -> dict[str, _Form]:
    count, name, kind, forms = c_size_t(), c_char_p(), _TensorType(), {}
    _call(f"GetNumSignature{side}s", signature, byref(count))
    for index in map(c_size_t, range(count.value)):
        _call(f"GetSignature{side}Name", signature, index, byref(name))
        _call("GetRankedTensorType", _create(f"GetSignature{side}TensorByIndex", signature, index), byref(kind))
        forms[(name.value or b"").decode()] = kind.element, tuple(kind.dimensions[: kind.rank & 0x7F])
    return forms


@functools.lru_cache(64)
def _fits(given: _Form, declared: _Form) -> bool:
    alike = (given[0], len(given[1])) == (declared[0], len(declared[1]))
    return alike and all(size in (wanted, -1) for size, wanted in zip(given[1], declared[1], strict=True))


class Tensors:
    """LiteRT's views of the items of a stack from `zeros`. They share its memory, and keep it alive."""

    def __init__(self, names: Sequence[str], stack: Array, free: Sequence[int] = ()) -> None:
        """`free` are the axes of an item that may differ from the graph's."""
        assert len(names) == len(stack) and stack[0].flags.c_contiguous
        self.stack = stack
        shape = stack.shape[1:]
        self.form = _ELEMENT_TYPES[stack.dtype.name], tuple(-1 if a in free else n for a, n in enumerate(shape))
        kind = byref(_TensorType(self.form[0], len(shape), (c_int32 * 8)(*shape)))
        start, step, size = stack.ctypes.data, stack.strides[0], c_size_t(stack[0].nbytes)
        self.handles = {
            name: _create("CreateTensorBufferFromHostMemory", kind, c_void_p(start + index * step), size, None)
            for index, name in enumerate(names)
        }
        weakref.finalize(self, _destroy, [("TensorBuffer", h) for h in self.handles.values()]).atexit = False

    @classmethod
    def zeros(
        cls, names: Sequence[str], shape: Sequence[int], dtype: DTypeLike = np.float32, free: Sequence[int] = ()
    ) -> "Tensors":
        return cls(names, zeros(len(names), shape, dtype), free)


def _cpu_settings(threads: int, weight_cache: int | None) -> str:
    """TOML."""
    settings = f"num_threads = {threads}\n"
    if weight_cache is None:
        return settings + 'weight_cache_file_path = ":memory"\n'
    return settings + f"weight_cache_file_descriptor = {os.dup(weight_cache)}\n"  # XNNPACK closes its copy


class CompiledModel:
    """A `.tflite` file, compiled for the CPU. One thread may run it at a time."""

    def __init__(
        self, path: Path, threads: int, weight_cache: int | None = None, sizes: Mapping[int, int] | None = None
    ) -> None:
        """`weight_cache` is an open file: XNNPACK fills an empty one with packed weights, and maps a full one.

        With none, the packed weights stay in memory. Either way all signatures share one copy.
        `sizes` replaces placeholders in the graph's shapes, which LiteRT calls magic numbers.
        """
        self._handles: list[tuple[str, c_void_p]] = []
        mappings = [_map_graph(path, writable=bool(sizes))]
        graph = c_void_p(mappings[0].ctypes.data), c_size_t(mappings[0].nbytes)
        self.close = weakref.finalize(self, _close_model, self._handles, mappings)
        self.close.atexit = False  # another thread may still be inside a run
        severity = _LOG_INFO if log.isEnabledFor(logging.DEBUG) else _LOG_SILENT
        chosen = [
            _EnvironmentOption(_OPTION_ACCELERATORS, 0, _ANY_INT, _CPU),
            _EnvironmentOption(_OPTION_LOG_SEVERITY, 0, _ANY_INT, severity),
        ]
        if sizes:
            self._sizes = _magic_numbers(sizes)  # the environment keeps only its address
            chosen.append(_EnvironmentOption(_OPTION_MAGIC_NUMBERS, 0, _ANY_POINTER, ctypes.addressof(self._sizes)))
        choices = (_EnvironmentOption * len(chosen))(*chosen)
        with stderr_to_log():
            environment = self._own("Environment", "CreateEnvironment", len(choices), choices)
            model = self._own("Model", "CreateModelFromBuffer", environment, *graph)
            self._settings = ctypes.create_string_buffer(_cpu_settings(threads, weight_cache).encode())
            options = self._own("Options", "CreateOptions")
            _call("SetOptionsHardwareAccelerators", options, _CPU)
            for name in _SETTINGS_KEYS:
                _call("AddOpaqueOptions", options, _create("CreateOpaqueOptions", name, self._settings, _keep_payload))
            self._compiled = self._own("CompiledModel", "CreateCompiledModel", environment, model, options)

        # Signature name -> its index, and its inputs and its outputs in LiteRT's order.
        self.signatures: dict[str, tuple[int, dict[str, _Form], dict[str, _Form]]] = {}
        count, key = c_size_t(), c_char_p()
        _call("GetNumModelSignatures", model, byref(count))
        for index in range(count.value):
            signature = _create("GetModelSignature", model, c_size_t(index))
            _call("GetSignatureKey", signature, byref(key))
            self.signatures[(key.value or b"").decode()] = (
                index,
                _declared("Input", signature),
                _declared("Output", signature),
            )

    @property
    def closed(self) -> bool:
        return not self.close.alive

    def _own(self, kind: str, function: str, *arguments: object) -> c_void_p:
        self._handles.append((kind, _create(function, *arguments)))
        return self._handles[-1][1]

    def bind(self, signature: str, tensors: Sequence[Tensors]) -> "Call":
        """Prepares a run. Inputs take the shapes of their tensors; a change of shape costs the next run some time."""
        return Call(self, signature, tensors)


def _disagreement(name: str) -> Error:
    return Error(f"the graph and its manifest disagree about {name!r:.60}; export the model again")


class Call:
    """One signature with its buffers. Calling it runs the graph, with the GIL released."""

    def __init__(self, model: CompiledModel, signature: str, tensors: Sequence[Tensors]) -> None:
        self._model, self._tensors = model, tensors
        groups = {name: group for group in tensors for name in group.handles}
        if signature not in model.signatures:
            raise _disagreement(signature)
        index, *sides = model.signatures[signature]
        for name, form in (item for side in sides for item in side.items()):
            if name not in groups or not _fits(groups[name].form, form):  # LiteRT would read or write out of bounds
                raise _disagreement(name)
        inputs, outputs = ((c_void_p * len(side))(*(groups[name].handles[name] for name in side)) for side in sides)
        self._arguments = c_size_t(index), c_size_t(len(inputs)), inputs, c_size_t(len(outputs)), outputs

    def __call__(self) -> None:
        if self._model.closed:
            raise Error("the model is closed; load it again")
        _call("RunCompiledModel", self._model._compiled, *self._arguments)

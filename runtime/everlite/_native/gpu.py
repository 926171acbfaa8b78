"""Runs graphs on LiteRT's GPU accelerator, and moves arrays to and from its buffers."""

import ctypes
import json
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from everlite._native import chatter
from everlite._native.compiling import Compilation, Signatures
from everlite._native.selection import GpuOptions, Selection
from everlite._native.tensors import TensorType
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.common.pinned import PinnedFile

PRECISIONS = {"float16": 1, "float32": 2}  # LiteRT's codes
_TALKATIVE_RUNS = 8  # during one of them, or else as it closes, LiteRT logs that it is done with its cache of shaders
_LOCK_TO_READ = 0
_LOCK_TO_WRITE = 1


@dataclass(frozen=True)
class Buffer:
    handle: c_void_p
    type: TensorType


Buffers = Mapping[str, Buffer]


@dataclass(frozen=True)
class Settings:
    library: Path  # the build of LiteRT
    precision: str
    shares_weights: bool  # between signatures

    def options(self, resident: Sequence[str], programs: int) -> GpuOptions:
        """Tensors whose names hold one of `resident` are read where they lie. `programs` is an open file of shaders."""
        settings = {
            "precision": PRECISIONS[self.precision],
            "enable_constant_tensors_sharing": self.shares_weights,
            "madvise_original_shared_tensors": False,  # it could undo the replacement of placeholders in nearby pages
            "enable_infinite_float_capping": True,
            "external_tensor_patterns": list(resident),
            "program_cache_fd": os.dup(programs),  # LiteRT closes its copy
            "cache_only_compiled_programs": True,
        }
        return GpuOptions(self.library, "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))


class GpuModel:
    """Some signatures of a `.tflite` file. One thread may use it at a time, and any may close it at any time."""

    def __init__(self, file: PinnedFile, selection: Selection, sizes: Mapping[int, int]) -> None:
        """It fails unless the accelerator takes every operator."""

        def compile_file() -> tuple[Compilation, Signatures]:
            compilation = Compilation(np.frombuffer(file.map(writable=True), np.uint8), sizes, selection)
            with chatter.overheard() as log:
                try:
                    compilation.compile(threads=1, weight_cache=None)
                except Error:
                    raise Error(chatter.gpu_fault(log())) from None
            return compilation, compilation.signatures()

        compilation, self.signatures = file.unchanged(compile_file)
        self.selection = selection
        self._open = [compilation]  # closing only drops this reference, and a call holds one of its own
        self._runs = 0
        self._own: dict[tuple[str, bool, str], Buffer] = {}  # by signature, whether it is an output, and name

    def close(self) -> None:
        with chatter.overheard() if self._open and self._runs < _TALKATIVE_RUNS else nullcontext():
            self._open.clear()

    def allocate(self, signature: str, name: str, output: bool) -> Buffer:
        """It lasts as long as the model: the accelerator knows a buffer by its address, even after it is freed."""
        compilation = self._compilation()
        index, inputs, outputs = self.signatures[signature]
        side = outputs if output else inputs
        function = f"GetCompiledModel{'Output' if output else 'Input'}BufferRequirements"
        place = c_size_t(index), c_size_t(list(side).index(name))
        requirements = compilation.library.create(function, compilation.handle, *place)
        arguments = compilation.environment, side[name].ranked(), requirements
        try:
            handle = compilation.own("TensorBuffer", "CreateManagedTensorBufferFromRequirements", *arguments)
        except Error:
            raise Error(chatter.TOO_LITTLE_MEMORY) from None
        return Buffer(handle, side[name])

    def upload(self, buffer: Buffer, values: Array | float) -> None:
        self._locked(buffer, _LOCK_TO_WRITE, lambda memory: np.copyto(memory, values, "unsafe"))

    def download(self, buffer: Buffer) -> Array:
        """Waits for the runs so far."""
        result = np.empty(buffer.type.shape, buffer.type.dtype)
        self._locked(buffer, _LOCK_TO_READ, lambda memory: np.copyto(result, memory))
        return result

    def run(self, signature: str, values: Mapping[str, Array], sources: Buffers, targets: Buffers) -> None:
        """Inputs are `sources`, or else `values`. No buffer may be both a source and a target.

        It may return before the GPU has finished.
        """
        compilation = self._compilation()
        if signature not in self.signatures:
            raise _disagreement(signature)
        index, inputs, outputs = self.signatures[signature]
        for name, declared in inputs.items():
            if name not in sources:
                if name not in values or values[name].shape != declared.shape:
                    raise _disagreement(name)
                self.upload(self._own_buffer(signature, False, name), values[name])
        arguments: list[object] = [c_size_t(index)]
        for side, given in ((inputs, sources), (outputs, targets)):
            handles = []
            for name, declared in side.items():
                buffer = given.get(name) or self._own_buffer(signature, side is outputs, name)
                if buffer.type != declared:
                    raise _disagreement(name)
                handles.append(buffer.handle)
            arguments += [c_size_t(len(handles)), (c_void_p * len(handles))(*handles)]
        self._runs += 1
        with chatter.overheard() if self._runs <= _TALKATIVE_RUNS else nullcontext():
            compilation.library.call("RunCompiledModel", compilation.handle, *arguments)

    def result(self, signature: str, name: str) -> Array:
        """An output of its last run that had no target."""
        if name not in self.signatures[signature][2]:
            raise _disagreement(name)
        return self.download(self._own_buffer(signature, True, name))

    def _own_buffer(self, signature: str, output: bool, name: str) -> Buffer:
        key = signature, output, name
        if key not in self._own:
            self._own[key] = self.allocate(signature, name, output)
        return self._own[key]

    def _locked(self, buffer: Buffer, mode: int, use: Callable[[Array], None]) -> None:
        compilation = self._compilation()
        address = c_void_p()
        try:
            compilation.library.call("LockTensorBuffer", buffer.handle, byref(address), mode)
            memory = (ctypes.c_char * buffer.type.nbytes).from_address(address.value or 0)
            use(np.frombuffer(memoryview(memory), buffer.type.dtype).reshape(buffer.type.shape))
        finally:
            if address:
                compilation.library.call("UnlockTensorBuffer", buffer.handle)

    def _compilation(self) -> Compilation:
        try:
            compilation = self._open[0]
        except IndexError:
            raise Error("the model is closed; load it again") from None
        if compilation.process != os.getpid():
            raise Error("a model on the GPU cannot be used in a forked process; load it there")
        return compilation


def _disagreement(name: str) -> Error:
    return Error(f"the graph and its manifest disagree about {name!r:.60}; export the model again")


class Lease:
    """Buffers that go back to their pool with the last reference to this."""

    def __init__(self, buffers: Buffers, free: list[Buffers]) -> None:
        self.buffers = buffers
        weakref.finalize(self, free.append, buffers).atexit = False


class Pool:
    """Sets of buffers for some outputs of a signature, which are inputs too. A set holds what its last user left."""

    def __init__(self, model: GpuModel, signature: str, names: Iterable[str]) -> None:
        self._model = model
        self._signature = signature
        self._names = list(names)
        self._free: list[Buffers] = []
        if signature not in model.signatures or not model.signatures[signature][2].keys() >= set(self._names):
            raise _disagreement(signature)

    def take(self) -> Lease:
        return Lease(self._free.pop() if self._free else self._new_set(), self._free)

    def _new_set(self) -> Buffers:
        """WebGPU only logs a failure to allocate, and then ignores the buffer. So the last one must prove itself."""
        model = self._model
        buffers = {name: model.allocate(self._signature, name, output=True) for name in self._names}
        last = buffers[self._names[-1]]
        model.upload(last, 1)
        if not model.download(last).all():
            raise Error(chatter.TOO_LITTLE_MEMORY)
        for buffer in buffers.values():
            model.upload(buffer, 0)
        return buffers

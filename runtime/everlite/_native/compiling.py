"""Compiles a graph, and owns the handles that result."""

import ctypes
import functools
import json
import os
import weakref
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

from everlite._native import api, chatter, kernels
from everlite._native.selection import EVERYTHING, Selection
from everlite._native.tensors import TensorType, zeros
from everlite.common.arrays import Array

_CPU = 1
_GPU = 2
_OPTION_MAGIC_NUMBERS = 16
_OPTION_LIBRARY_FOLDER = 22
_OPTION_ACCELERATORS = 24
_OPTION_LOG_SEVERITY = 25
_ANY_INT = 2
_ANY_STRING = 8
_ANY_POINTER = 9
_LOG_INFO = 1
_LOG_SILENT = 4
# LiteRT 2.3 looks for the CPU's settings under the first key and 2.4 under the second. Each ignores the other
# without a word, and then runs on one thread with no weight cache.
_CPU_KEYS = (b"xnnpack", b"cpu_options")
_GPU_KEY = b"gpu_options"
_RUNTIME_KEY = b"runtime_options_string"
_ERRORS_TO_A_BUFFER = "error_reporter_mode = 2\n"
# A .tflite file with no operators: one scalar is its input and its output.
_EMPTY_GRAPH = bytes.fromhex(
    "1800000054464c3300000e00140010000c000800000004000e000000100000001800000060000000030000000100000004000000b8ffffff"
    "01000000100000000c00140010000c00080004000c0000001000000010000000140000001800000000000000010000000000000001000000"
    "000000000100000008000000040004000400000000000000"
)

Signatures = dict[str, tuple[int, dict[str, TensorType], dict[str, TensorType]]]  # index, inputs, outputs

_keep_payload = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: None)  # Python owns the options' text


class _EnvironmentOption(ctypes.Structure):
    _fields_ = (("tag", c_int), ("_padding", c_int), ("type", c_int), ("value", c_int64))


class _MagicNumber(ctypes.Structure):
    _fields_ = (("placeholder", c_int64), ("size", c_int64), ("signature_prefix", c_char_p))


def _magic_numbers(sizes: Mapping[int, int]) -> ctypes.Structure:
    """LiteRtMagicNumberConfigs, for every signature."""

    class Configs(ctypes.Structure):
        _fields_ = (("count", c_int64), ("configs", _MagicNumber * len(sizes)))

    return Configs(len(sizes), tuple(_MagicNumber(*pair) for pair in sizes.items()))


def _declared(library: api.Library, side: str, signature: c_void_p) -> dict[str, TensorType]:
    """In LiteRT's order."""
    count = c_size_t()
    library.call(f"GetNumSignature{side}s", signature, byref(count))
    types = {}
    for index in map(c_size_t, range(count.value)):
        name = c_char_p()
        library.call(f"GetSignature{side}Name", signature, index, byref(name))
        tensor = library.create(f"GetSignature{side}TensorByIndex", signature, index)
        types[(name.value or b"").decode()] = TensorType.of(library, tensor)
    return types


def _release(process: int, handles: api.Handles, borrowed: list[object]) -> None:
    if os.getpid() == process:  # a forked child would wait for ever for threads that it does not have
        api.destroy(handles)
    borrowed.clear()


class Compilation:
    """One graph in one process. It is freed with the last reference, so never under a thread that is running it."""

    def __init__(self, graph: Array, sizes: Mapping[int, int], selection: Selection = EVERYTHING) -> None:
        """LiteRT is given memory, since on Windows it cannot open a path that has letters outside ASCII."""
        self.process = os.getpid()
        self.handle = c_void_p()  # of the compiled model
        self.environment = c_void_p()
        self._model = c_void_p()
        self._owned: api.Handles = []
        self._borrowed: list[object] = [graph, selection]  # LiteRT keeps only their addresses
        self._graph = (c_void_p(graph.ctypes.data), c_size_t(graph.nbytes))
        self._sizes = sizes
        self._selection = selection
        self.library = api.library(selection.gpu.library) if selection.gpu else api.library()
        self.release = weakref.finalize(self, _release, self.process, self._owned, self._borrowed)
        self.release.atexit = False  # a later handler may still run it

    def compile(self, threads: int, weight_cache: int | None) -> None:
        if not chatter.is_wanted() and not self._selection.gpu:
            _draw_out_greeting()
        self.handle = self.own("CompiledModel", "CreateCompiledModel", *self.prepare(threads, weight_cache))

    def prepare(self, threads: int, weight_cache: int | None) -> tuple[c_void_p, c_void_p, c_void_p]:
        """The environment, the model and the options."""
        self.environment = self._environment()
        self._model = self.own("Model", "CreateModelFromBuffer", self.environment, *self._graph)
        return self.environment, self._model, self._options(threads, weight_cache)

    def signatures(self) -> Signatures:
        count = c_size_t()
        self.library.call("GetNumModelSignatures", self._model, byref(count))
        found = {}
        for index in range(count.value):
            signature = self.library.create("GetModelSignature", self._model, c_size_t(index))
            key = c_char_p()
            self.library.call("GetSignatureKey", signature, byref(key))
            inputs = _declared(self.library, "Input", signature)
            outputs = _declared(self.library, "Output", signature)
            found[(key.value or b"").decode()] = (index, inputs, outputs)
        return found

    def own(self, kind: str, function: str, *arguments: object) -> c_void_p:
        """Creates a handle that is freed before those that came earlier."""
        handle = self.library.create(function, *arguments)
        self._owned.append((self.library.destroyer(kind), handle))
        return handle

    def _environment(self) -> c_void_p:
        severity = _LOG_INFO if chatter.is_wanted() else _LOG_SILENT
        options = [
            _EnvironmentOption(_OPTION_ACCELERATORS, 0, _ANY_INT, _CPU | _GPU if self._selection.gpu else _CPU),
            _EnvironmentOption(_OPTION_LOG_SEVERITY, 0, _ANY_INT, severity),
        ]
        if self._selection.gpu:  # only then is its library loaded, which crashes older Arm cores
            folder = ctypes.create_string_buffer(os.fsencode(self.library.path.parent))
            self._borrowed.append(folder)
            options.append(_EnvironmentOption(_OPTION_LIBRARY_FOLDER, 0, _ANY_STRING, ctypes.addressof(folder)))
        if self._sizes:
            numbers = _magic_numbers(self._sizes)
            self._borrowed.append(numbers)
            options.append(_EnvironmentOption(_OPTION_MAGIC_NUMBERS, 0, _ANY_POINTER, ctypes.addressof(numbers)))
        array = (_EnvironmentOption * len(options))(*options)
        return self.own("Environment", "CreateEnvironment", len(array), array)

    def _options(self, threads: int, weight_cache: int | None) -> c_void_p:
        options = self.own("Options", "CreateOptions")
        self.library.call("SetOptionsHardwareAccelerators", options, _GPU if self._selection.gpu else _CPU)
        # Two pools of threads that spin would starve each other.
        cpu = f"num_threads = {1 if self._selection.direct else threads}\n"
        if weight_cache is None:
            cpu += 'weight_cache_file_path = ":memory"\n'
        else:
            cpu += f"weight_cache_file_descriptor = {os.dup(weight_cache)}\n"  # XNNPACK closes its copy
        for key in _CPU_KEYS:
            self._add_settings(options, key, cpu)
        if self._selection.gpu:
            self._add_settings(options, _GPU_KEY, self._selection.gpu.toml)
        runtime = "" if chatter.is_wanted() or self._selection.gpu else _ERRORS_TO_A_BUFFER
        if self._selection.signatures:
            runtime += f"selected_signature_keys = {json.dumps(list(self._selection.signatures))}\n"
        if runtime:
            self._add_settings(options, _RUNTIME_KEY, runtime)
        if self._selection.step_table:
            kernels.register(self._selection.step_table, threads, options, self._owned)
        return options

    def _add_settings(self, options: c_void_p, key: bytes, toml: str) -> None:
        payload = ctypes.create_string_buffer(toml.encode())
        self._borrowed.append(payload)
        settings = self.library.create("CreateOpaqueOptions", key, payload, _keep_payload)
        self.library.call("AddOpaqueOptions", options, settings)


def of_empty_graph(selection: Selection = EVERYTHING) -> Compilation:
    graph = zeros(1, [len(_EMPTY_GRAPH)], np.uint8)[0]
    graph[:] = np.frombuffer(_EMPTY_GRAPH, np.uint8)
    return Compilation(graph, {}, selection)


@functools.cache
def _draw_out_greeting() -> None:
    empty = of_empty_graph()
    arguments = empty.prepare(threads=1, weight_cache=None)
    holding_the_gil = ctypes.PyDLL(str(api.library_path())).LiteRtCreateCompiledModel
    handle = c_void_p()
    chatter.without_greeting(functools.partial(holding_the_gil, *arguments, byref(handle)))
    if handle:
        api.destroy([(empty.library.destroyer("CompiledModel"), handle)])

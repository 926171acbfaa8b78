"""Our own kernels, which runtime/kernels builds into a library beside this file. kernels.h has the structures."""

import ctypes
import dataclasses
import functools
import os
import struct
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np

from everlite._native import api
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.recurrence import Recurrence
from everlite.format.states import KVSpec

VARIABLE = "EVERLITE_KERNELS"
PLAIN = "plain"
_ABI = 1
_MOST_RUNS = 3
_STATE_FIELDS = 7
_SEQUENCE_FIELDS = 10 + 3 * _MOST_RUNS
_LOG_NAMES = ("inputs", "keys", "deltas", "decays")
_RECURRENCE_SIZES = 8
_LOG_PART_FIELDS = 10
_STORE = struct.Struct("=14q")
_OUT_OF_MEMORY = 2
_LITERT_FUNCTIONS = ("AddCustomOpKernelOption", "GetTensorBufferHostMemory", "GetTensorBufferTensorType")


def open_library(path: Path) -> ctypes.CDLL:
    found = ctypes.CDLL(str(path))
    if found.everlite_abi() != _ABI:
        raise OSError(f"{path} is from another version of everlite")
    found.everlite_instruction_set.restype = c_char_p
    found.everlite_store.restype = None
    found.everlite_fold.argtypes = [c_void_p, c_int, c_void_p, c_void_p]
    found.everlite_create.restype = c_void_p
    found.everlite_create.argtypes = [c_void_p, c_int, c_int]
    return found


@functools.cache
def library() -> ctypes.CDLL | None:
    """A checkout may hold builds for several processors."""
    suffix = ".dll" if sys.platform == "win32" else ".so"
    for path in sorted(Path(__file__).parent.glob(f"kernels-*{suffix}")):
        with suppress(OSError):
            return open_library(path)
    return None


def instruction_sets(found: ctypes.CDLL | None) -> list[str]:
    """Those that this processor has, the fastest first."""
    names: list[str] = []
    while found and found.everlite_instruction_set(len(names)):
        names.append(found.everlite_instruction_set(len(names)).decode())
    return names


def chosen() -> str | None:
    """The instruction set to use, or None for built-in operators. Those are faster than plain C."""
    names = instruction_sets(library())
    wanted = os.environ.get(VARIABLE) or "auto"
    if wanted == "auto":
        return next((name for name in names if name != PLAIN), None)
    if wanted == "off":
        return None
    if wanted not in names:
        raise Error(f"{VARIABLE} is {wanted!r:.40}; here it can be {', '.join(['auto', 'off', *names])}")
    return wanted


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"the kernels cannot take {what}")


def address_of(array: Array, dtype: type, shape: Sequence[int]) -> int:
    """The caller must keep the array for as long as the address is in use."""
    _require(array.dtype == dtype and array.shape == tuple(shape) and array.flags.c_contiguous, "this array")
    return int(array.ctypes.data)


class Cache:
    """One sequence's slots for one state."""

    def __init__(self, values: Array, scales: Array | None) -> None:
        """values: [2 * layers, heads, slots, head size]. scales: [2 * layers, heads, slots], for int8."""
        tensors, heads, slots, head_size = values.shape
        self.form = tensors // 2, heads, head_size, scales is not None
        self.slots = slots
        self.fields = [address_of(values[0], np.float32 if scales is None else np.int8, values.shape[1:])]
        self.fields += [values.strides[0], 0, 0, slots]
        if scales is not None:
            _require(len(scales) == tensors, "these scales")
            self.fields[2:4] = address_of(scales[0], np.float32, (heads, slots)), scales.strides[0]
        self._arrays = values, scales

    @classmethod
    def unused(cls, spec: KVSpec) -> "Cache":
        """For an encoder's attention, whose rows see only each other."""
        shape = 2 * len(spec.layers), spec.heads, 1
        scales = np.zeros(shape, np.float32) if spec.dtype == "int8" else None
        return cls(np.zeros((*shape, spec.head_size), spec.dtype), scales)

    def store(self, slot: int, rows: Array) -> None:
        """Rounds float32 [the first tensors, heads, rows, head size] into an int8 cache."""
        tensors, heads, count, head_size = rows.shape
        layers = self.form[0]
        *strides, item_stride = rows.strides
        _require(rows.dtype == np.float32 and (item_stride == 4 or head_size == 1), "rows of this type")
        _require(self.form == (layers, heads, head_size, True) and tensors <= 2 * layers, "rows of another shape")
        _require(0 <= slot <= self.slots - count, "slots outside the cache")
        found = library()
        assert found
        found.everlite_store(_STORE.pack(*self.fields, slot, rows.ctypes.data, *rows.shape, *strides))


class OwnRows:
    """How one sequence's rows of a step stand to each other."""

    def __init__(self, depths: Array, mask: Array | None) -> None:
        """depths: [rows], positions after the first's. mask: [rows, rows], added to the scores; None if all see all."""
        self.count = len(depths)
        self._depths = depths.astype(np.int64)
        self._mask = mask
        self.fields = [self._depths.ctypes.data, 0]
        if mask is not None:
            self.fields[1] = address_of(mask, np.float32, (self.count, self.count))


class Part(NamedTuple):
    """One sequence's part of a step, for one state."""

    cache: Cache
    first_row: int
    position: int  # of the first row
    own: OwnRows
    runs: list[tuple[int, int, int]]  # what the rows see of the cache, as (position, slot, count)


class Log:
    """One sequence's recurrent state."""

    def __init__(
        self, recurrence: Recurrence, capacity: int, matrices: Array | None, logs: Mapping[str, Array]
    ) -> None:
        self.recurrence = recurrence
        self.capacity = capacity
        addresses = dict.fromkeys(("matrices", *_LOG_NAMES), 0)
        if recurrence.scans and matrices is not None:
            addresses["matrices"] = address_of(matrices, np.float32, recurrence.scans.shape)
        _require(bool(recurrence.scans) == bool(addresses["matrices"]), "a scan with no matrices")
        for name, layers, heads, size, lead in recurrence.logs:
            addresses[name] = address_of(logs[name], np.float32, (layers, heads, lead + capacity, size))
        self.fields = [*addresses.values(), capacity]
        self._arrays = matrices, dict(logs)


class LogPart(NamedTuple):
    """One sequence's part of a step, for its recurrent layers."""

    log: Log
    logged: int  # rows of the log that count
    first_row: int
    parents: Array  # int64 [rows]; the kernels check the values


class StepTable:
    """Tells the kernels about the next run. It checks every shape and bound, and keeps alive all that it points to."""

    def __init__(self, specs: Sequence[KVSpec], instruction_set: str, recurrence: Recurrence | None = None) -> None:
        self.instruction_set = instruction_set
        self._specs = specs
        self._forms = [(len(spec.layers), spec.heads, spec.head_size, spec.dtype == "int8") for spec in specs]
        self._states = np.zeros((len(specs), _STATE_FIELDS), np.int64)
        for fields, form, spec in zip(self._states, self._forms, specs, strict=True):
            fields[:5] = *form, spec.window or 0
        self._recurrence = recurrence
        self._recurrent = np.zeros(_RECURRENCE_SIZES + len(_LOG_NAMES) + 1, np.int64)
        if recurrence and recurrence.convolutions:
            self._recurrent[:3] = dataclasses.astuple(recurrence.convolutions)
        if recurrence and recurrence.scans:
            self._recurrent[3:_RECURRENCE_SIZES] = dataclasses.astuple(recurrence.scans)
        self._log_parts = np.zeros((0, _LOG_PART_FIELDS), np.int64)
        self._step = np.array([0, 0, 0, len(specs), self._states.ctypes.data, self._recurrent.ctypes.data], np.int64)
        self.address = int(self._step.ctypes.data)
        self._shape: object = None
        self._rows = 0
        self._sequences = np.zeros((0, 0, _SEQUENCE_FIELDS), np.int64)
        self._new_rows: object = None

    def resize(
        self, rows: int, sequences: int, new_rows: Sequence[Array | None], log_rows: Mapping[str, Array] | None = None
    ) -> None:
        """new_rows: for each state that the signature reads, float32 [rows, 2 * layers, heads, head size].

        log_rows: likewise, [rows, layers, heads, size] for each log. They must come and go together with `new_rows`.
        """
        shape = rows, sequences, id(new_rows)
        if shape == self._shape:
            return
        self._shape = None
        self._step[1:3] = rows, sequences
        self._rows = rows
        self._new_rows = new_rows, log_rows
        self._sequences = np.zeros((len(self._specs), sequences, _SEQUENCE_FIELDS), np.int64)
        for index, (new, (layers, heads, head_size, _)) in enumerate(zip(new_rows, self._forms, strict=True)):
            address = 0 if new is None else address_of(new, np.float32, (rows, 2 * layers, heads, head_size))
            self._states[index, 5:] = address, self._sequences[index].ctypes.data
        addresses = dict.fromkeys(_LOG_NAMES, 0)
        if self._recurrence and log_rows:
            for name, layers, heads, size, _ in self._recurrence.logs:
                addresses[name] = address_of(log_rows[name], np.float32, (rows, layers, heads, size))
        self._log_parts = np.zeros((sequences, _LOG_PART_FIELDS), np.int64)
        self._recurrent[_RECURRENCE_SIZES:] = *addresses.values(), self._log_parts.ctypes.data
        self._shape = shape

    def describe(self, state: int, index: int, part: Part) -> None:
        """The caller must keep `part` until the run has ended."""
        cache, first_row, position, own, runs = part
        _require(cache.form == self._forms[state], "a cache of another shape")
        _require(0 <= first_row <= self._rows - own.count, "rows outside the step")
        fields = [*cache.fields, first_row, own.count, position, *own.fields]
        for first, slot, count in runs:
            _require(0 <= slot <= slot + count <= cache.slots, "slots outside the cache")
            fields += first, slot, count
        self._sequences[state, index] = fields + [0] * (_SEQUENCE_FIELDS - len(fields))

    def describe_log(self, index: int, part: LogPart) -> None:
        """The caller must keep `part` until the run has ended."""
        log, logged, first_row, parents = part
        self._require_log(log, logged)
        _require(0 <= first_row <= self._rows - len(parents), "rows outside the step")
        address = address_of(parents, np.int64, parents.shape[:1])
        self._log_parts[index] = *log.fields, logged, first_row, len(parents), address

    def _require_log(self, log: Log, rows: int) -> None:
        _require(log.recurrence == self._recurrence, "a log of another shape")
        _require(0 <= rows <= log.capacity, "rows outside the log")

    def fold(self, out: Array, log: Log, count: int, found: ctypes.CDLL | None = None) -> None:
        """Writes the matrices as they stand after the log's first `count` rows."""
        self._require_log(log, count)
        found = found or library()
        assert found and log.recurrence.scans
        address = address_of(out, np.float32, log.recurrence.scans.shape)
        fields = np.array([*log.fields, count], np.int64)
        index = instruction_sets(found).index(self.instruction_set)
        if found.everlite_fold(address, index, self._recurrent.ctypes.data, fields.ctypes.data):
            raise MemoryError

    def require_success(self) -> None:
        status = self._step[0]
        self._step[0] = 0
        if status == _OUT_OF_MEMORY:
            raise MemoryError
        if status:
            raise Error("the graph and its manifest disagree about a custom operator; export the model again")


def create_context(found: ctypes.CDLL, table: StepTable, threads: int) -> c_void_p:
    """Threads and scratch memory, for `everlite_destroy` to free."""
    context = found.everlite_create(table.address, instruction_sets(found).index(table.instruction_set), threads)
    if not context:
        raise MemoryError
    return c_void_p(context)


def register(table: StepTable, threads: int, options: c_void_p, owned: api.Handles) -> None:
    """Adds the operators to LiteRT's options. Their context joins `owned`."""
    found = library()
    assert found
    context = create_context(found, table, threads)
    owned.append((found.everlite_destroy, context))
    functions = [api.library().function(name) for name in _LITERT_FUNCTIONS]
    status = found.everlite_register(context, options, *functions)
    if status:
        raise api.failure(_LITERT_FUNCTIONS[0], status)

"""Moves idle states to disk, and brings them back when they are used."""

import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from everlite._state.eviction import Rule
from everlite._state.state import NewState, State
from everlite.common import files, home
from everlite.common.arrays import Array
from everlite.format.states import Progress


def _if_owner(process: int, remove: Callable[[], None]) -> None:
    if process == os.getpid():
        with suppress(OSError):  # on Windows a virus scanner may have a file open; it then goes with its folder
            remove()


class SwapFile:
    """Arrays in a file that lasts as long as this object. It belongs to the process that wrote it."""

    def __init__(self, path: Path, arrays: Mapping[str, Array]) -> None:
        self._path = path
        self._names = list(arrays)
        self._process = os.getpid()
        weakref.finalize(self, _if_owner, self._process, path.unlink)
        with path.open("wb") as file:
            for array in arrays.values():
                np.save(file, np.ascontiguousarray(array))

    def read(self) -> dict[str, Array]:
        if self._process != os.getpid():
            raise FileNotFoundError("the file is the parent process's")
        with self._path.open("rb") as file:
            return {name: np.load(file) for name in self._names}


class SwapFolder:
    """One model's swap files. A forked process makes a folder of its own."""

    def __init__(self) -> None:
        self._folders: dict[int, Path] = {}  # by process
        self._removals: list[Callable[[], object]] = []
        self._numbers = itertools.count()

    def write(self, arrays: Mapping[str, Array]) -> SwapFile:
        process = os.getpid()
        if process not in self._folders:
            self._folders[process] = self._make()
        return SwapFile(self._folders[process] / str(next(self._numbers)), arrays)

    def _make(self) -> Path:
        stack = ExitStack()
        self._removals.append(weakref.finalize(self, _if_owner, os.getpid(), stack.close))
        with suppress(OSError):  # the home is tried first, since a temporary folder may itself be memory
            return stack.enter_context(files.staging(home.home() / "sessions"))
        return stack.enter_context(files.staging(Path(tempfile.gettempdir())))

    def close(self) -> None:
        self._folders.clear()
        for remove in self._removals:
            remove()


class Swappable:
    """A state that may be on disk. If its file is lost it comes back empty, and its tokens are read again."""

    def __init__(self, state: State, new_state: NewState) -> None:
        self.rule: Rule = state.rule
        self._new_state = new_state
        self._state: State | tuple[Progress, SwapFile] = state

    @property
    def progress(self) -> Progress:
        state = self._state
        return state[0] if isinstance(state, tuple) else state.progress

    @property
    def resident(self) -> State | None:
        return None if isinstance(self._state, tuple) else self._state

    @property
    def nbytes(self) -> int:
        state = self.resident
        return state.nbytes if state else 0

    def swap_in(self) -> State:
        state = self._state
        if not isinstance(state, tuple):
            return state
        progress, file = state
        loaded = self._new_state(self.rule)
        try:
            loaded.load(progress, file.read())
        except (OSError, ValueError, EOFError):
            loaded = self._new_state(self.rule)
        self._state = loaded
        return loaded

    def swap_out(self, folder: SwapFolder) -> None:
        state = self.resident
        if not state or not state.nbytes:
            return
        try:
            self._state = state.progress, folder.write(state.export())
        except OSError:  # no disk to be had
            self._state = self._new_state(self.rule)

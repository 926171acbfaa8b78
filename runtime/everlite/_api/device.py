"""Chooses the device of a text model. The GPU is used only once the model has passed a trial on that adapter."""

import hashlib
import logging
import tempfile
from contextlib import suppress
from pathlib import Path

from everlite._api import gpu_trial
from everlite._backends import gpu_opening
from everlite._backends.backend import Backend
from everlite._backends.gpu_opening import Setup
from everlite._backends.opening import open_backend
from everlite._native.adapter import Adapter, find_adapter
from everlite._native.gpu import Settings
from everlite._state.eviction import Rule
from everlite.common import files
from everlite.common.errors import Error, file_errors
from everlite.format.bundle import Bundle
from everlite.format.manifest import Manifest

log = logging.getLogger("everlite")

DEVICES = ("cpu", "gpu", "auto")


def checked_device(device: object) -> str:
    if not isinstance(device, str) or device not in DEVICES:
        raise Error(f'device must be "cpu", "gpu" or "auto", not {device!r:.40}')
    return device


def find_gpu() -> str | None:
    """The name of the GPU that `device="auto"` would try, or None. A software adapter does not count."""
    with suppress(Error):
        adapter = find_adapter()
        if not adapter.is_software:
            return adapter.name
    return None


def open_on(device: str, bundle: Bundle[Manifest], rule: Rule, threads: int) -> Backend:
    if device == "cpu":
        return open_backend(bundle, rule, threads)
    try:
        gpu_opening.require_gpu_graphs(bundle.manifest)
        adapter = find_adapter()
        if device == "auto" and adapter.is_software:
            raise Error(f"{adapter.name} is a software adapter")
        return _open_tried(bundle, rule, threads, adapter)
    except Error as error:
        if device == "gpu":
            raise
        log.info("using the CPU: %s", error)
    return open_backend(bundle, rule, threads)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


class _Attempt:
    """One way to run a graph on an adapter. A passed trial leaves its compiled shaders, named by their hash."""

    def __init__(self, bundle: Bundle[Manifest], rule: Rule, adapter: Adapter, settings: Settings) -> None:
        self.settings = settings
        library = adapter.library.stat()
        name = _digest(adapter.name, library.st_size, library.st_mtime_ns, settings.precision, settings.shares_weights)
        self._folder = bundle.packed_folder
        self._overflow_note = self._folder / f"{name}.overflowed"
        self._stem = f"{name}-{_digest(gpu_opening.sizes_for(bundle.manifest, rule))}"

    @property
    def overflowed(self) -> bool:
        return self._overflow_note.exists()

    def note_overflow(self) -> None:
        with suppress(OSError):
            self._overflow_note.touch()

    def _path(self, programs: bytes) -> Path:
        return self._folder / f"{self._stem}-{hashlib.sha256(programs).hexdigest()[:16]}.programs"

    def kept_programs(self) -> bytes | None:
        for path in self._folder.glob(f"{self._stem}-*.programs"):
            with suppress(OSError):
                programs = path.read_bytes()
                if path == self._path(programs):
                    return programs
                path.unlink()
        return None

    def keep(self, programs: bytes) -> None:
        with suppress(OSError), files.replacing(self._path(programs)) as new:  # with no disk, each load has a trial
            new.write_bytes(programs)


def _attempts(bundle: Bundle[Manifest], rule: Rule, adapter: Adapter) -> list[_Attempt]:
    attempts = [_Attempt(bundle, rule, adapter, each) for each in gpu_opening.settings_to_try(bundle.manifest, adapter)]
    return [attempt for attempt in attempts if not attempt.overflowed] or attempts


def _passed(bundle: Bundle[Manifest], rule: Rule, threads: int, adapter: Adapter) -> tuple[_Attempt, bytes]:
    """An attempt that has passed its trial, now or before, and its programs."""
    attempts = _attempts(bundle, rule, adapter)
    for attempt in attempts:
        programs = attempt.kept_programs()
        if programs is not None:
            return attempt, programs
    fault = None
    for attempt in attempts:
        try:
            programs = gpu_trial.try_in_child(bundle, rule, threads, attempt.settings)
        except Error as error:
            log.info("the GPU's trial in %s failed: %s", attempt.settings.precision, error)
            fault = error
        else:
            attempt.keep(programs)
            return attempt, programs
    raise Error(f"{bundle.manifest.source} cannot run on {adapter.name}: {fault}; use the CPU")


def _open_tried(bundle: Bundle[Manifest], rule: Rule, threads: int, adapter: Adapter) -> Backend:
    bundle.check()
    with file_errors("keep the GPU's compiled programs"), tempfile.TemporaryFile() as copy:
        attempt, programs = _passed(bundle, rule, threads, adapter)
        copy.write(programs)  # LiteRT writes its file again in place, so it is never given the one that is kept
        copy.flush()
        backend = gpu_opening.open_gpu(bundle, rule, threads, Setup(attempt.settings, copy, attempt.note_overflow))
    backend.adapter = f"{adapter.name}, {attempt.settings.precision}"
    return backend

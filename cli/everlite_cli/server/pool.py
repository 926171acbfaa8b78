"""Loads installed models on demand, and unloads those that nobody is using."""

import asyncio
import gc
import math
import time
from collections.abc import AsyncIterator, Callable
from concurrent import futures
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import everlite
from everlite.common import machine
from everlite.common.errors import first_line
from everlite_cli.server.errors import ApiError
from everlite_cli.server.visits import log

SWEEP_SECONDS = 1

AnyModel = everlite.Model | everlite.SpeechModel | everlite.EmbeddingModel


def stamp_of(folder: Path) -> tuple[int, int] | None:
    """Changes when the bundle is replaced. None once it is gone."""
    with suppress(OSError):
        stat = (folder / "manifest.json").stat()
        return stat.st_ino, stat.st_mtime_ns
    return None


@dataclass(frozen=True)
class Installed:
    name: str
    folder: Path
    stamp: tuple[int, int] | None
    kind: str
    size: int  # bytes


@dataclass(frozen=True)
class Limits:
    idle_seconds: float
    total_bytes: int  # for all the models that are loaded
    cache_bytes: int  # that each text model may come to hold, besides its weights


def failure(name: str, cause: str) -> ApiError:
    return ApiError(500, f"{name} cannot be loaded: {cause}", "model", "model_load_failed")


def available_memory() -> float:
    """It includes the mapped weights, which the system may drop."""
    with suppress(OSError):  # a sandbox may hide /proc
        return psutil.virtual_memory().available
    return math.inf


class _Slot:
    loading: "asyncio.Task[None]"

    def __init__(self) -> None:
        self.model: AnyModel | None = None
        self.error = ""
        self.users = 0
        self.last_used = time.monotonic()

    @property
    def is_idle(self) -> bool:
        return not self.users and self.loading.done()

    def close(self) -> None:
        """Blocks."""
        if self.model:
            self.model.close()
        self.model = None
        gc.collect()  # a model's parts refer to each other
        machine.trim_heap()


class Pool:
    """Only the event loop changes it. Loading and closing have their own threads, which no other request needs."""

    def __init__(
        self, load: Callable[[Path], AnyModel], limits: Limits, available: Callable[[], float] = available_memory
    ) -> None:
        self._load = load
        self._limits = limits
        self._available = available
        self._slots: dict[Installed, _Slot] = {}
        self._threads = futures.ThreadPoolExecutor(thread_name_prefix="everlite-load")
        self._sweeping: asyncio.Task[None] | None = None

    @property
    def loaded(self) -> dict[str, AnyModel]:
        return {entry.name: slot.model for entry, slot in self._slots.items() if slot.model}

    @asynccontextmanager
    async def using(self, entry: Installed) -> AsyncIterator[AnyModel]:
        """Callers share one load, which goes on even if they all give up."""
        slot = self._slots.get(entry) or self._admit(entry)
        slot.users += 1
        try:
            await asyncio.shield(slot.loading)
            if not slot.model:
                raise failure(entry.name, slot.error)
            yield slot.model
        finally:
            slot.users -= 1
            slot.last_used = time.monotonic()

    def sweep(self) -> None:
        for entry in self._idle():
            if stamp_of(entry.folder) != entry.stamp:
                self._unload(entry, "it was removed or replaced")
            elif time.monotonic() - self._slots[entry].last_used >= self._limits.idle_seconds:
                self._unload(entry, "it was idle")
        self._shed(math.inf)  # so a model that is over the budget by itself can stay

    def close(self) -> None:
        """Once the event loop has ended."""
        self._threads.shutdown()
        for slot in self._slots.values():
            slot.close()

    def _idle(self) -> list[Installed]:
        """The one used longest ago comes first."""
        idle = [entry for entry, slot in self._slots.items() if slot.is_idle]
        return sorted(idle, key=lambda entry: self._slots[entry].last_used)

    def _most_bytes(self, entries: list[Installed]) -> int:
        texts = sum(entry.kind == "text" for entry in entries)
        return sum(entry.size for entry in entries) + texts * self._limits.cache_bytes

    def _shed(self, budget: float, *coming: Installed) -> list[futures.Future[None]]:
        """Unloads idle models until the rest are within the budget, and the machine has room for their weights."""
        closing = []
        for entry in self._idle():
            staying = [*self._slots, *coming]
            weights = sum(each.size for each in staying)
            if self._most_bytes(staying) <= budget and weights <= self._available():
                break
            closing.append(self._unload(entry, "memory was short"))
        return closing

    def _unload(self, entry: Installed, reason: str) -> futures.Future[None]:
        log(f"Unloaded {entry.name}: {reason}")
        return self._threads.submit(self._slots.pop(entry).close)

    def _admit(self, entry: Installed) -> _Slot:
        budget = self._limits.total_bytes
        busy = [other for other, slot in self._slots.items() if not slot.is_idle]
        if busy and self._most_bytes([*busy, entry]) > budget:
            names = ", ".join(other.name for other in busy)
            message = f"{entry.name} does not fit beside what is in use, {names}; try again, or raise --total-memory"
            raise ApiError(429, message, "model", "queue_full")
        closing = self._shed(budget, entry)
        slot = _Slot()
        slot.loading = asyncio.create_task(self._fill(entry, slot, closing))
        self._slots[entry] = slot
        if not self._sweeping or self._sweeping.done():
            self._sweeping = asyncio.create_task(self._keep_sweeping())
        return slot

    async def _fill(self, entry: Installed, slot: _Slot, closing: list[futures.Future[None]]) -> None:
        def load() -> AnyModel:
            futures.wait(closing)
            slot.model = self._load(entry.folder)  # here, so that `close` finds it if the loop ends first
            return slot.model

        start = time.monotonic()
        try:
            model = await asyncio.get_running_loop().run_in_executor(self._threads, load)
        except Exception as error:  # whatever is wrong with one model, the others go on
            del self._slots[entry]  # the next request tries again
            slot.error = str(error) if isinstance(error, everlite.Error) else first_line(error)
            log(str(failure(entry.name, slot.error)))
            return
        slot.last_used = time.monotonic()
        context = f", with a context of {model.context} tokens" if isinstance(model, everlite.Model) else ""
        log(f"Loaded {entry.name} in {slot.last_used - start:.2f} s{context}")

    async def _keep_sweeping(self) -> None:
        while self._slots:
            await asyncio.sleep(SWEEP_SECONDS)
            self.sweep()

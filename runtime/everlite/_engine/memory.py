"""Keeps the caches within a budget, and keeps finished requests' caches for the prefixes that they hold."""

import itertools
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from everlite._engine.cache import Cache
from everlite._engine.eviction import Rule
from everlite._engine.jobs import AnyJob
from everlite.common import files, home
from everlite.common.arrays import common_prefix

_MOST_SPARES = 8


class Memory:
    """Only the holder of the scheduler's turn may use it."""

    def __init__(self, budget: int) -> None:
        self.budget = budget  # bytes
        self.spares: list[Cache] = []  # of requests that had no session; oldest first
        self.set_aside = 0  # how often a session was
        self._caches: weakref.WeakKeyDictionary[Cache, int] = weakref.WeakKeyDictionary()  # -> when last used
        self._clock = itertools.count()
        self._folders = ExitStack()
        self._folder: Path | None = None
        self._remove_folder = weakref.finalize(self, self._folders.close)

    @property
    def used(self) -> int:
        return sum(cache.nbytes for cache in self._caches)

    def touch(self, cache: Cache) -> None:
        self._caches[cache] = next(self._clock)

    def admit(self, jobs: Sequence[AnyJob]) -> list[AnyJob]:
        """As many of the first jobs as can grow to their full length, and always one. Others make room for them."""
        admitted: list[AnyJob] = []
        reserved = 0
        for job in jobs:
            need = job.cache.bytes_for(job.final_length)
            if admitted and reserved + need > self.budget:
                break
            admitted.append(job)
            reserved += need
            self.touch(job.cache)
        running = {job.cache for job in admitted}
        idle = [cache for cache in self._caches if cache.block and cache not in running]
        excess = reserved + sum(cache.nbytes for cache in idle) - self.budget
        for cache in sorted(idle, key=lambda cache: (cache not in self.spares, self._caches[cache])):
            if excess > 0:
                excess -= cache.nbytes
                self._put_away(cache)
            else:
                cache.leave_batch()
        return admitted

    def _put_away(self, cache: Cache) -> None:
        if cache in self.spares:
            self.spares.remove(cache)
            cache.unread_all()
            return
        self.set_aside += 1
        try:
            cache.set_aside(self._scratch() / str(next(self._clock)))
        except OSError:  # no disk to be had: its tokens will be read again
            cache.unread_all()

    def _scratch(self) -> Path:
        with suppress(OSError):  # the home is tried first, since a temporary folder may itself be memory
            self._folder = self._folder or self._folders.enter_context(files.staging(home.home() / "sessions"))
        self._folder = self._folder or self._folders.enter_context(files.staging(Path(tempfile.gettempdir())))
        return self._folder

    def release(self, cache: Cache) -> None:
        """Follows the end of a job."""
        self.touch(cache)
        if cache.anonymous and cache.block:
            self.spares.append(cache)
            if len(self.spares) > _MOST_SPARES:
                self._put_away(self.spares[0])

    def with_prefix(self, ids: Sequence[int], rule: Rule, running: Sequence[Cache]) -> Cache | None:
        """A cache of the caller's own that has read as much of `ids` as any other request has."""
        sources = [cache for cache in [*running, *self.spares] if cache.anonymous and cache.rule == rule]
        shared = {cache: common_prefix(cache.tokens, ids[:-1]) for cache in reversed(sources)}
        best = max(shared, key=lambda cache: cache.reusable(shared[cache]), default=None)
        if not best or not best.reusable(shared[best]):
            return None
        # A request that goes on from a spare's prompt takes it over. One that branches off leaves it for its owner.
        if best in self.spares and shared[best] >= best.prompt_length - 1:
            self.spares.remove(best)
            best.truncate(shared[best])
            return best
        return best.fork(shared[best])

    def close(self) -> None:
        self.spares.clear()
        self._remove_folder()

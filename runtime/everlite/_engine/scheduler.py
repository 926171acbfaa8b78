"""The one loop: plan, run, commit.

There is no worker thread. Whoever waits for a job takes the turn, runs one step for whichever job is due, and gives
the turn up.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from everlite._engine.cache import Cache
from everlite._engine.executor import Executor
from everlite._engine.jobs import AnyJob
from everlite._errors import Error

CHUNK = 128  # most rows in a prefill step


class Scheduler:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.chunk = CHUNK
        self._jobs: dict[Cache, AnyJob] = {}  # belongs to the holder of the turn
        self._turn = threading.RLock()

    @contextmanager
    def between_steps(self, cache: Cache | None = None) -> Iterator[None]:
        """Holds the turn, so that caches can be changed. A job still running on `cache` is cancelled first."""
        with self._turn:
            if cache and (job := self._jobs.get(cache)):
                job.cancelled = True
                self._retire(job)
            yield

    def submit(self, job: AnyJob) -> None:
        """Call it between steps."""
        self._jobs[job.cache] = job

    def wait(self, job: AnyJob) -> None:
        """Returns once the job has something in its outbox or has ended. Raises what it failed with."""
        with self._turn:
            while not (job.outbox or job.done):
                self._step(job)
            if job.done and self._jobs.get(job.cache) is job and not job.outbox:
                self._retire(job)
        if job.error and not job.outbox:
            raise job.error

    def _step(self, job: AnyJob) -> None:
        if job.cancelled:
            self._retire(job)
            return
        try:
            step = job.cache.plan(self.chunk, job.outputs_from)
            (outcome,) = self.executor.run([step])
            job.cache.commit(step, outcome.rows)
            job.accept(outcome.logits)
        except BaseException as error:
            job.error = Error("out of memory; lower the context") if isinstance(error, MemoryError) else error
            self._retire(job)

    def _retire(self, job: AnyJob) -> None:
        if job.outbox or not job.done:
            job.outbox.clear()
            job.abandon()
        job.done = True
        del self._jobs[job.cache]

    def close(self) -> None:
        with self._turn:
            self.executor.model.close()

"""The one loop: plan, run, commit.

Whoever waits for a job takes the turn, runs one step for whichever jobs are due, and gives the turn up. A thread of
our own does that only for owners that cannot block, such as asyncio tasks.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from everlite._engine.arbiter import ARBITER
from everlite._engine.cache import Step
from everlite._engine.executor import Executor, Outcome
from everlite._engine.jobs import AnyJob
from everlite._engine.memory import Memory
from everlite._engine.policy import Policy
from everlite._engine.turn import Turn
from everlite._speculative.planner import Planner
from everlite.common.errors import Error, QueueFullError

# A job pauses when its owner is this many chunks behind. The gap to resuming keeps the batch from changing each step.
_PAUSE_AT, _RESUME_AT = 64, 8


@dataclass
class Counters:
    steps: int = 0
    rows: int = 0


class Scheduler:
    def __init__(self, executor: Executor, memory: Memory, policy: Policy, max_active: int, max_waiting: int) -> None:
        self.executor, self.memory, self._policy = executor, memory, policy
        self.max_active, self._max_waiting = max_active, max_waiting
        self.turn, self.counters = Turn(), Counters()
        self._planner = Planner(executor.shared_rows)
        # These belong to the holder of the turn.
        self.jobs: list[AnyJob] = []  # in order of arrival
        self.active: list[AnyJob] = []  # those that have room in memory and are not paused
        self.waiting = 0
        self._driver: threading.Thread | None = None
        self._driver_lock, self._more_to_drive = threading.Lock(), False

    def require_room(self) -> None:
        self.review()
        if self.waiting >= self._max_waiting:
            raise QueueFullError(f"{self.waiting} requests are waiting already; try again when some have finished")

    def submit(self, *jobs: AnyJob) -> None:
        """Call it between steps."""
        self.jobs += jobs
        self.review(arrivals=True)

    def review(self, arrivals: bool = False) -> None:
        """Acts on what has changed: jobs that ended, were cancelled, or whose owners fell behind or caught up."""
        changed = arrivals
        for job in self.jobs:
            paused = not job.runs_ahead and len(job.outbox) >= (_RESUME_AT if job.paused else _PAUSE_AT)
            changed = changed or job.done or job.cancelled or paused != job.paused
            job.paused = paused
        if not changed:
            return
        ended = [job for job in self.jobs if job.done or job.cancelled]
        self.jobs = [job for job in self.jobs if job not in ended]
        for job in ended:
            job.done = True
            self.memory.release(job.cache)
            if job.wake:
                job.wake()
        runnable = sorted((job for job in self.jobs if not job.paused), key=lambda job: -job.priority)
        self.active = self.memory.admit(runnable[: self.max_active])
        self.waiting = len(runnable) - len(self.active)

    def wait(self, job: AnyJob) -> None:
        """Returns once the job has something in its outbox, or has ended."""
        self.turn.step_until(lambda: bool(job.outbox) or job.done, self._step)

    def _step(self) -> None:
        ARBITER.give_way()
        with _failing(self.jobs):  # whatever goes wrong, no owner is left waiting
            self.review()
            if self.active:
                self._advance(*self._policy.next_step(self.active))

    def _advance(self, jobs: Sequence[AnyJob], rows: int) -> None:
        steps: dict[AnyJob, Step] = {}
        for job in jobs:
            with _failing([job]):
                job.cache.bring_back()
                steps[job] = job.cache.plan(rows, job.outputs_from)
        drafted, outcomes = [], []
        if steps:
            with _failing(list(steps)):
                drafted = self._planner.extend(list(steps.values()), [job.drafting for job in steps])
                with self._planner.timing(drafted):
                    outcomes = self.executor.run(drafted)
        self.counters.steps += 1
        for job, step, outcome in zip(steps, drafted, outcomes, strict=False):
            # Until here an interrupt loses nothing. From here it would leave the job half advanced.
            with _failing([job], interrupts_too=True):
                self.counters.rows += len(step.tokens)
                _record(job, step, outcome)
            if job.wake and job.outbox:
                job.wake()
        if any(job.done for job in jobs):
            self.review()

    def drive_in_background(self) -> None:
        """Has a thread run steps for as long as a job with `wake` set can advance. Never blocks."""
        with self._driver_lock:
            self._more_to_drive = True
            if not self._driver:
                self._driver = threading.Thread(target=self._drive, name="everlite-steps", daemon=True)
                self._driver.start()

    def _drive(self) -> None:
        def idle() -> bool:
            return not any(job.wake and (job.cancelled or not job.paused or not job.outbox) for job in self.jobs)

        while True:
            with self._driver_lock:
                if not self._more_to_drive:
                    self._driver = None
                    return
                self._more_to_drive = False
            self.turn.step_until(idle, self._step)

    def close(self) -> None:
        with self.turn.between_steps():
            for job in self.jobs:
                job.error, job.done = Error("the model is closed; load it again"), True
            self.review()
            self.memory.close()
            self.executor.model.close()


def _record(job: AnyJob, step: Step, outcome: Outcome) -> None:
    """Commits a step. Of a draft it commits the rows whose tokens the job chooses, just as plain steps would."""
    children = {(parent, step.tokens[row]): row for row, parent in enumerate(step.parents, 1)}
    row = 0
    while True:
        part = outcome.only(row) if children else outcome
        job.cache.commit(step, part.rows)
        if job.cache.on_commit:
            job.cache.on_commit(part.captures, part.hidden)
        job.accept(part.logits)
        if job.done or not job.drafting or not (row := children.get((row, job.cache.tokens[-1]), 0)):
            return
        job.drafting.accepted += 1


@contextmanager
def _failing(jobs: Sequence[AnyJob], interrupts_too: bool = False) -> Iterator[None]:
    """Hands a failure to the jobs that it concerns. The thread that met it may be running another's step."""
    try:
        yield
    except BaseException as error:
        ordinary = isinstance(error, Exception)
        for job in jobs if ordinary or interrupts_too else ():
            job.cache.unread_from(job.cache.progress.length)  # in case a commit stopped half way
            job.error = reported(error)
            job.done = True
        if not ordinary:
            raise


def reported(error: BaseException) -> Exception:
    if isinstance(error, MemoryError):
        return Error("out of memory; lower the context, or the memory allowed for caches")
    return error if isinstance(error, Exception) else Error("the step was interrupted")

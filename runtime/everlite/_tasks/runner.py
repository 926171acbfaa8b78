"""A text model's side of the scheduler."""

from collections.abc import Sequence

from everlite._backends.backend import Backend, Outcome, Step
from everlite._speculative.dflash import DFlash
from everlite._speculative.planner import Planner
from everlite._state.memory import Memory
from everlite._tasks.policy import Policy
from everlite._tasks.text import TextTask


class TextRunner:
    def __init__(self, backend: Backend, memory: Memory, dflash: DFlash | None) -> None:
        self._dflash = dflash
        self._backend = backend
        self._memory = memory
        self._policy = Policy(backend.capabilities.most_padding)
        self._planner = Planner(backend.capabilities)

    def admit(self, tasks: Sequence[TextTask]) -> list[TextTask]:
        count = self._memory.admit((task.sequence, task.final_length) for task in tasks)
        return list(tasks[:count])

    def choose(self, active: Sequence[TextTask]) -> tuple[Sequence[TextTask], int]:
        return self._policy.next_step(active)

    def run(self, tasks: Sequence[TextTask], work: Sequence[Step]) -> list[tuple[Step, Outcome]]:
        steps = self._planner.extend(list(work), [task.drafting for task in tasks])
        outcomes = self._planner.timed(steps, self._backend.run)
        return list(zip(steps, outcomes, strict=True))

    def release(self, task: TextTask) -> None:
        self._memory.touch(task.sequence)
        if task.shared_prompt is not None:
            self._memory.prefixes.keep(task.sequence, task.shared_prompt)

    def close(self) -> None:
        self._memory.close()
        self._backend.close()
        if self._dflash:
            self._dflash.close()

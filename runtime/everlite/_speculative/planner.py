"""Adds draft rows to a decode step: as many as give the most tokens for the time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from everlite._backends.backend import Capabilities, Outcome, Step
from everlite._speculative import costs
from everlite._speculative.guesses import Guesses, Record, Source

ROWS = (1, 4, 8, 16)  # XNNPACK's kernels take rows four or eight at a time, and each other size is a change of shape
_MARGIN = 1.05  # a draft must promise this much more than a plain step
_GOOD_ENOUGH = 2.0  # free guesses that promise this rate leave nothing for a costly source to add
_LONGEST_REST = 64  # steps
_EMA_ALPHA = 0.15

Cost = Callable[[int, int], float]  # of a batch size and a number of rows


@dataclass(frozen=True)
class Choice:
    sources: list[Source]  # the free ones first
    always: bool = False  # whether to verify their guesses even if that does not pay


class Drafting:
    """The state of one answer. It steers speed alone, so an interrupt may leave it anywhere."""

    def __init__(self, choice: Choice, answer_at: int, final_length: int | None, repeatable: bool) -> None:
        """With `repeatable`, no clock affects the plan. Quantised rounding differs between plans at near ties."""
        self.choice = choice
        self.repeatable = repeatable
        self.records = {source: Record() for source in choice.sources}
        self.drafted = 0
        self.accepted = 0
        self._answer_at = answer_at
        self._final_length = final_length
        # Of the costly source:
        self._gain = 1.2
        self._rest = 1  # steps, when it next fails to pay
        self._resting = 0  # steps left

    def depth(self, step: Step) -> int:
        """How far a draft may reach. The first token counts as prefill, and so comes alone."""
        length = len(step.sequence.tokens)
        if length == self._answer_at or step.sequence.progress.length != length - 1:
            return 0
        depth = min(step.room, ROWS[-1] - 1)
        if self._final_length:
            depth = min(depth, self._final_length - length - 1)
        return depth

    def due(self, rate: float) -> bool:
        """Whether to ask a costly source now, given the rate that the free ones promise."""
        self._resting -= 1
        return self.choice.always or (self._resting < 0 and rate < _GOOD_ENOUGH)

    def note_gain(self, gain: float) -> None:
        """A source that does not pay for itself rests, for four times as long each time."""
        self._gain += _EMA_ALPHA * (gain - self._gain)
        if self._gain < 1:
            self._gain = 1.0
            self._rest = min(4 * self._rest, _LONGEST_REST)
            self._resting = self._rest
        elif self._gain > 1.1:
            self._rest = 1


def _drafted(step: Step, chances: Guesses, rows: int) -> Step:
    paths = sorted(chances, key=lambda path: (-chances[path], len(path)))[: rows - 1]
    row_of = {path: row for row, path in enumerate([(), *paths])}
    tokens = [*step.tokens, *(path[-1] for path in paths)]
    parents = tuple(row_of[path[:-1]] for path in paths)
    return Step(step.sequence, tokens, step.outputs + len(paths), parents, rows)


def _best(trees: list[Guesses], sizes: Sequence[int], cost: Cost) -> tuple[float, int]:
    """The most tokens for the time of a plain step, against one for each sequence, and the rows that give them."""
    if not any(trees):
        return 1, 1
    falling = [sorted(tree.values(), reverse=True) for tree in trees]

    def rate(rows: int) -> float:
        if rows == 1:
            return 1
        accepted = sum(sum(chances[: rows - 1]) for chances in falling) / len(trees)
        return (1 + accepted) / cost(len(trees), rows) / _MARGIN

    return max((rate(rows), rows) for rows in sizes)


class Planner:
    """Only the holder of the scheduler's lock may use it."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._batch_rows = capabilities.batch_rows
        self._lone_rows = capabilities.draft_rows or [rows for rows in ROWS if rows <= capabilities.most_rows]
        self._costs = costs.Costs()

    def timed(self, steps: list[Step], run: Callable[[list[Step]], list[Outcome]]) -> list[Outcome]:
        """Runs the steps, and learns what a decode step of that shape costs."""
        first = steps[0]
        if not first.padded and not len(first.tokens) == first.outputs == 1:
            return run(steps)
        return self._costs.timed(len(steps), first.padded or 1, lambda: run(steps))

    def extend(self, steps: list[Step], states: Sequence[Drafting | None]) -> list[Step]:
        """The same steps, or all of them padded to one number of rows."""
        depths = [state.depth(step) if state else 0 for step, state in zip(steps, states, strict=True)]
        active = {index: state for index, state in enumerate(states) if state and depths[index]}
        sizes = self._lone_rows if len(steps) == 1 else self._batch_rows
        if not active or len(sizes) < 2:
            return steps
        always = [index for index, state in active.items() if state.choice.always]
        cost: Cost = self._costs.expected
        if any(state.repeatable for state in active.values()):
            cost = costs.assumed
        elif self._costs.stale and not always:
            return steps
        trees, rows = self._gather(steps, depths, active, sizes, cost)
        if rows == 1 and any(trees[index] for index in always):
            rows = _best(trees, sizes[1:], cost)[1]
        if rows == 1:
            return steps
        steps = [_drafted(step, tree, rows) for step, tree in zip(steps, trees, strict=True)]
        for index, state in active.items():
            state.drafted += len(steps[index].parents)
        return steps

    def _gather(
        self, steps: list[Step], depths: list[int], active: dict[int, Drafting], sizes: Sequence[int], cost: Cost
    ) -> tuple[list[Guesses], int]:
        """Each step's tree, from the sources that are worth asking, and the best number of rows for them."""
        trees: list[Guesses] = [{} for _ in steps]
        rate = 1.0
        rows = 1
        sources = dict.fromkeys(source for state in active.values() for source in state.choice.sources)
        for source in sorted(sources, key=lambda source: not source.free):
            users = {index: state for index, state in active.items() if source in state.records}
            if not source.free and not sum(state.due(rate) for state in users.values()):
                continue
            guesses = self._ask(source, steps, [depth * (index in users) for index, depth in enumerate(depths)])
            for index, state in users.items():
                chances = state.records[source].chances(guesses[index], steps[index].sequence.tokens)
                for path, chance in chances.items():
                    trees[index][path] = max(chance, trees[index].get(path, 0))
            rate_before = rate
            rate, rows = _best(trees, sizes, cost)
            if not source.free:
                step_cost = cost(len(steps), rows)
                share = step_cost / (step_cost + cost(len(steps), costs.GUESS))
                promised = rate * _MARGIN if rows > 1 else rate
                for state in users.values():
                    state.note_gain(promised * share / rate_before)
        return trees, rows

    def _ask(self, source: Source, steps: list[Step], depths: list[int]) -> list[Guesses]:
        if source.free:
            return source.guess(steps, depths)
        return self._costs.timed(len(steps), costs.GUESS, functools.partial(source.guess, steps, depths))

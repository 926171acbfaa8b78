"""Adds draft rows to a decode step: as many as give the most tokens for the time."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from everlite._engine.cache import Step
from everlite._speculative import costs
from everlite._speculative.guesses import Guesses, Record, Source

ROWS = (1, 4, 8, 16)  # XNNPACK's kernels take rows four or eight at a time, and each other size is a change of shape
_MARGIN = 1.05  # a draft must promise this much more than a plain step
_GOOD_ENOUGH = 2.0  # free guesses that promise this rate leave nothing for a costly source to add
_LONGEST_REST, _RATE = 64, 0.15


@dataclass(frozen=True)
class Choice:
    sources: list[Source]  # the free ones first
    always: bool = False  # whether to verify their guesses even if that does not pay


class Drafting:
    """The state of one answer."""

    def __init__(self, choice: Choice, answer_at: int, final_length: int | None, repeatable: bool) -> None:
        """With `repeatable`, no clock affects the plan. Quantised rounding differs between plans at near ties."""
        self.choice, self.repeatable = choice, repeatable
        self._answer_at, self._final_length = answer_at, final_length
        self.records = {source: Record() for source in choice.sources}
        self.drafted = self.accepted = 0
        self._gain, self._rest, self._resting = 1.2, 1, 0  # of the costly source

    def depth(self, step: Step) -> int:
        """How far a draft may reach. The first token counts as prefill, and so comes alone."""
        length = len(step.cache.tokens)
        if length == self._answer_at or step.cache.unread != 1:
            return 0
        return min(step.room, ROWS[-1] - 1, (self._final_length or length + ROWS[-1]) - length - 1)

    def due(self, rate: float) -> bool:
        """Whether to ask a costly source now, given the rate that the free ones promise."""
        self._resting -= 1
        return self.choice.always or (self._resting < 0 and rate < _GOOD_ENOUGH)

    def note_gain(self, gain: float) -> None:
        """A source that does not pay for itself rests, for four times as long each time."""
        self._gain += _RATE * (gain - self._gain)
        if self._gain < 1:
            self._gain, self._rest = 1.0, min(4 * self._rest, _LONGEST_REST)
            self._resting = self._rest
        elif self._gain > 1.1:
            self._rest = 1


def _drafted(step: Step, chances: Guesses, rows: int) -> Step:
    paths = sorted(chances, key=lambda path: (-chances[path], len(path)))[: rows - 1]
    row_of = {path: row for row, path in enumerate([(), *paths])}
    tokens, parents = [*step.tokens, *(path[-1] for path in paths)], tuple(row_of[path[:-1]] for path in paths)
    return Step(step.cache, tokens, step.dropped, step.outputs + len(paths), parents, rows)


def _best(trees: list[Guesses], sizes: Sequence[int], cost: Callable[[int, int], float]) -> tuple[float, int]:
    """The most tokens for the time of a plain step, against one for each session, and the rows that give them."""
    if not any(trees):
        return 1, 1
    falling = [sorted(tree.values(), reverse=True) for tree in trees]
    return max(
        ((1 + sum(sum(p[: rows - 1]) for p in falling) / len(trees)) / cost(len(trees), rows) / _MARGIN, rows)
        if rows > 1
        else (1, 1)
        for rows in sizes
    )


class Planner:
    """Only the holder of the scheduler's turn may use it."""

    def __init__(self, shared_rows: Sequence[int]) -> None:
        self._shared_rows, self._costs = shared_rows, costs.Costs()

    def timing(self, steps: Sequence[Step]) -> AbstractContextManager[None]:
        first = steps[0]
        decoding = first.padded or (len(first.tokens) == first.outputs == 1)
        return self._costs.timing(len(steps), first.padded or 1) if decoding else nullcontext()

    def extend(self, steps: list[Step], states: Sequence[Drafting | None]) -> list[Step]:
        """The same steps, or all of them padded to one number of rows."""
        depths = [state.depth(step) if state else 0 for step, state in zip(steps, states, strict=True)]
        active = {index: state for index, state in enumerate(states) if state and depths[index]}
        sizes = ROWS if len(steps) == 1 else self._shared_rows
        if not active or len(sizes) < 2:
            return steps
        cost = costs.assumed if any(state.repeatable for state in active.values()) else self._costs.expected
        always = [index for index, state in active.items() if state.choice.always]
        if self._costs.stale and not always and cost is not costs.assumed:
            return steps
        trees: list[Guesses] = [{} for _ in steps]
        rate, rows = 1.0, 1
        sources = {source: None for state in active.values() for source in state.choice.sources}
        for source in sorted(sources, key=lambda source: not source.free):
            users = {index: state for index, state in active.items() if source in state.records}
            if not source.free and not sum(state.due(rate) for state in users.values()):
                continue
            with nullcontext() if source.free else self._costs.timing(len(steps), 0):
                guesses = source.guess(steps, [depth * (index in users) for index, depth in enumerate(depths)])
            for index, state in users.items():
                for path, chance in state.records[source].chances(guesses[index], steps[index].cache.tokens).items():
                    trees[index][path] = max(chance, trees[index].get(path, 0))
            before, (rate, rows) = rate, _best(trees, sizes, cost)
            if not source.free:
                share = cost(len(steps), rows) / (cost(len(steps), rows) + cost(len(steps), 0))
                for state in users.values():
                    state.note_gain(rate * (_MARGIN if rows > 1 else 1) * share / before)
        if rows == 1 and any(trees[index] for index in always):
            rows = _best(trees, sizes[1:], cost)[1]
        if rows == 1:
            return steps
        steps = [_drafted(step, tree, rows) for step, tree in zip(steps, trees, strict=True)]
        for index, state in active.items():
            state.drafted += len(steps[index].parents)
        return steps

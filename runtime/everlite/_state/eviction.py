"""The eviction rule. It depends on the tokens and the settings alone, never on how they were split into steps."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from everlite.common import checks
from everlite.common.errors import ContextFullError, Error

DEFAULT_CONTEXT = 2048


@dataclass(frozen=True, eq=False)
class Turns:
    """A chat's turn starts at the first token after a stop token that is not white space."""

    stop_tokens: Collection[int]
    is_blank: Callable[[int], bool]

    def starts_at(self, tokens: Sequence[int], index: int) -> bool:
        if index > 0 and tokens[index - 1] in self.stop_tokens:
            return not self.is_blank(tokens[index])
        if index > 1 and tokens[index - 2] in self.stop_tokens:
            return self.is_blank(tokens[index - 1]) and not self.is_blank(tokens[index])
        return False


@dataclass(frozen=True)
class Rule:
    context: int
    keep: int  # attention sinks
    drop: int
    on_full: str = "evict"
    turns: Turns | None = None  # set for a chat
    learnt_positions: bool = False  # such a model cannot evict, whatever `on_full` was asked to be

    @classmethod
    def checked(
        cls, limit: int, context: int | None, keep: int, drop: int | None, on_full: str, learnt_positions: bool = False
    ) -> "Rule":
        if context is None:
            context = min(DEFAULT_CONTEXT, limit)
        context = checks.integer("context", context, 1)
        if context > limit:
            remedy = "" if learnt_positions else "; longer streams work by eviction"
            raise Error(f"context {context} is over this model's limit of {limit}{remedy}")
        if drop is None:
            drop = max(1, context // 16)
        keep = checks.integer("keep", keep, 0)
        drop = checks.integer("drop", drop, 1)
        if keep + drop > context:
            raise Error(f"keep + drop ({keep} + {drop}) is over the context of {context}; lower them or raise it")
        if not isinstance(on_full, str) or on_full not in ("evict", "error"):
            raise Error(f'on_full must be "evict" or "error", not {on_full!r:.40}')
        if learnt_positions:
            on_full = "error"
        return cls(context, keep, drop, on_full, learnt_positions=learnt_positions)

    @property
    def most_keep(self) -> int:
        """The most attention sinks that a chat under this rule may have."""
        return max(self.keep, min(self.context // 2, self.context - self.drop))

    def require_room(self, length: int) -> None:
        if length <= self.context or self.on_full == "evict":
            return
        remedy = 'raise it, or use on_full="evict"'
        if self.learnt_positions:
            remedy = "this model has learnt positions, so it cannot evict: rewind, or start a new session"
        raise ContextFullError(f"{length} tokens do not fit the context of {self.context}; {remedy}")

    def dropped_to_admit(self, tokens: Sequence[int], length: int, dropped: int) -> int:
        """How many tokens are dropped in all, once there is room for the one after the first `length`."""
        if length - dropped < self.context:
            return dropped
        self.require_room(length + 1)
        survivor = self.keep + dropped + self.drop
        if self.turns:
            reach = range(survivor, min(survivor + self.context // 4 + 1, length))
            survivor = next((index for index in reach if self.turns.starts_at(tokens, index)), survivor)
        return survivor - self.keep

    def dropped_after(self, tokens: Sequence[int], dropped: int = 0, length: int | None = None) -> int:
        """How many are dropped once `length` of the tokens are read, or all, given a count reached on the way."""
        if length is None:
            length = len(tokens)
        while length - dropped > self.context:
            dropped = self.dropped_to_admit(tokens, self.context + dropped, dropped)
        return dropped

"""What a session has seen. It is the truth, and the session's sequence follows it."""

from array import array
from dataclasses import dataclass, field, replace

from everlite._state.eviction import Rule
from everlite._tasks.answer import Answer
from everlite._tasks.text import TextTask
from everlite.format.saved_session import Pin
from everlite.text.template import Message


@dataclass(frozen=True)
class History:
    """A call publishes a new one by one assignment, so an interrupt leaves a session as it was before or after."""

    tokens: "array[int]"  # shared with the sequence, which may add to it; only the first `length` count
    length: int
    rule: Rule
    messages: list[Message] = field(default_factory=list)
    chat_length: int = 0  # tokens that came from messages; any after them were fed
    task: TextTask | None = None  # the last one, which decides how many of its tokens count
    answer: Answer | None = None  # that task's, if it is writing the last of the messages
    pin: Pin | None = None

    def settled(self) -> "History":
        """As it would be if the task ended now."""
        if not self.task:
            return self
        length = self.task.settled_length
        if not self.answer:
            return replace(self, length=length, task=None)
        *earlier, last = self.messages
        messages = [*earlier, self.answer.added_to(last)]
        return History(self.tokens, length, self.rule, messages, chat_length=length, pin=self.pin)

    @property
    def fed(self) -> list[int]:
        return self.tokens[self.chat_length : self.length].tolist()

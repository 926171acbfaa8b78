"""Hands an answer's chunks from the thread that runs steps to the one that reads them, with no lock."""

from dataclasses import dataclass, field

from everlite._chat.reader import Reader, ToolCall
from everlite._tasks.results import Chunk, whole_calls
from everlite.text.stream import Detokenizer, StopStrings
from everlite.text.template import Message

_TAKEN = "taken"


@dataclass(eq=False)
class Link:
    """An answer as it stands after one chunk. Later links work on copies of the objects that track its text."""

    index: int  # chunks so far
    generated: int  # tokens so far
    chunk: Chunk
    detokenizer: Detokenizer
    stops: StopStrings
    reader: Reader | None
    following: "Link | None" = None
    fate: dict[str, bool] = field(default_factory=dict)  # the reader and `stop` race to fill it, in one operation


class Answer:
    """A chain of links. Each change to it is one assignment, so an interrupt leaves it whole."""

    def __init__(self, detokenizer: Detokenizer, stops: StopStrings, reader: Reader | None, keeps_text: bool) -> None:
        first = Link(0, 0, Chunk("", []), detokenizer, stops, reader)
        self._delivered = first
        self._newest = first  # or one before it
        self._parts: list[tuple[str, str, list[ToolCall]]] | None = [] if keeps_text else None

    @property
    def newest(self) -> Link:
        link = self._newest
        while link.following:
            link = link.following
        return link

    @property
    def backlog(self) -> int:
        return self.newest.index - self._delivered.index

    @property
    def taken(self) -> Link:
        """The last link that the reader has claimed."""
        link = self._delivered
        while link.following and link.following.fate.get(_TAKEN):
            link = link.following
        return link

    def added_to(self, message: Message) -> Message:
        """With as much of the answer as was taken."""
        assert self._parts is not None
        parts = self._parts[: self.taken.index]
        result = {**message, "content": message["content"] + "".join(text for text, _, _ in parts)}
        reasoning = message.get("reasoning_content", "") + "".join(thought for _, thought, _ in parts)
        if reasoning:
            result["reasoning_content"] = reasoning
        for call in whole_calls(piece for _, _, pieces in parts for piece in pieces):
            function = {"name": call.name, "arguments": call.arguments}
            result["tool_calls"] = [
                *result.get("tool_calls", []),
                {"id": call.id, "type": "function", "function": function},
            ]
        return result

    def publish(self, link: Link) -> None:
        """The commit point of a generated token."""
        newest = self.newest
        if self._parts is not None:
            self._parts[newest.index :] = [(link.chunk.text, link.chunk.reasoning, link.chunk.tool_calls)]
        newest.following = link
        self._newest = link

    def take(self) -> Chunk | None:
        link = self._delivered.following
        if not link or not link.fate.setdefault(_TAKEN, True):
            return None
        self._delivered = link
        return link.chunk

    def stop(self) -> None:
        """The reader gets no more of what is published."""
        link = self._delivered.following
        while link and link.fate.setdefault(_TAKEN, False):
            link = link.following

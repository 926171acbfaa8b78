"""Hands an answer's chunks from the thread that runs steps to the one that reads them, with no lock."""

from dataclasses import dataclass, field

from everlite._tasks.results import Chunk
from everlite.text.stream import Detokenizer, StopStrings

_TAKEN = "taken"


@dataclass(eq=False)
class Link:
    """An answer as it stands after one chunk. Later links work on copies of its detokenizer and stop strings."""

    index: int  # chunks so far
    generated: int  # tokens so far
    chunk: Chunk
    detokenizer: Detokenizer
    stops: StopStrings
    following: "Link | None" = None
    fate: dict[str, bool] = field(default_factory=dict)  # the reader and `stop` race to fill it, in one operation


class Answer:
    """A chain of links. Each change to it is one assignment, so an interrupt leaves it whole."""

    def __init__(self, detokenizer: Detokenizer, stops: StopStrings, keeps_text: bool) -> None:
        first = Link(0, 0, Chunk("", []), detokenizer, stops)
        self._delivered = first
        self._newest = first  # or one before it
        self._texts: list[str] | None = [] if keeps_text else None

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

    @property
    def text(self) -> str:
        """As much as was taken."""
        assert self._texts is not None
        return "".join(self._texts[: self.taken.index])

    def publish(self, link: Link) -> None:
        """The commit point of a generated token."""
        newest = self.newest
        if self._texts is not None:
            self._texts[newest.index :] = [link.chunk.text]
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

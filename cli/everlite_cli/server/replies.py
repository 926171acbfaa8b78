"""What the replies of every generating route share."""

import abc
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

import everlite
from everlite_cli.server import forgetting
from everlite_cli.server.bodies import Json
from everlite_cli.server.choices import Choice
from everlite_cli.server.errors import ApiError

PIECE_BYTES = 72  # that Python needs to keep a string in a list, besides its text


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int


class Reply(abc.ABC):
    """Turns the chunks of a request's choices into one API's events, or its whole response."""

    END = b""  # of a stream

    def __init__(self, name: str, choices: Sequence[Choice], streaming: bool, origins: forgetting.Origins) -> None:
        self.name = name
        self.choices = choices
        self.streaming = streaming
        self.held = 0  # bytes that are kept until the end
        self._origins = origins

    @property
    def usage(self) -> Usage:
        """Choices that share a prompt count it once."""
        firsts = [next(group) for _, group in itertools.groupby(self.choices, lambda choice: choice.prompt)]
        return Usage(
            sum(choice.prompt_tokens for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(choice.completion_tokens for choice in self.choices),
        )

    def counts(self) -> dict[str, float]:
        """For the log. Rates and forgotten tokens are known only of choices that have ended; rates are a choice's."""
        prompt, cached, completion = self.usage
        counts: dict[str, float] = {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": completion}
        counts["evictions"] = max(choice.last.evictions for choice in self.choices)
        ended = [choice.last.stats for choice in self.choices if choice.last.stats]
        if ended:
            forgotten = self._forgotten()["forgotten"]
            counts["forgotten_tokens"] = forgotten["tokens"]
            counts["forgotten_messages"] = len(forgotten["messages"])
            counts["cut_messages"] = len(forgotten["cut"])
            counts["prefill_rate"] = float(ended[0].prefill_rate)
            counts["decode_rate"] = float(ended[0].decode_rate)
        return counts

    def _forgotten(self, choice: Choice | None = None) -> Json:
        """The field that goes beside the usage: by default, of the choice that forgot most."""
        choice = choice or max(self.choices, key=lambda each: each.forgotten.tokens)
        return {"forgotten": forgetting.told(choice.forgotten, self._origins)}

    def opening(self) -> list[Json]:
        return []

    @abc.abstractmethod
    def push(self, index: int, chunk: everlite.Chunk) -> list[Json]:
        """Keeps what the end will need, and returns a stream's events."""

    @abc.abstractmethod
    def closing(self) -> list[Json]: ...

    @abc.abstractmethod
    def whole(self) -> Json: ...

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def frame(self, event: Json) -> bytes:
        """In ASCII, since some clients also break lines at Unicode's separators."""
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n".encode()

    def encoded(self) -> bytes:
        return msgspec.json.encode(self.whole())


Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A thought, a run of text or a tool call."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    phase: Literal["start", "delta", "stop"]
    block: Block
    piece: str = ""


class Blocks:
    """One answer, in the order in which it was written."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self.last = everlite.Chunk("", [])
        self.bytes = 0

    def text_of(self, kind: Kind) -> str:
        return "".join(block.text for block in self.all if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.all if block.kind == "call"]

    def push(self, chunk: everlite.Chunk) -> list[Change]:
        self.last = chunk
        changes = [*self._add(chunk.reasoning, "reasoning"), *self._add(chunk.text, "text")]
        for call in chunk.tool_calls:
            changes += self._add(call.arguments, "call", call.id, call.name)
        if chunk.finish_reason and self.all:
            changes.append(Change("stop", self.all[-1]))
        return changes

    def _add(self, piece: str, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        if not piece:
            return
        if not self.all or (self.all[-1].kind, self.all[-1].call_id) != (kind, call_id):
            if self.all:
                yield Change("stop", self.all[-1])
            self.all.append(Block(len(self.all), kind, call_id, name))
            yield Change("start", self.all[-1])
        self.all[-1].pieces.append(piece)
        self.bytes += PIECE_BYTES + len(piece)
        yield Change("delta", self.all[-1], piece)

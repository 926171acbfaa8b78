"""What `run` does with a session, for one prompt or in a chat."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import everlite
from everlite_cli import forgetting, settings, terminal


def _warn_of_unfinished_json(last: everlite.Chunk) -> None:
    if last.finish_reason == "length":
        terminal.note("everlite: warning: the limit of -n cut the JSON short; raise it")
    elif isinstance(last.stopped_by, str):
        terminal.note(f"everlite: warning: the stop string {last.stopped_by!r:.40} may have cut the JSON short")


@dataclass
class Conversation:
    model: everlite.Model
    settings: dict[str, Any]
    draft: str | everlite.Model
    raw: bool
    system: str | None  # None keeps the session's own
    file: Path | None  # saved to after each change
    quiet: bool
    tells_context: bool  # once, before the first answer
    session: everlite.Session = field(init=False)

    def __post_init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._begin(self.model.session())

    def _begin(self, session: everlite.Session) -> None:
        self.session = session
        self._told = everlite.Forgotten()
        self._turn_starts: list[int] = []  # in tokens; plain text has no messages to go back by

    def load(self, saved: everlite.SessionInfo) -> None:
        if saved.tokens and self.raw and saved.messages:
            raise everlite.Error(f"{saved.path} holds a chat; leave out --raw")
        if saved.tokens and not self.raw and not saved.messages:
            raise everlite.Error(f"{saved.path} holds plain text; add --raw")
        self._begin(self.model.restore(saved.path, reread=True))
        forgotten = self.session.forgotten
        if forgotten.tokens == saved.forgotten_tokens:  # else other settings forget other parts, and all is news
            self._told = forgotten

    def keep(self) -> None:
        if self.file:
            self.session.save(self.file)

    def tell_context(self) -> None:
        if self.tells_context:
            terminal.note(f"[context of {self.model.context} tokens; -c changes it]")
        self.tells_context = False

    def tell_forgotten(self, everything: bool = False) -> None:
        if everything:
            self._told = everlite.Forgotten()
        now = self.session.forgotten
        line = forgetting.news(self._told, now, self.session.messages)
        self._told = now
        if line:
            terminal.note(line)

    def system_prompt(self) -> str | None:
        if self.system is not None:
            return self.system
        return next((message["content"] for message in self.session.messages if message["role"] == "system"), None)

    def answer(self, text: str) -> None:
        options = settings.options(self.settings)
        is_json = "json_schema" in options
        if terminal.can_dim() and not self.raw and not is_json:
            options["separate_reasoning"] = True
        stream = self._start(text, options)
        self.tell_context()
        try:
            last = terminal.show_answer(stream)
        except KeyboardInterrupt:  # the session keeps the answer as far as it was shown
            self.tell_forgotten()
            raise
        finally:
            self.keep()
        if last.stats and not self.quiet:
            terminal.note(terminal.summary(last.stats, cut_short=last.finish_reason == "length"))
        self.tell_forgotten()
        if is_json:
            _warn_of_unfinished_json(last)

    def _start(self, text: str, options: dict[str, Any]) -> everlite.Stream:
        if self.raw:
            start = len(self.session.tokens)
            stream = self.session.stream(text, draft=self.draft, **options)
            self._turn_starts.append(start)
            return stream
        earlier = self.session.messages
        messages = [*self._with_system(earlier), {"role": "user", "content": text}]
        if len(messages) != len(earlier) + 1:  # a system prompt came or went, and so the messages have new numbers
            self._told = everlite.Forgotten()
        return self.session.stream(messages, draft=self.draft, **options)

    def _with_system(self, messages: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        if self.system is None:
            return messages
        turns = [message for message in messages if message["role"] != "system"]
        return [{"role": "system", "content": self.system}, *turns]

    def undo(self) -> None:
        """Takes back the last message and its answer."""
        messages = self.session.messages
        asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if self._turn_starts:
            self.session.rewind(len(self.session.tokens) - self._turn_starts.pop())
        elif not asked:
            raise everlite.Error("there is nothing to undo")
        elif any(message["role"] == "assistant" for message in messages[: asked[-1]]):
            self._go_back_to(messages[: asked[-1]])
        else:
            self.system = self.system_prompt()
            self.clear()
        self._told = self.session.forgotten
        self.keep()

    def _go_back_to(self, messages: list[Mapping[str, Any]]) -> None:
        """`rewind` would lose the messages. So the last answer is continued, by no tokens, which runs no step."""
        pinned = self.session.pinned
        self.session.stream(messages, 0, template_variables={"continue_final_message": True}).close()
        if self.session.pinned < pinned:  # the pin reaches that answer, which is let go while it is being continued
            self.session.pin()

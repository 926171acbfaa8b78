"""One conversation."""

import dataclasses
from array import array
from collections import abc
from collections.abc import AsyncIterator, Callable
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from everlite._api import chat, options, saving
from everlite._api.engine import Engine
from everlite._api.history import History
from everlite._api.options import Options
from everlite._api.requests import Prompt, Request
from everlite._api.stream import Handle, Stream, in_background, in_foreground
from everlite._state.sequence import Sequence
from everlite._tasks import results
from everlite._tasks.forgotten import Forgotten
from everlite._tasks.generate import Generation
from everlite._tasks.results import Chunk, Result
from everlite._tasks.score import Scoring
from everlite._tasks.text import Observer
from everlite.common import checks
from everlite.common.errors import Error
from everlite.format import saved_session
from everlite.format.bundle import PathLike
from everlite.format.saved_session import Pin
from everlite.text.template import Message


class Session:
    """Tokens that the model has seen, and their KV cache. Get one from `Model.session` or `Model.restore`.

    A session does one thing at a time: any call on it first stops an answer that is still streaming.
    """

    def __init__(self, engine: Engine, history: History, sequence: Sequence) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._history = history
        self._sequence = sequence
        self._observer: Observer | None = None

    @property
    def tokens(self) -> list[int]:
        """Every token so far, the evicted ones too."""

        def read() -> list[int]:
            history = self._history.settled()
            return history.tokens[: history.length].tolist()

        return self._scheduler.inspect(read)

    @property
    def messages(self) -> list[Message]:
        """The chat so far, with as much of the last answer as was taken."""
        return list(self._history.settled().messages)

    @property
    def evictions(self) -> int:
        return self._sequence.progress.evictions

    @property
    def held(self) -> int:
        """How many tokens the KV cache holds now; at most the context."""
        return self._sequence.progress.held

    @property
    def forgotten(self) -> Forgotten:
        """What eviction has taken so far. Its indices are those of `messages`."""

        def read() -> Forgotten:
            history = self._history.settled()
            messages = chat.as_chat(self._engine.tokenizer, history.messages, history.pin)
            return Forgotten.of(self._sequence, history.length, messages)

        return self._scheduler.inspect(read)

    @property
    def pinned(self) -> int:
        """How many of the first tokens `pin` keeps."""
        history = self._history
        return min(history.pin.tokens, history.rule.keep) if history.pin else 0

    def pin(self) -> None:
        """Keeps everything so far as attention sinks, which are never evicted. They may fill half the context.

        The tokens are read again at the next use. In a chat it pins the messages so far, however later turns come.
        """

        def keep_all() -> None:
            history = self._settle()
            rule = self._engine.rule
            if not history.length:
                raise Error("there is nothing to pin yet")
            if history.length > rule.most_keep:
                raise Error(
                    f"cannot pin {history.length} tokens; the limit is {rule.most_keep}, half the context of"
                    f" {rule.context}. Raise the context to {2 * history.length}, or pin less"
                )
            messages = len(history.messages) - chat.system_count(history.messages)
            text = self._engine.tokenizer.decode(history.fed)
            pin = Pin(history.length, messages, text if text.strip() else "")
            self._change_sinks(history, max(rule.keep, history.length), pin)

        self._scheduler.between_steps(keep_all)

    def unpin(self) -> None:
        """Lets the pinned tokens be evicted like any others. The tokens are read again at the next use."""

        def release() -> None:
            history = self._settle()
            if history.pin:
                self._change_sinks(history, self._engine.rule.keep, None)

        self._scheduler.between_steps(release)

    def observe(self, callback: Callable[[int, NDArray[np.float32], NDArray[np.float32]], None] | None) -> None:
        """Has later calls report each run of tokens that they read, as `callback(position, captures, hidden)`.

        The arrays have a row for each token, and are good until it returns. Tokens that are read again are reported
        again. It runs in the middle of a step, so it must not use the model.
        """
        if callback is not None and not callable(callback):
            raise Error(f"callback must be a function or None, not {callback!r:.40}")
        if not self._engine.backend.capabilities.hidden_states:
            raise Error("another exporter's graph gives no hidden states")
        self._observer = callback

    def feed(self, ids: abc.Sequence[int]) -> None:
        """Reads tokens."""
        self._score(ids, logits=False)

    def logits(self, ids: abc.Sequence[int]) -> NDArray[np.float32]:
        """Reads tokens, and returns what the model predicts after each: [len(ids), vocabulary]."""
        return self._score(ids, logits=True)

    def stream(self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]) -> Stream:
        """Answers a prompt, a chunk at a time. With `max_tokens=None` only a stop ends the answer.

        Text or token ids are appended to the session. Chat messages are the whole conversation, or, if they hold no
        system or assistant message, its next turn. Either way only new tokens are read.
        """
        return in_foreground(self._scheduler, lambda handle: self._start(handle, prompt, max_tokens, choices))

    def generate(self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result:
        """`stream`, joined."""
        with Handle() as handle:
            self._start(handle, prompt, max_tokens, choices, runs_ahead=True)
            return results.join(Stream(self._scheduler, handle.tasks[0]))

    def astream(
        self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]
    ) -> AsyncIterator[Chunk]:
        """`stream` for asyncio. It never blocks the event loop."""
        return in_background(self._scheduler, lambda handle: self._start(handle, prompt, max_tokens, choices))

    async def agenerate(self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result:
        """`generate` for asyncio."""
        return results.join([chunk async for chunk in self.astream(prompt, max_tokens, **choices)])

    def fork(self) -> "Session":
        """An independent copy."""

        def copy() -> Session:
            history = self._settle()
            sequence = self._sequence.fork(history.length)
            self._engine.count(sequence)
            return Session(self._engine, dataclasses.replace(history, tokens=sequence.tokens), sequence)

        return self._scheduler.between_steps(copy)

    def rewind(self, n: int) -> None:
        """Removes the last `n` tokens. What follows equals a run that never saw them.

        Going back 64 tokens (32 with recurrent layers), or to the start of a chat's last answer, is quick even across
        evictions. Any further, the session's tokens may be read again when it is next used. A chat forgets its
        messages, so resend them whole. Going back into what is pinned unpins it.
        """
        n = checks.integer("n", n, 0)

        def cut() -> None:
            history = self._settle()
            if n > history.length:
                raise Error(f"cannot rewind {n} tokens; the session has {history.length}")
            if not n:
                return
            length = history.length - n
            rule = history.rule
            pin = history.pin
            if not length or (pin and length < pin.tokens):
                rule = self._engine.rule
                pin = None
            self._history = History(history.tokens, length, rule, chat_length=min(history.chat_length, length), pin=pin)
            self._settle()

        self._scheduler.between_steps(cut)

    def save(self, file: PathLike) -> None:
        """Writes the session, whole or not at all. `Model.restore` reads it."""
        path = checks.path("file", file)
        contents = self._scheduler.between_steps(lambda: saving.capture(self._engine, self._settle(), self._sequence))
        saved_session.write(path, *contents)

    def _settle(self) -> History:
        """Call it between steps. Ends the last task, and undoes whatever the history does not have."""
        if self._history.task:
            self._history.task.stop()
        history = self._history.settled()
        self._history = history
        self._sequence.follow(history.tokens, history.length, history.rule)
        return history

    def _change_sinks(self, history: History, keep: int, pin: Pin | None) -> None:
        self._history = dataclasses.replace(history, rule=dataclasses.replace(history.rule, keep=keep), pin=pin)
        self._settle()

    def _score(self, ids: abc.Sequence[int], logits: bool) -> NDArray[np.float32]:
        vocabulary = self._engine.manifest.vocabulary
        new = array("i", checks.token_ids(ids, vocabulary))
        try:
            out = np.empty((len(new) if logits else 0, vocabulary), np.float32)
        except MemoryError:
            raise Error(f"the logits of {len(new)} tokens do not fit in memory; ask for fewer at a time") from None
        tasks: list[Scoring] = []

        def submit() -> None:
            history = self._settle()
            history.rule.require_room(history.length + len(new))
            self._scheduler.require_room()
            history.tokens.extend(new)
            task = Scoring(self._engine.backend, self._sequence, history.length, out)
            task.observer = self._observer
            tasks.append(task)
            self._history = dataclasses.replace(history, task=task)
            self._scheduler.submit(task)

        self._scheduler.complete(tasks, submit)
        if not tasks[0].finished:
            raise Error("reading was cancelled, because its session was used for something else")
        return out

    def _start(
        self, handle: Handle, prompt: Prompt, max_tokens: int | None, choices: Options, runs_ahead: bool = False
    ) -> None:
        checked = options.checked(self._engine, max_tokens, choices)
        request = Request.of(self._engine, prompt, checked, self._history.settled())

        def submit() -> None:
            if handle.cancelled:  # it must not stop the answer that has taken its place
                return
            before = self._settle()
            self._scheduler.require_room()
            task, after = self._prompted(request, before)
            task.runs_ahead = runs_ahead
            task.observer = self._observer
            handle.add(task)
            self._history = after
            self._scheduler.submit(task)

        self._scheduler.between_steps(submit)

    def _prompted(self, request: Request, history: History) -> tuple[Generation, History]:
        """Brings the sequence to the end of the prompt. The history changes only when the caller publishes it."""
        sequence = self._sequence
        if request.messages:
            task = request.replace_tokens(self._engine, sequence)
            messages = list(request.messages)
            begun = messages.pop() if request.continues_message else {"role": "assistant", "content": ""}
            messages.append({**begun, "content": begun["content"] + request.settings.answer_prefix})
            after = History(sequence.tokens, task.length, sequence.rule, messages, task.length, task, task.answer)
            return task, dataclasses.replace(after, pin=request.pin)
        # With nothing in between, an empty prompt goes on with a chat's last answer.
        resumes = bool(history.messages) and not request.ids and history.chat_length == history.length
        task = request.append_tokens(self._engine, sequence, keeps_text=resumes)
        return task, dataclasses.replace(history, task=task, answer=task.answer if resumes else None)

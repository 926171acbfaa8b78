"""One conversation."""

import warnings
from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import NDArray

from everlite import _checks
from everlite._api import chat, options, results
from everlite._api.generation import Generation, Stream
from everlite._api.options import Options, Settings
from everlite._api.results import Chunk, Result
from everlite._engine.cache import Cache
from everlite._engine.eviction import Rule
from everlite._engine.jobs import Reading
from everlite._errors import ContextWarning, Error
from everlite._text.template import Message, checked_messages

if TYPE_CHECKING:
    from everlite._api.model import Model

Prompt = str | Sequence[int] | Sequence[Message]


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


class Session:
    """Tokens that the model has seen, and their cache. Get one from `Model.session`.

    A session does one thing at a time: any call on it first stops an answer that is still streaming.
    """

    def __init__(self, model: "Model", cache: Cache) -> None:
        self._model, self._cache, self._scheduler = model, cache, model._scheduler
        self._messages: list[Message] = []
        self._answer: list[str] | None = None  # the text taken so far of the answer to those messages

    @property
    def tokens(self) -> list[int]:
        """Every token so far, the evicted ones too."""
        with self._scheduler.between_steps():
            return self._cache.tokens.tolist()

    @property
    def messages(self) -> list[Message]:
        """The chat so far, with as much of the last answer as was taken."""
        answer = [] if self._answer is None else [{"role": "assistant", "content": "".join(self._answer)}]
        return [*self._messages, *answer]

    @property
    def evictions(self) -> int:
        return self._cache.progress.evictions

    @property
    def held(self) -> int:
        """How many tokens the cache holds now; at most the context."""
        progress = self._cache.progress
        return progress.length - progress.dropped

    def feed(self, ids: Sequence[int]) -> None:
        """Reads tokens."""
        self._read(ids, logits=False)

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """Reads tokens, and returns what the model predicts after each: [len(ids), vocabulary]."""
        return self._read(ids, logits=True)

    def _read(self, ids: Sequence[int], logits: bool) -> NDArray[np.float32]:
        vocabulary, cache = self._model._manifest.vocabulary, self._cache
        ids = _checks.token_ids(ids, vocabulary)
        try:
            out = np.empty((len(ids) if logits else 0, vocabulary), np.float32)
        except MemoryError:
            raise Error(f"the logits of {len(ids)} tokens do not fit in memory; ask for fewer at a time") from None
        with self._scheduler.between_steps(cache):
            start = len(cache.tokens)
            cache.rule.require_room(start + len(ids))
            cache.tokens.extend(ids)
            self._scheduler.submit(job := Reading(cache, start, out))
        self._scheduler.wait(job)
        return out

    def generate(self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result:
        """`stream`, joined."""
        with self.stream(prompt, max_tokens, **choices) as stream:
            return results.join(stream)

    def stream(self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]) -> Stream:
        """Answers a prompt, a chunk at a time. With `max_tokens=None` only a stop ends the answer.

        Text or token ids are appended to the session. Chat messages are the whole conversation, or, if they hold no
        system or assistant message, its next turn. Either way only new tokens are read.
        """
        settings = options.settings(self._model._manifest, max_tokens, choices)
        cache, chatting = self._cache, is_chat(prompt)
        with self._scheduler.between_steps(cache):
            start = self._take_chat(prompt, settings) if chatting else self._take_plain(prompt)
            cache.unread_from(len(cache.tokens) - 1)  # the first token is chosen from the last one's logits
            job = Generation(cache, start, settings, self._model._detokenizer(continues=not chatting))
            self._scheduler.submit(job)
        answer = self._answer

        def on_chunk(chunk: Chunk) -> None:
            if answer is not None and chatting:
                answer.append(chunk.text)

        return Stream(self._scheduler, job, on_chunk)

    def _take_plain(self, prompt: object) -> int:
        cache, start = self._cache, len(self._cache.tokens)
        if isinstance(prompt, str):
            ids = self._model.tokenizer.encode(prompt, add_special_tokens=not start) if prompt else []
        else:
            ids = _checks.token_ids(prompt, self._model._manifest.vocabulary)
        if not ids and not start:
            raise Error("the prompt is empty; give some text, token ids or chat messages")
        self._admit(cache.rule, cache.tokens + array("i", ids), start)
        cache.tokens.extend(ids)
        return start

    def _take_chat(self, prompt: object, settings: Settings) -> int:
        model, cache = self._model, self._cache
        messages = chat.continued(self.messages, checked_messages(prompt))
        ids = model.tokenizer.encode_chat(messages, settings.template_variables)
        if not ids or not any(message["content"] for message in messages):
            raise Error("the prompt is empty; give at least one message some content")
        ids = _checks.token_ids(ids, model._manifest.vocabulary)
        system = chat.system_length(model.tokenizer, model._turns, messages, settings.template_variables)
        rule = chat.chat_rule(model._rule, model._turns, system)
        shared = chat.common_prefix(cache.tokens, ids)
        self._admit(rule, ids, shared)
        cache.set_rule(rule)
        cache.truncate(shared)
        cache.tokens.extend(ids[shared:])
        # The next request may spell this answer with other tokens, or leave it out.
        cache.set_bookmark(len(ids) - 1)
        self._messages, self._answer = messages, []
        return 0

    @staticmethod
    def _admit(rule: Rule, tokens: Sequence[int], old: int) -> None:
        """Refuses or warns, before anything changes, if the tokens from `old` on do not all fit."""
        rule.require_room(len(tokens))
        new, first = len(tokens) - old, max(old, rule.keep)
        if new > rule.context // 2 and (forgotten := rule.keep + rule.dropped_after(tokens) - first) > 0:
            warnings.warn(
                f"the prompt's {new} new tokens do not fit the context of {rule.context}, so {forgotten} of them are"
                " forgotten before the answer starts; raise the context to keep more",
                ContextWarning,
                stacklevel=4,
            )

"""Turns a prompt into a task on a sequence."""

from array import array
from collections import abc
from dataclasses import dataclass, replace
from typing import Any

from everlite._api import chat
from everlite._api.engine import Engine
from everlite._api.history import History
from everlite._api.options import Choices
from everlite._chat.forms import form_of, hidden_tokens
from everlite._chat.grammar import grammar
from everlite._chat.reader import Reader
from everlite._state.eviction import Rule
from everlite._state.sequence import Sequence
from everlite._tasks.generate import Generation, Settings
from everlite.common import checks
from everlite.common.arrays import common_prefix
from everlite.common.errors import Error, warn
from everlite.format.saved_session import Pin
from everlite.text.template import Message, checked_messages

Prompt = str | abc.Sequence[int] | abc.Sequence[Message]


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, abc.Mapping) for item in prompt[:1])


@dataclass(frozen=True)
class Request:
    """Made without touching a sequence, so that a bad prompt changes nothing and a long one holds up no step."""

    ids: "array[int]"  # all of the conversation for a chat; else what is appended
    settings: Settings
    messages: list[Message] | None = None
    rule: Rule | None = None  # a chat's
    hidden: frozenset[int] | None = None  # the tokens that its text leaves out, if not all the special ones
    pin: Pin | None = None  # a chat's

    @classmethod
    def of(cls, engine: Engine, prompt: object, choices: Choices, history: History | None = None) -> "Request":
        tokenizer = engine.tokenizer
        settings = choices.settings
        prefix = array("i", tokenizer.require_in_model(tokenizer.encode(settings.answer_prefix, False)))
        offer = choices.offer
        if not is_chat(prompt):
            if offer and offer.shown:
                raise Error("tools need a chat; give the prompt as a list of messages")
            first = not history or not history.length
            return cls(array("i", _plain_ids(engine, prompt, first)) + prefix, settings)._guided(engine, choices)
        messages = checked_messages(prompt)
        if history:
            messages = chat.continued(tokenizer, history, messages, settings.template_variables)

        def prepared(turns: list[Message]) -> tuple[list[Message], abc.Mapping[str, Any]]:
            if not offer:
                return turns, settings.template_variables
            return engine.dialect.prepared(turns, offer.shown, settings.template_variables)

        shown, variables = prepared(messages)
        ids = engine.encoder.encode(shown, variables) + prefix
        if not ids or not any(message["content"] for message in messages):
            raise Error("the prompt is empty; give at least one message some content")
        pin = history.pin if history else None
        if pin:
            pin = chat.repinned(pin, engine.turns, messages, ids, lambda turns: tokenizer.encode_chat(*prepared(turns)))
        system_tokens = chat.system_length(tokenizer, engine.turns, shown, variables)
        rule = chat.chat_rule(engine.rule, engine.turns, system_tokens, pin.tokens if pin else 0)
        return cls(ids, settings, messages, rule, pin=pin)._guided(engine, choices)

    @property
    def continues(self) -> bool:
        """Whether the answer has begun in the prompt."""
        return bool(self.settings.answer_prefix) or self.continues_message

    @property
    def continues_message(self) -> bool:
        return bool(self.messages and self.settings.template_variables.get("continue_final_message"))

    def _guided(self, engine: Engine, choices: Choices) -> "Request":
        """With the constraint and the reader that the choices ask for."""
        settings = self.settings
        form = None
        if choices.offer:
            variables = settings.template_variables
            form = form_of(engine.dialect, engine.tokenizer, self.ids, choices.offer, choices.schema, variables)
            settings = replace(settings, reader=Reader(form, self.continues))
        if form and (form.syntax or (form.schema and form.thinking != "none")):
            settings = replace(settings, constraint=engine.schemas.compile_grammar(grammar(form), choices.banned))
        elif choices.schema is not None:
            settings = replace(settings, constraint=engine.schemas.compile(choices.schema, choices.banned))
        return replace(self, settings=settings, hidden=hidden_tokens(engine.tokenizer, form) if form else None)

    def replace_tokens(self, engine: Engine, sequence: Sequence) -> Generation:
        """Call it between steps. The ids replace the sequence's tokens, of which a shared prefix stays read."""
        rule = self.rule or sequence.rule
        shared = common_prefix(sequence.tokens, self.ids)
        _check_fit(rule, self.ids, shared)
        sequence.follow(self.ids, len(self.ids), rule)
        # The next request may spell this answer with other tokens, or leave it out. After the user's next message, a
        # template may drop the thoughts of all the tool calls since the last, and only a snapshot can go back there.
        if self.messages and not (engine.manifest.recurrence and self._goes_on_with_tools(sequence)):
            sequence.set_bookmark(len(self.ids) - 1)
        return self._generation(engine, sequence, 0, shared, keeps_text=bool(self.messages))

    def _goes_on_with_tools(self, sequence: Sequence) -> bool:
        return bool(self.messages and self.messages[-1]["role"] == "tool") and sequence.bookmark is not None

    def append_tokens(self, engine: Engine, sequence: Sequence, keeps_text: bool) -> Generation:
        """Call it between steps."""
        old_length = len(sequence.tokens)
        if not old_length and not self.ids:  # another thread has rewound the session meanwhile
            raise _empty_prompt()
        sequence.tokens.extend(self.ids)
        _check_fit(sequence.rule, sequence.tokens, old_length)
        return self._generation(engine, sequence, old_length, old_length, keeps_text)

    def _generation(
        self, engine: Engine, sequence: Sequence, prompt_at: int, old_length: int, keeps_text: bool
    ) -> Generation:
        sequence.unread_from(len(sequence.tokens) - 1)  # the first token is chosen from the last one's logits
        detokenizer = engine.detokenizer(not self.messages or self.continues, self.hidden)
        return Generation(
            engine.backend,
            sequence,
            self.settings,
            detokenizer,
            prompt_at=prompt_at,
            old_length=old_length,
            keeps_text=keeps_text,
            chat=chat.as_chat(engine.tokenizer, self.messages or [], self.pin),
        )


def _empty_prompt() -> Error:
    return Error("the prompt is empty; give some text, token ids or chat messages")


def _plain_ids(engine: Engine, prompt: object, first: bool) -> list[int]:
    """`first` says that no tokens come before these."""
    ids = []
    if not isinstance(prompt, str):
        ids = checks.token_ids(prompt, engine.manifest.vocabulary)
    elif prompt:
        ids = engine.tokenizer.require_in_model(engine.tokenizer.encode(prompt, add_special_tokens=first))
    if first and not ids:
        raise _empty_prompt()
    return ids


def _check_fit(rule: Rule, tokens: abc.Sequence[int], old_length: int) -> None:
    """Refuses or warns if the tokens after the old ones do not all fit."""
    rule.require_room(len(tokens))
    new = len(tokens) - old_length
    if new <= rule.context // 2:
        return
    forgotten = rule.keep + rule.dropped_after(tokens) - max(old_length, rule.keep)
    if forgotten > 0:
        warn(
            f"the prompt's {new} new tokens do not fit the context of {rule.context}, so {forgotten} of them are"
            " forgotten before the answer starts; raise the context to keep more"
        )

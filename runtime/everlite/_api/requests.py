"""Turns a prompt into a job on a cache."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from everlite._api import chat
from everlite._api.generation import Generation
from everlite._api.options import Settings
from everlite._engine.cache import Cache
from everlite._engine.eviction import Rule
from everlite.common import checks
from everlite.common.arrays import common_prefix
from everlite.common.errors import Error, warn
from everlite.text.template import Message, checked_messages

if TYPE_CHECKING:
    from everlite._api.model import Model

Prompt = str | Sequence[int] | Sequence[Message]


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


@dataclass(frozen=True)
class Request:
    """Made without touching a cache, so that a bad prompt changes nothing and a long one holds up no step."""

    ids: "array[int]"  # all of the conversation for a chat; else what is appended
    settings: Settings
    messages: list[Message] | None = None
    rule: Rule | None = None  # a chat's

    @classmethod
    def of(
        cls, model: "Model", prompt: object, settings: Settings, history: Sequence[Message], first: bool
    ) -> "Request":
        """`first` says that the session has no tokens yet."""
        tokenizer, vocabulary, variables = model.tokenizer, model._manifest.vocabulary, settings.template_variables
        prefix = tokenizer.require_in_model(tokenizer.encode(settings.answer_prefix, add_special_tokens=False))
        if not is_chat(prompt):
            if isinstance(prompt, str):
                ids = tokenizer.require_in_model(tokenizer.encode(prompt, first)) if prompt else []
            else:
                ids = checks.token_ids(prompt, vocabulary)
            if not ids and first:
                raise Error("the prompt is empty; give some text, token ids or chat messages")
            return cls(array("i", ids + prefix), settings)
        messages = chat.continued(history, checked_messages(prompt))
        ids = tokenizer.require_in_model(tokenizer.encode_chat(messages, variables)) + prefix
        if not ids or not any(message["content"] for message in messages):
            raise Error("the prompt is empty; give at least one message some content")
        system = chat.system_length(tokenizer, model._turns, messages, variables)
        return cls(array("i", ids), settings, messages, chat.chat_rule(model._rule, model._turns, system))

    def start(self, model: "Model", cache: Cache, whole: bool) -> Generation:
        """Call it between steps. With `whole`, the ids replace the cache's tokens, of which a shared prefix stays."""
        rule, tokens = self.rule or cache.rule, self.ids if whole else cache.tokens + self.ids
        old = common_prefix(cache.tokens, tokens) if whole else len(cache.tokens)
        _check_fit(rule, tokens, old)
        cache.set_rule(rule)
        cache.truncate(old)
        cache.tokens.extend(tokens[old:])
        cache.prompt_length = len(tokens)
        if self.messages:  # the next request may spell this answer with other tokens, or leave it out
            cache.set_bookmark(len(tokens) - 1)
        cache.unread_from(len(tokens) - 1)  # the first token is chosen from the last one's logits
        detokenizer = model._detokenizer(continues=not self.messages or bool(self.settings.answer_prefix))
        return Generation(cache, 0 if whole else old, self.settings, detokenizer)


def _check_fit(rule: Rule, tokens: Sequence[int], old: int) -> None:
    """Refuses or warns if the tokens from `old` on do not all fit."""
    rule.require_room(len(tokens))
    new, first = len(tokens) - old, max(old, rule.keep)
    if new > rule.context // 2 and (forgotten := rule.keep + rule.dropped_after(tokens) - first) > 0:
        warn(
            f"the prompt's {new} new tokens do not fit the context of {rule.context}, so {forgotten} of them are"
            " forgotten before the answer starts; raise the context to keep more"
        )

"""Reduces a chat template to plain prefixes and suffixes, for runtimes that have no Jinja."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from everlite import Error
from everlite.common.arrays import common_prefix
from everlite.format.manifest import TEMPLATE, Affixes, Thoughts, TurnFormat
from everlite.text.settings import TextSettings
from everlite.text.template import ChatTemplate

_MARK = "\ue000"
_DATE = datetime(2026, 1, 1)  # for a template that prints today's, since an export must not depend on the day
_CHATS = [["user"], ["user", "assistant", "user"], ["user", "assistant", "user", "assistant", "user"]]
_THOUGHTS = [Thoughts("</think>", "nothing"), Thoughts("</think>", "newlines"), Thoughts("</think>", "space")]
_THOUGHTFUL_ANSWERS = ["<think>\nHm.\n</think>\n\n Yes. \n", "Hm.</think> No.</think>\tYes."]


def _rendered(template: ChatTemplate, roles: Sequence[str], texts: Sequence[str], answer: bool = True) -> str:
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return template.render(messages, {"add_generation_prompt": answer, "strftime_now": _DATE.strftime})


def _markup(template: ChatTemplate, *roles: str, answer: bool = True) -> list[str]:
    """What comes before, between and after the messages."""
    return re.split(rf"{_MARK}\d", _rendered(template, roles, [f"{_MARK}{i}" for i in range(len(roles))], answer))


def _shared(a: str, b: str) -> str:
    return a[: common_prefix([*map(ord, a)], [*map(ord, b)])]


def _shown(turns: TurnFormat, role: str, text: str) -> str:
    if turns.trim:
        text = text.strip()
    thoughts = turns.thoughts
    if role != "assistant" or not thoughts or thoughts.end not in text:
        return text
    rest = text.rpartition(thoughts.end)[2]
    return {"nothing": rest, "newlines": rest.lstrip("\n"), "space": rest.strip()}[thoughts.strip]


def _agrees(template: ChatTemplate, turns: TurnFormat, roles: Sequence[str], texts: Sequence[str] = ()) -> bool:
    texts = texts or [f" Line {i}.\n\nÉ, <b> " for i in range(len(roles))]
    result = turns.start
    if roles[0] != "system":
        result += turns.default_system
    for role, text in zip(roles, texts, strict=True):
        affixes = getattr(turns, role)
        result += affixes.prefix + _shown(turns, role, text) + affixes.suffix
    return result + turns.answer == _rendered(template, roles, texts)


def _with_thoughts(template: ChatTemplate, turns: TurnFormat) -> TurnFormat:
    """Adds how the template drops an earlier answer's thoughts, if it does so in a known way."""
    roles = ["user", "assistant", "user"]
    for thoughts in _THOUGHTS:
        candidate = replace(turns, thoughts=thoughts)
        with suppress(Error):
            if all(_agrees(template, candidate, roles, ["A", answer, "B"]) for answer in _THOUGHTFUL_ANSWERS):
                return candidate
    return turns


def turn_format(settings: TextSettings) -> TurnFormat | None:
    """None unless it renders sample chats as the template does."""
    source = settings.files.get(TEMPLATE)
    template = ChatTemplate(source.decode("utf-8-sig", "replace") if source else None, settings.special_tokens)
    try:
        opening, to_assistant, to_user, ending = _markup(template, "user", "assistant", "user")
        user_suffix = _shared(to_assistant, _markup(template, "user", answer=False)[-1])
        assistant_suffix = _shared(to_user, _markup(template, "user", "assistant", answer=False)[-1])
        user = Affixes(to_user.removeprefix(assistant_suffix), user_suffix)
        assistant = Affixes(to_assistant.removeprefix(user_suffix), assistant_suffix)
        if not opening.endswith(user.prefix):  # a system prompt is inside the first turn, so `opening` begins that one
            assistant = replace(assistant, suffix=to_user)
            user = replace(user, prefix="")
        bos = settings.special_tokens.get("bos_token", "")
        start = ""
        if opening.startswith(bos) and opening.removeprefix(bos).endswith(user.prefix):
            start = bos
        default = opening.removeprefix(start).removesuffix(user.prefix)
        answer = ending.removeprefix(user_suffix)
        trim = f" {_MARK} " not in _rendered(template, ["user"], [f" {_MARK} "])
        turns = TurnFormat(start, default, None, user, assistant, answer, trim)
        if not all(_agrees(template, turns, roles) for roles in _CHATS):
            return None
    except (Error, ValueError):  # it refuses these chats, or loses or repeats a message
        return None
    turns = _with_thoughts(template, turns)
    with suppress(Error, ValueError):
        before, after, _ = _markup(template, "system", "user")
        system = Affixes(before.removeprefix(start), after.removesuffix(user.prefix))
        with_system = replace(turns, system=system)
        if all(_agrees(template, with_system, ["system", *roles]) for roles in _CHATS):
            return with_system
    return turns

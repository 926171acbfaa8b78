"""A chat template, a system prompt and sampling defaults that take the place of the checkpoint's.

The system prompt goes into the template, so that every runtime and format that takes a template has it.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from everlite import Error
from everlite.common import checks, text_files
from everlite.format.manifest import TEMPLATE, SamplingDefaults
from everlite.text.sampling import RANGES
from everlite.text.settings import TextSettings
from everlite.text.template import ADDED_FOR_TOOLS, ChatTemplate
from everlite_export._notices import warn

_MOST_SYSTEM_CHARACTERS = 32_000
_SAMPLING_KEYS = [each.name for each in dataclasses.fields(SamplingDefaults)]
_QUESTION = {"role": "user", "content": "a1b2"}
_PROBE_SYSTEM = {"role": "system", "content": "c3d4"}
_WITH_SYSTEM = (
    "{%- set _system = SYSTEM -%}"
    "{%- if messages[0]['role'] not in ['system', 'developer'] -%}"
    "{%- set messages = [{'role': 'system', 'content': _system}] + messages -%}"
    f"{{%- elif '{ADDED_FOR_TOOLS}' in messages[0] -%}}"
    "{%- set _content = (_system ~ '\\n\\n' ~ messages[0]['content']) | trim -%}"
    "{%- set messages = [dict(messages[0], content=_content)] + messages[1:] -%}"
    "{%- endif -%}{{- '' }}"
)


@dataclass(frozen=True)
class Defaults:
    chat_template: str | None = None  # its source
    system: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(cls, chat_template: object, system: object, sampling: object) -> "Defaults":
        return cls(_template(chat_template), _system(system), _sampling(sampling))

    def recorded(self) -> dict[str, str]:
        """For the manifest's options. Empty if nothing is set."""
        result = {}
        if self.chat_template:
            result["chat_template"] = f"text with sha256 {_sha256(self.chat_template)[:16]}"
        if self.system:
            result["system"] = self.system
        if self.sampling:
            result["sampling"] = ", ".join(self.sampling)
        return result

    @property
    def digest(self) -> str:
        return _sha256(json.dumps(dataclasses.asdict(self)))[:8]

    def applied(self, settings: TextSettings) -> TextSettings:
        """`settings` were read with this chat template, since the stop tokens follow from it."""
        if self.chat_template:
            _require_shown(ChatTemplate(self.chat_template, settings.special_tokens), [_QUESTION])
        files = dict(settings.files)
        if self.system:
            files[TEMPLATE] = _with_system(settings, self.system).encode()
        sampling = dataclasses.replace(settings.sampling, **self.sampling)
        if not sampling.temperature and self.sampling.keys() & {"top_k", "top_p", "min_p"}:
            warn("the temperature is 0, so top_k, top_p and min_p do nothing until a caller raises it")
        return dataclasses.replace(settings, files=files, sampling=sampling)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _require_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # an argument that was not UTF-8
        raise Error(f"{name} is not valid Unicode at character {error.start}; correct it") from None


def _template(given: object) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        raise Error(f"chat_template must be a Jinja file, or the template itself, not {given!r:.40}")
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        _require_unicode("the chat template", given)
        return given
    source = text_files.read_text(given)
    if os.fspath(given).endswith(".json") or "{{" not in source:
        raise Error(f"{given} is not a Jinja template; give one such as a checkpoint's {TEMPLATE}")
    return source


def _system(given: object) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str) or not given.strip():
        raise Error(f"system must be some text, not {given!r:.40}")
    if len(given) > _MOST_SYSTEM_CHARACTERS:
        raise Error(f"the system prompt is over the limit of {_MOST_SYSTEM_CHARACTERS:,} characters; shorten it")
    _require_unicode("the system prompt", given)
    return given


def _sampling(given: object) -> dict[str, Any]:
    """In the manifest's order and types, so that equal settings get one name."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(key in _SAMPLING_KEYS for key in given):
        raise Error(f"sampling must map some of {', '.join(_SAMPLING_KEYS)} to numbers, not {given!r:.60}")
    values: dict[str, Any] = {}
    for key in _SAMPLING_KEYS:
        if key not in given:
            continue
        if key == "top_k":
            values[key] = checks.integer(key, given[key], 0)
        else:
            values[key] = float(checks.number(key, given[key], *RANGES[key]))
    return values


def _require_shown(template: ChatTemplate, messages: list[dict[str, str]]) -> None:
    text = template.render(messages, {})
    for message in messages:
        if message["content"] not in text:
            raise Error(f"the chat template leaves out a {message['role']} message; give one that prints it")


def _with_system(settings: TextSettings, system: str) -> str:
    if TEMPLATE not in settings.files:
        raise Error("the checkpoint has no chat template to put a system prompt in; give one with --chat-template")
    source = text_files.decode_utf8(settings.files[TEMPLATE], TEMPLATE)
    _require_shown(ChatTemplate(source, settings.special_tokens), [_PROBE_SYSTEM, _QUESTION])
    for token in settings.tokenizer.added_tokens.values():
        if token.special and token.content in system:  # in a template it would be markup, and in a message it is text
            raise Error(f"the system prompt spells the special token {token.content}; leave it out")
    # With `<` escaped, the prompt's tags are not taken for the template's own marks of thoughts.
    literal = json.dumps(system, ensure_ascii=False).replace("<", "\\u003c")
    result = _WITH_SYSTEM.replace("SYSTEM", literal) + source
    ChatTemplate(result, settings.special_tokens).render([_QUESTION], {})  # together they may pass a template's limits
    return result

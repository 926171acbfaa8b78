"""Finds a checkpoint's chat templates, wherever transformers has kept them, and makes one template of them."""

import re
from contextlib import suppress
from pathlib import Path

from everlite.common.errors import Error
from everlite.common.files import read_whole
from everlite.common.records import read_optional_json
from everlite.common.text_files import decode_utf8
from everlite.format.manifest import TEMPLATE
from everlite.text.template import ChatTemplate
from everlite.text.tokenizer_config import CONFIG

# transformers picks these two names by itself; any other must be asked for. A later file wins.
JINJA_FILES = {
    TEMPLATE: "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
PROCESSOR_FILE = "chat_template.json"

_NO_DEFAULT = "{{ raise_exception('it is for tool use only, so give tools') }}"
_BROKEN_TOOL_USE = "{{ raise_exception('its tool_use template does not compile, so give no tools') }}"
# Goes before a template that takes each content only as a list of parts.
AS_PARTS = (
    "{%- set _parts = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- set _parts.messages = _parts.messages + [dict(m, content=[{'type': 'text', 'text': m.content}])] -%}"
    "{%- endfor -%}{%- set messages = _parts.messages -%}"
)


def read_template(folder: Path, special_tokens: dict[str, str]) -> bytes | None:
    """The content of a bundle's chat_template.jinja. A checkpoint's only template is kept byte for byte."""
    files = {name: folder / file for file, name in JINJA_FILES.items() if (folder / file).exists()}
    templates = {}
    if "default" not in files:
        templates = _in_json(folder / CONFIG) or _of_processor(folder / PROCESSOR_FILE, special_tokens)
    for name, path in files.items():
        content = read_whole(path)
        templates[name] = decode_utf8(content, path)
        if files.keys() == {"default"}:
            return content or None
    source = templates.get("default", "")
    if "tool_use" in templates:
        source = _choice(source or _NO_DEFAULT, templates["tool_use"])
    try:
        return source.encode() or None
    except UnicodeEncodeError as error:  # JSON can spell half of a surrogate pair
        raise Error(f"the chat template is not valid Unicode at character {error.start}; correct it") from None


def _in_json(path: Path) -> dict[str, str]:
    """By name."""
    value = read_optional_json(path).get("chat_template")
    if not value:
        return {}
    if isinstance(value, list):
        value = {str(entry.get("name")): entry.get("template") for entry in value if isinstance(entry, dict)}
    if not isinstance(value, dict):
        value = {"default": value}
    templates = {name: value[name] for name in ("default", "tool_use") if value.get(name) is not None}
    if not all(isinstance(source, str) for source in templates.values()):
        raise Error(f"chat_template in {path.name} must be a string, or a list of named strings")
    return templates


def _of_processor(path: Path, special_tokens: dict[str, str]) -> dict[str, str]:
    return {name: taking_text(source, special_tokens) for name, source in _in_json(path).items()}


def taking_text(source: str, special_tokens: dict[str, str]) -> str:
    """Multimodal processors and LiteRT-LM hand a template content as parts, and some lose a plain string."""
    if not _prints_text(source, special_tokens) and _prints_text(AS_PARTS + source, special_tokens):
        return AS_PARTS + source
    return source


def _prints_text(source: str, special_tokens: dict[str, str]) -> bool:
    with suppress(Error):
        return "a1b2" in ChatTemplate(source, special_tokens).render([{"role": "user", "content": "a1b2"}], {})
    return False


def _choice(default: str, tool_use: str) -> str:
    """One template that chooses as transformers does, so that every reader of a bundle makes the same choice."""
    if not ChatTemplate(tool_use, {}).compiles():  # it must not take plain chats down with it
        tool_use = _BROKEN_TOOL_USE
    return (
        "{% if tools is defined and tools is not none %}\n"
        + _branch(tool_use)
        + "{% else %}\n"
        + _branch(default)
        + "{% endif %}"
    )


def _branch(source: str) -> str:
    """Jinja drops a template's last newline. It keeps its last spaces, which a block tag after them would strip."""
    return re.sub(r"(\r\n|\r|\n)\Z", "", source) + "{{ '' }}"

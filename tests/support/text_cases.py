"""The ways in which checkpoints have saved their tokenizers and templates, as files to write."""

import json

from support import tiny

NAMES = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|im_end|>"}
CONFIG = NAMES | {"chat_template": tiny.TEMPLATE}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Sun & <wind>", "parameters": {}}}]
# Each begins and ends with white space that Jinja treats specially there.
PLAIN = "  {% set n = messages | length %}\n{{ n }} plain: {{ messages[-1].content }}\n\n"
TOOL_USE = "\n{% macro show(t) %}{{ t.function.name }}{% endmacro %}{% for t in tools %}{{ show(t) }}{% endfor %}!\n  "


def write(folder, files):
    """A tiny tokenizer and the `files`, each of bytes, text or JSON. None leaves a file out."""
    for name, content in ({"tokenizer.json": tiny.tokenizer_json()} | files).items():
        if isinstance(content, dict):
            content = json.dumps(content)
        if isinstance(content, str):
            content = content.encode()
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return folder


def tokenizer_with(*contents, special=False):
    """The tiny tokenizer with more added tokens, from id 261."""
    spec = tiny.tokenizer_json()
    last = spec["added_tokens"][-1]
    for index, content in enumerate(contents, last["id"] + 1):
        spec["added_tokens"].append(last | {"id": index, "content": content, "special": special})
    return spec


def named(**templates):
    return NAMES | {"chat_template": [{"name": name, "template": source} for name, source in templates.items()]}


TOOL_USE_LAYOUTS = {
    "list": {"tokenizer_config.json": named(rag="unused", default=PLAIN, tool_use=TOOL_USE)},
    "object": {"tokenizer_config.json": NAMES | {"chat_template": {"default": PLAIN, "tool_use": TOOL_USE}}},
    "files": {
        "tokenizer_config.json": CONFIG,
        "chat_template.jinja": PLAIN.replace("\n", "\r\n"),
        "additional_chat_templates/tool_use.jinja": TOOL_USE,
    },
}

"""What a checkpoint says about text: tokenizer, chat template, stop tokens and sampling defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everlite import _checks
from everlite._errors import Error
from everlite._store.files import read_whole
from everlite._store.manifest import TEMPLATE, TOKENIZER, SamplingDefaults
from everlite._store.records import read_json
from everlite._text.sampling import RANGES
from everlite._text.tokenizer import Tokenizer

FILES = [  # every file that is read here
    TOKENIZER,
    TEMPLATE,
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "config.json",
]


@dataclass(frozen=True)
class TextSettings:
    tokenizer: Tokenizer
    files: dict[str, bytes]  # for the bundle, byte for byte
    special_tokens: dict[str, str]
    stop_tokens: list[int]
    sampling: SamplingDefaults


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _template(folder: Path, settings: dict[str, Any]) -> bytes | None:
    if (folder / TEMPLATE).exists():
        return read_whole(folder / TEMPLATE)
    template = settings.get("chat_template")
    if isinstance(template, list):  # named templates
        named = (t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default")
        template = next(named, None)
    if template is not None and not isinstance(template, str):
        raise Error("chat_template in tokenizer_config.json must be a string")
    return template.encode(errors="replace") if template else None


def _sampling(generation: dict[str, Any]) -> SamplingDefaults:
    given = dict(vars(SamplingDefaults(temperature=1.0)))
    given |= {key: generation[key] for key in given if generation.get(key) is not None}
    values: dict[str, Any] = {"top_k": _checks.integer("the checkpoint's top_k", given.pop("top_k"), 0)}
    values |= {key: _checks.number(f"the checkpoint's {key}", value, *RANGES[key]) for key, value in given.items()}
    if not generation.get("do_sample"):
        values["temperature"] = 0.0
    return SamplingDefaults(**values)


def read_text_settings(file: Path, vocabulary: int, overlay: Path | None = None) -> TextSettings:
    """`file` is a tokenizer.json, with the checkpoint's other files beside it."""
    folder, config = file.parent, _optional(file.with_name("config.json"))
    if not file.is_file():
        raise Error(f"the checkpoint has no {TOKENIZER}; save its tokenizer with transformers, which writes one")
    settings = _optional(folder / "special_tokens_map.json") | _optional(folder / "tokenizer_config.json")
    generation = _optional(folder / "generation_config.json") or config
    source, template = read_whole(file), _template(folder, settings)
    named = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")}
    special_tokens = {name: text for name, text in sorted(named.items()) if isinstance(text, str)}
    tokenizer = Tokenizer(source.decode("utf-8-sig", "replace"), None, special_tokens, vocabulary)

    eos = generation.get("eos_token_id", config.get("eos_token_id"))
    try:
        stops = _checks.token_ids([] if eos is None else eos if isinstance(eos, list) else [eos], vocabulary)
    except Error as error:
        raise Error(f"the checkpoint's eos_token_id is wrong: {error}") from None
    # Many chat models end a turn with the tokenizer's end token and leave it out of the generation settings.
    eos_text = special_tokens.get("eos_token", "")
    if eos_text and template and (b"eos_token" in template or eos_text.encode() in template):
        ids = tokenizer.encode(eos_text, add_special_tokens=False)
        stops += ids if len(ids) == 1 and ids[0] < vocabulary else []
    files = {TOKENIZER: source} | ({TEMPLATE: template} if template else {})
    return TextSettings(tokenizer, files, special_tokens, sorted(set(stops)), _sampling(generation))

"""What a container, or the files beside a bare graph, say about text: its start and stop tokens, template, sampling."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from everlite._errors import Error, extra
from everlite._store.files import read_whole
from everlite._store.manifest import PIECES, TEMPLATE, TOKENIZER, SamplingDefaults
from everlite._text.pieces import PieceTokenizer
from everlite._text.settings import read_text_settings
from everlite._text.tokenizer import Tokenizer

_GREEDY = 3
# LiteRT-LM hands a template each content as a list of parts, and some take nothing else.
_AS_PARTS = (
    "{%- set _parts = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- set _parts.messages = _parts.messages + [dict(m, content=[{'type': 'text', 'text': m.content}])] -%}"
    "{%- endfor -%}{%- set messages = _parts.messages -%}"
)


@dataclasses.dataclass
class Text:
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    sampling: SamplingDefaults
    start_token: int | None = None
    stop_strings: list[str] = dataclasses.field(default_factory=list)


def message(module: str, kind: str, data: bytes) -> Any:
    """One that cannot be parsed counts as empty: MediaPipe writes another message under the same name."""
    message_type = getattr(extra(f"litert_lm_builder.runtime.proto.{module}_pb2", "litertlm"), kind)
    try:
        return message_type.FromString(data)
    except (extra("google.protobuf.message", "litertlm").DecodeError, UnicodeDecodeError):
        return message_type()


def from_files(place: Path, folder: Path, vocabulary: int) -> Text | None:
    """Copies a tokenizer into `folder`. A `tokenizer.json` brings the settings that lie beside it."""
    file = next((path for path in (place, place / TOKENIZER, place / PIECES) if path.is_file()), None)
    if not file:
        raise Error(f"it has no tokenizer, and there is no {TOKENIZER} or {PIECES} at {place}; name one (--tokenizer)")
    for name in (TOKENIZER, PIECES):
        (folder / name).unlink(missing_ok=True)
    if file.suffix.lower() != ".json":
        (folder / PIECES).write_bytes(read_whole(file))
        return None
    settings = read_text_settings(file, vocabulary)
    for name, content in settings.files.items():
        (folder / name).write_bytes(content)
    return Text(settings.stop_tokens, settings.special_tokens, settings.sampling)


def _affix_template(affixes: Any) -> str:
    roles = {"user": affixes.user, "assistant": affixes.model, "system": affixes.system}
    table = json.dumps({role: [part.prefix, part.suffix] for role, part in roles.items()}, ensure_ascii=False)
    return (
        f"{{% set affixes = {table} %}}"
        "{% for m in messages %}{{ affixes[m.role] | join(m.content) }}{% endfor %}"
        "{% if add_generation_prompt %}{{ affixes.assistant[0] }}{% endif %}"
    )


def _opened(folder: Path, template: str | None, special_tokens: dict[str, str], vocabulary: int) -> Tokenizer:
    if (folder / TOKENIZER).exists():
        return Tokenizer((folder / TOKENIZER).read_text("utf-8-sig", "replace"), template, special_tokens, vocabulary)
    return PieceTokenizer((folder / PIECES).read_bytes(), [], template, special_tokens, vocabulary)


def from_metadata(data: bytes, folder: Path, vocabulary: int) -> Text:
    """Also writes the template into `folder`."""
    metadata = message("llm_metadata", "LlmMetadata", data)
    template = metadata.jinja_prompt_template or None
    if not template and metadata.HasField("prompt_templates"):
        template = _affix_template(metadata.prompt_templates)
    tokenizer = _opened(folder, template, {}, vocabulary)

    def ids(token: Any) -> list[int]:
        found = tokenizer.encode(token.token_str, add_special_tokens=False) if token.token_str else token.token_ids.ids
        return [i for i in found if 0 <= i < vocabulary]

    start, stops = ids(metadata.start_token)[-1:], [ids(token) for token in metadata.stop_tokens]
    if isinstance(tokenizer, PieceTokenizer) and not any(stops):
        pieces = tokenizer._backend.whole
        start, stops = start or [pieces.bos_id()] * (pieces.bos_id() >= 0), [[pieces.eos_id()] * (pieces.eos_id() >= 0)]
    single = sorted({stop[0] for stop in stops if len(stop) == 1})
    longer = {tokenizer.decode(stop, False) for stop in stops if len(stop) > 1 and not set(stop) & set(single)}
    first_stop = next((stop for stop in stops if len(stop) == 1), [])
    special = {
        name: tokenizer.decode(i, False) for name, i in {"bos_token": start, "eos_token": first_stop}.items() if i
    }
    if template:
        try:
            takes_text = "a1b2" in tokenizer._template.render([{"role": "user", "content": "a1b2"}], special)
        except Error:
            takes_text = False
        (folder / TEMPLATE).write_text(template if takes_text else _AS_PARTS + template, "utf-8")
    given = metadata.sampler_params
    sampling = SamplingDefaults()
    if given.type != _GREEDY and given.k != 1 and 0 < given.temperature < 100:
        sampling = SamplingDefaults(given.temperature, max(given.k, 0), given.p if 0 < given.p <= 1 else 1.0)
    return Text(single, special, sampling, next(iter(start), None), sorted(filter(None, longer)))

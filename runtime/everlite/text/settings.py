"""What a checkpoint says about text: tokenizer, chat template, stop tokens and sampling defaults."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from everlite.common import checks
from everlite.common.errors import Error
from everlite.common.files import read_whole
from everlite.common.records import read_optional_json
from everlite.common.text_files import decode_utf8
from everlite.format.manifest import TEMPLATE, TOKENIZER, SamplingDefaults
from everlite.text import added_tokens, template_files, tokenizer_config
from everlite.text.sampling import RANGES
from everlite.text.template import ChatTemplate
from everlite.text.tokenizer import Tokenizer
from everlite.text.tokenizer_config import TokenizerConfig

_GENERATION_CONFIG = "generation_config.json"
_MODEL_CONFIG = "config.json"
FILES = [  # every file that is read here
    TOKENIZER,
    *template_files.JINJA_FILES,
    template_files.PROCESSOR_FILE,
    tokenizer_config.CONFIG,
    tokenizer_config.SPECIAL_TOKENS_MAP,
    tokenizer_config.ADDED_TOKENS,
    _GENERATION_CONFIG,
    _MODEL_CONFIG,
]
_PROBE_ANSWER = "a1b2"


@dataclass(frozen=True)
class TextSettings:
    tokenizer: Tokenizer
    files: dict[str, bytes]  # for the bundle: the checkpoint's own bytes, unless another of its files amends them
    special_tokens: dict[str, str]
    stop_tokens: list[int]
    sampling: SamplingDefaults
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)


def read_text_settings(
    file: Path, vocabulary: int, overlay: Path | None = None, chat_template: str | None = None
) -> TextSettings:
    """`file` is a tokenizer.json, with the checkpoint's other files beside it.

    `overlay` is an adapter's folder. Its tokenizer, template and generation settings each win over the checkpoint's.
    `chat_template` is a template's source, and wins over both.
    """
    checkpoint = file.parent
    folders = [checkpoint]
    if overlay:
        folders.append(overlay)
        if (overlay / TOKENIZER).is_file():
            file = overlay / TOKENIZER
    _require_tokenizer(file)

    config = _tokenizer_config(folders, file.parent)
    special_tokens = config.special_tokens
    files = {}
    template = None
    for folder in reversed(folders):
        content = chat_template.encode() if chat_template else template_files.read_template(folder, special_tokens)
        if content:
            files[TEMPLATE] = content
            template = decode_utf8(content, TEMPLATE)
            break
    tokenizer, files[TOKENIZER] = _tokenizer(file, config, template, vocabulary)

    generation = _generation_config(folders)
    stops = _eos_token_ids(generation, vocabulary)
    # Many chat models end a turn with the tokenizer's end token and leave it out of the generation settings. So does
    # an adapter that was trained with another end token than its checkpoint's.
    eos = special_tokens.get("eos_token", "")
    in_template = template is not None and ("eos_token" in template or eos in template)
    if in_template or (overlay and eos != _tokenizer_config([checkpoint], checkpoint).special_tokens.get("eos_token")):
        ids = tokenizer.encode(eos, add_special_tokens=False)
        if len(ids) == 1:
            stops += ids
    stops += _end_of_turn(ChatTemplate(template, special_tokens), tokenizer)
    return TextSettings(
        tokenizer,
        files,
        special_tokens,
        stop_tokens=sorted({token for token in stops if token < vocabulary}),
        sampling=_sampling(generation),
        suppress_tokens=_suppressed(generation, "suppress_tokens", vocabulary),
        begin_suppress_tokens=_suppressed(generation, "begin_suppress_tokens", vocabulary),
    )


def read_tokenizer(folder: Path, vocabulary: int) -> tuple[Tokenizer, bytes]:
    """For a model that generates nothing: the tokenizer alone, and its file for the bundle."""
    _require_tokenizer(folder / TOKENIZER)
    return _tokenizer(folder / TOKENIZER, _tokenizer_config([folder], folder), None, vocabulary)


def _require_tokenizer(file: Path) -> None:
    if not file.is_file():
        raise Error(f"the checkpoint has no {TOKENIZER}; save its tokenizer with transformers, which writes one")


def _tokenizer_config(folders: list[Path], tokenizer_folder: Path) -> TokenizerConfig:
    config = TokenizerConfig()
    for folder in folders:
        # What the checkpoint says of its own tokenizer does not hold for an adapter's. The names of its special tokens
        # stand in only for an adapter that has no config.
        if folder == tokenizer_folder:
            has_config = (folder / tokenizer_config.CONFIG).exists()
            config = TokenizerConfig(named={} if has_config else config.named)
        config.read(folder)
    return config


def _tokenizer(file: Path, config: TokenizerConfig, template: str | None, vocabulary: int) -> tuple[Tokenizer, bytes]:
    """The tokenizer, and a tokenizer.json from which any runtime gets the same one."""
    content = read_whole(file)
    source = decode_utf8(content, file)
    tokenizer = Tokenizer(source, template, config.special_tokens, vocabulary)
    present = {token.content: token for token in tokenizer.added_tokens.values()}
    changes = config.changes(present)
    if changes:
        tokenizer = Tokenizer(added_tokens.edited(source, add=changes), template, config.special_tokens, vocabulary)
    if tokenizer.source != source:
        content = tokenizer.source.encode()
    return tokenizer, content


def _end_of_turn(template: ChatTemplate, tokenizer: Tokenizer) -> list[int]:
    """The added token that the template puts after an answer, if any. Some have only the next turn's marker there."""
    question = {"role": "user", "content": "Hello"}
    answer = {"role": "assistant", "content": _PROBE_ANSWER}
    for chat in ([question, answer], [question, answer, question]):
        with suppress(Error):  # there is no template, or it refuses this chat
            text = template.render(chat, {"add_generation_prompt": False})
            ending = text.partition(_PROBE_ANSWER)[2].strip()
            if ending:
                first = tokenizer.encode(ending, add_special_tokens=False)[:1]
                return [token for token in first if token in tokenizer.added_tokens]
    return []


def _generation_config(folders: list[Path]) -> dict[str, Any]:
    """The last generation_config.json, or else config.json. One that names no end token keeps the one before."""
    config = read_optional_json(folders[0] / _MODEL_CONFIG)
    generation = {key: value for key, value in config.items() if value is not None}
    if isinstance(config.get("text_config"), dict):  # a multimodal wrapper
        generation = config["text_config"] | generation
    for folder in folders:
        own = read_optional_json(folder / _GENERATION_CONFIG)
        if own:
            generation = {"eos_token_id": generation.get("eos_token_id")} | own
    return generation


def _eos_token_ids(generation: dict[str, Any], vocabulary: int) -> list[int]:
    eos = generation.get("eos_token_id")
    if eos is None:
        return []
    try:
        return checks.token_ids(eos if isinstance(eos, list) else [eos], vocabulary)
    except Error as error:
        raise Error(f"the checkpoint's eos_token_id is wrong: {error}") from None


def _suppressed(generation: dict[str, Any], key: str, vocabulary: int) -> list[int]:
    """An id that the model lacks is never chosen anyway, and transformers passes over it too."""
    ids = generation.get(key) or []
    if not isinstance(ids, list) or not all(type(token) is int for token in ids):
        raise Error(f"the checkpoint's {key} must be a list of token ids, not {ids!r:.40}")
    return sorted({token for token in ids if 0 <= token < vocabulary})


def _sampling(generation: dict[str, Any]) -> SamplingDefaults:
    given = dict(vars(SamplingDefaults(temperature=1.0)))
    given |= {key: generation[key] for key in given if generation.get(key) is not None}
    values: dict[str, Any] = {"top_k": checks.integer("the checkpoint's top_k", given.pop("top_k"), 0)}
    values |= {key: checks.number(f"the checkpoint's {key}", value, *RANGES[key]) for key, value in given.items()}
    if not generation.get("do_sample"):
        values["temperature"] = 0.0
    return SamplingDefaults(**values)

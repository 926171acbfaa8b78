"""What the files beside a tokenizer.json say about its tokens, read as transformers reads them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from everlite.common.errors import Error
from everlite.common.records import read_optional_json
from everlite.text import added_tokens
from everlite.text.added_tokens import AddedToken

CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"

_DECODER = "added_tokens_decoder"
# transformers adds the named tokens that a tokenizer lacks in this order, which decides their ids.
_STANDARD_NAMES = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"]


@dataclass
class TokenizerConfig:
    named: dict[str, AddedToken | None] = field(default_factory=dict)  # such as eos_token; None where it is unset
    listed: list[AddedToken] = field(default_factory=list)  # their flags win over tokenizer.json's
    implied: list[AddedToken] = field(default_factory=list)  # added only if tokenizer.json lacks them

    @property
    def special_tokens(self) -> dict[str, str]:
        """The variables that a chat template gets."""
        return {name: token.content for name, token in sorted(self.named.items()) if token}

    def read(self, folder: Path) -> None:
        """Takes in a folder's files, which win over those read before."""
        config = read_optional_json(folder / CONFIG)
        legacy = read_optional_json(folder / SPECIAL_TOKENS_MAP)
        settings = config | legacy
        if _DECODER in config:  # it was saved by a release that no longer heeds the legacy files
            settings = legacy | config
        self._read_names(settings)
        extra = _extra_special_tokens(settings)
        if _DECODER in config:
            self.listed += _decoder_tokens(config[_DECODER])
        else:
            special = {*self.special_tokens.values(), *(token.content for token in extra)}
            ids = read_optional_json(folder / ADDED_TOKENS)
            entries = [(index, added_tokens.parse(text, ADDED_TOKENS, text in special)) for text, index in ids.items()]
            self.implied += added_tokens.in_id_order(entries, ADDED_TOKENS)
        names = dict.fromkeys([*_STANDARD_NAMES, *self.named])
        self.implied += filter(None, map(self.named.get, names))
        self.implied += extra

    def _read_names(self, settings: dict[str, Any]) -> None:
        if isinstance(settings.get("extra_special_tokens"), dict):
            settings = settings | settings["extra_special_tokens"]
        for name, value in settings.items():
            if not name.endswith("_token"):
                continue
            if value is None:
                self.named[name] = None
            elif isinstance(value, str) or (isinstance(value, dict) and "content" in value):  # not add_bos_token
                self.named[name] = added_tokens.parse(value, name, special=True)

    def changes(self, present: Mapping[str, AddedToken]) -> list[AddedToken]:
        """The tokens that transformers adds to a tokenizer.json with those `present`, or gives other flags."""
        named = set(self.special_tokens.values())
        changes = {}
        for token in self.listed:
            if token != present.get(token.content):
                changes[token.content] = dataclasses.replace(token, special=token.special or token.content in named)
        for token in self.implied:
            if token.content not in present:
                changes.setdefault(token.content, token)
        return [token for token in changes.values() if token.content]


def _decoder_tokens(decoder: object) -> list[AddedToken]:
    if not isinstance(decoder, dict):
        raise Error(f"{_DECODER} in {CONFIG} must map ids to tokens; save the tokenizer again")
    entries = [(index, added_tokens.parse(entry, f"{_DECODER}.{index:.20}")) for index, entry in decoder.items()]
    return added_tokens.in_id_order(entries, _DECODER)


def _extra_special_tokens(settings: Mapping[str, Any]) -> list[AddedToken]:
    """The special tokens that have no name."""
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if settings.get(key) and isinstance(settings[key], list):
            return [added_tokens.parse(entry, key, special=True) for entry in settings[key]]
    return []

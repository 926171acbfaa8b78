"""Turns texts into the tokens that an embedding model reads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from everlite.common.errors import Error
from everlite.format.embedding import EmbeddingManifest
from everlite.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Text:
    ids: list[int]
    uncut: int  # tokens
    first_pooled: int  # the index of a token


def _checked_texts(texts: Any) -> list[str]:
    if (
        isinstance(texts, str | bytes | Mapping | set)
        or not isinstance(texts, Iterable)
        or not getattr(texts, "ndim", 1)
    ):
        raise Error(f"texts must be a list of strings, even for one text, not {texts!r:.40}")
    listed = list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise Error(f"texts[{index}] must be a string, not {text!r:.40}")
    return listed


class TextReader:
    def __init__(self, manifest: EmbeddingManifest, tokenizer: Tokenizer, context: int) -> None:
        self._framing = manifest.framing
        self._include_prompt = manifest.pooling.include_prompt
        self._tokenizer = tokenizer
        self._room = context - len(self._framing.prefix) - len(self._framing.suffix)

    def read(self, texts: object, prompt_name: object, prompt: object) -> list[Text]:
        chosen = self._prompt(prompt_name, prompt)
        first_pooled = 0
        if chosen and not self._include_prompt:
            first_pooled = len(self._framing.prefix) + len(self._tokenizer.encode(chosen, add_special_tokens=False))
        return [self._text(chosen + text, first_pooled) for text in _checked_texts(texts)]

    def _prompt(self, name: object, prompt: object) -> str:
        prompts = self._framing.prompts
        if prompt is not None and name is not None:
            raise Error("give a prompt or a prompt_name, not both")
        if prompt is not None:
            if not isinstance(prompt, str):
                raise Error(f"prompt must be a string, not {prompt!r:.40}")
            return prompt
        if name is None:
            name = self._framing.default_prompt
        if name is None:
            return ""
        if not isinstance(name, str) or name not in prompts:
            known = ", ".join(prompts) or "none, so give the prompt itself"
            raise Error(f"this model has no prompt named {name!r:.40}; it has {known}")
        return prompts[name]

    def _text(self, text: str, first_pooled: int) -> Text:
        framing = self._framing
        own = self._tokenizer.encode(text, add_special_tokens=False)
        kept = own[: self._room] if framing.truncation_side == "right" else own[-self._room :]
        ids = self._tokenizer.require_in_model([*framing.prefix, *kept, *framing.suffix])
        if len(ids) <= first_pooled:
            raise Error(f"the text {text!r:.40} leaves this model no token to pool; leave it out")
        return Text(ids, len(ids) + len(own) - len(kept), first_pooled)

"""Text to token ids and back, with the checkpoint's own `tokenizer.json`."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from everlite.common import checks, machine
from everlite.common.errors import Error, first_line
from everlite.text import added_tokens
from everlite.text.added_tokens import AddedToken
from everlite.text.template import ChatTemplate, Message, checked_messages

# Unicode sets this character aside for a program's own use. It marks where a message quoted a special token.
_QUOTE = "\ufdd0"
_END = _QUOTE + "2"  # of a message that is to be continued
_MAX_DEPTH = 64
# Before 1.0 the library takes this much memory for each character, and ends the process if it cannot have it.
_BYTES_A_CHARACTER = 160 if tokenizers.__version__.startswith("0.") else 0
_ALWAYS_AFFORDABLE = 50_000_000  # bytes


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of the tokens, as its one group."""
    longest_first = sorted(tokens, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
    return re.compile(f"({alternatives})")


class Markup(str):
    """A message's text in which special tokens count as such. Whatever came from a user is quoted already."""


def _map_text(value: Any, change: Any) -> Any:
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    if isinstance(value, str) and not isinstance(value, Markup):
        return change(value)
    return value


def copied(value: Any) -> Any:
    """Of messages or variables, so that it shares no container with them."""
    checks.nesting("the chat", value, _MAX_DEPTH)
    return _map_text(value, lambda text: text)


class Tokenizer:
    """A model's tokenizer and chat template. Get it from `Model.tokenizer`."""

    def __init__(
        self,
        source: str,
        template: str | None,
        special_tokens: Mapping[str, str],
        vocabulary: int,
        start: int | None = None,
    ) -> None:
        """Every prompt begins with `start`, if there is one, whatever the tokenizer and the template do."""
        self.source = source
        self._vocabulary = vocabulary
        self._start = start
        self.template = ChatTemplate(template, special_tokens)
        self._bos = special_tokens.get("bos_token")
        self._backend = self._load()
        self.added_tokens = self._read_added_tokens()
        # A tokenizer can have added tokens that the model has no rows for. Without them, text that spells one stays
        # text. Those that mark up a chat are kept, so that a chat fails instead of being misread.
        markup = " ".join([template or "", self._bos or "", special_tokens.get("eos_token", "")])
        missing = {t.content for i, t in self.added_tokens.items() if i >= vocabulary and t.content not in markup}
        if missing and source:
            self.source = added_tokens.edited(source, remove=missing)
            self._backend = self._load()
            self.added_tokens = self._read_added_tokens()

    @property
    def source(self) -> str:
        """The text of `tokenizer.json`. It is kept as UTF-8, in a third of the memory."""
        return self._source.decode("utf-8", "surrogatepass")

    @source.setter
    def source(self, text: str) -> None:
        self._source = text.encode("utf-8", "surrogatepass")

    def _read_added_tokens(self) -> dict[int, AddedToken]:
        added = getattr(self._backend, "added_tokens", None)  # tokenizers 1.0 and later
        if added is None:
            added = self._backend.get_added_tokens_decoder()
        return {
            index: AddedToken(t.content, t.single_word, t.lstrip, t.rstrip, t.normalized, t.special)
            for index, t in added.items()
        }

    def _load(self) -> Any:
        try:
            backend: Any = tokenizers.Tokenizer.from_str(self.source)
            if hasattr(backend, "compile"):  # tokenizers 1.0 and later
                backend.padding = backend.truncation = None
                return backend.compile()
        except Exception as error:  # the library raises bare Exceptions
            raise Error(
                f"tokenizers {tokenizers.__version__} cannot read tokenizer.json: {first_line(error)}"
            ) from None
        backend.no_padding()
        backend.no_truncation()
        return backend

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Adds the model's BOS, if it has one and the text does not begin with it."""
        ids = list(self._backend.encode(_checked(text), add_special_tokens=bool(add_special_tokens)).ids)
        if not add_special_tokens:
            return ids
        if not self._bos or not text.startswith(self._bos):
            return self._started(ids)
        is_doubled = ids[:2] == ids[:1] * 2 and not text.startswith(self._bos * 2)
        if is_doubled:
            return ids[1:]
        return ids

    def _started(self, ids: list[int]) -> list[int]:
        if self._start is None or ids[:1] == [self._start]:
            return ids
        return [self._start, *ids]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.decode_ids(checks.token_ids(ids, self._vocabulary), skip_special_tokens)

    def decode_ids(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        """As `decode`, for ids that are known to be in range."""
        return str(self._backend.decode(ids, skip_special_tokens=bool(skip_special_tokens)))

    def require_in_model(self, ids: list[int]) -> list[int]:
        """For ids that this tokenizer made."""
        if max(ids, default=0) >= self._vocabulary:
            token = max(ids)
            raise Error(
                f"the prompt needs token {token} ({self.decode_ids([token], False)!r:.40}), and the model has only"
                f" {self._vocabulary}; export it with the tokenizer and the embeddings that it was trained with"
            )
        return ids

    def same_tokens(self, other: "Tokenizer") -> bool:
        """Whether each id means the same in both. Either may have added more at the end."""
        if not isinstance(other, Tokenizer):
            raise Error(f"other must be a Tokenizer, not {other!r:.40}")
        if self.source == other.source:
            return True
        if not other.source:
            return False
        ours = json.loads(self.source)
        theirs = json.loads(other.source)
        if ours["model"].get("vocab") != theirs["model"].get("vocab"):
            return False
        pairs = zip(ours.get("added_tokens") or [], theirs.get("added_tokens") or [], strict=False)
        return all(a["content"] == b["content"] for a, b in pairs)

    def encode_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> list[int]:
        """The prompt for the assistant's next turn. `variables`, such as `tools`, go to the template.

        A special token that is spelled out inside a message stays text, so no message can forge a turn. With the
        variable `continue_final_message`, the prompt ends where the last message's content does.
        """
        if variables is not None and not isinstance(variables, Mapping):
            raise Error(f"variables must map names to values, not {variables!r:.40}")
        text = self._render(*self.quoted([checked_messages(messages), variables or {}]))
        if _QUOTE not in text:
            return self._started(self.encode(text, add_special_tokens=False))
        ids: list[int] = []
        parts = self._special_pattern.split(text)  # text, token, text, ..., text
        for before, part, after in zip(["", *parts[1::2]], parts[::2], [*parts[1::2], ""], strict=True):
            if before and self._specials[before][1].rstrip:
                part = part.lstrip()
            if after and self._specials[after][1].lstrip:
                part = part.rstrip()
            ids += self.encode_plain(part.replace(_QUOTE + "0", "").replace(_QUOTE + "1", _QUOTE))
            if after:
                ids.append(self._specials[after][0])
        return self._started(ids)

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if not variables.get("continue_final_message"):
            return self.template.render(messages, variables)
        *earlier, last = messages
        marked = {**last, "content": last["content"] + _END}
        text, found, _ = self.template.render(
            [*earlier, marked], variables | {"add_generation_prompt": False}
        ).rpartition(_END)
        if not found:
            raise Error("the model's chat template leaves the last message out, so it cannot be continued")
        return text

    def quoted(self, value: Any) -> Any:
        """A copy, in whose strings no special token is left whole."""
        checks.nesting("the chat", value, _MAX_DEPTH)
        return _map_text(value, self._quote)

    def _quote(self, text: str) -> str:
        text = text.replace(_QUOTE, _QUOTE + "1")
        while self._special_pattern.search(text):  # again, for tokens that overlap
            text = self._special_pattern.sub(lambda match: f"{match[0][0]}{_QUOTE}0{match[0][1:]}", text)
        return text

    @functools.cached_property
    def _specials(self) -> dict[str, tuple[int, AddedToken]]:
        added = self.added_tokens.items()
        return {token.content: (index, token) for index, token in added if token.special and len(token.content) > 1}

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return any_of(self._specials)

    @functools.cached_property
    def _plain_backend(self) -> Any:
        """Before tokenizers 1.0 this is a setting of the whole object, which other threads are using."""
        backend = self._load()
        backend.encode_special_tokens = True
        return backend

    def encode_plain(self, text: str) -> list[int]:
        """Text that spells a special token stays text."""
        if hasattr(self._backend, "encode_special_tokens"):
            return list(self._plain_backend.encode(_checked(text), add_special_tokens=False).ids)
        return list(self._backend.encode(_checked(text), add_special_tokens=False, encode_special_tokens=True).ids)


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise Error(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"the text is not valid Unicode at character {error.start}; save or send it as UTF-8") from None
    needed = len(text) * _BYTES_A_CHARACTER
    if needed > _ALWAYS_AFFORDABLE and needed > (machine.total_memory() or needed):
        raise Error(
            f"tokenizers {tokenizers.__version__} needs {needed / 1e6:,.0f} MB for this text, more than this device"
            " has; split the text, or install tokenizers 1.0 or later"
        )
    return text

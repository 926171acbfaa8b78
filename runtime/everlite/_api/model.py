"""A loaded model."""

import functools
from typing import Self, Unpack

from everlite import _checks
from everlite._api.generation import Stream
from everlite._api.options import Options
from everlite._api.results import Result
from everlite._api.session import Prompt, Session
from everlite._engine.eviction import Rule, Turns
from everlite._engine.executor import Executor
from everlite._engine.scheduler import Scheduler
from everlite._errors import file_errors
from everlite._native import machine, weight_cache
from everlite._store.bundle import Bundle, PathLike, open_bundle
from everlite._store.manifest import GRAPH, TEMPLATE, TOKENIZER
from everlite._text.stream import Detokenizer
from everlite._text.tokenizer import Tokenizer

_MAX_THREADS = 256


def open_tokenizer(bundle: Bundle) -> Tokenizer:
    manifest = bundle.manifest
    with file_errors(f"read {bundle.folder}"):
        source, template = (
            (bundle.folder / name).read_text("utf-8-sig", "replace") if name in manifest.files else None
            for name in (TOKENIZER, TEMPLATE)
        )
    return Tokenizer(source or "", template, manifest.special_tokens, manifest.vocabulary)


class Model:
    """Weights, a tokenizer and an eviction rule. Conversations live in its sessions. Get one from `load`."""

    def __init__(self, bundle: Bundle, rule: Rule, threads: int) -> None:
        self._manifest, self._rule = bundle.manifest, rule
        self.path, self.threads = bundle.folder, threads
        self.context, self.keep, self.drop = rule.context, rule.keep, rule.drop
        self.tokenizer = tokenizer = open_tokenizer(bundle)
        compiled = weight_cache.compile_cached(bundle.folder / GRAPH, bundle.packed_folder, threads)
        self._scheduler = Scheduler(Executor(compiled, bundle.manifest, rule))
        is_blank = functools.cache(lambda token: tokenizer.decode([token], skip_special_tokens=False).isspace())
        self._turns = Turns(frozenset(bundle.manifest.stop_tokens), is_blank)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)

    def _detokenizer(self, continues: bool) -> Detokenizer:
        return Detokenizer(self.tokenizer._decode, self._anchor, continues)

    def session(self) -> Session:
        """A new, empty conversation."""
        return Session(self, self._scheduler.executor.new_cache())

    def generate(self, prompt: Prompt, max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result:
        """`Session.generate` in a conversation of its own."""
        return self.session().generate(prompt, max_tokens, **choices)

    def stream(self, prompt: Prompt, max_tokens: int | None = 256, **choices: Unpack[Options]) -> Stream:
        """`Session.stream` in a conversation of its own."""
        return self.session().stream(prompt, max_tokens, **choices)

    def close(self) -> None:
        """Frees the weights and the threads."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    path: PathLike,
    context: int | None = None,
    keep: int = 4,
    drop: int | None = None,
    on_full: str = "evict",
    threads: int | None = None,
) -> Model:
    """Loads a bundle, given its folder or its name in `list_bundles`.

    A session that holds `context` tokens makes room by dropping the `drop` oldest after the first `keep`. With
    `on_full="error"` it raises ContextFullError instead.
    """
    bundle = open_bundle(path)
    rule = Rule.checked(bundle.manifest.max_context, context, keep, drop, on_full)
    threads = machine.default_threads() if threads is None else _checks.integer("threads", threads, 1, _MAX_THREADS)
    bundle.check()
    return Model(bundle, rule, threads)

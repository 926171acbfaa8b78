"""The parts of a loaded text model, which `Model` and its sessions share."""

import functools
import weakref
from dataclasses import dataclass

from everlite._backends.backend import Backend
from everlite._chat.dialect import Dialect
from everlite._chat.encoder import ChatEncoder
from everlite._engine.scheduler import Scheduler
from everlite._speculative.dflash import DFlash
from everlite._speculative.ngram import Lookup
from everlite._speculative.planner import Choice
from everlite._state.eviction import Rule, Turns
from everlite._state.memory import Memory
from everlite._state.sequence import Sequence
from everlite._tasks.draft import SmallerModel
from everlite._tasks.runner import TextRunner
from everlite._tasks.text import TextTask
from everlite.common.errors import Error
from everlite.format.bundle import Bundle
from everlite.format.manifest import Manifest
from everlite.text.constraint import Schemas
from everlite.text.opening import open_tokenizer
from everlite.text.stream import Detokenizer

_NO_DRAFTS = "a graph with static shapes gives logits for one token at a time, so drafting is not for it"


@dataclass(frozen=True)
class Limits:
    threads: int
    memory: int  # bytes, for all states
    max_sessions: int
    queue: int


class Engine:
    def __init__(self, bundle: Bundle[Manifest], backend: Backend, rule: Rule, limits: Limits) -> None:
        manifest = bundle.manifest
        tokenizer = open_tokenizer(bundle)
        self.bundle = bundle
        self.manifest = manifest
        self.backend = backend
        self.rule = rule
        self.limits = limits
        self.tokenizer = tokenizer
        self.memory = Memory(limits.memory)
        dflash = DFlash(backend, bundle) if manifest.drafter else None
        runner = TextRunner(backend, self.memory, dflash)
        self.scheduler: Scheduler[TextTask] = Scheduler(runner, limits.max_sessions, limits.queue)
        is_blank = functools.cache(lambda token: tokenizer.decode([token], skip_special_tokens=False).isspace())
        self.turns = Turns(frozenset(manifest.stop_tokens), is_blank)
        self.schemas = Schemas(lambda: tokenizer.source, manifest.vocabulary, manifest.stop_tokens)
        self.dialect = Dialect(tokenizer, manifest.stop_tokens)
        self.encoder = ChatEncoder(tokenizer, self.dialect)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._drafts = {"auto": Choice([]), "off": Choice([])}
        if backend.capabilities.tree_masks:
            self._drafts["auto"] = Choice([Lookup()])
            self._drafts["ngram"] = Choice([Lookup()], always=True)
        if dflash:
            self._drafts["auto"] = Choice([Lookup(), dflash])
            self._drafts["dflash"] = Choice([dflash], always=True)
        self._as_draft: weakref.WeakKeyDictionary[Engine, Choice] = weakref.WeakKeyDictionary()  # for other models

    def new_sequence(self) -> Sequence:
        return Sequence(self.backend.new_state, self.rule)

    def detokenizer(self, continues: bool, hidden: frozenset[int] | None = None) -> Detokenizer:
        """It leaves out the `hidden` tokens: by default, all that are special."""
        decode = self.tokenizer.decode_ids
        if hidden is None:
            return Detokenizer(decode, self._anchor, continues)
        return Detokenizer(lambda ids: decode([i for i in ids if i not in hidden], False), self._anchor, continues)

    def draft_choice(self, draft: object) -> Choice:
        """`draft` is a name, another model's engine, or a choice that is made already."""
        if isinstance(draft, str) and draft in self._drafts:
            return self._drafts[draft]
        if not self.backend.capabilities.tree_masks:
            raise Error(_NO_DRAFTS)
        if isinstance(draft, Choice):
            return draft
        if isinstance(draft, Engine):
            return draft.drafting_for(self)
        if isinstance(draft, str) and draft == "dflash":
            raise Error("this model has no DFlash drafter; export it with one (--drafter)")
        raise Error(f'draft must be "auto", "off", "ngram", "dflash" or a loaded model, not {draft!r:.40}')

    def drafting_for(self, target: "Engine") -> Choice:
        if not self.backend.capabilities.tree_masks:
            raise Error(_NO_DRAFTS)
        if self.scheduler.closed:
            raise Error("the draft model is closed; load it again")
        if target not in self._as_draft:
            if not target.tokenizer.same_tokens(self.tokenizer):
                raise Error(f"{self.manifest.source} has another tokenizer, so it cannot draft for this model")
            vocabulary = min(self.manifest.vocabulary, target.manifest.vocabulary)
            source = SmallerModel(self.scheduler, self.backend, self.memory, self.rule, vocabulary)
            self._as_draft[target] = Choice([source], always=True)
        return self._as_draft[target]

    def count(self, sequence: Sequence) -> None:
        """Counts a sequence that was filled outside any task against the budget. Call it between steps."""
        self.memory.touch(sequence)
        self.scheduler.submit()


class HasEngine:
    """A `Model`, to the modules that it imports."""

    _engine: Engine

    @staticmethod
    def unwrapped(value: object) -> object:
        """A model's engine; any other value as it is."""
        return value._engine if isinstance(value, HasEngine) else value

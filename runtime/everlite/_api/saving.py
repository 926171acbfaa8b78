"""Turns a session into the contents of a saved one, and back."""

import dataclasses
import json
from array import array
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from everlite._api.engine import Engine
from everlite._api.history import History
from everlite._state.eviction import DEFAULT_CONTEXT, Rule
from everlite._state.sequence import Sequence
from everlite._state.state import REWIND_ROWS, State
from everlite.common import checks
from everlite.common.arrays import Array
from everlite.common.errors import Error, first_line, warn
from everlite.format import saved_session
from everlite.format.manifest import PIECES, TOKENIZER
from everlite.format.saved_session import SNAPSHOT, Header
from everlite.format.states import Progress
from everlite.text.template import checked_messages


def _tokenizer_hash(engine: Engine) -> str:
    files = engine.manifest.files
    return (files.get(TOKENIZER) or files[PIECES]).sha256


def capture(engine: Engine, history: History, sequence: Sequence) -> tuple[Header, dict[str, Array]]:
    """Call it between steps. It copies the state, so that steps can go on while the file is written."""
    try:
        messages = json.dumps([dict(message) for message in history.messages])
    except (TypeError, ValueError) as error:
        raise Error(f"the chat's messages cannot be saved: {first_line(error)}") from None
    state = sequence.fork(history.length).state  # a fork's slots are up to date with its progress
    snapshot = sequence.snapshot
    arrays = {"tokens": np.array(sequence.tokens, np.int32), **state.export()}
    if snapshot:
        arrays |= {SNAPSHOT + name: view for name, view in snapshot.export().items()}
    manifest = engine.manifest
    is_recurrent = manifest.recurrence or (manifest.static and manifest.static.recurrent)
    header = Header(
        format_version=2 if is_recurrent or history.pin else 1,
        model=f"{manifest.source} ({manifest.options.get('weights')})",
        graph_sha256=manifest.identity,
        context=engine.rule.context,
        keep=engine.rule.keep,
        drop=engine.rule.drop,
        chat_keep=history.rule.keep if history.rule.turns else None,
        progress=state.progress,
        bookmark=sequence.bookmark,
        snapshot=snapshot.progress if snapshot else None,
        messages=messages,
        chat_length=history.chat_length,
        pin=history.pin,
        tokenizer_sha256=_tokenizer_hash(engine),
    )
    return header, {name: np.ascontiguousarray(view) for name, view in arrays.items()}


def restore(engine: Engine, file: Path, reread: bool) -> tuple[History, Sequence]:
    header, arrays = saved_session.read(file)
    with saved_session.damage_errors(file):
        difference = _difference(engine, header, file, reread)
        rule = _rule(engine, header, file, is_same=not difference)
        sequence = Sequence(engine.backend.new_state, rule)
        sequence.tokens = array("i", checks.token_ids(arrays["tokens"], engine.manifest.vocabulary))
        length = len(sequence.tokens)
        if not all(np.isfinite(values).all() for values in arrays.values()):
            raise ValueError("its state is not finite")
        if difference:
            rule.require_room(length)
            warn(f"{file} was saved {difference}, so its {length} tokens are read again")
        else:
            _load_states(engine, sequence, header, arrays)
        messages = json.loads(header.messages)
    messages = checked_messages(messages) if messages else []
    chat_length = header.chat_length
    if chat_length is None:
        chat_length = length if header.chat_keep is not None else 0
    chat_length = max(0, min(chat_length, length))
    return History(sequence.tokens, length, rule, messages, chat_length, pin=header.pin), sequence


def _difference(engine: Engine, header: Header, file: Path, reread: bool) -> str | None:
    """Why the file's state is of no use to this model, if its tokens still are."""
    rule = engine.rule
    if header.graph_sha256 != engine.manifest.identity:
        same_tokens = header.tokenizer_sha256 in (None, _tokenizer_hash(engine))
        if not reread or header.source != engine.manifest.source or not same_tokens:
            raise Error(f"{file} was saved by another model or another export, {header.model:.100}; load that one")
        return f"by another export, {header.model}"
    if (header.context, header.keep, header.drop) == (rule.context, rule.keep, rule.drop):
        return None
    settings = f"with context {header.context}, keep {header.keep} and drop {header.drop}"
    # `run` chooses a longer context than `load` does, and a program may use both at their defaults.
    both_default = rule.context == DEFAULT_CONTEXT < header.context and header.keep == rule.keep
    if not reread and not both_default:
        raise Error(f"{file} was saved {settings}; load the model with those")
    return settings


def _rule(engine: Engine, header: Header, file: Path, is_same: bool) -> Rule:
    rule = engine.rule
    pin = header.pin
    if pin and min(pin.tokens, pin.messages) < 0:
        raise ValueError("its pin is out of range")
    keep = max(rule.keep, pin.tokens if pin else 0)
    if keep > rule.most_keep and not is_same:
        raise Error(f"{file} has {keep} pinned tokens, and so needs a context of {2 * keep} or more")
    if header.chat_keep is None:
        return dataclasses.replace(rule, keep=min(keep, rule.most_keep))
    if not 0 <= header.chat_keep <= header.context - header.drop:
        raise ValueError("chat_keep is out of range")
    keep = header.chat_keep if is_same else min(header.chat_keep, rule.most_keep)
    return dataclasses.replace(rule, keep=keep, turns=engine.turns)


def _load_states(engine: Engine, sequence: Sequence, header: Header, arrays: Mapping[str, Array]) -> None:
    length = len(sequence.tokens)
    snapshot = None
    if header.bookmark is not None and 0 <= header.bookmark <= length:
        sequence.set_bookmark(header.bookmark)
        if header.snapshot:
            named = {name.removeprefix(SNAPSHOT): arrays[name] for name in arrays if name.startswith(SNAPSHOT)}
            snapshot = _state(engine, sequence.rule, header.snapshot, header.bookmark, named)
    sequence.adopt(_state(engine, sequence.rule, header.progress, length, arrays), snapshot)


def _state(engine: Engine, rule: Rule, progress: Progress, tokens: int, arrays: Mapping[str, Array]) -> State:
    """An empty one, if the slots no longer hold what the progress needs: the tokens are then read again."""
    possible = progress.is_ordered and progress.length <= tokens and progress.held <= rule.context
    if not possible or progress.restorable > REWIND_ROWS:
        raise ValueError("its state is impossible")
    state = engine.backend.new_state(rule)
    state.load(progress, arrays)
    if state.can_truncate(state.progress.length):
        return state
    return engine.backend.new_state(rule)

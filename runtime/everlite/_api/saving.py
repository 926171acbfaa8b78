"""Turns a session into the contents of a saved one, and back."""

import dataclasses
import json
from array import array
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from everlite._api.engine import Engine
from everlite._api.history import History
from everlite._state.eviction import Rule
from everlite._state.sequence import Sequence
from everlite._state.state import REWIND_ROWS, State
from everlite.common import checks
from everlite.common.arrays import Array
from everlite.common.errors import Error, first_line
from everlite.format import saved_session
from everlite.format.saved_session import SNAPSHOT, Header
from everlite.format.states import Progress
from everlite.text.template import checked_messages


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
        format_version=2 if is_recurrent else 1,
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
    )
    return header, {name: np.ascontiguousarray(view) for name, view in arrays.items()}


def restore(engine: Engine, file: Path) -> tuple[History, Sequence]:
    header, arrays = saved_session.read(file)
    with saved_session.damage_errors(file):
        rule = _rule(engine, header, file)
        sequence = Sequence(engine.backend.new_state, rule)
        sequence.tokens = array("i", checks.token_ids(arrays["tokens"], engine.manifest.vocabulary))
        length = len(sequence.tokens)
        if not all(np.isfinite(values).all() for values in arrays.values()):
            raise ValueError("its state is not finite")
        snapshot = None
        if header.bookmark is not None and 0 <= header.bookmark <= length:
            sequence.set_bookmark(header.bookmark)
            if header.snapshot:
                named = {name.removeprefix(SNAPSHOT): arrays[name] for name in arrays if name.startswith(SNAPSHOT)}
                snapshot = _state(engine, rule, header.snapshot, header.bookmark, named)
        sequence.adopt(_state(engine, rule, header.progress, length, arrays), snapshot)
        messages = json.loads(header.messages)
    messages = checked_messages(messages) if messages else []
    chat_length = header.chat_length
    if chat_length is None:
        chat_length = length if header.chat_keep is not None else 0
    return History(sequence.tokens, length, rule, messages, max(0, min(chat_length, length))), sequence


def _rule(engine: Engine, header: Header, file: Path) -> Rule:
    rule = engine.rule
    if header.graph_sha256 != engine.manifest.identity:
        raise Error(f"{file} was saved by another model or another export, {header.model:.100}; load that one")
    if (header.context, header.keep, header.drop) != (rule.context, rule.keep, rule.drop):
        settings = f"context {header.context}, keep {header.keep} and drop {header.drop}"
        raise Error(f"{file} was saved with {settings}; load the model with those")
    if header.chat_keep is None:
        return rule
    if not 0 <= header.chat_keep <= rule.context - rule.drop:
        raise ValueError("chat_keep is out of range")
    return dataclasses.replace(rule, keep=header.chat_keep, turns=engine.turns)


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

"""The contract of `Backend` and `State`. Every backend passes every test."""

from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import everlite
import everlite_export
from everlite._backends.backend import Step
from everlite._state.recurrent import KEPT_ROWS
from everlite._state.sequence import Sequence
from everlite._state.state import REWIND_ROWS
from everlite._state.swap import SwapFolder
from support import foreign, tiny
from support.foreign import LENGTH
from support.incremental import Incremental
from support.reference import Reference

KEEP = 3
DROP = 7
IDS = tiny.tokens(3 * LENGTH + 70)
OPTIONS = {
    "": {},
    " with windows": tiny.FAMILIES["gemma3"],
    " with recurrent layers": tiny.ALL_FAMILIES["qwen3.5"],
}
HOST_KINDS = {path + layers: options for path in ("fused", "built-in") for layers, options in OPTIONS.items()}
KINDS = [*HOST_KINDS, "static", "static with no rotary settings"]


@pytest.fixture(scope="module", params=KINDS)
def subject(request, make, tmp_path_factory):
    kind = request.param
    made = make(**HOST_KINDS.get(kind, {}))
    folder = tmp_path_factory.mktemp("backend")
    path = made.bundle
    options = {}
    if kind == "static":
        path = everlite_export.export(made.checkpoint, folder, "float32", format="litertlm", context=LENGTH)
    if kind == "static with no rotary settings":
        path = foreign.tflite(folder / "model.tflite", foreign.graphs(made.checkpoint))
        options["tokenizer"] = made.checkpoint
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVERLITE_KERNELS", "off" if kind.startswith("built-in") else "auto")
        model = everlite.load(path, LENGTH, KEEP, DROP, threads=1, **options)
    assert (model.kernels != "built-in") == kind.startswith("fused")
    with model:
        yield Subject(model._engine, made, rereads="tokenizer" in options)


class Subject:
    def __init__(self, engine, made, rereads):
        self.backend = engine.backend
        self.rule = engine.rule
        self.made = made
        self.rereads = rereads
        self.is_recurrent = bool(engine.manifest.recurrence)

    def sequence(self, tokens):
        """One that has read them."""
        sequence = Sequence(self.backend.new_state, self.rule)
        self.read(sequence, tokens)
        return sequence

    def ready(self, sequence, rows=1):
        sequence.evict(rows)
        while self.backend.make_room(sequence):
            sequence.check()

    def read(self, sequence, tokens):
        sequence.tokens.extend(tokens)
        while sequence.state.progress.length < len(sequence.tokens):
            self.ready(sequence, len(sequence.tokens))
            start = sequence.progress.length
            wanted = min(len(sequence.tokens) - start, self.rule.context - sequence.progress.held)
            count = self.backend.most_rows(sequence, wanted, 20)
            assert 0 < count <= wanted
            (outcome,) = self.backend.run([Step(sequence, sequence.tokens[start : start + count], 0)])
            sequence.state.commit(count, outcome.rows)
            sequence.check()

    def peek(self, sequence, token=5):
        """The logits after one more token, which is not committed."""
        self.read(sequence, [])
        self.ready(sequence)
        (outcome,) = self.backend.run([Step(sequence, [token], 1)])
        return outcome.logits[0].copy()

    def assert_exact(self, sequence, tokens):
        assert sequence.tokens == array("i", tokens)
        np.testing.assert_allclose(self.peek(sequence), self.peek(self.sequence(tokens)), atol=2e-3)


@pytest.mark.parametrize("length", [1, LENGTH - 1, LENGTH, 3 * LENGTH])
def test_it_matches_the_reference(subject, length):
    sequence = subject.sequence(IDS[:length])
    logits = subject.peek(sequence)
    tokens = [*IDS[:length], 5]
    if subject.rereads:  # the held tokens have then seen none of the dropped ones
        del tokens[KEEP : KEEP + sequence.progress.dropped]
    if subject.is_recurrent:
        expected = Incremental(subject.made.checkpoint, LENGTH, KEEP, DROP).logits(tokens)[-1]
    else:
        expected = Reference(subject.made.checkpoint, subject.made.bundle, LENGTH, KEEP, DROP).logits(tokens)[-1]
    np.testing.assert_allclose(logits, expected, atol=2e-3)
    assert bool(sequence.progress.evictions) == (length >= LENGTH)


@pytest.mark.parametrize("length", [10, 2 * LENGTH])
def test_uncommitted_writes_are_invisible(subject, length):
    sequence = subject.sequence(IDS[:length])
    subject.ready(sequence)
    progress = sequence.progress
    count = subject.backend.most_rows(sequence, min(6, LENGTH - progress.held), 6)
    subject.backend.run([Step(sequence, [9] * count, 0)])
    assert np.abs(subject.peek(sequence, 9) - subject.peek(sequence, 5)).max() > 0.1
    assert sequence.progress == progress
    subject.assert_exact(sequence, IDS[:length])


def test_sequences_in_one_step_do_not_see_each_other(subject):
    sequences = [subject.sequence(IDS[at : at + length]) for at, length in [(0, 3), (9, 2 * LENGTH), (50, 20)]]
    alone = [subject.peek(sequence) for sequence in sequences]
    outcomes = subject.backend.run([Step(sequence, [5], 1) for sequence in sequences])
    np.testing.assert_allclose([outcome.logits[0] for outcome in outcomes], alone, atol=2e-4)


def test_it_has_the_capabilities_that_it_states(subject):
    capabilities = subject.backend.capabilities
    sequence = subject.sequence(IDS[:9])
    (outcome,) = subject.backend.run([Step(sequence, [5], 1)])
    assert len(outcome.hidden) == capabilities.hidden_states
    assert 1 in capabilities.batch_rows
    paths = [[5], [5, 6], [5, 7], [5, 7, 8]]
    expected = [subject.peek(subject.sequence(IDS[:9] + path[:-1]), path[-1]) for path in paths]
    if capabilities.tree_masks:
        (outcome,) = subject.backend.run([Step(sequence, [5, 6, 7, 8], 4, parents=(0, 0, 2), padded=4)])
        np.testing.assert_allclose(outcome.logits, expected, atol=2e-4)
    if capabilities.logits_of_all_rows:
        (outcome,) = subject.backend.run([Step(sequence, [5, 7, 8], 2)])
        np.testing.assert_allclose(outcome.logits, expected[2:], atol=2e-4)


@pytest.mark.parametrize("back", [1, DROP, 33, REWIND_ROWS])
def test_a_short_rewind_across_evictions_needs_no_replay(subject, back):
    if subject.is_recurrent:
        back = min(back, KEPT_ROWS)
    sequence = subject.sequence(IDS)
    sequence.truncate(len(IDS) - back)
    assert sequence.progress.length == len(IDS) - back
    subject.read(sequence, [1, 2, 3] * 4)
    subject.assert_exact(sequence, IDS[:-back] + [1, 2, 3] * 4)


def test_a_fork_shares_no_memory(subject):
    parent = subject.sequence(IDS[:100])
    twin = parent.fork(95)
    assert twin.progress.length == 95
    subject.read(parent, IDS[100:])
    subject.read(twin, IDS[:60])
    subject.assert_exact(parent, IDS)
    subject.assert_exact(twin, IDS[:95] + IDS[:60])


def test_what_it_exports_loads_and_nothing_else_does(subject):
    source = subject.sequence(IDS).state
    arrays = source.export()
    loaded = Sequence(subject.backend.new_state, subject.rule)
    loaded.tokens.extend(IDS)
    loaded.state.load(source.progress, arrays)
    assert loaded.reusable(len(IDS) - 20) == len(IDS) - 20
    subject.assert_exact(loaded, IDS)
    for name in [name for name in arrays if not name.startswith("undo_")]:
        with pytest.raises(ValueError, match="missing or misshapen"):
            subject.backend.new_state(subject.rule).load(source.progress, arrays | {name: arrays[name][..., :0]})


@pytest.mark.parametrize("length", [1, 17, LENGTH, len(IDS)])
def test_it_predicts_its_size(subject, length):
    empty = subject.backend.new_state(subject.rule)
    assert empty.nbytes == 0
    assert subject.sequence(IDS[:length]).nbytes == empty.bytes_for(length)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from(["read", "rewind", "fork", "swap", "mark"]), st.integers(0, 90)), max_size=10)
)
def test_any_history_equals_a_cold_run(subject, moves):
    tokens = IDS[:60]
    sequence = subject.sequence(tokens)
    folder = SwapFolder()
    for seed, (move, count) in enumerate(moves):
        length = max(0, len(tokens) - count)
        if move == "read":
            tokens += tiny.tokens(count, seed)
            subject.read(sequence, tiny.tokens(count, seed))
        elif move == "rewind":
            del tokens[length:]
            sequence.truncate(length)
        elif move == "fork":
            del tokens[length:]
            sequence = sequence.fork(length)
        elif move == "swap":
            sequence.swap_out(folder)
            assert sequence.nbytes == 0
        else:
            sequence.set_bookmark(len(tokens))
        sequence.check()
    subject.assert_exact(sequence, tokens)

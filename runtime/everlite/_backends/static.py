"""Runs a graph in LiteRT-LM's contract."""

import weakref
from abc import abstractmethod
from collections import abc
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from everlite._backends.backend import Backend, Capabilities, Outcome, Step
from everlite._backends.static_inputs import Buffers, Embedder
from everlite._backends.static_rings import RingBuffers
from everlite._backends.static_state import Slots, StaticState
from everlite._native.gpu import GpuModel
from everlite._native.litert import Call, CompiledModel, Tensors
from everlite._state.eviction import Rule
from everlite._state.sequence import Sequence
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.rotary import Angles
from everlite.format.static import StaticGraph

M = TypeVar("M", CompiledModel, GpuModel)

_PROBE_SLOT = 13
_FEW_ROWS = 3  # so few go quicker one at a time than padded
_MOST_ROWS = 256  # a longer chunk is used only where the graph has none shorter


def _static_state(sequence: Sequence) -> StaticState:
    state = sequence.state
    assert isinstance(state, StaticState)
    return state


class StaticBackend(Backend, Generic[M]):
    capabilities = Capabilities(batch_rows=(1,), tree_masks=False, hidden_states=False, logits_of_all_rows=False)

    def __init__(self, model: M, graph: StaticGraph, embedders: dict[str, Embedder]) -> None:
        self.model: M = model
        self.selection = model.selection
        self._graph = graph
        self._embedders = embedders
        self._names = {signature.rows: name for name, signature in graph.signatures.items()} | {1: "decode"}
        self._buffers = {name: Buffers(graph, signature, embedders) for name, signature in graph.signatures.items()}
        self._rings = RingBuffers(graph, graph.rings) if graph.rings else None
        self._pad_token: int | None = None  # set if a chunk takes that token for padding wherever it stands
        self._can_pad = True
        if graph.prefills and not graph.embedder and (graph.recurrent or graph.rings):
            self._probe_padding()
        if graph.rotary:
            self._check_rotary()

    def new_state(self, rule: Rule) -> StaticState:
        return StaticState(self._graph, rule)

    def make_room(self, sequence: Sequence) -> int:
        """Held tokens that an eviction could not shift are read again, a chunk at a time."""
        state = _static_state(sequence)
        progress = state.progress
        slot = state.filled
        if slot == progress.held:
            return 0
        start = slot + progress.dropped
        stop = progress.length
        if progress.dropped and slot < state.rule.keep:
            start = slot
            stop = state.rule.keep
        count = self._chunk(slot, stop - start, sequence.tokens[start:stop])
        self._run(state, sequence.tokens[start : start + count], slot)
        state.commit(count)
        return count

    def most_rows(self, sequence: Sequence, wanted: int, limit: int) -> int:
        """The graph decides, since a padded chunk costs as much as a full one."""
        start = sequence.progress.length
        return self._chunk(_static_state(sequence).filled, wanted, sequence.tokens[start : start + wanted])

    def run(self, steps: list[Step]) -> list[Outcome]:
        """One sequence after another."""
        nothing = np.empty((0, self._graph.logits.size), np.float32)
        outcomes = []
        for step in steps:
            state = _static_state(step.sequence)
            arrays = self._run(state, step.tokens, state.filled)
            logits = nothing
            if step.outputs:
                logits = arrays["logits"][0].astype(np.float32)
            outcomes.append(Outcome(logits, [], nothing, nothing))
        return outcomes

    def close(self) -> None:
        self.model.close()
        for embedder in self._embedders.values():
            embedder.model.close()

    def _sizes(self, slot: int) -> list[int]:
        """A padded chunk is written whole, and one that ran past the end would be moved back over live slots."""
        return [1, *(rows for rows in self._graph.prefills if slot + rows <= self._graph.length)]

    def _chunk(self, slot: int, wanted: int, tokens: abc.Sequence[int]) -> int:
        """How many of the `wanted` rows go into one call. `tokens` are theirs."""
        if self._pad_token in tokens:  # a real one must go alone
            wanted = tokens.index(self._pad_token)
        if wanted <= _FEW_ROWS:
            return 1
        sizes = self._sizes(slot)
        if not self._can_pad:
            return max(rows for rows in sizes if rows <= wanted)
        size = next((rows for rows in sizes if rows >= min(wanted, _MOST_ROWS)), sizes[-1])
        return min(wanted, size)

    def _run(self, state: StaticState, tokens: abc.Sequence[int], slot: int, first_seen: int = 0) -> dict[str, Array]:
        rows = next(rows for rows in self._sizes(slot) if rows >= len(tokens))
        name = self._names[rows]
        self._buffers[name].fill(tokens, slot, first_seen)
        call = self._bind(name, state)
        if self._rings:
            self._rings.before_step(state.slots, slot)
        call()
        if self._rings:
            self._rings.after_step(state.slots, slot, slot + len(tokens))
        return self._buffers[name].arrays

    @abstractmethod
    def _bind(self, name: str, state: StaticState) -> Callable[[], None]:
        """A run of that signature on the state."""

    def _tensors(self, name: str, state: StaticState) -> tuple[list[Tensors], list[Tensors]]:
        """All but the slots. A ring buffer takes the place of its layer's."""
        tensors = [*self._buffers[name].tensors, *state.copies.tensors[state.checkpoints.source(state.copies)]]
        results = list(state.copies.tensors[state.checkpoints.spare])
        if self._rings:
            tensors += self._rings.inputs
            results += self._rings.outputs
        return tensors, results

    def _scratch_state(self) -> StaticState:
        return StaticState(self._graph, Rule(self._graph.length, keep=0, drop=1))

    def _probe_padding(self) -> None:
        """litert-torch's graphs tell padding by a token that the file may not name. A chunk of it changes no state.

        If the token is another, padding would enter the state, so only whole chunks are run.
        """
        graph = self._graph
        pad_token = graph.pad_token or 0
        state = self._scratch_state()
        self._run(state, [(pad_token + 1) % graph.logits.size], 0)
        state.commit(1)
        if len(self._sizes(1)) > 1:
            self._run(state, [pad_token] * self._sizes(1)[1], 1)
        before = state.copies.arrays(state.checkpoints.source(state.copies))
        after = state.copies.arrays(state.checkpoints.spare)
        self._can_pad = all(np.allclose(after[name], before[name]) for name in before)
        self._pad_token = pad_token

    def _check_rotary(self) -> None:
        """A token that sees only itself has the same keys anywhere, but for their rotation."""
        graph = self._graph
        if not graph.rotary or len(graph.rotary) != len(graph.keys):
            raise Error(f"the rotary settings are not for this model, which has {len(graph.keys)} layers")
        if not graph.keys[0].dtype.startswith("float"):
            raise Error("this model's keys are integers, which cannot be rotated; load it without rotary settings")
        state = self._scratch_state()
        far = min(_PROBE_SLOT, graph.length - 1)
        for slot in (0, far):
            self._run(state, [graph.logits.size // 2], slot, first_seen=slot)
        layers = list(zip(graph.keys, graph.rotary, strict=True))
        has_mask = "mask" in graph.signatures["decode"].inputs
        if not has_mask:  # the far token saw others, so only the first layer can tell
            layers = layers[:1]
        for port, rotary in layers:
            wrong = Error(f"the rotary settings do not turn {port.name} as the model does; name its own checkpoint")
            moved, expected = state.slots.rows[port.name][[0, far]].astype(np.float32)
            if rotary:
                if 2 * len(rotary.frequencies) > moved.shape[-1]:
                    raise wrong
                moved = Angles(rotary, graph.length).advance(moved, far)
            if np.linalg.norm(moved - expected) > 0.03 * np.linalg.norm(expected):
                raise wrong


class StaticCpuBackend(StaticBackend[CompiledModel]):
    """A cache of full length is bound as both its input and its output."""

    def __init__(self, model: CompiledModel, graph: StaticGraph, embedders: dict[str, Embedder]) -> None:
        # By the signature, and the copies of the recurrent state that it reads and writes.
        self._calls: weakref.WeakKeyDictionary[Slots, dict[tuple[str, int, int], Call]] = weakref.WeakKeyDictionary()
        super().__init__(model, graph, embedders)

    def _bind(self, name: str, state: StaticState) -> Call:
        key = name, state.checkpoints.source(state.copies), state.checkpoints.spare
        calls = self._calls.setdefault(state.slots, {})
        if key not in calls:
            caches = [Tensors([cache], stack) for cache, stack in state.slots.stacks.items()]
            tensors, results = self._tensors(name, state)
            calls[key] = self.model.bind(name, [*caches, *tensors], results)
        return calls[key]

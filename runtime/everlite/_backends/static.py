"""Runs a graph in LiteRT-LM's contract. One buffer is bound as both the input and the output of each cache."""

import weakref
from collections import abc

import numpy as np

from everlite._backends.backend import Backend, Capabilities, Outcome, Step
from everlite._backends.static_state import Slots, StaticState
from everlite._native.litert import Call, CompiledModel, Tensors
from everlite._state.eviction import Rule
from everlite._state.sequence import Sequence
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.rotary import Angles
from everlite.format.static import Port, StaticGraph

_MASK_VALUES = {"float32": -0.7 * float(np.finfo(np.float32).max), "float16": -45824.0}  # as LiteRT-LM has them
_PROBE_SLOT = 13
_FEW_ROWS = 3  # so few go quicker one at a time than padded
_MOST_ROWS = 256  # a longer chunk is used only where the graph has none shorter


def port_tensor(port: Port) -> Tensors:
    return Tensors.zeros([port.name], port.shape, port.dtype)


def _static_state(sequence: Sequence) -> StaticState:
    state = sequence.state
    assert isinstance(state, StaticState)
    return state


class Embedder:
    """A graph of its own that looks up one token at a time."""

    def __init__(self, model: CompiledModel, signatures: dict[str, list[Port]]) -> None:
        self.model = model
        name, (token, embedding) = next(iter(signatures.items()))
        self._token = port_tensor(token)
        self._embedding = port_tensor(embedding)
        self._call = model.bind(name, [self._token, self._embedding])

    def __call__(self, token: int) -> Array:
        self._token.stack[...] = token
        self._call()
        return self._embedding.stack.reshape(-1)


class StaticBackend(Backend):
    capabilities = Capabilities(batch_rows=(1,), tree_masks=False, hidden_states=False, logits_of_all_rows=False)

    def __init__(self, model: CompiledModel, graph: StaticGraph, embedder: Embedder | None) -> None:
        self.model = model
        self._graph = graph
        self._embedder = embedder
        self._names = {signature.rows: name for name, signature in graph.signatures.items()} | {1: "decode"}
        self._buffers: dict[str, dict[str, Tensors]] = {}  # by signature, and then by role
        for name, signature in graph.signatures.items():
            ports = signature.inputs | {port.name: port for port in signature.outputs}
            self._buffers[name] = {role: port_tensor(port) for role, port in ports.items()}
        self._calls: weakref.WeakKeyDictionary[Slots, dict[str, Call]] = weakref.WeakKeyDictionary()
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
        count = self._chunk(slot, stop - start)
        self._run(state.slots, sequence.tokens[start : start + count], slot)
        state.commit(count)
        return count

    def most_rows(self, sequence: Sequence, wanted: int, limit: int) -> int:
        """The graph decides, since a padded chunk costs as much as a full one."""
        return self._chunk(_static_state(sequence).filled, wanted)

    def run(self, steps: list[Step]) -> list[Outcome]:
        """One sequence after another."""
        nothing = np.empty((0, self._graph.logits.size), np.float32)
        outcomes = []
        for step in steps:
            state = _static_state(step.sequence)
            arrays = self._run(state.slots, step.tokens, state.filled)
            logits = nothing
            if step.outputs:
                logits = arrays["logits"][0].astype(np.float32)
            outcomes.append(Outcome(logits, [], nothing, nothing))
        return outcomes

    def close(self) -> None:
        self.model.close()
        if self._embedder:
            self._embedder.model.close()

    def _sizes(self, slot: int) -> list[int]:
        """A padded chunk is written whole, and one that ran past the end would be moved back over live slots."""
        return [1, *(rows for rows in self._graph.prefills if slot + rows <= self._graph.length)]

    def _chunk(self, slot: int, wanted: int) -> int:
        if wanted <= _FEW_ROWS:
            return 1
        sizes = self._sizes(slot)
        size = next((rows for rows in sizes if rows >= min(wanted, _MOST_ROWS)), sizes[-1])
        return min(wanted, size)

    def _run(self, slots: Slots, tokens: abc.Sequence[int], slot: int, first_seen: int = 0) -> dict[str, Array]:
        count = len(tokens)
        rows = next(rows for rows in self._sizes(slot) if rows >= count)
        name = self._names[rows]
        arrays = {role: tensors.stack[0] for role, tensors in self._buffers[name].items()}
        padding = [0] * (rows - count)
        arrays["positions"].reshape(-1)[:] = [*range(slot, slot + count), *padding]
        if "tokens" in arrays:
            arrays["tokens"].reshape(-1)[:] = [*tokens, *padding]
        if self._embedder:
            for row, token in enumerate(tokens):
                arrays["embeddings"][0, row] = self._embedder(token)
        if "mask" in arrays:
            mask = arrays["mask"][0, 0]
            mask[...] = _MASK_VALUES.get(mask.dtype.name, False)
            for row in range(count):
                mask[row, first_seen : slot + row + 1] = mask.dtype == bool
        self._bind(name, slots)()
        return arrays

    def _bind(self, name: str, slots: Slots) -> Call:
        calls = self._calls.setdefault(slots, {})
        if name not in calls:
            caches = [Tensors([cache], stack) for cache, stack in slots.stacks.items()]
            calls[name] = self.model.bind(name, [*self._buffers[name].values(), *caches])
        return calls[name]

    def _check_rotary(self) -> None:
        """A token that sees only itself has the same keys anywhere, but for their rotation."""
        graph = self._graph
        if not graph.rotary or len(graph.rotary) != len(graph.keys):
            raise Error(f"the rotary settings are not for this model, which has {len(graph.keys)} layers")
        if not graph.keys[0].dtype.startswith("float"):
            raise Error("this model's keys are integers, which cannot be rotated; load it without rotary settings")
        slots = Slots(graph)
        far = min(_PROBE_SLOT, graph.length - 1)
        for slot in (0, far):
            self._run(slots, [graph.logits.size // 2], slot, first_seen=slot)
        layers = list(zip(graph.keys, graph.rotary, strict=True))
        has_mask = "mask" in graph.signatures["decode"].inputs
        if not has_mask:  # the far token saw others, so only the first layer can tell
            layers = layers[:1]
        for port, rotary in layers:
            wrong = Error(f"the rotary settings do not turn {port.name} as the model does; name its own checkpoint")
            moved, expected = slots.rows[port.name][[0, far]].astype(np.float32)
            if rotary:
                if 2 * len(rotary.frequencies) > moved.shape[-1]:
                    raise wrong
                moved = Angles(rotary, graph.length).advance(moved, far)
            if np.linalg.norm(moved - expected) > 0.03 * np.linalg.norm(expected):
                raise wrong

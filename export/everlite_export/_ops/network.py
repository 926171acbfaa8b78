"""A model as a graph of operations, with no word of caches, batches or signatures.

A family builds it, passes rewrite it, and a target lowers it.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from everlite.format.embedding import Positions
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops.attention import AttendContext
from everlite_export._ops.linear import Embed, Linear
from everlite_export._ops.node import Input, Node, ordered

TOKENS = "tokens"  # the names of a text model's inputs
POSITIONS = "positions"


def _replaced(nodes: list[Node], old: Node, new: Node) -> list[Node]:
    return [new if node is old else node for node in nodes]


@dataclass(kw_only=True, repr=False)
class Network(ABC):
    boundaries: list[Node]  # the embedding, then the output of each layer
    users: dict[Node, list[Node]] = field(default_factory=dict)

    @abstractmethod
    def roots(self) -> list[Node]:
        """The values that leave the graph."""

    @property
    def layer_outputs(self) -> list[Node]:
        return self.boundaries[1:]

    @property
    def hidden(self) -> Node:
        """The last layer's output."""
        return self.boundaries[-1]

    def nodes(self) -> list[Node]:
        """Each after its inputs. Also brings `users` up to date."""
        order = ordered(*self.roots())
        self.users = defaultdict(list)
        for node in order:
            for source in node.inputs:
                self.users[source].append(node)
        return order

    def shared(self) -> dict[Matrix, list[Embed | Linear]]:
        """The matrices that a head shares, with the embedding or a drafter's head, and their readers."""
        readers: dict[Matrix, list[Embed | Linear]] = defaultdict(list)
        for node in self.nodes():
            if isinstance(node, Embed | Linear):
                readers[node.matrix].append(node)
        return {
            matrix: nodes
            for matrix, nodes in readers.items()
            if len(nodes) > 1 and any(isinstance(node, Linear) for node in nodes)
        }

    def replace(self, old: Node, new: Node) -> None:
        """Whatever read `old` at the last call of `nodes` now reads `new`."""
        users = self.users.pop(old, [])
        for user in users:
            user.inputs = _replaced(user.inputs, old, new)
        others = [user for user in self.users.get(new, []) if user is not old]
        self.users[new] = others + users
        self.boundaries = _replaced(self.boundaries, old, new)


@dataclass(kw_only=True, repr=False)
class TextNetwork(Network):
    """A decoder. What lies between `hidden` and `logits` runs only for the rows that need logits."""

    logits: Node
    max_position: int
    embedding: Matrix  # as in the checkpoint, whatever passes do to the graph
    head: Matrix  # likewise
    captures: Node | None = None  # the outputs of some layers, side by side
    draft: dict[str, Node] = field(default_factory=dict)  # the outputs of a drafter's block

    @property
    def learnt_positions(self) -> bool:
        return any(isinstance(node, Input) and node.name == POSITIONS for node in ordered(self.hidden))

    def draft_contexts(self) -> list[list[Node]]:
        """The keys and values that each of a drafter's layers makes from the model's rows."""
        return [node.context for node in ordered(*self.draft.values()) if isinstance(node, AttendContext)]

    def roots(self) -> list[Node]:
        roots = [self.logits]
        if self.captures:
            roots.append(self.captures)
        for context in self.draft_contexts():
            roots += context
        return [*roots, *self.draft.values()]

    def replace(self, old: Node, new: Node) -> None:
        super().replace(old, new)
        if self.logits is old:
            self.logits = new


@dataclass(kw_only=True, repr=False)
class Seq2SeqNetwork(Network):
    """An encoder and a decoder that attends to it. Its layers are the encoder's, and each part is given by outputs."""

    encoder: dict[str, Node]
    cross: dict[str, Node]
    decoder: dict[str, Node]
    head: dict[str, Node]

    def roots(self) -> list[Node]:
        return [*self.encoder.values(), *self.cross.values(), *self.decoder.values(), *self.head.values()]


@dataclass(kw_only=True, repr=False)
class EncoderNetwork(Network):
    """An embedding model. The runtime pools each text's `states`, and `vectors` follow from what that gives."""

    states: Node
    vectors: Node | None = None
    vocabulary: int
    max_position: int  # the most tokens in a text
    positions: Positions | None

    def roots(self) -> list[Node]:
        return [self.states, *filter(None, [self.vectors])]


@dataclass(kw_only=True, repr=False)
class TransducerNetwork(Network):
    """A streaming speech model. Its layers are the encoder's, and each part is given by its outputs."""

    encoder: dict[str, Node]
    predictor: dict[str, Node]
    joint: dict[str, Node]
    settings: dict[str, Any]  # the fields of its manifest

    def roots(self) -> list[Node]:
        return [*self.encoder.values(), *self.predictor.values(), *self.joint.values()]

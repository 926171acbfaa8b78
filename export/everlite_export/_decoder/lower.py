"""Turns a network into the graphs of a bundle: one for each kind of step, and one for the head."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from everlite.format.layout import DRAFTER, CacheLayout, Drafter, Signature
from everlite_export._decoder import nodes as n
from everlite_export._decoder.attention import StepInputs
from everlite_export._tflite.graph import Graph, Stored, Tensor, stack
from everlite_export._weights.matrix import Matrix

SIGNATURES = {
    "prefill": Signature(sessions=1, rows=None),
    "decode": Signature(sessions=None, rows=1),
    "verify": Signature(sessions=None, rows=4),
}

Storage = Mapping[Matrix, Stored]


class Lowering:
    def __init__(
        self, graph: Graph, network: n.Network, weights: Callable[..., Stored], step: StepInputs | None
    ) -> None:
        self.g, self.network, self.weights, self.step = graph, network, weights, step
        self.values: dict[n.Node, Tensor] = {}

    def run(self, root: n.Node) -> Tensor:
        for node in n.ordered(root, known=self.values):
            if node not in self.values:
                self.values[node] = self.lower(node, *(self.values[x] for x in node.inputs))
        return self.values[root]

    def lower(self, node: n.Node, *inputs: Tensor) -> Tensor:
        g, step = self.g, self.step
        match node, inputs:
            case n.Embed(), () if step:
                return g.lookup(step.tokens(), self.weights(node.matrix))
            case n.Add(), (x, y):
                return x + y
            case n.Multiply(), (x, y) if x.shape == y.shape:
                return x * y
            case n.Multiply(), (x, y):
                return (x.reshape(-1, node.width // y.shape[1]) * y.reshape(-1, 1)).reshape(-1, node.width)
            case n.Join(), parts:
                return g.concat(parts, 1)
            case n.Output(), (x,):
                return x
            case n.Delay(), (x,) if step:
                x, gap = x.reshape(-1, step.rows * node.width), node.rows * node.width
                edge = g.slice(x, 1, 0, gap)
                return g.concat([edge - edge, g.slice(x, 1, 0, x.shape[1] - gap)], 1).reshape(-1, node.width)
            case n.Scale(), (x,):
                return x * node.factors
            case n.PositionScale(), (x,) if step:
                return x * step.position_scale(node.beta, node.period)
            case n.Norm(), (x,):
                x = x.reshape(-1, node.size)
                x *= g.unary("RSQRT", g.reduce("MEAN", g.unary("SQUARE", x)) + node.epsilon)
                return x.reshape(-1, node.width)
            case n.Mix(), (x,):
                return g.linear(x.reshape(-1, len(node.matrix)), node.matrix.T).reshape(-1, node.width)
            case n.Linear(), (x,):
                return self.linear(node, x)
            case n.Activation(kind="silu"), (x,):
                return x * g.unary("LOGISTIC", x)
            case n.Activation(kind="gelu_tanh"), (x,):
                return g.gelu_tanh(x)
            case n.Activation(kind="tanh"), (x,):
                return g.unary("TANH", x)
            case n.Activation(kind="softplus"), (x,):
                return g.unary("RELU", x) + g.unary("LOG", g.unary("EXP", g.unary("NEG", g.unary("ABS", x))) + 1)
            case n.Rope(), (x,) if step:
                return step.rope(x, node.rotary, node.head_size)
            case n.Attend() | n.AttendContext(), (q, k, v) if step:
                return step.attend(q, k, v)
        raise NotImplementedError(node)

    def linear(self, node: n.Linear, x: Tensor) -> Tensor:
        """Projections of one input become one product: the input is quantised once, and the threads meet once."""
        dtype = self.weights(node.matrix).dtype
        users = self.network.users[node.inputs[0]]
        group = [u for u in users if isinstance(u, n.Linear) and self.weights(u.matrix).dtype == dtype]
        biases = [np.zeros(u.width, np.float32) if u.bias is None else u.bias for u in group]
        bias = np.concatenate(biases) if any(u.bias is not None for u in group) else None
        product, at = self.g.linear(x, self.weights(*(u.matrix for u in group)), bias), 0
        for member in group:
            self.values[member] = product if len(group) == 1 else self.g.slice(product, 1, at, at + member.width)
            at += member.width
        return self.values[node]


def shared_weights(storage: Storage) -> Callable[..., Stored]:
    """Matrices -> one weight, which is the same object each time, since the signatures must share it."""
    return functools.cache(lambda *matrices: stack([storage[matrix] for matrix in matrices]))


def lower(network: n.Network, storage: Storage, layout: CacheLayout, drafter: Drafter | None) -> list[Graph]:
    weights = shared_weights(storage)
    contexts = [node.context for node in network.nodes() if isinstance(node, n.AttendContext)]
    graphs = [Graph(name) for name in SIGNATURES]
    for graph, signature in zip(graphs, SIGNATURES.values(), strict=True):
        step = StepInputs(graph, layout, signature)
        lowering = Lowering(graph, network, weights, step)
        graph.output("hidden", lowering.run(network.hidden), resizable=[0])
        step.finish()
        if network.captures:
            graph.output("captures", lowering.run(network.captures), resizable=[0])
        if drafter:
            lowering.step = step = StepInputs(graph, drafter.cache, signature, DRAFTER)
            for keys, values in contexts:
                step.append(lowering.run(keys), lowering.run(values))
            step.finish()

    graphs.append(graph := Graph("head"))
    head = Lowering(graph, network, weights, None)
    head.values[network.hidden] = graph.input("hidden", (1, network.hidden.width), resizable=[0])
    graph.output("logits", head.run(network.logits), resizable=[0])
    if drafter:
        graphs.append(graph := Graph("draft"))
        step = StepInputs(graph, drafter.cache, Signature(sessions=None, rows=drafter.block), DRAFTER)
        block = Lowering(graph, network, weights, step)
        for name, node in network.draft.items():
            graph.output(name, block.run(node), resizable=[0])
    return graphs

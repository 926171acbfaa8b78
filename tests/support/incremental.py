"""Any family, a token at a time in float64, with StreamingLLM and the recurrences done the obvious way.

It takes the family's graph of operations as it is written, which the tests against transformers check. It shares no
code with the passes, the targets or the runtime.
"""

import functools

import numpy as np

from everlite_export import _ops as ops
from everlite_export._checkpoint.source import Source
from everlite_export._pipeline import describe


@functools.lru_cache(4)
def _nodes(checkpoint):
    nodes = ops.ordered(describe(Source.find(checkpoint)).network.logits)
    matrices = {node: node.matrix.whole() for node in nodes if isinstance(node, ops.Linear | ops.Embed)}
    return nodes, matrices | {node: list(node.each_expert()) for node in nodes if isinstance(node, ops.Experts)}


def _rotated(x, positions, rotary):
    """x: [tokens, heads, head size]."""
    half = len(rotary.frequencies)
    turn = rotary.factor * np.exp(1j * positions[:, None, None] * np.array(rotary.frequencies))
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)


class Incremental:
    def __init__(self, checkpoint, context, keep, drop):
        self.nodes, self.matrices = _nodes(checkpoint)
        self.context, self.keep, self.drop = context, keep, drop
        self.held = []  # for each token in the cache, the value of every node
        self.states = {}
        self.evictions = 0

    def attend(self, node):
        _, k, v = node.inputs
        positions = np.arange(len(self.held))[-(node.window or len(self.held)) :]
        q = self.held[-1][node.inputs[0]].reshape(-1, node.head_dim)

        def rows(source):
            stacked = np.array([self.held[position][source] for position in positions])
            return stacked.reshape(len(positions), -1, node.head_dim).repeat(len(q) // node.kv_heads, 1)

        keys = _rotated(rows(k.inputs[0]), positions, k.rotary) if isinstance(k, ops.Rope) else rows(k)
        scores = (q * keys).sum(-1)
        weights = np.exp(scores - scores.max(0))
        return (weights[..., None] / weights.sum(0)[:, None] * rows(v)).sum(0)

    def convolve(self, node, x):
        inputs = [*self.states.get(node, np.zeros(node.kernel.T.shape))[1:], x]
        self.states[node] = inputs
        return (node.kernel.T * inputs).sum(0) + node.bias

    def scan(self, node, q, k, v, g, beta=None):
        q, k = (x.reshape(-1, node.key_size, 1).repeat(node.heads // node.key_heads, 0) for x in (q, k))
        state = self.states.get(node, 0) * np.exp(g)[:, None, None]
        delta = v.reshape(node.heads, -1)
        if beta is not None:
            delta = beta[:, None] * (delta - (k * state).sum(1))
        self.states[node] = state + k * delta[:, None]
        return (q * self.states[node]).sum(1)

    def experts(self, node, x, logits):
        weights = node.routing.weights(logits[None])[0]
        chosen = [(weight, *self.matrices[node][expert]) for expert, weight in enumerate(weights) if weight]
        return sum(weight * down @ node.hidden(x, gate, up) for weight, gate, up, down in chosen)

    def value(self, node, token, inputs):
        match node:
            case ops.Input():
                return np.array(token)
            case ops.Embed():
                return self.matrices[node][token].astype(np.float64)
            case ops.Linear():
                return node.evaluate(*inputs, self.matrices[node])
            case ops.Rope():
                return _rotated(inputs[0].reshape(1, -1, node.head_dim), np.array([len(self.held) - 1]), node.rotary)
            case ops.Attend():
                return self.attend(node)
            case ops.CausalConvolution():
                return self.convolve(node, *inputs)
            case ops.Scan():
                return self.scan(node, *inputs)
            case ops.Experts():
                return self.experts(node, *inputs)
        assert isinstance(node, ops.Stateless)
        return node.evaluate(*inputs)

    def step(self, token):
        if len(self.held) == self.context:
            self.evictions += 1
            del self.held[self.keep : self.keep + self.drop]
        values = {}
        self.held.append(values)
        for node in self.nodes:
            values[node] = self.value(node, token, [values[source] for source in node.inputs]).ravel()
        return values[self.nodes[-1]]

    def logits(self, ids):
        return np.array([self.step(token) for token in ids])

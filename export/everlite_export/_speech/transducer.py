"""The RNN-T's predictor, one token at a time, and its joint."""

from everlite.format.manifest import JOINT_ROWS
from everlite_export._speech.config import Settings
from everlite_export._speech.weights import Weights
from everlite_export._tflite.graph import Graph


def predictor(w: Weights, s: Settings) -> Graph:
    g, width, layers = Graph("predict"), s.recorded["decoder_width"], s.recorded["decoder_layers"]
    table = w.table(w.matrix("decoder.embedding.weight", s.recorded["vocabulary"], width))
    x = g.lookup(g.input("token", (1,), "int32"), table)
    state, new = g.input("state", (1, 2 * layers * width)), []
    for layer in range(layers):
        hidden, cell = (g.slice(state, 1, at * width, (at + 1) * width) for at in (2 * layer, 2 * layer + 1))
        own, recurrent = (
            w.product(
                y,
                [w.matrix(f"decoder.lstm.weight_{side}_l{layer}", 4 * width, width)],
                w.tensor(f"decoder.lstm.bias_{side}_l{layer}", 4 * width),
            )
            for y, side in [(x, "ih"), (hidden, "hh")]
        )
        total = own + recurrent
        enter, keep, value, leave = (
            g.unary("TANH" if at == 2 else "LOGISTIC", g.slice(total, 1, at * width, (at + 1) * width))
            for at in range(4)
        )
        cell = keep * cell + enter * value
        x = leave * g.unary("TANH", cell)
        new += [x, cell]
    g.output("prediction", w.linear(x, "decoder.decoder_projector", width))
    g.output("new_state", g.concat(new, 1))
    return g


def joint(w: Weights, s: Settings) -> Graph:
    g, width = Graph("joint"), s.recorded["decoder_width"]
    x = g.unary("RELU", g.input("frames", (JOINT_ROWS, width)) + g.input("prediction", (1, width)))
    g.output("logits", w.linear(x, "joint.head", s.recorded["vocabulary"]))
    return g

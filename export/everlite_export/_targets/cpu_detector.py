"""The voice detector's signatures: one for each number of frames, with the LSTM unrolled."""

from collections.abc import Mapping

from everlite.format.detector import CONTEXT, FRAME, SIGNATURES, STATE_ROWS, STATE_WIDTH
from everlite_export import _ops as ops
from everlite_export._families.silero import HIDDEN_SIZE, DetectorNetwork
from everlite_export._targets.lowering import Lowering, State, Weights
from everlite_export._tflite.graph import Graph, Tensor


class _Given(State):
    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._inputs = inputs

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        assert isinstance(node, ops.Input)
        return self._inputs[node.name]


def _call(lowering: Lowering, outputs: list[ops.Node], **inputs: Tensor) -> list[Tensor]:
    """Adds one more copy of a part of the network."""
    lowering.values.clear()
    return [lowering.run(node, _Given(inputs)) for node in outputs]


def _signature(network: DetectorNetwork, weights: Weights, frames: int) -> Graph:
    lowering = Lowering(SIGNATURES[frames], network, weights)
    g = lowering.graph
    (gates,) = _call(lowering, [network.gates], samples=g.input("samples", (frames, CONTEXT + FRAME)))
    state = g.input("state", (STATE_ROWS, STATE_WIDTH))
    hidden = g.slice(state, 1, 0, HIDDEN_SIZE)
    cell = g.slice(state, 1, HIDDEN_SIZE)
    rows = []
    for frame in range(frames):
        row = g.slice(gates, 0, frame, frame + 1)
        hidden, cell = _call(lowering, [network.new_hidden, network.new_cell], gates=row, hidden=hidden, cell=cell)
        rows.append(g.slice(hidden, 0, 0, 1))
    (probabilities,) = _call(lowering, [network.probability], hidden=g.concat(rows, 0))
    g.output("probabilities", probabilities)
    g.output("new_state", g.concat([hidden, cell], 1))
    return g


def lower(network: DetectorNetwork, weights: Weights) -> list[Graph]:
    return [_signature(network, weights, frames) for frames in SIGNATURES]

"""An embedding model's signatures: its layers over any rows, and the dense layers over any pooled vectors."""

from collections.abc import Mapping

from everlite.format.embedding import ENCODE
from everlite.format.layout import CacheLayout
from everlite.format.manifest import HEAD
from everlite_export import _ops as ops
from everlite_export._ops.network import EncoderNetwork
from everlite_export._targets.encoder import FusedEncoderState, PortableEncoderState
from everlite_export._targets.lowering import Lowering, State, Weights
from everlite_export._tflite.graph import FREE_AXIS, Graph, Tensor


class _Pooled(State):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        assert isinstance(node, ops.Input)
        return self._graph.input(node.name, (FREE_AXIS, node.width), resizable=[0])


def _lower_layers(lowering: Lowering, network: EncoderNetwork, state: State) -> Graph:
    lowering.graph.output("hidden", lowering.run(network.states, state), resizable=[0])
    return lowering.graph


def lower_portable(network: EncoderNetwork, weights: Weights, layout: CacheLayout) -> Graph:
    lowering = Lowering(ENCODE, network, weights)
    return _lower_layers(lowering, network, PortableEncoderState(lowering.graph, layout))


def lower_fused(
    name: str, network: EncoderNetwork, weights: Weights, layout: CacheLayout, kind: type[Lowering]
) -> Graph:
    lowering = kind(name, network, weights, fused=True)
    return _lower_layers(lowering, network, FusedEncoderState(lowering.graph, layout))


def lower_head(network: EncoderNetwork, weights: Weights, kind: type[Lowering]) -> list[Graph]:
    """One graph, or none."""
    if not network.vectors:
        return []
    lowering = kind(HEAD, network, weights)
    lowering.graph.output("vectors", lowering.run(network.vectors, _Pooled(lowering.graph)), resizable=[0])
    return [lowering.graph]

"""The operations that every model is a graph of."""

from everlite_export._ops.activation import Activation, ActivationKind
from everlite_export._ops.attention import Attend, AttendAll, AttendContext, AttendCross, AttendRelative
from everlite_export._ops.convolution import CausalConvolution, Delay, Subsample, SubsampleStage
from everlite_export._ops.experts import Experts, Routing
from everlite_export._ops.layout import Join, Output, Slice, Unfold
from everlite_export._ops.linear import Embed, Linear, Mix
from everlite_export._ops.node import Add, Input, Multiply, Node, Stateful, Stateless, ordered
from everlite_export._ops.norm import LayerNorm, RMSNorm, Scale, Shift, scaled
from everlite_export._ops.position import PositionScale, Rope
from everlite_export._ops.scan import Scan
from everlite_export._ops.statistics import Mean, Root

__all__ = [
    "Activation",
    "ActivationKind",
    "Add",
    "Attend",
    "AttendAll",
    "AttendContext",
    "AttendCross",
    "AttendRelative",
    "CausalConvolution",
    "Delay",
    "Embed",
    "Experts",
    "Input",
    "Join",
    "LayerNorm",
    "Linear",
    "Mean",
    "Mix",
    "Multiply",
    "Node",
    "Output",
    "PositionScale",
    "RMSNorm",
    "Root",
    "Rope",
    "Routing",
    "Scale",
    "Scan",
    "Shift",
    "Slice",
    "Stateful",
    "Stateless",
    "Subsample",
    "SubsampleStage",
    "Unfold",
    "ordered",
    "scaled",
]

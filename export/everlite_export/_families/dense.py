"""The modules that sentence-transformers puts after its pooling. They are small, and stay float32."""

from everlite import Error
from everlite_export import _ops as ops
from everlite_export import nn
from everlite_export._checkpoint.sentence_transformers import Module
from everlite_export._checkpoint.tensors import TensorFiles

_LEAST_NORM = 1e-12
_TANH = "torch.nn.modules.activation.Tanh"
_ACTIVATIONS: dict[str, nn.ActivationKind | None] = {
    "torch.nn.modules.linear.Identity": None,
    _TANH: "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
}


def _dense(x: nn.Node, module: Module) -> nn.Node:
    assert module.weights
    files = TensorFiles([module.weights])
    m = nn.Builder(lambda: files)
    c = module.config
    if c.integer("in_features") != x.width:
        raise Error(f"{c.where} has in_features = {c.integer('in_features')}, and the module before it gives {x.width}")
    width = c.integer("out_features", high=1 << 20)
    activation = _ACTIVATIONS[c.choice("activation_function", _ACTIVATIONS, _TANH)]

    h = m.exact(m.linear(x, "linear", width, c.flag("bias", True)))
    if activation:
        h = m.activate(h, activation)
    if c.flag("use_residual"):
        h += x if x.width == width else m.exact(m.linear(x, "residual", width))
    c.require_all_read()
    files.require_all_claimed()
    return h


def _normalise(x: nn.Node) -> nn.Node:
    return ops.scaled(ops.RMSNorm([x], x.width, x.width, _LEAST_NORM**2), x.width**-0.5)


def build(pooled_width: int, modules: list[Module]) -> nn.Node | None:
    if not modules:
        return None
    x: nn.Node = ops.Input([], pooled_width, "pooled")
    for module in modules:
        x = _dense(x, module) if module.kind == "Dense" else _normalise(x)
    return ops.Output.of(x)

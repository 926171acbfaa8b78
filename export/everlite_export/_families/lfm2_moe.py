"""LFM2 with experts after its first layers. Sigmoids score them, and a bias balances their load."""

from everlite_export import nn
from everlite_export._families import lfm2


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = lfm2.sizes(c, intermediate_size=7168, rms_norm_eps=1e-5)
    dense_layers = c.integer("num_dense_layers", 2, low=0)
    count = c.integer("num_experts", 32)
    size = c.integer("moe_intermediate_size", 1792)
    top_k = c.integer("num_experts_per_tok", 4)
    normalise = c.flag("norm_topk_prob", True)
    use_bias = c.flag("use_expert_bias", True)
    factor = c.number("routed_scaling_factor", 1)

    def feed_forward(h: nn.Node, name: str, index: int) -> nn.Node:
        if index < dense_layers:
            return lfm2.mlp(m, h, name, s.intermediate_size)
        bias = m.tensor(f"{name}.expert_bias", count) if use_bias else None
        routing = nn.Routing(top_k, "sigmoid", normalise, bias)
        return nn.experts(m, h, m.linear(h, f"{name}.gate", count), name, size, "silu", routing, factor)

    return lfm2.build_layers(m, c, s, feed_forward)

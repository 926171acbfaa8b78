"""Qwen3 with experts in place of its MLPs."""

from everlite_export import nn
from everlite_export._families import qwen3

_DEFAULTS = {"vocab_size": 151936, "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096}


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, **_DEFAULTS)
    window = nn.window(c)
    if not c.flag("use_sliding_window"):
        window = None
    count = c.integer("num_experts", c.get("num_local_experts", 128), low=0)
    size = c.integer("moe_intermediate_size", 768)
    routing = nn.Routing(c.integer("num_experts_per_tok", 8), normalise=c.flag("norm_topk_prob"))
    period = c.integer("decoder_sparse_step", 1)
    dense_layers = c.indices("mlp_only_layers", [])

    def mlp(h: nn.Node, name: str, index: int) -> nn.Node:
        if not count or index in dense_layers or (index + 1) % period:
            return nn.gated_mlp(m, s, h, name)
        return nn.experts(m, h, m.linear(h, f"{name}.gate", count), name, size, s.activation, routing)

    return nn.finish(m, s, qwen3.build_layers(m, c, s, [window] * s.num_layers, mlp))

"""Reads a DFlash drafter's config.json, and checks it against the model."""

from dataclasses import dataclass

import numpy as np

from everlite import Error
from everlite.format.layout import MAX_BLOCK, Rotary
from everlite_export import nn
from everlite_export._checkpoint.config import read_config
from everlite_export._checkpoint.source import Source
from everlite_export._families.qwen2 import DEFAULTS


@dataclass(frozen=True)
class Settings:
    sizes: nn.Sizes
    target_layer_ids: list[int]
    rotary: Rotary
    attention_bias: bool
    block_size: int
    mask_token_id: int
    windows: list[int | None]
    is_causal: bool | None
    conv_kernel_size: int  # 0 is no convolution
    conv_group_size: int
    selector_rank: int  # 0 is no selector
    selector_top_k: int
    input_embedding_scale: float
    output_multiplier: float
    final_logit_softcapping: float | None
    context_kv_layer_norm: bool
    draft_vocab_size: int | None


def _target_layer_ids(c: nn.Config, draft_layers: int, network: nn.TextNetwork) -> list[int]:
    count = len(network.layer_outputs)
    fits = {"hidden_size": network.hidden.width, "vocab_size": network.logits.width, "num_target_layers": count}
    for key, wanted in fits.items():
        if c.integer(key) != wanted:
            raise Error(f"the drafter has {key} {c.integer(key)}, and the model {wanted}; it is for another model")
    spread = [count // 2]
    if draft_layers > 1:
        spread = np.linspace(1, count - 3, draft_layers).round().astype(int).tolist()
    layers = c.get("target_layer_ids", spread)
    # Engines disagree on whether the last layer's output has had the final norm.
    valid = isinstance(layers, list) and all(type(i) is int and 0 <= i < count - 1 for i in layers)
    if not valid or not 0 < len(layers) <= count:
        raise c.refuse("target_layer_ids", f"a list of layers from 0 to {count - 2}")
    return list(layers)


def _size_if(used: bool, c: nn.Config, key: str) -> int:
    """An option of a part that the drafter may lack: 0 then, and otherwise required."""
    if used:
        return c.integer(key)
    c.ignore(key)
    return 0


def read_settings(source: Source, network: nn.TextNetwork) -> Settings:
    outer = read_config(source)
    c = nn.Config(outer.values | outer.section("dflash_config").values, "the drafter's config.json")
    c.ignore("dflash_config", "quantization_config", "use_sliding_window")
    if c.get("mask_token_id") is None:
        raise Error(f"{source.name} has no mask_token_id, so it is not a DFlash drafter in z-lab's layout")
    c.choice("model_type", ["qwen3"])
    s = nn.sizes(c, head_dim=128, **DEFAULTS)
    target_layer_ids = _target_layer_ids(c, s.num_layers, network)
    block_size = c.integer("block_size", 16, 2, MAX_BLOCK)
    conv_kernel_size = c.integer("conv_kernel_size", 0, 0, block_size)
    conv_group_size = _size_if(conv_kernel_size > 0, c, "conv_group_size")
    if conv_group_size and s.hidden_size % conv_group_size:
        raise c.refuse("conv_group_size", f"a divisor of {s.hidden_size}")
    selector_rank = c.integer("selector_rank", 0, 0, 4096)
    is_causal = None
    if c.get("is_causal") is not None:
        is_causal = c.flag("is_causal")
    draft_vocab_size = None
    if c.get("draft_vocab_size"):
        draft_vocab_size = c.integer("draft_vocab_size")
    settings = Settings(
        sizes=s,
        target_layer_ids=target_layer_ids,
        rotary=nn.rotary(c, s.head_dim, s.max_position),
        attention_bias=c.flag("attention_bias"),
        block_size=block_size,
        mask_token_id=c.integer("mask_token_id", None, 0, s.vocab_size - 1),
        windows=nn.windows(c, nn.window(c), [False] * s.num_layers),
        is_causal=is_causal,
        conv_kernel_size=conv_kernel_size,
        conv_group_size=conv_group_size,
        selector_rank=selector_rank,
        selector_top_k=_size_if(selector_rank > 0, c, "selector_top_k"),
        input_embedding_scale=c.number("input_embedding_scale", 1),
        output_multiplier=c.number("output_multiplier", 1),
        final_logit_softcapping=c.optional_number("final_logit_softcapping"),
        context_kv_layer_norm=c.flag("context_kv_layer_norm"),
        draft_vocab_size=draft_vocab_size,
    )
    c.require_all_read()
    return settings

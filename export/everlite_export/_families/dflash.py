"""DFlash and DFlash 2 drafters (Chen et al., 2026), in z-lab's layout. A drafter joins its model's network.

Some of the model's layer outputs are fused into one feature for each token, from which every draft layer makes the
keys and values of its context. A block of masks attends to them, and the model's head reads the result.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from everlite import Error
from everlite.format import manifest
from everlite.format.layout import MAX_BLOCK, Drafter
from everlite_export._checkpoint.config import Config, read_config
from everlite_export._checkpoint.source import Source
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._decoder import nodes as n
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network, Node
from everlite_export._families.parts import Sizes, gated_mlp, qkv, sizes, window, windows
from everlite_export._families.qwen2 import DEFAULTS
from everlite_export._families.rotary import rotary
from everlite_export._tflite.graph import Array
from everlite_export._weights.matrix import Matrix


@dataclass(frozen=True)
class Attached:
    captures: list[int]
    describe: Callable[..., Drafter]  # given its cache
    tables: dict[str, Callable[[], Array]]  # files for the bundle


def capture(network: Network, layers: Sequence[int]) -> list[Node]:
    outputs = network.layer_outputs()
    chosen = [outputs[layer] for layer in layers]
    network.captures = n.Output([_joined(chosen)], sum(x.width for x in chosen))
    return chosen


def _joined(parts: list[Node]) -> Node:
    return n.Join(parts, sum(x.width for x in parts))


def _captured_layers(c: Config, s: Sizes, network: Network) -> list[int]:
    count = len(network.layer_outputs())
    fits = {"hidden_size": network.hidden.width, "vocab_size": network.logits.width, "num_target_layers": count}
    for key, wanted in fits.items():
        if c.integer(key) != wanted:
            raise Error(f"the drafter has {key} {c.integer(key)}, and the model {wanted}; it is for another model")
    spread = [count // 2] if s.layers == 1 else np.linspace(1, count - 3, s.layers).round().astype(int).tolist()
    layers = c.get("target_layer_ids", spread)
    # Engines disagree on whether the last layer's output has had the final norm.
    valid = isinstance(layers, list) and all(type(i) is int and 0 <= i < count - 1 for i in layers)
    if not valid or not 0 < len(layers) <= count:
        raise c.refuse("target_layer_ids", f"a list of layers from 0 to {count - 2}")
    return list(layers)


def _convolved(m: Decoder, u: Node, name: str, taps: int, group: int, sublayer: Callable[[Node], Node]) -> Node:
    """DFlash 2 filters a sublayer's input and its output along the block, with kernels that depend on the row."""
    if not taps:
        return sublayer(u)
    base = m.tensor(f"{name}.base_kernel", 2, taps, u.width)
    deltas = m.fused_linear(u, f"{name}.kernel_projection", [u.width // group] * (2 * taps))

    def filtered(x: Node, side: int) -> Node:
        earlier = [n.Delay([x], x.width, tap) if tap else x for tap in range(taps)]
        terms = [n.scaled(y, base[side, tap]) + y * deltas[side * taps + tap] for tap, y in enumerate(earlier)]
        return sum(terms[1:], terms[0])

    return filtered(sublayer(filtered(u, 0)), 1)


def _head(m: Decoder, head: Matrix, rows: int | None) -> tuple[Matrix, Array | None]:
    """The drafter's head, and if it has a reduced vocabulary the id of each row."""
    m.leave_out("t2d")
    ids = None
    if m.has("d2t"):
        offsets = m.tensor("d2t", rows or m.rows("d2t"), integers=True).astype(np.int32)
        ids = offsets + np.arange(len(offsets), dtype=np.int32)
        if not len(ids) or ids[0] < 0 or ids[-1] >= head.shape[0] or (np.diff(ids) <= 0).any():
            raise Error("the drafter's d2t must lead to rising token ids of the model")
        ids = ids if len(ids) < head.shape[0] else None
    if m.has("lm_head.weight"):
        return m.matrix("lm_head", (head.shape[0] if ids is None else len(ids), head.shape[1])), ids
    return head if ids is None else head.some_rows(ids), ids


def attach(network: Network, model: Decoder, source: Source, without: Collection[str]) -> Attached:
    """Call it before any pass, while the embedding and the head are still the checkpoint's own."""
    m, outer = Decoder(lambda: TensorFiles.of(source)), read_config(source)
    c = Config(outer.values | outer.section("dflash_config").values, "the drafter's config.json")
    c.get("dflash_config"), c.get("quantization_config"), c.get("use_sliding_window")
    if c.get("mask_token_id") is None:
        raise Error(f"{source.name} has no mask_token_id, so it is not a DFlash drafter in z-lab's layout")
    c.choice("model_type", ["qwen3"])
    s = sizes(c, head_dim=128, **DEFAULTS)
    captured, angles, bias = _captured_layers(c, s, network), rotary(c, s.head, s.limit), c.flag("attention_bias")
    block, mask_token = (
        c.integer("block_size", 16, 2, MAX_BLOCK),
        c.integer("mask_token_id", None, 0, s.vocabulary - 1),
    )
    spans = windows(c, window(c), [False] * s.layers)
    causal = None if c.get("is_causal") is None else c.flag("is_causal")
    taps, rank = c.integer("conv_kernel_size", 0, 0, block), c.integer("selector_rank", 0, 0, 4096)
    group, top_k = c.integer("conv_group_size", None if taps else 1), c.integer("selector_top_k", None if rank else 1)
    if s.width % group:
        raise c.refuse("conv_group_size", f"a divisor of {s.width}")
    embedding_scale, multiplier = c.number("input_embedding_scale", 1), c.number("output_multiplier", 1)
    cap = c.get("final_logit_softcapping") and c.number("final_logit_softcapping")
    context_norm, reduced = c.flag("context_kv_layer_norm"), c.get("draft_vocab_size") and c.integer("draft_vocab_size")
    c.require_all_read()
    for part, pattern in {"norms": "aux_hidden_norms.*", "gate": "*.g_proj.*"}.items():
        if part in without:
            m.leave_out(pattern)

    norm = functools.partial(m.norm, epsilon=s.epsilon)
    captures = capture(network, captured)
    if m.has("aux_hidden_norms.0.weight") and "norms" not in without:
        captures = [norm(x, f"aux_hidden_norms.{i}") for i, x in enumerate(captures)]
    feature = norm(m.linear(_joined(captures), "fc", s.width), "hidden_norm")

    def project(h: Node, name: str) -> list[Node]:
        fused = m.has(f"{name}.qkv_proj.weight")
        q, k, v = (
            m.fused_linear(h, f"{name}.qkv_proj", [s.queries, s.keys, s.keys], bias)
            if fused
            else qkv(m, s, h, name, bias)
        )
        q, k = (m.rope(norm(x, f"{name}.{part}_norm", size=s.head), angles, s.head) for x, part in [(q, "q"), (k, "k")])
        return [q, k, v]

    def attention(layer: str, span: int | None, u: Node) -> Node:
        name = f"{layer}.self_attn"
        _, *context = project(norm(feature, f"{layer}.input_layernorm") if context_norm else feature, name)
        a = m.attend_context(project(u, name), context, s.head, None if "windows" in without else span)
        if m.has(f"{name}.g_proj.weight") and "gate" not in without:
            gates = s.queries if m.rows(f"{name}.g_proj.weight") == s.queries else s.queries // s.head
            a *= m.activate(m.linear(u, f"{name}.g_proj", gates), "softplus")
        return m.linear(a, f"{name}.o_proj", s.width, bias)

    assert model.table and model.head_matrix
    x = m.scale(n.Embed([], s.width, model.table), embedding_scale)
    for index, span in enumerate(spans):
        layer = f"layers.{index}"
        u = norm(x, f"{layer}.input_layernorm")
        x += _convolved(m, u, f"{layer}.attention_conv", taps, group, functools.partial(attention, layer, span))
        u = norm(x, f"{layer}.post_attention_layernorm")
        x += _convolved(m, u, f"{layer}.mlp_conv", taps, group, functools.partial(gated_mlp, m, s, name=f"{layer}.mlp"))
    hidden = norm(x, "norm")
    head, ids = _head(m, model.head_matrix, reduced)
    logits = n.Linear([hidden], head.shape[0], head)
    outputs = {"hidden": hidden, "logits": m.capped(m.scale(logits, multiplier) if multiplier != 1 else logits, cap)}
    tables: dict[str, Callable[[], Array]] = {} if ids is None else {manifest.DRAFT_TOKENS: lambda: ids}
    if rank:
        outputs["queries"] = m.linear(hidden, "candidate_selector.hidden_projection", rank)
        for file, side in [(manifest.PREDECESSORS, "predecessor"), (manifest.SUCCESSORS, "successor")]:
            name = f"candidate_selector.{side}_codebook"
            name += ".weight" * m.has(f"{name}.weight")
            m.tensor(name, s.vocabulary, rank)  # checked now, and read again when it is written
            tables[file] = functools.partial(m.tensor, name, s.vocabulary, rank)
    m.require_all_read()
    network.draft = {name: n.Output([node], node.width) for name, node in outputs.items()}
    describe = functools.partial(
        Drafter,
        block=block,
        mask_token=mask_token,
        vocabulary=head.shape[0],
        causal=causal,
        selector_rank=rank,
        selector_top_k=min(top_k, head.shape[0]) if rank else 0,
    )
    return Attached(captured, describe, tables)

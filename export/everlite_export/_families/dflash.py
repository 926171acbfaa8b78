"""DFlash and DFlash 2 drafters (Chen et al., 2026), in z-lab's layout. A drafter joins its model's network.

Some of the model's layer outputs are fused into one feature for each token, from which every draft layer makes the
keys and values of its context. A block of masks attends to them, and the model's head reads the result.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from everlite import Error
from everlite.common.arrays import Array
from everlite.format import manifest
from everlite.format.layout import CacheLayout, Drafter
from everlite_export import _ops as ops
from everlite_export import nn
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._checkpoint.source import Source
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._families.dflash_config import Settings, read_settings
from everlite_export._ops import Node
from everlite_export._ops.network import TOKENS

_CODEBOOKS = {manifest.PREDECESSORS: "predecessor", manifest.SUCCESSORS: "successor"}
_OPTIONAL_TENSORS = {"norms": "aux_hidden_norms.*", "gate": "*.g_proj.*"}


@dataclass(frozen=True)
class Attached:
    settings: Settings
    vocab_size: int  # of the drafter's head
    tables: dict[str, Callable[[], Array]]  # files for the bundle

    def describe(self, cache: CacheLayout) -> Drafter:
        return Drafter(
            cache=cache,
            block=self.settings.block_size,
            mask_token=self.settings.mask_token_id,
            vocabulary=self.vocab_size,
            causal=self.settings.is_causal,
            selector_rank=self.settings.selector_rank,
            selector_top_k=min(self.settings.selector_top_k, self.vocab_size),
        )


def capture(network: nn.TextNetwork, layers: Sequence[int]) -> list[Node]:
    """Makes the outputs of those layers outputs of each step."""
    chosen = [network.layer_outputs[layer] for layer in layers]
    network.captures = ops.Output.of(ops.Join.of(chosen))
    return chosen


class _Layers:
    def __init__(self, m: nn.Builder, settings: Settings, without: Collection[str]) -> None:
        self.m = m
        self.settings = settings
        self.sizes = settings.sizes
        self.without = without
        self.norm = functools.partial(m.rms_norm, eps=settings.sizes.eps)

    def feature(self, captures: list[Node]) -> Node:
        if self.m.has("aux_hidden_norms.0.weight") and "norms" not in self.without:
            captures = [self.norm(x, f"aux_hidden_norms.{i}") for i, x in enumerate(captures)]
        return self.norm(self.m.linear(ops.Join.of(captures), "fc", self.sizes.hidden_size), "hidden_norm")

    def qkv(self, h: Node, name: str) -> list[Node]:
        m = self.m
        s = self.sizes
        bias = self.settings.attention_bias
        if m.has(f"{name}.qkv_proj.weight"):
            q, k, v = m.fused_linear(h, f"{name}.qkv_proj", [s.q_size, s.kv_size, s.kv_size], bias)
        else:
            q, k, v = nn.qkv(m, s, h, name, bias)
        q = m.rope(self.norm(q, f"{name}.q_norm", size=s.head_dim), self.settings.rotary, s.head_dim)
        k = m.rope(self.norm(k, f"{name}.k_norm", size=s.head_dim), self.settings.rotary, s.head_dim)
        return [q, k, v]

    def attention(self, h: Node, feature: Node, layer: str, window: int | None) -> Node:
        m = self.m
        s = self.sizes
        name = f"{layer}.self_attn"
        if self.settings.context_kv_layer_norm:
            feature = self.norm(feature, f"{layer}.input_layernorm")
        if "windows" in self.without:
            window = None
        context: list[Node] = [ops.Output.of(x) for x in self.qkv(feature, name)[1:]]
        q, k, v = self.qkv(h, name)
        plain = m.attend(q, k, v, s.head_dim)
        result: Node = ops.AttendContext(plain.inputs, plain.width, s.head_dim, window, context)
        if m.has(f"{name}.g_proj.weight") and "gate" not in self.without:
            gates = s.q_size
            if m.rows(f"{name}.g_proj.weight") != gates:
                gates //= s.head_dim  # one for each head
            result *= m.activate(m.linear(h, f"{name}.g_proj", gates), "softplus")
        return m.linear(result, f"{name}.o_proj", s.hidden_size, self.settings.attention_bias)

    def convolved(self, h: Node, name: str, sublayer: Callable[[Node], Node]) -> Node:
        """DFlash 2 filters a sublayer's input and its output along the block, with kernels that depend on the row."""
        taps = self.settings.conv_kernel_size
        if not taps:
            return sublayer(h)
        base = self.m.tensor(f"{name}.base_kernel", 2, taps, h.width)
        groups = h.width // self.settings.conv_group_size
        deltas = self.m.fused_linear(h, f"{name}.kernel_projection", [groups] * (2 * taps))

        def filtered(x: Node, side: int) -> Node:
            delayed = [x, *(ops.Delay([x], x.width, tap) for tap in range(1, taps))]
            terms = [ops.scaled(y, base[side, tap]) + y * deltas[side * taps + tap] for tap, y in enumerate(delayed)]
            return sum(terms[1:], terms[0])

        return filtered(sublayer(filtered(h, 0)), 1)

    def hidden(self, x: Node, feature: Node) -> Node:
        for index, window in enumerate(self.settings.windows):
            layer = f"layers.{index}"
            attention = functools.partial(self.attention, feature=feature, layer=layer, window=window)
            x += self.convolved(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.attention_conv", attention)
            mlp = functools.partial(nn.gated_mlp, self.m, self.sizes, name=f"{layer}.mlp")
            x += self.convolved(self.norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp_conv", mlp)
        return self.norm(x, "norm")


def _draft_token_ids(m: nn.Builder, draft_vocab_size: int | None, vocab_size: int) -> Array | None:
    """The model's id for each of the drafter's logits; None if its vocabulary is not reduced."""
    m.leave_out("t2d")
    if not m.has("d2t"):
        return None
    offsets = m.tensor("d2t", draft_vocab_size or m.rows("d2t"), integers=True).astype(np.int32)
    ids = offsets + np.arange(len(offsets), dtype=np.int32)
    if not len(ids) or ids[0] < 0 or ids[-1] >= vocab_size or (np.diff(ids) <= 0).any():
        raise Error("the drafter's d2t must lead to rising token ids of the model")
    if len(ids) == vocab_size:
        return None
    return ids


def _head(files: TensorFiles, head: Matrix, ids: Array | None) -> Matrix:
    """The drafter's own, or else rows of the model's."""
    if ids is not None:
        head = head.some_rows(ids)
    if "lm_head.weight" in files:
        return Matrix.claimed(files, "lm_head.weight", head.shape)
    return head


def _codebook(m: nn.Builder, side: str, shape: tuple[int, int]) -> Callable[[], Array]:
    name = f"candidate_selector.{side}_codebook"
    if m.has(f"{name}.weight"):
        name += ".weight"
    m.tensor(name, *shape)  # checked now, and read again when it is written
    return functools.partial(m.tensor, name, *shape)


def attach(network: nn.TextNetwork, source: Source, without: Collection[str]) -> Attached:
    """Call it before any pass, while the layers' outputs are still the checkpoint's own."""
    settings = read_settings(source, network)
    files = TensorFiles.of(source)
    m = nn.Builder(lambda: files)
    for part, pattern in _OPTIONAL_TENSORS.items():
        if part in without:
            m.leave_out(pattern)

    layers = _Layers(m, settings, without)
    feature = layers.feature(capture(network, settings.target_layer_ids))
    x = m.scale(ops.Embed.of(TOKENS, network.embedding), settings.input_embedding_scale)
    hidden = layers.hidden(x, feature)
    ids = _draft_token_ids(m, settings.draft_vocab_size, network.head.shape[0])
    head = _head(files, network.head, ids)
    logits: Node = ops.Linear([hidden], head.shape[0], head)
    if settings.output_multiplier != 1:
        logits = m.scale(logits, settings.output_multiplier)
    outputs = {"hidden": hidden, "logits": m.softcap(logits, settings.final_logit_softcapping)}

    tables: dict[str, Callable[[], Array]] = {}
    if ids is not None:
        tables[manifest.DRAFT_TOKENS] = lambda: ids
    if settings.selector_rank:
        outputs["queries"] = m.linear(hidden, "candidate_selector.hidden_projection", settings.selector_rank)
        for file, side in _CODEBOOKS.items():
            tables[file] = _codebook(m, side, (settings.sizes.vocab_size, settings.selector_rank))
    files.require_all_claimed()
    network.draft = {name: ops.Output.of(node) for name, node in outputs.items()}
    return Attached(settings, head.shape[0], tables)

"""Gemma 3n text. It has several residual streams: a layer computes one, and corrects the others by it (AltUp)."""

import functools
import operator
from statistics import NormalDist

from everlite_export import nn
from everlite_export._families import gemma3
from everlite_export._families.gemma_parts import Attention, Heads, PerLayerInputs

_DEFAULTS = {
    "vocab_size": 262400,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 32768,
    "sliding_window": 512,
    "num_kv_shared_layers": 15,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
_LEAST_MEAN_SQUARE = 1e-5


def _total(terms: list[nn.Node]) -> nn.Node:
    return functools.reduce(operator.add, terms)


class _AltUp:
    def __init__(self, m: nn.Builder, c: nn.Config, eps: float) -> None:
        self.count = c.integer("altup_num_inputs", 4, high=16)
        self.active = c.integer("altup_active_idx", 0, low=0, high=self.count - 1)
        self._m = m
        self._eps = eps
        c.ignore("altup_coef_clip")  # in training only

    def project(self, streams: list[nn.Node], name: str) -> list[nn.Node]:
        """All but the first, each to the first's magnitude."""
        m = self._m
        first, *others = streams
        magnitude = m.root(m.mean(first * first))
        projected = [m.linear(x, f"{name}.{index}", x.width) for index, x in enumerate(others)]
        return [first, *(x * (magnitude * m.root(m.mean(x * x), _LEAST_MEAN_SQUARE, inverse=True)) for x in projected)]

    def _coefficients(self, x: nn.Node, layer: str, name: str, count: int) -> nn.Node:
        m = self._m
        routed = m.scale(m.rms_norm(x, f"{layer}.altup.router_norm", self._eps), 1 / x.width)
        modalities = m.activate(m.exact(m.linear(routed, f"{layer}.altup.modality_router", self.count)), "tanh")
        return m.exact(m.linear(modalities, f"{layer}.altup.{name}", count))

    def predict(self, streams: list[nn.Node], layer: str) -> list[nn.Node]:
        coefficients = self._coefficients(streams[self.active], layer, "prediction_coefs", self.count**2)
        weights = iter(self._m.split(coefficients, [1] * self.count**2))
        return [own + _total([x * next(weights) for x in streams]) for own in streams]

    def correct(self, predictions: list[nn.Node], computed: nn.Node, layer: str) -> list[nn.Node]:
        m = self._m
        error = computed + m.scale(predictions[self.active], -1)
        coefficients = self._coefficients(computed, layer, "correction_coefs", self.count)
        weights = m.split(m.shift(coefficients, 1), [1] * self.count)
        return [x + error * weight for x, weight in zip(predictions, weights, strict=True)]


def _above_cutoff(m: nn.Builder, x: nn.Node, sparsity: float) -> nn.Node:
    """What is left above the quantile `sparsity` of a normal distribution with the row's mean and deviation."""
    centred = x + m.scale(m.mean(x), -1)
    deviation = m.root(m.mean(centred * centred))
    return m.activate(centred + m.scale(deviation, -NormalDist().inv_cdf(sparsity)), "relu")


def _for_each_layer(c: nn.Config, key: str, default: object) -> list[nn.Config]:
    """An option that may be one value or a list, as a config for each layer."""
    count = c.integer("num_hidden_layers", high=1024)
    value = c.get(key, default)
    values = c.each(key, count, value) if isinstance(value, list) else [value] * count
    return [nn.Config({key: own}, c.where) for own in values]


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    mlp_sizes = [own.integer("intermediate_size") for own in _for_each_layer(c, "intermediate_size", 16384)]
    c.values = c.values | {"intermediate_size": mlp_sizes[0]}
    s = nn.sizes(c, "hidden_activation", **_DEFAULTS)
    key = "activation_sparsity_pattern"
    usual = [0.95 * (index < 10 < s.num_layers) for index in range(s.num_layers)]
    sparsities = [own.optional_number(key) for own in _for_each_layer(c, key, usual)]
    if any(sparsity and sparsity >= 1 for sparsity in sparsities):
        raise c.refuse(key, "shares below 1")
    windows = nn.windows(c, nn.window(c), [(index + 1) % 5 > 0 for index in range(s.num_layers)])
    sliding, full = (nn.rotary_from_options(own, s.head_dim, s.max_position) for own in gemma3.rotary_options(c))
    layers = [Heads(window, sliding if window else full, s.head_dim, s.kv_size // s.head_dim) for window in windows]
    attention = Attention(m, c, s, layers)
    per_layer = PerLayerInputs(m, c, s)
    altup = _AltUp(m, c, s.eps)
    scales_output = c.flag("altup_correct_scale", True)
    laurel_rank = c.integer("laurel_rank", 64)
    cap = c.optional_number("final_logit_softcapping")
    c.integer("hidden_size_per_layer_input", 256)
    c.warn_of_unread()

    norm = functools.partial(m.rms_norm, eps=s.eps)

    def compute(x: nn.Node, layer: str, index: int) -> nn.Node:
        h = norm(x, f"{layer}.input_layernorm")
        low_rank = m.linear(h, f"{layer}.laurel.linear_left", laurel_rank)
        low_rank = m.linear(low_rank, f"{layer}.laurel.linear_right", h.width)
        x += norm(attention.build(h, f"{layer}.self_attn", index), f"{layer}.post_attention_layernorm")
        x = m.scale(x + h + norm(low_rank, f"{layer}.laurel.post_laurel_norm"), 0.5**0.5)
        h = norm(x, f"{layer}.pre_feedforward_layernorm")
        gate = m.linear(h, f"{layer}.mlp.gate_proj", mlp_sizes[index])
        sparsity = sparsities[index]
        if sparsity:
            gate = _above_cutoff(m, gate, sparsity)
        h = m.activate(gate, s.activation) * m.linear(h, f"{layer}.mlp.up_proj", gate.width)
        return x + norm(m.linear(h, f"{layer}.mlp.down_proj", x.width), f"{layer}.post_feedforward_layernorm")

    x = m.scale(m.embed("model.embed_tokens", s.vocab_size, s.hidden_size), s.hidden_size**0.5)
    per_layer.read(x)
    streams = altup.project([x] * altup.count, "model.altup_projections")
    for index, layer in enumerate(s.layer_names):
        streams = altup.predict(streams, layer)
        streams = altup.correct(streams, compute(streams[altup.active], layer, index), layer)
        output_scale = m.tensor(f"{layer}.altup.correct_output_scale", s.hidden_size)
        h = per_layer.branch(m.scale(streams[altup.active], output_scale if scales_output else 1), layer, index)
        streams[1:] = [stream + h for stream in streams[1:]]
        x = streams[altup.active]
        if index == s.num_layers - 1:  # the head needs one row
            x = m.scale(_total(altup.project(streams, "model.altup_unembed_projections")), 1 / altup.count)
        m.end_layer(x)
    logits = m.head(norm(x, "model.norm"), "lm_head", s.tie_word_embeddings)
    return m.finish(m.softcap(logits, cap), s.max_position)

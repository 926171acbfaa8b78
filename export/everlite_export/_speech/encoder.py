"""One step of the cache-aware FastConformer, for any number of streams of `size` frames each."""

from collections.abc import Iterator

import numpy as np

from everlite.format.manifest import MEL_CONTEXT, SUBSAMPLING
from everlite_export._speech.config import Settings
from everlite_export._speech.weights import Weights
from everlite_export._tflite.graph import Array, Graph, Stored, Tensor

_STREAMS = 2  # at load; above 1, so that XNNPACK cannot mistake the axis for one that broadcasts


def _silu(x: Tensor) -> Tensor:
    return x * x.graph.unary("LOGISTIC", x)


class _Step:
    """Values between sublayers are [streams * size, width]."""

    def __init__(self, w: Weights, s: Settings, size: int) -> None:
        self.g, self.w, self.s, self.size = Graph(f"encode_{size}"), w, s, size
        self.width, self.heads, self.left = (s.recorded[key] for key in ("width", "heads", "left_context"))
        self.head = self.width // self.heads
        self.mask = self.input("mask", 1, size, self.left + size)
        self.new: dict[str, list[Tensor]] = {"k": [], "v": [], "conv": []}

    def input(self, name: str, *shape: int) -> Tensor:
        return self.g.input(name, (_STREAMS, *shape), resizable=[0])

    def subsample(self) -> Tensor:
        """Three strided convolutions over [streams, time, frequency, channels]. Time is padded by the caller."""
        g, w, channels, name = self.g, self.w, self.s.channels, "encoder.subsampling"
        x = self.input("mels", SUBSAMPLING * self.size + MEL_CONTEXT, self.s.recorded["mel"].bins, 1)
        for stage, part in enumerate(["conv_in", "layers.0.depthwise_conv", "layers.1.depthwise_conv"]):
            if stage:
                x *= self.input(f"mask_{stage + 1}", x.shape[1], 1, 1)
            kernel, bias = (
                w.tensor(f"{name}.{part}.weight", channels, 1, 3, 3),
                w.tensor(f"{name}.{part}.bias", channels),
            )
            x = g.convolve(g.pad(x, 2, 2, 1), kernel[:, 0], bias, stride=2)
            if stage:
                part = f"{name}.layers.{stage - 1}.pointwise_conv"
                x = g.linear(
                    x,
                    w.tensor(f"{part}.weight", channels, channels, 1, 1)[..., 0, 0],
                    w.tensor(f"{part}.bias", channels),
                )
            x = g.unary("RELU", x)
        x = x.transpose(0, 1, 3, 2).reshape(-1, channels * x.shape[2])
        return w.linear(x, f"{name}.linear", self.width, factor=self.width**0.5 if self.s.scale_input else 1)

    def feed_forward(self, x: Tensor, name: str) -> Tensor:
        x = _silu(self.w.linear(x, f"{name}.linear1", self.s.inner, self.s.attention_bias))
        return self.w.linear(x, f"{name}.linear2", self.width, self.s.attention_bias, factor=0.5)

    def positions(self, name: str) -> Tensor:
        """The projected position signal of each distance in a step, falling: [1, heads, distances, head size]."""
        matrix = self.w.matrix(f"{name}.relative_k_proj.weight", self.width, self.width)
        distances = np.arange(self.left + self.size - 1, -self.size, -1)

        def bands() -> Iterator[tuple[Array, None]]:
            angles = distances[:, None] * 1e4 ** (-np.arange(0, self.width, 2) / self.width)
            signal = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(-1, self.width).astype(np.float32)
            yield (signal @ matrix.whole().T).reshape(-1, self.heads, self.head).transpose(1, 0, 2), None

        shape = 1, self.heads, len(distances), self.head
        return self.g.constant(Stored(f"{matrix.name}.{self.size}", shape, "float32", bands))

    def attention(self, x: Tensor, name: str, layer: int) -> Tensor:
        g, w, width, size, scale = self.g, self.w, self.width, self.size, self.head**-0.5
        matrices = [w.matrix(f"{name}.{part}_proj.weight", width, width) for part in "qkv"]
        matrices[0] = matrices[0].scaled_rows(np.full(width, scale, np.float32))
        biases = np.array(
            [w.tensor(f"{name}.{p}_proj.bias", width) if self.s.attention_bias else np.zeros(width) for p in "qkv"]
        )
        u, v = (w.tensor(f"{name}.bias_{part}", self.heads, self.head) for part in "uv")
        biases[0] = (biases[0] + u.ravel()) * scale
        joined = w.product(x, matrices, biases.ravel().astype(np.float32), bulk=True)
        parts = {kind: g.slice(joined, 1, index * width, (index + 1) * width) for index, kind in enumerate("qkv")}
        q, *news = (part.reshape(-1, size, self.heads, self.head).transpose(0, 2, 1, 3) for part in parts.values())
        keys, values = (
            g.concat([self.input(f"{kind}_{layer}", self.heads, self.left, self.head), new], 2)
            for kind, new in zip("kv", news, strict=True)
        )
        for kind in "kv":
            self.new[kind].append(parts[kind])
        relative = g.matmul(q + ((v - u) * scale)[:, None], self.positions(name), transpose_y=True)
        if size > 1:  # read with rows one shorter, each row starts one distance further on
            row = relative.shape[3] - 1
            flat = g.slice(relative.reshape(-1, self.heads, size * (row + 1)), 2, size - 1, size - 1 + size * row)
            relative = g.slice(flat.reshape(-1, self.heads, size, row), 3, 0, self.left + size)
        weights = g.softmax(g.matmul(q, keys, transpose_y=True) + relative + self.mask)
        result = g.matmul(weights, values).transpose(0, 2, 1, 3).reshape(-1, width)
        return w.linear(result, f"{name}.o_proj", width, self.s.attention_bias)

    def convolution(self, x: Tensor, name: str, layer: int) -> Tensor:
        g, w, width, taps, biased = self.g, self.w, self.width, self.s.recorded["kernel"], self.s.convolution_bias
        x = w.linear(x, f"{name}.pointwise_conv1", 2 * width, biased, kernel=[1])
        gated = g.slice(x, 1, 0, width) * g.unary("LOGISTIC", g.slice(x, 1, width))
        self.new["conv"].append(gated)
        x = g.concat([self.input(f"conv_{layer}", taps - 1, width), gated.reshape(-1, self.size, width)], 1)
        bias = w.tensor(f"{name}.depthwise_conv.bias", width) if biased else np.zeros(width, np.float32)
        kernel = w.tensor(f"{name}.depthwise_conv.weight", width, 1, taps)
        x = g.convolve(x.reshape(-1, 1, x.shape[1], width), kernel, bias).reshape(-1, width)
        return w.linear(_silu(w.layer_norm(x, f"{name}.norm")), f"{name}.pointwise_conv2", width, biased, kernel=[1])

    def prompted(self, x: Tensor) -> Tensor:
        """The prompt is a one-hot beside each frame. Its columns stay float, since they only pick a bias."""
        w, prompts, name = self.w, self.s.recorded["prompts"], "prompt_projector.linear_1"
        matrix = w.matrix(f"{name}.weight", self.s.prompt_inner, self.width + prompts)
        hot = self.g.input("prompt", (x.shape[0], prompts), resizable=[0])
        x = w.product(x, [matrix.some_columns(0, self.width)], w.tensor(f"{name}.bias", self.s.prompt_inner))
        x += self.g.linear(hot, matrix.some_columns(self.width, self.width + prompts).whole())
        return w.linear(self.g.unary("RELU", x), "prompt_projector.linear_2", self.width)


def encoder(w: Weights, s: Settings, size: int) -> Graph:
    step, layers = _Step(w, s, size), s.recorded["layers"]
    x, g = step.subsample(), step.g
    for index in range(layers):
        layer = f"encoder.layers.{index}"
        x += step.feed_forward(w.layer_norm(x, f"{layer}.norm_feed_forward1"), f"{layer}.feed_forward1")
        x += step.attention(w.layer_norm(x, f"{layer}.norm_self_att"), f"{layer}.self_attn", index)
        x += step.convolution(w.layer_norm(x, f"{layer}.norm_conv"), f"{layer}.conv", index)
        x += step.feed_forward(w.layer_norm(x, f"{layer}.norm_feed_forward2"), f"{layer}.feed_forward2")
        x = w.layer_norm(x, f"{layer}.norm_out")
    x = step.prompted(x) if s.recorded["prompts"] else x
    g.output("frames", w.linear(x, "encoder_projector", s.recorded["decoder_width"]), resizable=[0])
    rows = g.concat(step.new["k"] + step.new["v"], 1).reshape(-1, 2 * layers, step.heads, step.head)
    g.output("new_kv", rows, resizable=[0])
    g.output("new_conv", g.concat(step.new["conv"], 1).reshape(-1, layers, step.width), resizable=[0])
    return g

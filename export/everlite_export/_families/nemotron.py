"""Nemotron's streaming speech models: a cache-aware FastConformer encoder, and an RNN-T's predictor and joint."""

import numpy as np

from everlite.common.arrays import Array
from everlite_export import _ops as ops
from everlite_export import nn
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._families.nemotron_config import Settings
from everlite_export._ops import Node
from everlite_export._ops.network import TransducerNetwork

_EPS = 1e-5


class _Nemotron:
    def __init__(self, files: TensorFiles, s: Settings) -> None:
        self.files = files
        self.m = nn.Builder(lambda: files)
        self.s = s
        self.hidden_size: int = s.recorded["width"]
        self.decoder_size: int = s.recorded["decoder_width"]

    def norm(self, x: Node, name: str) -> Node:
        return self.m.layer_norm(x, name, _EPS)

    def subsample(self) -> Node:
        m = self.m
        channels = self.s.subsampling_channels
        name = "encoder.subsampling"

        def kernel_and_bias(part: str, *shape: int) -> tuple[Array, Array]:
            kernel = m.tensor(f"{name}.{part}.weight", channels, *shape)
            return kernel, m.tensor(f"{name}.{part}.bias", channels)

        kernel, bias = kernel_and_bias("conv_in", 1, 3, 3)
        stages = [ops.SubsampleStage(kernel[:, 0], bias)]
        for index in range(2):
            kernel, bias = kernel_and_bias(f"layers.{index}.depthwise_conv", 1, 3, 3)
            pointwise, pointwise_bias = kernel_and_bias(f"layers.{index}.pointwise_conv", channels, 1, 1)
            stages.append(ops.SubsampleStage(kernel[:, 0], bias, (pointwise[..., 0, 0], pointwise_bias)))
        bins = self.s.recorded["mel"].bins
        inputs: list[Node] = [ops.Input([], bins, "mels"), ops.Input([], 1, "mask_2"), ops.Input([], 1, "mask_3")]
        for stage in stages:
            bins = stage.bins_after(bins)
        x = m.linear(ops.Subsample(inputs, channels * bins, stages), f"{name}.linear", self.hidden_size, bias=True)
        if self.s.scale_input:
            x = m.scale(x, self.hidden_size**0.5)
        return x

    def feed_forward(self, h: Node, name: str) -> Node:
        """Half of one, since a layer has two."""
        m = self.m
        h = m.activate(m.linear(h, f"{name}.linear1", self.s.intermediate_size, self.s.attention_bias), "silu")
        return m.scale(m.linear(h, f"{name}.linear2", self.hidden_size, self.s.attention_bias), 0.5)

    def attention(self, h: Node, name: str) -> Node:
        """The scores are ((q + u) k' + (q + v) p') * scale. The queries' projection takes in u and the scale."""
        m = self.m
        size = self.hidden_size
        heads = self.s.recorded["heads"]
        head_dim = size // heads
        scale = head_dim**-0.5
        bias_u = m.tensor(f"{name}.bias_u", heads, head_dim)
        bias_v = m.tensor(f"{name}.bias_v", heads, head_dim)
        q_matrix = Matrix.claimed(self.files, f"{name}.q_proj.weight", (size, size))
        q_bias = self.files.bias(f"{name}.q_proj", size, self.s.attention_bias)
        if q_bias is None:
            q_bias = np.zeros(size)
        q_bias = ((q_bias + bias_u.ravel()) * scale).astype(np.float32)
        q = ops.Linear([h], size, q_matrix.scaled_rows(np.full(size, scale, np.float32)), q_bias)
        k = m.linear(h, f"{name}.k_proj", size, self.s.attention_bias)
        v = m.linear(h, f"{name}.v_proj", size, self.s.attention_bias)
        projection = Matrix.claimed(self.files, f"{name}.relative_k_proj.weight", (size, size))
        h = ops.AttendRelative([q, k, v], size, head_dim, projection, (bias_v - bias_u) * scale)
        return m.linear(h, f"{name}.o_proj", size, self.s.attention_bias)

    def pointwise(self, h: Node, name: str, width: int) -> Node:
        matrix = Matrix.claimed(self.files, f"{name}.weight", (width, h.width, 1))
        return ops.Linear([h], width, matrix, self.files.bias(name, width, self.s.convolution_bias))

    def convolution(self, h: Node, name: str) -> Node:
        m = self.m
        size = self.hidden_size
        h = self.pointwise(h, f"{name}.pointwise_conv1", 2 * size)
        h = ops.Slice.of(h, 0, size) * m.activate(ops.Slice.of(h, size), "sigmoid")
        kernel = m.tensor(f"{name}.depthwise_conv.weight", size, 1, self.s.recorded["kernel"])
        bias = self.files.bias(f"{name}.depthwise_conv", size, self.s.convolution_bias)
        if bias is None:
            bias = np.zeros(size, np.float32)
        h = ops.CausalConvolution([h], size, kernel[:, 0], bias)
        h = m.activate(self.norm(h, f"{name}.norm"), "silu")
        return self.pointwise(h, f"{name}.pointwise_conv2", size)

    def layer(self, x: Node, name: str) -> Node:
        x += self.feed_forward(self.norm(x, f"{name}.norm_feed_forward1"), f"{name}.feed_forward1")
        x += self.attention(self.norm(x, f"{name}.norm_self_att"), f"{name}.self_attn")
        x += self.convolution(self.norm(x, f"{name}.norm_conv"), f"{name}.conv")
        x += self.feed_forward(self.norm(x, f"{name}.norm_feed_forward2"), f"{name}.feed_forward2")
        return self.norm(x, f"{name}.norm_out")

    def prompted(self, x: Node) -> Node:
        """The prompt is a one-hot beside each frame. Its columns stay float, since they only pick a bias."""
        m = self.m
        name = "prompt_projector.linear_1"
        size = self.s.prompt_intermediate_size
        prompt = ops.Input([], self.s.recorded["prompts"], "prompt")
        columns = x.width + prompt.width
        matrix = Matrix.claimed(self.files, f"{name}.weight", (size, columns))
        h: Node = ops.Linear([x], size, matrix.some_columns(0, x.width), m.tensor(f"{name}.bias", size))
        h += ops.Mix([prompt], size, matrix.some_columns(x.width, columns).whole().T)
        return m.linear(m.activate(h, "relu"), "prompt_projector.linear_2", self.hidden_size, bias=True)

    def lstm_projection(self, x: Node, suffix: str) -> Node:
        width = 4 * x.width
        matrix = Matrix.claimed(self.files, f"decoder.lstm.weight_{suffix}", (width, x.width))
        return ops.Linear([x], width, matrix, self.m.tensor(f"decoder.lstm.bias_{suffix}", width))

    def lstm_cell(self, x: Node, hidden: Node, cell: Node, index: int) -> list[Node]:
        """The new hidden state and the new cell."""
        gates = self.lstm_projection(x, f"ih_l{index}") + self.lstm_projection(hidden, f"hh_l{index}")
        input_gate = self.m.activate(self.part(gates, 0), "sigmoid")
        forget_gate = self.m.activate(self.part(gates, 1), "sigmoid")
        candidate = self.m.activate(self.part(gates, 2), "tanh")
        output_gate = self.m.activate(self.part(gates, 3), "sigmoid")
        cell = forget_gate * cell + input_gate * candidate
        return [output_gate * self.m.activate(cell, "tanh"), cell]

    def part(self, x: Node, index: int) -> Node:
        return ops.Slice.of(x, index * self.decoder_size, (index + 1) * self.decoder_size)

    def predictor(self) -> dict[str, Node]:
        """For one token. The state is each layer's hidden state and cell, side by side."""
        num_layers = self.s.recorded["decoder_layers"]
        shape = self.s.recorded["vocabulary"], self.decoder_size
        x: Node = ops.Embed.of("token", Matrix.claimed(self.files, "decoder.embedding.weight", shape))
        state = ops.Input([], 2 * num_layers * self.decoder_size, "state")
        new_state = []
        for index in range(num_layers):
            x, cell = self.lstm_cell(x, self.part(state, 2 * index), self.part(state, 2 * index + 1), index)
            new_state += [x, cell]
        prediction = self.m.linear(x, "decoder.decoder_projector", self.decoder_size, bias=True)
        return {"prediction": prediction, "new_state": ops.Join.of(new_state)}

    def joint(self) -> dict[str, Node]:
        h = ops.Input([], self.decoder_size, "frames") + ops.Input([], self.decoder_size, "prediction")
        h = self.m.activate(h, "relu")
        return {"logits": self.m.linear(h, "joint.head", self.s.recorded["vocabulary"], bias=True)}


def build(files: TensorFiles, s: Settings) -> TransducerNetwork:
    model = _Nemotron(files, s)
    x = model.subsample()
    boundaries = [x]
    for index in range(s.recorded["layers"]):
        x = model.layer(x, f"encoder.layers.{index}")
        boundaries.append(x)
    if s.recorded["prompts"]:
        x = model.prompted(x)
    network = TransducerNetwork(
        boundaries=boundaries,
        encoder={"frames": model.m.linear(x, "encoder_projector", model.decoder_size, bias=True)},
        predictor=model.predictor(),
        joint=model.joint(),
        settings=s.recorded,
    )
    files.require_all_claimed()
    return network

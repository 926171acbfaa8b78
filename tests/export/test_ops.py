"""Each operation's lowering, run on LiteRT, against its NumPy evaluation, on which calibration and training rely."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from everlite._backends.recurrent_inputs import RecurrentInputs
from everlite._state.recurrent import RecurrentLog
from everlite._state.ring import RowTree
from everlite.format.layout import MASK_VALUE, CacheLayout, Layer, Rotary
from everlite_export import _ops as ops
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._passes.quantize import to_nearest
from everlite_export._targets.cpu import SIGNATURES, HostState
from everlite_export._targets.cpu_seq2seq import PortableDecoderState
from everlite_export._targets.cpu_speech import EncoderState
from everlite_export._targets.encoder import PortableEncoderState
from everlite_export._targets.experts import lower_portable
from everlite_export._targets.recurrent import recurrence_of
from everlite_export._tflite.graph import Graph
from everlite_export._tflite.writer import write

PIECES = 3
LENGTH = 21
WIDTH = 32
HEAD_DIM = 8
KV_HEADS = 2
KV_WIDTH = KV_HEADS * HEAD_DIM
RANDOM = np.random.default_rng(0)


@dataclass
class Case:
    node: ops.Node
    inputs: list[np.ndarray]
    run: Callable  # (case, path) -> the lowering's result, and the index of the evaluation's rows that it covers


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def rows(width=WIDTH):
    return normal(PIECES, LENGTH, width)


def matrix(outputs, inputs):
    """In two bands, as a large one is read."""
    values = normal(outputs, inputs) / inputs**0.5
    return Matrix("matrix", values.shape, lambda: iter([values[:5], values[5:]]))


def case(run, op, inputs, *settings, width=WIDTH):
    sources = [ops.Input([], x.shape[-1], f"x{index}") for index, x in enumerate(inputs)]
    return Case(op(sources, width, *settings), inputs, run)


def flat(x):
    return x.reshape(-1, x.shape[-1])


def declare(graph, node, arrays):
    """A graph input for each of the node's, and what to feed them."""
    feeds = {source.name: array for source, array in zip(node.inputs, arrays, strict=True)}
    tensors = {source: graph.input(source.name, feeds[source.name].shape) for source in node.inputs}
    return tensors, feeds


def declare_rows(graph, node, arrays, rows_at_load):
    """The same, for inputs that are resized after the load, as a bundle's are."""
    feeds = {source.name: flat(array) for source, array in zip(node.inputs, arrays, strict=True)}
    tensors = {source: graph.input(source.name, (rows_at_load, source.width), resizable=[0]) for source in node.inputs}
    return tensors, feeds


def invoke(graph, result, feeds, path):
    graph.output("y", result * 1)  # a tensor has one name, so the output cannot be an input itself
    write(path, [graph])
    runner = Interpreter(str(path), num_threads=1).get_signature_runner(graph.name)
    return runner(**{x.name: np.ascontiguousarray(feeds[x.name], x.dtype) for x in graph.inputs})["y"]


def stateless(case, path):
    graph = Graph("op")
    node = case.node
    tensors, feeds = declare_rows(graph, node, case.inputs, 2)
    if isinstance(node, ops.Linear):
        result = graph.linear(*tensors.values(), to_nearest(node.matrix, "float32"), node.bias)
    else:
        result = node.lower(*tensors.values())
    return invoke(graph, result, feeds, path), np.s_[:]


def mixture(case, path):
    graph = Graph("op")
    tensors, feeds = declare_rows(graph, case.node, case.inputs, 2)
    matrices = [to_nearest(matrix, "float32") for matrix in case.node.matrices]
    return invoke(graph, lower_portable(case.node, *tensors.values(), matrices), feeds, path), np.s_[:]


def experts_case(activation, routing, block):
    def stack(outputs, inputs):
        values = normal(5, outputs, inputs) / inputs**0.5
        return Matrix("experts", (5 * outputs, inputs), lambda: iter(values))

    logits = rows(5)
    logits[0, 0] = 0  # ties
    matrices = stack(12, WIDTH), stack(12, WIDTH), stack(WIDTH, 12)
    return case(mixture, ops.Experts, [rows(), logits], *matrices, activation, routing, block)


def look_up(case, path):
    graph = Graph("op")
    ids = graph.input("ids", (2,), "int32", resizable=[0])
    result = case.node.lower(ids, to_nearest(case.node.matrix, "float32"))
    return invoke(graph, result, {"ids": case.inputs[0].ravel()}, path), np.s_[:]


def images(case, path):
    graph = Graph("op")
    tensors, feeds = declare(graph, case.node, case.inputs)
    return invoke(graph, case.node.lower(*tensors.values()), feeds, path), np.s_[:]


def by_head(x):
    return x.reshape(*x.shape[:2], -1, HEAD_DIM).transpose(0, 2, 1, 3)


def decoder(signature_name, case, path):
    """One step over the last rows of each piece. The rows before them are in the KV cache."""
    node = case.node
    signature = SIGNATURES[signature_name]
    sessions = signature.sessions or PIECES
    length = case.inputs[0].shape[1]
    past = length - (signature.rows or 7)
    positions = np.arange(past, length)
    window = getattr(node, "window", None)
    rotary = getattr(node, "rotary", Rotary([1.0]))

    graph = Graph("op")
    state = HostState(graph, CacheLayout("float32", KV_HEADS, HEAD_DIM, [Layer(0, window)], [rotary]), signature)
    new_rows = np.s_[:sessions, past:]
    tensors, feeds = declare_rows(graph, node, [x[new_rows] for x in case.inputs], state.sessions * state.rows)

    angles = np.tile(positions, sessions)[:, None] * rotary.frequencies
    feeds["cos_0"] = np.cos(angles) * rotary.factor
    feeds["sin_0"] = np.sin(angles) * rotary.factor
    distances = positions[:, None] - np.arange(length)
    visible = (distances >= 0) & (distances < (window or length))
    feeds["mask_0"] = np.tile(np.where(visible, 0, MASK_VALUE), (sessions, 1, 1, 1))
    if isinstance(node, ops.Attend):
        feeds["k_0"] = by_head(case.inputs[1][:sessions, :past])
        feeds["v_0"] = by_head(case.inputs[2][:sessions, :past])
    if isinstance(node, ops.CausalConvolution | ops.Scan):
        feeds |= recurrent_feeds(node, case.inputs, sessions, past)
    return invoke(graph, state.lower(node, tensors), feeds, path), new_rows


def recurrent_feeds(node, inputs, sessions, past):
    """As the runtime makes them. A scan's past is a log of what the recurrence added for each row."""
    recurrence = recurrence_of([node])
    count = inputs[0].shape[1] - past
    made = RecurrentInputs(recurrence, sessions, count, rows_are_free=False)
    for piece in range(sessions):
        log = RecurrentLog(recurrence)
        logged = [inputs[0][piece, :past]]
        if recurrence.scans:
            _, k, v, g, *beta = (x[piece : piece + 1, :past] for x in inputs)
            deltas = v
            if beta:  # the result for the query k is what the state then holds: v - d / beta + d |k|^2, and |k| is 1
                strengths = beta[0].repeat(node.value_size, axis=-1)
                deltas = (node.evaluate(k, k, v, g, *beta) - v) / (1 - 1 / strengths)
            logged = [k, deltas, np.exp(g)]
        shapes = [(past, 1, spec.heads, spec.size) for spec in recurrence.logs]
        log.write(0, [x.reshape(shape).transpose(1, 2, 0, 3) for x, shape in zip(logged, shapes, strict=True)])
        made.fill(piece, log, past, RowTree.chain(count))
    return {name: array for group in made.tensors for name, array in zip(group.handles, group.stack, strict=True)}


def encoder(frames, case, path):
    """One chunk: the last `frames` of each piece. The rows before them are its left context."""
    node = case.node
    past = LENGTH - frames
    graph = Graph("op")
    state = EncoderState(graph, frames, past)
    new_rows = np.s_[:, past:]
    tensors, feeds = declare_rows(graph, node, [x[new_rows] for x in case.inputs], 2 * frames)
    feeds["mask"] = np.zeros((PIECES, 1, frames, LENGTH))
    if isinstance(node, ops.AttendRelative):
        feeds["k_0"] = by_head(case.inputs[1][:, :past])
        feeds["v_0"] = by_head(case.inputs[2][:, :past])
    else:
        feeds["conv_0"] = case.inputs[0][:, past - node.kernel.shape[1] + 1 : past]
    return invoke(graph, state.lower(node, tensors), feeds, path), new_rows


def whole_piece(case, path):
    """The first piece alone, with no cache."""
    graph = Graph("op")
    node = case.node
    layout = CacheLayout("float32", KV_HEADS, HEAD_DIM, [Layer(None, getattr(node, "window", None))], [])
    tensors, feeds = declare_rows(graph, node, [x[:1] for x in case.inputs], 2)
    if isinstance(node, ops.AttendCross):
        state = PortableDecoderState(graph, layout, case.inputs[1].shape[1])
        feeds["cross_k_0"] = by_head(case.inputs[1][:1])
        feeds["cross_v_0"] = by_head(case.inputs[2][:1])
    elif isinstance(node, ops.AttendAll):
        state = PortableEncoderState(graph, layout)
        distances = np.abs(np.arange(LENGTH)[:, None] - np.arange(LENGTH))
        feeds["mask_0"] = np.where(distances < (node.window or LENGTH), 0, MASK_VALUE)[None, None]
    else:
        return invoke(graph, node.lower(*tensors.values()), feeds, path), np.s_[:1]
    return invoke(graph, state.lower(node, tensors), feeds, path), np.s_[:1]


def subsample_case():
    """23 frames of 12 bins become 11 of 7, and then 5 of 4."""
    channels = WIDTH // 4
    stages = [
        ops.SubsampleStage(normal(channels, 3, 3), normal(channels)),
        ops.SubsampleStage(
            normal(channels, 3, 3) / 3, normal(channels), (normal(channels, channels) / 3, normal(channels))
        ),
    ]
    mask = np.ones((PIECES, 11, 1, 1), np.float32)
    mask[1, :4] = 0
    return case(images, ops.Subsample, [normal(PIECES, 23, 12, 1), mask], stages)


def stateless_cases():
    ids = RANDOM.integers(11, size=(PIECES, LENGTH))
    yield "add", case(stateless, ops.Add, [rows(), rows()])
    yield "add-one", case(stateless, ops.Add, [rows(), rows(1)])
    yield "mean", case(stateless, ops.Mean, [3 * rows()], width=1)
    yield "root", case(stateless, ops.Root, [rows()], 0, False)
    yield "inverse-root", case(stateless, ops.Root, [rows()], 0.1, True)
    yield "multiply", case(stateless, ops.Multiply, [rows(), rows()])
    yield "multiply-runs", case(stateless, ops.Multiply, [rows(), rows(4)])
    yield "join", case(stateless, ops.Join, [rows(12), rows(20)])
    yield "join-many", case(stateless, ops.Join, [rows(4) for _ in range(8)])
    yield "slice", case(stateless, ops.Slice, [rows()], 3, 10, width=7)
    yield "slice-to-end", case(stateless, ops.Slice, [rows()], 20, None, width=12)
    yield "output", case(stateless, ops.Output, [rows()])
    yield "embed", case(look_up, ops.Embed, [ids], matrix(11, WIDTH))
    yield "linear", case(stateless, ops.Linear, [rows(12)], matrix(WIDTH, 12))
    yield "linear-bias", case(stateless, ops.Linear, [rows(12)], matrix(WIDTH, 12), normal(WIDTH))
    yield "experts", experts_case("silu", ops.Routing(2), 1)
    yield "experts-unnormalised", experts_case("gelu_tanh", ops.Routing(1, normalise=False), 4)
    yield "experts-sigmoid", experts_case("silu", ops.Routing(3, "sigmoid", bias=normal(5) / 4), 2)
    yield "mix", case(stateless, ops.Mix, [rows()], normal(8, 8))
    yield "scale", case(stateless, ops.Scale, [rows()], normal(WIDTH))
    yield "shift", case(stateless, ops.Shift, [rows()], normal(WIDTH))
    yield "subsample", subsample_case()
    for stride in (1, 2):
        yield f"unfold-{stride}", case(whole_piece, ops.Unfold, [normal(PIECES, 10, 4)], stride, width=12)
    for size in (WIDTH, HEAD_DIM):
        yield f"rms-norm-{size}", case(stateless, ops.RMSNorm, [rows() + 1], size, 0.1)
        yield f"layer-norm-{size}", case(stateless, ops.LayerNorm, [rows() + 1], size, 0.1)
    wide = 3 * rows()
    wide[0, 0, :5] = -200, -30, 0, 30, 200  # exp(200) overflows
    for kind in get_args(ops.ActivationKind):
        yield kind, case(stateless, ops.Activation, [wide], kind)


def stateful_cases():
    qkv = [rows(), rows(KV_WIDTH), rows(KV_WIDTH)]
    keys = normal(PIECES, LENGTH, KV_HEADS, HEAD_DIM) + 1
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    strengths = RANDOM.uniform(0.2, 0.8, (PIECES, LENGTH, 4)).astype(np.float32)
    scanned = [rows(KV_WIDTH) / 3, keys.reshape(PIECES, LENGTH, -1), rows(), -np.abs(rows(4)) / 5, strengths]
    for name in SIGNATURES:
        run = functools.partial(decoder, name)
        yield f"attend-{name}", case(run, ops.Attend, qkv, HEAD_DIM, None)
        yield f"attend-window-{name}", case(run, ops.Attend, qkv, HEAD_DIM, 5)
        yield f"rope-{name}", case(run, ops.Rope, [rows()], Rotary([1, 0.3, 0.1, 0.03]), HEAD_DIM)
        yield f"rope-partial-{name}", case(run, ops.Rope, [rows()], Rotary([1, 0.3], 1.2), HEAD_DIM)
        yield f"position-scale-{name}", case(run, ops.PositionScale, [rows()], 0.3, 6)
        yield f"convolution-{name}", case(run, ops.CausalConvolution, [rows()], normal(WIDTH, 4), normal(WIDTH))
        yield f"scan-{name}", case(run, ops.Scan, scanned[:4], HEAD_DIM)
        yield f"delta-rule-{name}", case(run, ops.Scan, scanned, HEAD_DIM)
    long_qkv = [normal(1, 132, width) for width in (WIDTH, KV_WIDTH, KV_WIDTH)]  # evaluated in two runs of queries
    yield "attend-long", case(functools.partial(decoder, "prefill"), ops.Attend, long_qkv, HEAD_DIM, None)

    yield "attend-all", case(whole_piece, ops.AttendAll, qkv, HEAD_DIM, None)
    yield "attend-all-window", case(whole_piece, ops.AttendAll, qkv, HEAD_DIM, 5)
    yield "attend-cross", case(whole_piece, ops.AttendCross, [normal(PIECES, 5, WIDTH), rows(), rows()], HEAD_DIM, 0)

    block = functools.partial(decoder, "verify")
    yield "attend-context", case(block, ops.AttendContext, qkv, HEAD_DIM, None, [])
    for delay in (1, 3):
        yield f"delay-{delay}", case(block, ops.Delay, [normal(PIECES, 4, WIDTH)], delay)

    for frames in (1, 4):
        run = functools.partial(encoder, frames)
        relative = HEAD_DIM, matrix(WIDTH, WIDTH), normal(WIDTH // HEAD_DIM, HEAD_DIM)
        yield f"attend-relative-{frames}", case(run, ops.AttendRelative, [rows(), rows(), rows()], *relative)
        yield f"convolution-{frames}", case(run, ops.CausalConvolution, [rows()], normal(WIDTH, 5), normal(WIDTH))


CASES = dict([*stateless_cases(), *stateful_cases()])


@pytest.mark.parametrize("name", CASES)
def test_the_lowering_equals_the_evaluation(tmp_path, name):
    case = CASES[name]
    lowered, covered = case.run(case, tmp_path / "op.tflite")
    inputs = [x.copy() for x in case.inputs]
    evaluated = case.node.evaluate(*inputs)

    assert evaluated.dtype == np.float32
    assert evaluated.shape[-1] == case.node.width
    assert np.ptp(lowered) > 0.5
    np.testing.assert_allclose(lowered, flat(evaluated[covered]), atol=2e-5, rtol=1e-5, equal_nan=False)
    for after, before in zip(inputs, case.inputs, strict=True):  # other operations read them too
        np.testing.assert_array_equal(after, before)


def test_every_operation_has_a_case():
    operations = set()
    for found in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        members = vars(importlib.import_module(found.name)).values()
        operations |= {member for member in members if isinstance(member, type) and issubclass(member, ops.Node)}
    computing_nothing = {ops.Node, ops.Stateless, ops.Stateful, ops.Input}
    assert {type(case.node) for case in CASES.values()} == operations - computing_nothing

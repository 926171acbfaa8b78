"""Finds out from a `.tflite` file how to drive it, or says why that cannot be done. Errors speak of it as "it"."""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from everlite.common.errors import Error, first_line
from everlite.foreign.containers import MISREADS, entries
from everlite.foreign.metadata import DeclaredCaches
from everlite.format.manifest import EMBEDDER, GRAPH, PER_LAYER_EMBEDDER
from everlite.format.static import Port, Rings, StaticGraph, StaticSignature

_TYPES = {0: "float32", 1: "float16", 2: "int32", 6: "bool", 7: "int16", 9: "int8"}
_ROLES = {
    "tokens": "tokens",
    "token_ids": "tokens",
    "embeddings": "embeddings",
    "input_pos": "positions",
    "positions": "positions",
    "mask": "mask",
    "attn_mask": "mask",
    "per_layer_embeddings": "per_layer_embeddings",
    "local_mask": "local_mask",
    "attn_mask_local": "local_mask",
    "local_attn_mask": "local_mask",
    "param_tensor": "parameters",
}
_CACHE = re.compile(r"(?:kv_cache_([kv])|([kv])_cache)_(\d+)")
_RECURRENT = re.compile(r"kv_cache_[cr]_\d+")  # a convolution's last inputs, or a scan's matrices
_MOST_PORTS = 4096
_MOST_SIGNATURES = 4096
_MOST_OPERATORS = 4096
_MOST_AXES = 64

Ports = dict[str, Port]


def _port(name: str, tensor: Any) -> Port:
    shape = list(map(tensor.Shape, entries(tensor.ShapeLength(), _MOST_AXES, "axes in a tensor")))
    declared = map(tensor.ShapeSignature, entries(tensor.ShapeSignatureLength(), _MOST_AXES, "axes in a tensor"))
    if any(size < 0 for size in declared):
        return Port(name, shape, "dynamic")
    return Port(name, shape, _TYPES.get(tensor.Type(), f"type {tensor.Type()}"))


def _ports(graph: Any, count: int, entry_at: Any) -> Ports:
    ports = {}
    for entry in map(entry_at, entries(count, _MOST_PORTS, "tensors in a signature")):
        name = entry.Name().decode()
        ports[name] = _port(name, graph.Tensors(entry.TensorIndex()))
    return ports


def _require_whole(model: Any, size: int) -> None:
    for buffer in map(model.Buffers, range(model.BuffersLength())):
        if buffer.Offset() + buffer.Size() > size:
            raise ValueError("it is truncated")
        if buffer.DataLength():
            buffer.Data(buffer.DataLength() - 1)  # raises if that is past the end


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    """The file's model. Refuses a file whose weights lie past its end."""
    from ai_edge_litert import schema_py_generated as schema  # slow to import

    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if data[4:8] != b"TFL3":
            raise ValueError("no TFLite header")
        model = schema.Model.GetRootAs(data, 0)
        _require_whole(model, len(data))
        yield model
    except MISREADS as error:
        raise Error(f"its graph is damaged ({first_line(error)}); download it again") from None


def _custom_operators(path: Path) -> list[str]:
    with _reading(path) as model:
        codes = map(model.OperatorCodes, entries(model.OperatorCodesLength(), _MOST_OPERATORS, "kinds of operator"))
        return sorted({code.CustomCode().decode() for code in codes if code.CustomCode()})


def read_signatures(path: Path) -> dict[str, tuple[Ports, Ports]]:
    """The inputs and outputs of each."""
    with _reading(path) as model:
        found = {}
        for signature in map(model.SignatureDefs, entries(model.SignatureDefsLength(), _MOST_SIGNATURES, "signatures")):
            graph = model.Subgraphs(signature.SubgraphIndex())
            inputs = _ports(graph, signature.InputsLength(), signature.Inputs)
            outputs = _ports(graph, signature.OutputsLength(), signature.Outputs)
            found[signature.SignatureKey().decode()] = inputs, outputs
        return found


def _is_state(name: str) -> bool:
    return bool(_CACHE.fullmatch(name) or _RECURRENT.fullmatch(name))


def _signature(name: str, inputs: Ports, outputs: Ports) -> StaticSignature:
    roles = {}
    for port in [*inputs.values(), *outputs.values()]:
        if port.dtype not in _TYPES.values():
            raise Error(f"{port.name} in its signature {name} is of {port.dtype.replace('dynamic', 'dynamic shape')}")
    for port in inputs.values():
        if _is_state(port.name):
            if outputs.get(port.name) != port:
                raise Error(f"its signature {name} does not return {port.name}, so it does not update its own cache")
        elif port.name not in _ROLES:
            raise Error(f"its signature {name} has the input {port.name}, which is not supported")
        else:
            roles[_ROLES[port.name]] = port
    if "positions" not in roles or ("tokens" in roles) == ("embeddings" in roles):
        raise Error(f"its signature {name} must take input_pos, and either tokens or embeddings")
    signature = StaticSignature(roles, [port for port in outputs.values() if not _is_state(port.name)])
    ids = roles.get("tokens") or roles["embeddings"]
    if ids.shape[:2] != [1, signature.rows] or ("mask" in roles and roles["mask"].shape[:-1] != [1, 1, signature.rows]):
        raise Error(f"its signature {name} is not for one sequence of {signature.rows} tokens")
    return signature


def _token_axis(port: Port, length: int | None, declared: DeclaredCaches) -> int:
    if len(port.shape) != 4 or port.shape[0] != 1:
        raise Error(f"{port.name} has the shape {port.shape}, and must have four axes, the first of size 1")
    if declared.token_axes.get(port.name) in (1, 2, 3):
        return declared.token_axes[port.name]
    axes = [axis for axis in (1, 2, 3) if port.shape[axis] == (length or max(port.shape))]
    if not axes:
        raise Error(f"{port.name} is shorter than its mask, and no metadata describes it as a ring buffer")
    if len(axes) > 1:
        raise Error(f"its cache layout is ambiguous: {port.name} has the shape {port.shape}, and any of two axes fits")
    return axes[0]


def _caches(inputs_of_each: list[Ports]) -> tuple[list[Port], list[Port], list[Port]]:
    """The keys and the values in the order of their layers, and the recurrent states."""
    mismatch = Error("each of its signatures must take the same key and value cache for every layer")
    states, *others = [{name: port for name, port in ports.items() if _is_state(name)} for ports in inputs_of_each]
    if any(other != states for other in others):
        raise mismatch
    by_layer: dict[str, dict[int, Port]] = {"k": {}, "v": {}}
    recurrent = []
    for name, port in sorted(states.items()):
        match = _CACHE.fullmatch(name)
        if match:
            by_layer[match[1] or match[2]][int(match[3])] = port
        else:
            recurrent.append(port)
    layers = sorted(by_layer["k"])
    if not layers or layers != sorted(by_layer["v"]):
        raise mismatch
    return [by_layer["k"][layer] for layer in layers], [by_layer["v"][layer] for layer in layers], recurrent


def _token_axes(keys: list[Port], values: list[Port], mask: Port | None, declared: DeclaredCaches) -> list[int]:
    """Of the keys, and of the values."""
    length = None
    if mask:
        length = mask.shape[-1]
    axes = []
    for ports in (keys, values):
        found = {_token_axis(port, length, declared) for port in ports}
        if len(found) > 1:
            raise Error("its layers have caches of different layouts, which is not supported")
        axes.append(found.pop())
    return axes


def _rings(decode: StaticSignature, lengths: dict[str, int], declared: DeclaredCaches) -> Rings | None:
    """`lengths` has each cache's slots, by its name."""
    if "local_mask" not in decode.inputs:
        if len(set(lengths.values())) > 1:
            raise Error(
                "its layers have caches of different lengths and it takes no local mask, which is not supported"
            )
        return None
    names = [name for name in lengths if name in declared.local]
    if not names or not declared.window:
        raise Error("it takes a local mask, and no metadata gives its sliding layers and their window")
    return Rings(names, lengths[names[0]], declared.window)


def _embedder(path: Path, port: Port | None, what: str) -> dict[str, list[Port]] | None:
    """The signature that fills `port`, an input of the decode signature."""
    if not port:
        return None
    if not path.exists():
        raise Error(f"it takes {port.name}, and has no {what}")
    for name, (inputs, outputs) in reversed(read_signatures(path).items()):
        ports = [*inputs.values(), *outputs.values()]
        if [each.size for each in ports] == [1, port.size]:
            return {name: ports}
    raise Error(f"its {what} has no signature that takes one token")


def inspect(folder: Path, declared: DeclaredCaches) -> StaticGraph:
    """`folder` has the graph, and any embedders that it needs."""
    found = read_signatures(folder / GRAPH)
    names = [name for name in found if re.fullmatch(r"prefill(_\d+)?|decode", name)]
    for needed in ("decode", "prefill"):
        if not any(name.startswith(needed) for name in names):
            raise Error(f"it has no {needed} signature, only: {', '.join(found) or 'none':.200}")
    signatures = {name: _signature(name, *found[name]) for name in names}
    decode = signatures["decode"]
    _, outputs = found["decode"]
    if decode.rows != 1 or "logits" not in outputs or outputs["logits"].shape[:-1] != [1, 1]:
        raise Error("its decode signature must take one token and return its logits")
    keys, values, recurrent = _caches([found[name][0] for name in names])
    key_axis, value_axis = _token_axes(keys, values, decode.inputs.get("mask"), declared)
    lengths = {port.name: port.shape[key_axis] for port in keys}
    lengths |= {port.name: port.shape[value_axis] for port in values}
    per_layer = decode.inputs.get("per_layer_embeddings")
    return StaticGraph(
        signatures,
        keys,
        values,
        key_axis,
        value_axis,
        embedder=_embedder(folder / EMBEDDER, decode.inputs.get("embeddings"), "embedder"),
        per_layer_embedder=_embedder(folder / PER_LAYER_EMBEDDER, per_layer, "per-layer embedder"),
        rings=_rings(decode, lengths, declared),
        recurrent=recurrent or None,
        operators=_custom_operators(folder / GRAPH) or None,
    )

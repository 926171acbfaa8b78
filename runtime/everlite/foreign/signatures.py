"""Finds out from a `.tflite` file how to drive it, or says why that cannot be done. Errors speak of it as "it"."""

import mmap
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from everlite.common.errors import Error, first_line
from everlite.foreign.containers import MISREADS, entries
from everlite.format.static import Port, StaticGraph, StaticSignature

_TYPES = {0: "float32", 1: "float16", 2: "int32", 6: "bool", 7: "int16", 9: "int8"}
_ROLES = {
    "tokens": "tokens",
    "token_ids": "tokens",
    "embeddings": "embeddings",
    "input_pos": "positions",
    "positions": "positions",
    "mask": "mask",
    "attn_mask": "mask",
}
_CACHE = re.compile(r"(?:kv_cache_([kv])|([kv])_cache)_(\d+)")
_STATE = re.compile(r"kv_cache_[a-z]+_\d+")
_MOST_PORTS = 4096
_MOST_SIGNATURES = 4096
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


def read_signatures(path: Path) -> dict[str, tuple[Ports, Ports]]:
    """The inputs and outputs of each. Refuses a file whose weights lie past its end."""
    from ai_edge_litert import schema_py_generated as schema  # slow to import

    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if data[4:8] != b"TFL3":
            raise ValueError("no TFLite header")
        model = schema.Model.GetRootAs(data, 0)
        _require_whole(model, len(data))
        found = {}
        for signature in map(model.SignatureDefs, entries(model.SignatureDefsLength(), _MOST_SIGNATURES, "signatures")):
            graph = model.Subgraphs(signature.SubgraphIndex())
            inputs = _ports(graph, signature.InputsLength(), signature.Inputs)
            outputs = _ports(graph, signature.OutputsLength(), signature.Outputs)
            found[signature.SignatureKey().decode()] = inputs, outputs
        return found
    except MISREADS as error:
        raise Error(f"its graph is damaged ({first_line(error)}); download it again") from None


def _signature(name: str, inputs: Ports, outputs: Ports) -> StaticSignature:
    roles = {}
    for port in [*inputs.values(), *outputs.values()]:
        if port.dtype not in _TYPES.values():
            raise Error(f"{port.name} in its signature {name} is of {port.dtype.replace('dynamic', 'dynamic shape')}")
    for port in inputs.values():
        if _CACHE.fullmatch(port.name):
            if outputs.get(port.name) != port:
                raise Error(f"its signature {name} does not return {port.name}, so it does not update its own cache")
        elif _STATE.fullmatch(port.name):
            raise Error(f"it has recurrent state ({port.name}), from which tokens cannot be dropped")
        elif port.name not in _ROLES:
            raise Error(f"its signature {name} has the input {port.name}, which is not supported")
        else:
            roles[_ROLES[port.name]] = port
    if "positions" not in roles or ("tokens" in roles) == ("embeddings" in roles):
        raise Error(f"its signature {name} must take input_pos, and either tokens or embeddings")
    signature = StaticSignature(roles, [port for port in outputs.values() if not _CACHE.fullmatch(port.name)])
    ids = roles.get("tokens") or roles["embeddings"]
    if ids.shape[:2] != [1, signature.rows] or ("mask" in roles and roles["mask"].shape[:-1] != [1, 1, signature.rows]):
        raise Error(f"its signature {name} is not for one sequence of {signature.rows} tokens")
    return signature


def _token_axis(port: Port, length: int | None, declared: Mapping[str, int]) -> int:
    if len(port.shape) != 4 or port.shape[0] != 1:
        raise Error(f"{port.name} has the shape {port.shape}, and must have four axes, the first of size 1")
    if declared.get(port.name) in (1, 2, 3):
        return declared[port.name]
    axes = [axis for axis in (1, 2, 3) if port.shape[axis] == (length or max(port.shape))]
    if not axes:
        raise Error(f"{port.name} is shorter than its mask; ring buffers for sliding layers are not supported")
    if len(axes) > 1:
        raise Error(f"its cache layout is ambiguous: {port.name} has the shape {port.shape}, and any of two axes fits")
    return axes[0]


def _caches(inputs_of_each: list[Ports]) -> tuple[list[Port], list[Port]]:
    """The keys and the values, by layer."""
    mismatch = Error("each of its signatures must take the same key and value cache for every layer")
    by_layer: dict[str, dict[int, Port]] = {"k": {}, "v": {}}
    for port in inputs_of_each[0].values():
        match = _CACHE.fullmatch(port.name)
        if match:
            by_layer[match[1] or match[2]][int(match[3])] = port
            if any(inputs.get(port.name) != port for inputs in inputs_of_each):
                raise mismatch
    layers = range(len(by_layer["k"]))
    if not layers or any(ports.keys() != set(layers) for ports in by_layer.values()):
        raise mismatch
    return [by_layer["k"][layer] for layer in layers], [by_layer["v"][layer] for layer in layers]


def _token_axes(keys: list[Port], values: list[Port], mask: Port | None, declared: Mapping[str, int]) -> list[int]:
    """Of the keys, and of the values."""
    length = None
    if mask:
        length = mask.shape[-1]
    axes = []
    lengths = set()
    for ports in (keys, values):
        found = [_token_axis(port, length, declared) for port in ports]
        lengths |= {port.shape[found[0]] for port in ports}
        if len(set(found)) > 1 or len(lengths) > 1:
            raise Error("its layers have caches of different lengths or layouts, which is not supported")
        axes.append(found[0])
    return axes


def _embedder(path: Path, width: int) -> dict[str, list[Port]]:
    if not path.exists():
        raise Error("it takes embeddings, and has no embedder")
    for name, (inputs, outputs) in reversed(read_signatures(path).items()):
        ports = [*inputs.values(), *outputs.values()]
        if [port.size for port in ports] == [1, width]:
            return {name: ports}
    raise Error("its embedder has no signature that takes one token")


def inspect(graph: Path, embedder: Path, declared_axes: Mapping[str, int]) -> StaticGraph:
    """`embedder` need exist only if the graph takes embeddings."""
    found = read_signatures(graph)
    names = [name for name in found if re.fullmatch(r"prefill(_\d+)?|decode", name)]
    for needed in ("decode", "prefill"):
        if not any(name.startswith(needed) for name in names):
            raise Error(f"it has no {needed} signature, only: {', '.join(found) or 'none':.200}")
    signatures = {name: _signature(name, *found[name]) for name in names}
    decode = signatures["decode"]
    inputs, outputs = found["decode"]
    if decode.rows != 1 or "logits" not in outputs or outputs["logits"].shape[:-1] != [1, 1]:
        raise Error("its decode signature must take one token and return its logits")
    keys, values = _caches([inputs, *(found[name][0] for name in names)])
    key_axis, value_axis = _token_axes(keys, values, decode.inputs.get("mask"), declared_axes)
    embedder_ports = None
    if "embeddings" in decode.inputs:
        embedder_ports = _embedder(embedder, decode.inputs["embeddings"].shape[-1])
    return StaticGraph(signatures, keys, values, key_axis, value_axis, embedder_ports)

"""Finds out from a `.tflite` file how to drive it, or says why that cannot be done. Errors speak of it as "it"."""

import mmap
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from everlite.common.errors import Error, first_line
from everlite.foreign.containers import MISREADS
from everlite.format.static import Port, StaticGraph, StaticSignature

_TYPES = {0: "float32", 1: "float16", 2: "int32", 6: "bool", 7: "int16", 9: "int8"}
_ROLES = {"tokens": "tokens", "token_ids": "tokens", "embeddings": "embeddings", "input_pos": "positions"}
_ROLES |= {"positions": "positions", "mask": "mask", "attn_mask": "mask"}
_CACHE = re.compile(r"(?:kv_cache_([kv])|([kv])_cache)_(\d+)")
_STATE = re.compile(r"kv_cache_[a-z]+_\d+")
_MOST_PORTS = 4096

Ports = dict[str, Port]


def _ports(graph: Any, count: int, entry_at: Any) -> Ports:
    result = {}
    for entry in map(entry_at, range(min(count, _MOST_PORTS))):
        name, tensor = entry.Name().decode(), graph.Tensors(entry.TensorIndex())
        shape = [tensor.Shape(axis) for axis in range(min(tensor.ShapeLength(), 9))]
        free = any(tensor.ShapeSignature(axis) < 0 for axis in range(min(tensor.ShapeSignatureLength(), 9)))
        result[name] = Port(name, shape, "dynamic" if free else _TYPES.get(tensor.Type(), f"type {tensor.Type()}"))
    return result


def read_signatures(path: Path) -> dict[str, tuple[Ports, Ports]]:
    """The inputs and outputs of each. Refuses a file whose weights lie past its end."""
    from ai_edge_litert import schema_py_generated as schema  # slow to import

    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if data[4:8] != b"TFL3":
            raise ValueError("no TFLite header")
        model, result = schema.Model.GetRootAs(data, 0), {}
        for buffer in map(model.Buffers, range(model.BuffersLength())):
            if buffer.Offset() + buffer.Size() > len(data) or (
                buffer.DataLength() and buffer.Data(buffer.DataLength() - 1) < 0
            ):
                raise ValueError("it is truncated")
        for signature in map(model.SignatureDefs, range(min(model.SignatureDefsLength(), _MOST_PORTS))):
            graph = model.Subgraphs(signature.SubgraphIndex())
            sides = (signature.InputsLength(), signature.Inputs), (signature.OutputsLength(), signature.Outputs)
            inputs, outputs = (_ports(graph, *side) for side in sides)
            result[signature.SignatureKey().decode()] = inputs, outputs
        return result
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


def inspect(graph: Path, embedder: Path | None, declared_axes: Mapping[str, int]) -> StaticGraph:
    found = read_signatures(graph)
    names = [name for name in found if re.fullmatch(r"prefill(_\d+)?|decode", name)]
    if "decode" not in names or len(names) < 2:
        missing = "prefill" if "decode" in names else "decode"
        raise Error(f"it has no {missing} signature, only: {', '.join(found) or 'none':.200}")
    signatures = {name: _signature(name, *found[name]) for name in names}
    decode, (inputs, outputs) = signatures["decode"], found["decode"]
    if decode.rows != 1 or "logits" not in outputs or outputs["logits"].shape[:-1] != [1, 1]:
        raise Error("its decode signature must take one token and return its logits")
    caches = {(m[1] or m[2], int(m[3])): port for port in inputs.values() if (m := _CACHE.fullmatch(port.name))}
    order = [(kind, layer) for kind in "kv" for layer in range(len(caches) // 2)]
    if (
        not caches
        or set(order) != set(caches)
        or any(found[n][0].get(p.name) != p for n in names for p in caches.values())
    ):
        raise Error("each of its signatures must take the same key and value cache for every layer")
    length = decode.inputs["mask"].shape[-1] if "mask" in decode.inputs else None
    axes = {(kind, _token_axis(caches[kind, layer], length, declared_axes)) for kind, layer in order}
    if len(axes) > 2 or len({caches[kind, layer].shape[dict(axes)[kind]] for kind, layer in order}) > 1:
        raise Error("its layers have caches of different lengths or layouts, which is not supported")
    embed = None
    if "embeddings" in decode.inputs:
        if not embedder:
            raise Error("it takes embeddings, and has no embedder")
        width = decode.inputs["embeddings"].shape[-1]
        for name, (ins, outs) in read_signatures(embedder).items():
            if [port.size for port in (*ins.values(), *outs.values())] == [1, width]:
                embed = {name: [*ins.values(), *outs.values()]}
        if not embed:
            raise Error("its embedder has no signature that takes one token")
    ports = [caches[key] for key in order]
    return StaticGraph(
        signatures, ports[: len(ports) // 2], ports[len(ports) // 2 :], dict(axes)["k"], dict(axes)["v"], embed
    )

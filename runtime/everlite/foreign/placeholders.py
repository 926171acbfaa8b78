"""A prime size in a graph is a placeholder. LiteRT replaces it, and each multiple of it, as it compiles the graph."""

import dataclasses
import math

from everlite.format.static import Port, StaticGraph, StaticSignature

_SMALLEST_PRIME = 11
_SHORTEST_CACHE = 256  # slots. A shorter one saves nothing, and a small prime may divide a weight's size by chance
_CHUNK = 128  # rows. A chunk is padded whole and must fit the room left, so a long one is seldom of use


def is_placeholder(size: int) -> bool:
    return size >= _SMALLEST_PRIME and all(size % divisor for divisor in range(2, math.isqrt(size) + 1))


def choose_sizes(graph: StaticGraph, context: int) -> dict[int, int]:
    """Placeholder -> size, for a cache that holds `context` tokens and any one chunk. Empty if there is no gain."""
    if not is_placeholder(graph.length):
        return {}
    length = max(context, _SHORTEST_CACHE, *(rows for rows in graph.prefills if not is_placeholder(rows)))
    # They are replaced in this order. The length comes last, since it may be a multiple of a chunk's placeholder.
    sizes = {rows: _CHUNK for rows in graph.prefills if rows > _SHORTEST_CACHE and is_placeholder(rows)}
    fixed = [graph.logits.size]
    if graph.rings:
        sizes = {}  # a local mask's width is a sum, which would keep the chunk's placeholder
        length = max(length, *graph.prefills, 1)
        fixed.append(graph.rings.size)
    sizes[graph.length] = length
    if length >= graph.length or any(size % placeholder == 0 for size in fixed for placeholder in sizes):
        return {}
    return sizes


def _replaced(length: int, placeholder: int, size: int) -> int:
    if length % placeholder:
        return length
    return length // placeholder * size


def resized(graph: StaticGraph, sizes: dict[int, int]) -> StaticGraph:
    """The graph as LiteRT has it once `sizes` are replaced."""

    def port(old: Port) -> Port:
        shape = old.shape
        for placeholder, size in sizes.items():
            shape = [_replaced(length, placeholder, size) for length in shape]
        return dataclasses.replace(old, shape=shape)

    def signature(old: StaticSignature) -> StaticSignature:
        inputs = {role: port(each) for role, each in old.inputs.items()}
        return StaticSignature(inputs, [port(each) for each in old.outputs])

    return dataclasses.replace(
        graph,
        signatures={name: signature(each) for name, each in graph.signatures.items()},
        keys=[port(each) for each in graph.keys],
        values=[port(each) for each in graph.values],
    )

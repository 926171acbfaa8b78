"""What every kind of export does with its graphs and its files."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from everlite import Error
from everlite.format import manifest
from everlite_export._checkpoint.source import Source
from everlite_export._progress import progress
from everlite_export._tflite import writer
from everlite_export._tflite.graph import Graph, Stored


def _tables(graphs: Sequence[Graph]) -> set[Stored]:
    """The weights that are only looked up."""
    looked_up = set()
    others = set()
    for graph in graphs:
        for operator in graph.operators:
            weights = {tensor.data for tensor in operator.inputs if tensor and isinstance(tensor.data, Stored)}
            if operator.code == "EMBEDDING_LOOKUP":
                looked_up |= weights
            else:
                others |= weights
    return looked_up - others


def write_graphs(source: Source, graphs: Sequence[Graph], folder: Path) -> list[manifest.Span]:
    """Returns where the look-up tables lie in the file."""
    size = writer.stored_bytes(graphs)
    free = shutil.disk_usage(folder).free
    if size > free:
        raise Error(f"the disk is full: the bundle needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free")
    with progress(f"Exporting {source.name}", size, "B") as bar:
        starts = writer.write(folder / manifest.GRAPH, graphs, bar.update)
    tables = _tables(graphs)
    return [manifest.Span(start, start + weight.nbytes) for weight, start in starts.items() if weight in tables]


def contents(source: Source, model_type: str, folder: Path) -> dict[str, Any]:
    """The fields that every manifest has, for the files in `folder` now."""
    return {
        "source": source.name,
        "revision": source.commit,
        "model_type": model_type,
        "files": manifest.listed(folder),
    }

"""Compiles a text bundle for the GPU, and chooses its backend."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from everlite._backends.backend import Backend
from everlite._backends.gpu import GpuBackend, signatures_of, slots_of
from everlite._backends.static_gpu import StaticGpuBackend
from everlite._backends.static_opening import open_embedders
from everlite._native.adapter import Adapter
from everlite._native.gpu import PRECISIONS, GpuModel, Settings
from everlite._native.litert import CompiledModel, library_path
from everlite._native.selection import Selection
from everlite._state.eviction import Rule
from everlite.common.errors import Error
from everlite.foreign import importing, placeholders
from everlite.format import gpu
from everlite.format.bundle import Bundle
from everlite.format.manifest import GRAPH, Manifest, Span

PRECISION_VARIABLE = "EVERLITE_GPU_PRECISION"


@dataclass(frozen=True)
class Setup:
    settings: Settings
    programs: BinaryIO  # compiled shaders. LiteRT reads the file, and may write it again
    on_overflow: Callable[[], None] = lambda: None


def require_gpu_graphs(manifest: Manifest) -> None:
    static = manifest.static
    if not static and not manifest.gpu:
        raise Error(f'{manifest.source} was exported without the GPU\'s graphs; export it with device="gpu" (--device)')
    if static and static.operators:
        raise Error(f"{manifest.source} has custom operators that the GPU lacks: {', '.join(static.operators):.200}")
    if static and (static.rings or "parameters" in static.signatures["decode"].inputs):
        raise Error(
            f"{manifest.source} has a param_tensor or ring buffers, which everlite runs only on the CPU;"
            ' for the GPU, export its checkpoint with device="gpu"'
        )


def _precisions(manifest: Manifest) -> list[str]:
    """A short trial would not see float16 fail on a long stream: where another exporter's graph computes its angles
    from positions, or where a scan's matrix gathers errors.
    """
    wanted = os.environ.get(PRECISION_VARIABLE) or "auto"
    if wanted in PRECISIONS:
        return [wanted]
    if wanted != "auto":
        raise Error(f"{PRECISION_VARIABLE} is {wanted!r:.40}; it can be auto, float16 or float32")
    has_scans = manifest.recurrence and manifest.recurrence.scans
    if manifest.static or has_scans or manifest.options.get("weights") == "float32":
        return ["float32"]
    return ["float16", "float32"]


def settings_to_try(manifest: Manifest, adapter: Adapter) -> list[Settings]:
    """Best first."""
    sharing = [adapter.library != library_path()]
    if manifest.static and not sharing[0]:  # without it, the accelerator crashes on their composite operators
        raise Error(f"{manifest.source} needs the gpu extra; in everlite's folder, run: pip install '.[gpu]'")
    if manifest.static:  # a look-up in a float32 table cannot share
        sharing.append(False)
    return [Settings(adapter.library, precision, shares) for shares in sharing for precision in _precisions(manifest)]


def sizes_for(manifest: Manifest, rule: Rule) -> dict[int, int]:
    """Placeholder -> size."""
    if manifest.gpu:
        return {manifest.gpu.slots[name]: count for name, count in slots_of(manifest, rule).items()}
    if manifest.static and manifest.model_type == importing.IMPORTED:
        return placeholders.choose_sizes(manifest.static, rule.context)
    return {}


def open_gpu(bundle: Bundle[Manifest], rule: Rule, threads: int, setup: Setup) -> Backend:
    manifest = bundle.manifest
    bundle.check()
    sizes = sizes_for(manifest, rule)

    def compile_only(signatures: Sequence[str], resident: Sequence[str]) -> GpuModel:
        options = setup.settings.options(resident, setup.programs.fileno())
        return GpuModel(bundle.open(GRAPH), Selection(signatures, gpu=options), sizes)

    if manifest.static:
        graph = placeholders.resized(manifest.static, sizes)
        model = compile_only(list(graph.signatures), [port.name for port in graph.keys + graph.values])
        return StaticGpuBackend(model, graph, open_embedders(bundle, graph, threads))
    model = compile_only(signatures_of(manifest), [gpu.RESIDENT])
    whole_file = Span(0, manifest.files[GRAPH].size)
    embedder = CompiledModel(bundle.open(GRAPH), 1, selection=Selection([gpu.EMBED], tables=[whole_file]))
    on_overflow = setup.on_overflow if setup.settings.precision == "float16" else None
    return GpuBackend(model, embedder, manifest, rule, on_overflow)

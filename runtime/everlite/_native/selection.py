"""Chooses which of a bundle's signatures run on this machine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from everlite._native import kernels
from everlite.common.errors import Error
from everlite.format.manifest import (
    DIRECT,
    EXPERTS,
    HEAD,
    LINEAR,
    OPERATORS,
    TILED_LINEAR,
    Contents,
    Fused,
    Manifest,
    Span,
)
from everlite.format.static import DELTA_UPDATE, StaticGraph

PRODUCTS_VARIABLE = "EVERLITE_PRODUCTS"
OWN_PRODUCTS = "kernels"
XNNPACK = "xnnpack"


@dataclass(frozen=True)
class GpuOptions:
    library: Path  # the build of LiteRT
    toml: str


@dataclass(frozen=True)
class Selection:
    """What to prepare of a graph."""

    signatures: Sequence[str] = ()  # none is all
    step_table: kernels.StepTable | None = None  # if they need our own kernels
    operators: Sequence[str] = ()  # those kernels
    tables: Sequence[Span] = ()  # of the file, from which a step reads only a few rows
    gpu: GpuOptions | None = None  # if the GPU is to run them

    @property
    def reads_weights(self) -> bool:
        """Whether steps read matrices in the graph's own file, and not only XNNPACK's packed copies."""
        return any(name in self.operators for name in (LINEAR, EXPERTS, TILED_LINEAR))

    @property
    def kernels(self) -> str | None:
        """Their instruction set; None for built-in operators."""
        return self.step_table.instruction_set if self.step_table else None

    @property
    def direct(self) -> bool:
        """Whether our kernels multiply too, by the weights in the graph's own file."""
        return any(name.startswith(DIRECT) for name in self.signatures)

    @property
    def products(self) -> str:
        return OWN_PRODUCTS if self.direct else XNNPACK


EVERYTHING = Selection()


def _wants_own_products() -> bool:
    wanted = os.environ.get(PRODUCTS_VARIABLE) or "auto"
    if wanted == "auto":
        library = kernels.library()
        return bool(library and library.everlite_prefers_own_products())
    if wanted not in (OWN_PRODUCTS, XNNPACK):
        raise Error(f"{PRODUCTS_VARIABLE} is {wanted!r:.40}; it can be auto, {OWN_PRODUCTS} or {XNNPACK}")
    return wanted == OWN_PRODUCTS


def _wants_tiles(instruction_set: str | None) -> bool:
    library = kernels.library()
    if not library or not instruction_set or os.environ.get(PRODUCTS_VARIABLE) == XNNPACK:
        return False
    return bool(library.everlite_has_tiles(kernels.instruction_sets(library).index(instruction_set)))


def _can_run(fused: Fused) -> bool:
    return set(fused.operators) <= OPERATORS


def _custom(fused: Fused | None, direct: Fused | None) -> Fused | None:
    """The fastest signatures with custom operators that this runtime has."""
    if direct and _can_run(direct) and _wants_own_products():
        return direct
    if fused and _can_run(fused):
        return fused
    return None


def _select_static(graph: StaticGraph) -> Selection:
    """The operator has no built-in form, so even plain C is of use."""
    if DELTA_UPDATE not in (graph.operators or []) or not kernels.library():
        return EVERYTHING
    if os.environ.get(kernels.VARIABLE) == "off":
        return EVERYTHING
    step_table = kernels.StepTable([], kernels.chosen() or kernels.PLAIN)
    return Selection(step_table=step_table, operators=[DELTA_UPDATE])


def select(manifest: Contents) -> Selection:
    fused = manifest.fused
    recurrence = None
    if isinstance(manifest, Manifest):
        if manifest.static:
            return _select_static(manifest.static)
        recurrence = manifest.recurrence
        if fused:  # its list leaves out the head, which has no fused twin
            fused = Fused([*fused.signatures, HEAD], fused.operators)
    if not fused and not manifest.direct:
        return EVERYTHING
    tables = manifest.tables or []
    instruction_set = kernels.chosen()
    custom = _custom(fused, manifest.direct)
    if manifest.tiled and _can_run(manifest.tiled) and _wants_tiles(instruction_set):
        custom = manifest.tiled
    if not instruction_set or not custom:
        return Selection(manifest.portable_signatures, tables=tables)
    step_table = kernels.StepTable(manifest.states, instruction_set, recurrence)
    return Selection(custom.signatures, step_table, custom.operators, tables)

"""Chooses which of a bundle's signatures run on this machine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from everlite._native import kernels
from everlite.common.errors import Error
from everlite.format.manifest import DIRECT, HEAD, JOINT, OPERATORS, PREDICT, Fused, Manifest, SpeechManifest

PRODUCTS_VARIABLE = "EVERLITE_PRODUCTS"
OWN_PRODUCTS = "kernels"
XNNPACK = "xnnpack"


@dataclass(frozen=True)
class Selection:
    """What to prepare of a graph."""

    signatures: Sequence[str] = ()  # none is all
    step_table: kernels.StepTable | None = None  # if they need our own kernels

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


def _can_run(fused: Fused) -> bool:
    return set(fused.operators) <= OPERATORS


def select(manifest: Manifest | SpeechManifest) -> Selection:
    if isinstance(manifest, Manifest):
        fused = manifest.fused
        states = manifest.states
        portable = [*manifest.signatures, HEAD, *["draft"] * bool(manifest.drafter)]
    else:
        fused = None
        states = []
        portable = [*(f"encode_{frames}" for frames in manifest.chunk_sizes), PREDICT, JOINT]
    if not fused and not manifest.direct:
        return EVERYTHING
    instruction_set = kernels.chosen()
    if instruction_set and manifest.direct and _can_run(manifest.direct) and _wants_own_products():
        return Selection(manifest.direct.signatures, kernels.StepTable(states, instruction_set))
    if instruction_set and fused and _can_run(fused):
        return Selection([*fused.signatures, HEAD], kernels.StepTable(states, instruction_set))
    return Selection(portable)

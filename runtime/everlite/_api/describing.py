"""Describes a bundle, with what is particular to this machine."""

import dataclasses

from everlite._native.selection import select
from everlite.format import catalog
from everlite.format.bundle import PathLike, open_bundle


def describe_bundle(model: PathLike) -> catalog.BundleInfo:
    """Reads a bundle's manifest, without loading the model."""
    bundle = open_bundle(model)
    selection = select(bundle.manifest)
    kernels = selection.kernels or catalog.BUILT_IN
    return dataclasses.replace(catalog.describe(bundle), kernels=kernels, products=selection.products)

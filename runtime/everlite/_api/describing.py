"""Describes a bundle, with what is particular to this machine."""

import dataclasses

from everlite._backends.opening import kernels_for
from everlite.format import catalog
from everlite.format.bundle import PathLike, open_bundle


def describe_bundle(model: PathLike) -> catalog.BundleInfo:
    """Reads a bundle's manifest, without loading the model."""
    bundle = open_bundle(model)
    return dataclasses.replace(catalog.describe(bundle), kernels=kernels_for(bundle.manifest) or catalog.BUILT_IN)

"""Turns checkpoints into everlite bundles. Only the names listed here are public."""

import importlib
from typing import TYPE_CHECKING

from everlite_export._export import export, register_family, rotary_settings
from everlite_export._notices import ExportWarning
from everlite_export._tensorflow import from_tensorflow
from everlite_export._training import Trained, train_drafter

if TYPE_CHECKING:
    from everlite_export import nn, testing
else:

    def __getattr__(name):
        """These are imported at first use, so that finding a bundle that is already exported stays quick."""
        if name not in ("nn", "testing"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")


__all__ = [
    "ExportWarning",
    "Trained",
    "export",
    "from_tensorflow",
    "nn",
    "register_family",
    "rotary_settings",
    "testing",
    "train_drafter",
]

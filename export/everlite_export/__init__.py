"""Turns checkpoints into everlite bundles. Only the names listed here are public."""

from everlite_export._export import export, rotary_settings
from everlite_export._notices import ExportWarning
from everlite_export._tensorflow import from_tensorflow
from everlite_export._training import Trained, train_drafter

__all__ = ["ExportWarning", "Trained", "export", "from_tensorflow", "rotary_settings", "train_drafter"]

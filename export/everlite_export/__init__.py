"""Turns Hugging Face checkpoints into everlite bundles. Only the names listed here are public."""

from everlite_export._export import export
from everlite_export._training import Trained, train_drafter

__all__ = ["Trained", "export", "train_drafter"]

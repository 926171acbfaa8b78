"""Turns Hugging Face checkpoints into everlite bundles. `export` is the only public name."""

from everlite_export._export import export

__all__ = ["export"]

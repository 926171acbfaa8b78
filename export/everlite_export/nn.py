"""The vocabulary that a model family is written in. docs/families.md has it as a table."""

from everlite_export._checkpoint.config import Config
from everlite_export._ops import ActivationKind, Node, Routing
from everlite_export._ops.network import EncoderNetwork, TextNetwork
from everlite_export._vocabulary.builder import Builder
from everlite_export._vocabulary.experts import experts
from everlite_export._vocabulary.parts import Sizes, finish, gated_mlp, qkv, sizes, window, windows
from everlite_export._vocabulary.rotary import rotaries_by_type, rotary, rotary_from_options, rotary_options

__all__ = [
    "ActivationKind",
    "Builder",
    "Config",
    "EncoderNetwork",
    "Node",
    "Routing",
    "Sizes",
    "TextNetwork",
    "experts",
    "finish",
    "gated_mlp",
    "qkv",
    "rotaries_by_type",
    "rotary",
    "rotary_from_options",
    "rotary_options",
    "sizes",
    "window",
    "windows",
]

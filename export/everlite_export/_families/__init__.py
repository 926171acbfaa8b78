"""One file for each `model_type`. docs/families.md shows how to add one."""

from collections.abc import Callable

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families import llama

FAMILIES: dict[str, Callable[[Decoder, Config], Network]] = {"llama": llama.build}

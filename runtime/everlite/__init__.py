"""Language models on LiteRT, for as long as the stream lasts. Only the names listed here are public."""

from everlite._api.generation import Stream
from everlite._api.model import Model, load
from everlite._api.options import Options
from everlite._api.results import Chunk, Result, Stats
from everlite._api.session import Session
from everlite._errors import ContextFullError, ContextWarning, Error
from everlite._store.bundle import BundleInfo, describe_bundle, find_bundle, list_bundles, remove_bundle
from everlite._text.sampling import Logprobs
from everlite._text.tokenizer import Tokenizer

__all__ = [
    "BundleInfo",
    "Chunk",
    "ContextFullError",
    "ContextWarning",
    "Error",
    "Logprobs",
    "Model",
    "Options",
    "Result",
    "Session",
    "Stats",
    "Stream",
    "Tokenizer",
    "describe_bundle",
    "find_bundle",
    "list_bundles",
    "load",
    "remove_bundle",
]

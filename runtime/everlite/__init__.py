"""Language models on LiteRT, for as long as the stream lasts. Only the names listed here are public."""

from everlite._api.model import Model, Status, load
from everlite._api.options import Options
from everlite._api.results import Chunk, Result, Stats
from everlite._api.session import Session
from everlite._api.stream import Stream
from everlite._errors import ContextFullError, ContextWarning, Error, QueueFullError
from everlite._store.bundle import BundleInfo, describe_bundle, find_bundle, list_bundles, remove_bundle
from everlite._store.text_files import read_text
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
    "QueueFullError",
    "Result",
    "Session",
    "Stats",
    "Status",
    "Stream",
    "Tokenizer",
    "describe_bundle",
    "find_bundle",
    "list_bundles",
    "load",
    "read_text",
    "remove_bundle",
]

"""Language and speech models on LiteRT, for as long as the stream lasts. Only the names listed here are public."""

from everlite import kv_utils
from everlite._api.describing import SessionInfo, describe_bundle, describe_session
from everlite._api.device import find_gpu
from everlite._api.fitting import fitting_context
from everlite._api.load import load
from everlite._api.model import Model
from everlite._api.options import Options
from everlite._api.session import Session
from everlite._api.stream import Stream
from everlite._audio.reading import Audio, open_audio
from everlite._chat.reader import ToolCall
from everlite._embedding.model import EmbeddingModel
from everlite._engine.status import Status
from everlite._speech.listener import Listener, Utterance
from everlite._speech.model import SpeechModel
from everlite._speech.stream import SpeechStream
from everlite._speech.transcript import Span, Transcript
from everlite._tasks.forgotten import Forgotten
from everlite._tasks.results import Chunk, Result, Stats
from everlite.common.errors import ContextFullError, ContextWarning, Error, QueueFullError
from everlite.common.text_files import read_text
from everlite.foreign.importing import import_model
from everlite.format.bundle import find_bundle
from everlite.format.catalog import BundleInfo, list_bundles, remove_bundle
from everlite.format.layout import Rotary
from everlite.text.sampling import Logprobs
from everlite.text.tokenizer import Tokenizer

__all__ = [
    "Audio",
    "BundleInfo",
    "Chunk",
    "ContextFullError",
    "ContextWarning",
    "EmbeddingModel",
    "Error",
    "Forgotten",
    "Listener",
    "Logprobs",
    "Model",
    "Options",
    "QueueFullError",
    "Result",
    "Rotary",
    "Session",
    "SessionInfo",
    "Span",
    "SpeechModel",
    "SpeechStream",
    "Stats",
    "Status",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "Transcript",
    "Utterance",
    "describe_bundle",
    "describe_session",
    "find_bundle",
    "find_gpu",
    "fitting_context",
    "import_model",
    "kv_utils",
    "list_bundles",
    "load",
    "open_audio",
    "read_text",
    "remove_bundle",
]

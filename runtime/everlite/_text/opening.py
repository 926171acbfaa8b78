"""Opens a bundle's tokenizer, whichever kind it is."""

from everlite._errors import file_errors
from everlite._store.bundle import Bundle
from everlite._store.manifest import PIECES, TEMPLATE, TOKENIZER, Manifest, SpeechManifest
from everlite._text.pieces import PieceTokenizer
from everlite._text.tokenizer import Tokenizer


def open_tokenizer(bundle: Bundle[Manifest] | Bundle[SpeechManifest]) -> Tokenizer:
    m = bundle.manifest
    with file_errors(f"read {bundle.folder}"):
        source, template = (
            (bundle.folder / name).read_text("utf-8-sig", "replace") if name in m.files else None
            for name in (TOKENIZER, TEMPLATE)
        )
        if isinstance(m, SpeechManifest):
            return Tokenizer(source or "", None, {}, m.vocabulary)
        rest = template, m.special_tokens, m.vocabulary, m.static.start_token if m.static else None
        if source is None:
            return PieceTokenizer((bundle.folder / PIECES).read_bytes(), m.stop_tokens, *rest)
    return Tokenizer(source, *rest)

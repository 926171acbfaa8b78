"""Opens a bundle's tokenizer, whichever kind it is."""

from everlite.common.files import read_whole
from everlite.format.bundle import Bundle
from everlite.format.manifest import PIECES, TEMPLATE, TOKENIZER, Manifest, SpeechManifest
from everlite.text.pieces import PieceTokenizer
from everlite.text.tokenizer import Tokenizer


def open_tokenizer(bundle: Bundle[Manifest] | Bundle[SpeechManifest]) -> Tokenizer:
    m = bundle.manifest
    # An export refuses files that are not UTF-8, but early releases copied them, and their bundles must still open.
    source, template = (
        read_whole(bundle.folder / name).decode("utf-8-sig", "replace") if name in m.files else None
        for name in (TOKENIZER, TEMPLATE)
    )
    if isinstance(m, SpeechManifest):
        return Tokenizer(source or "", None, {}, m.vocabulary)
    rest = template, m.special_tokens, m.vocabulary, m.static.start_token if m.static else None
    if source is None:
        return PieceTokenizer(read_whole(bundle.folder / PIECES), m.stop_tokens, *rest)
    return Tokenizer(source, *rest)

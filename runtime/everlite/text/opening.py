"""Opens a bundle's tokenizer, whichever kind it is."""

import warnings
from typing import Any

from everlite.common.errors import Error
from everlite.common.text_files import decode_utf8
from everlite.format.bundle import Bundle
from everlite.format.manifest import PIECES, TEMPLATE, TOKENIZER, Manifest
from everlite.text.pieces import PieceTokenizer
from everlite.text.tokenizer import Tokenizer


def _text(bundle: Bundle[Any], name: str) -> str | None:
    if name not in bundle.manifest.files:
        return None
    content = bundle.open(name).read()
    try:
        return decode_utf8(content, bundle.folder / name)
    except Error as error:  # an export now refuses such a file, but the bundles of early releases must still open
        warnings.warn(f"{error} in the checkpoint, and export again; until then some letters are lost", stacklevel=2)
        return content.decode("utf-8-sig", "replace")


def open_tokenizer(bundle: Bundle[Any]) -> Tokenizer:
    manifest = bundle.manifest
    source = _text(bundle, TOKENIZER)
    if not isinstance(manifest, Manifest):
        return Tokenizer(source or "", None, {}, manifest.vocabulary)
    template = _text(bundle, TEMPLATE)
    start = None
    if manifest.static:
        start = manifest.static.start_token
    if source is None:
        pieces = bundle.open(PIECES).read()
        return PieceTokenizer(
            pieces, manifest.stop_tokens, template, manifest.special_tokens, manifest.vocabulary, start
        )
    return Tokenizer(source, template, manifest.special_tokens, manifest.vocabulary, start)

"""What a container, or the files beside a bare graph, say about text: its start and stop tokens, template, sampling."""

import dataclasses
from pathlib import Path

from everlite.common.errors import Error
from everlite.common.files import read_whole
from everlite.foreign import byte_pieces
from everlite.foreign.metadata import Declared, Token
from everlite.format.manifest import PIECES, TEMPLATE, TOKENIZER, SamplingDefaults
from everlite.text.pieces import PieceTokenizer
from everlite.text.settings import read_text_settings
from everlite.text.tokenizer import Tokenizer

# LiteRT-LM hands a template each content as a list of parts, and some take nothing else.
_AS_PARTS = (
    "{%- set _parts = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- set _parts.messages = _parts.messages + [dict(m, content=[{'type': 'text', 'text': m.content}])] -%}"
    "{%- endfor -%}{%- set messages = _parts.messages -%}"
)


@dataclasses.dataclass
class Text:
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    sampling: SamplingDefaults
    start_token: int | None = None
    stop_strings: list[str] = dataclasses.field(default_factory=list)
    suppress_tokens: list[int] = dataclasses.field(default_factory=list)


def from_files(place: Path, folder: Path, vocabulary: int) -> Text | None:
    """Copies a tokenizer into `folder`. A `tokenizer.json` brings the settings that lie beside it."""
    file = next((path for path in (place, place / TOKENIZER, place / PIECES) if path.is_file()), None)
    if not file:
        raise Error(f"it has no tokenizer, and there is no {TOKENIZER} or {PIECES} at {place}; name one (--tokenizer)")
    for name in (TOKENIZER, PIECES):
        (folder / name).unlink(missing_ok=True)
    if file.suffix.lower() != ".json":
        (folder / PIECES).write_bytes(read_whole(file))
        return None
    settings = read_text_settings(file, vocabulary)
    for name, content in settings.files.items():
        (folder / name).write_bytes(content)
    return Text(
        settings.stop_tokens, settings.special_tokens, settings.sampling, suppress_tokens=settings.suppress_tokens
    )


def _opened(folder: Path, template: str | None, special_tokens: dict[str, str], vocabulary: int) -> Tokenizer:
    if (folder / TOKENIZER).exists():
        return Tokenizer((folder / TOKENIZER).read_text("utf-8-sig", "replace"), template, special_tokens, vocabulary)
    return PieceTokenizer((folder / PIECES).read_bytes(), [], template, special_tokens, vocabulary)


def _ids(tokenizer: Tokenizer, token: Token, vocabulary: int) -> list[int]:
    if isinstance(token, str) and isinstance(tokenizer, PieceTokenizer):
        pieces = tokenizer._backend.whole
        if pieces.id_to_piece(pieces.piece_to_id(token)) == token:  # encoding might put a space before it
            token = [pieces.piece_to_id(token)]
    if isinstance(token, str):
        token = tokenizer.encode(token, add_special_tokens=False)
    return [i for i in token if 0 <= i < vocabulary]


def from_metadata(declared: Declared, folder: Path, vocabulary: int) -> Text:
    """Also writes the template into `folder`."""
    if declared.maps_bytes and (folder / PIECES).exists():
        (folder / TOKENIZER).write_text(byte_pieces.as_tokenizer_json((folder / PIECES).read_bytes()), "utf-8")
        (folder / PIECES).unlink()
    template = declared.template
    tokenizer = _opened(folder, template, {}, vocabulary)
    start = _ids(tokenizer, declared.start, vocabulary)[-1:]
    stops = [_ids(tokenizer, token, vocabulary) for token in declared.stops]
    if declared.stops and not any(stops):
        raise Error("none of the stop tokens in its metadata is in its vocabulary; download it again")
    if isinstance(tokenizer, PieceTokenizer) and not any(stops):
        pieces = tokenizer._backend.whole
        start, stops = start or [pieces.bos_id()] * (pieces.bos_id() >= 0), [[pieces.eos_id()] * (pieces.eos_id() >= 0)]
    single = sorted({stop[0] for stop in stops if len(stop) == 1})
    longer = {tokenizer.decode(stop, False) for stop in stops if len(stop) > 1 and not set(stop) & set(single)}
    first_stop = next((stop for stop in stops if len(stop) == 1), [])
    special = {
        name: tokenizer.decode(i, False) for name, i in {"bos_token": start, "eos_token": first_stop}.items() if i
    }
    if template:
        try:
            takes_text = "a1b2" in tokenizer.template.render([{"role": "user", "content": "a1b2"}], special)
        except Error:
            takes_text = False
        (folder / TEMPLATE).write_text(template if takes_text else _AS_PARTS + template, "utf-8")
    suppressed = _ids(tokenizer, declared.suppress_tokens, vocabulary)
    return Text(single, special, declared.sampling, next(iter(start), None), sorted(filter(None, longer)), suppressed)

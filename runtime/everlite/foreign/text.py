"""What a container, or the files beside a bare graph, say about text: its start and stop tokens, template, sampling."""

import dataclasses
from pathlib import Path

from everlite.common.errors import Error
from everlite.common.files import read_whole
from everlite.common.text_files import decode_utf8
from everlite.foreign import byte_pieces
from everlite.foreign.metadata import Declared, Token
from everlite.format.manifest import PIECES, TEMPLATE, TOKENIZER, SamplingDefaults
from everlite.text.pieces import PieceTokenizer
from everlite.text.settings import read_text_settings
from everlite.text.template_files import taking_text
from everlite.text.tokenizer import Tokenizer


@dataclasses.dataclass
class Text:
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    sampling: SamplingDefaults
    start_token: int | None = None
    stop_strings: list[str] = dataclasses.field(default_factory=list)
    suppress_tokens: list[int] = dataclasses.field(default_factory=list)
    pad_token: int | None = None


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


def _opened(folder: Path, template: str | None, vocabulary: int) -> Tokenizer:
    if (folder / TOKENIZER).exists():
        return Tokenizer(decode_utf8(read_whole(folder / TOKENIZER), "its tokenizer"), template, {}, vocabulary)
    return PieceTokenizer(read_whole(folder / PIECES), [], template, {}, vocabulary)


def _ids(tokenizer: Tokenizer, token: Token, vocabulary: int) -> list[int]:
    if isinstance(token, str) and isinstance(tokenizer, PieceTokenizer):
        pieces = tokenizer.processor
        if pieces.id_to_piece(pieces.piece_to_id(token)) == token:  # encoding might put a space before it
            token = [pieces.piece_to_id(token)]
    if isinstance(token, str):
        token = tokenizer.encode(token, add_special_tokens=False)
    return [index for index in token if 0 <= index < vocabulary]


def _start_and_stops(declared: Declared, tokenizer: Tokenizer, vocabulary: int) -> tuple[list[int], list[list[int]]]:
    """The start token, as a list of one or none, and the ids of each stop."""
    start = _ids(tokenizer, declared.start, vocabulary)[-1:]
    stops = [_ids(tokenizer, token, vocabulary) for token in declared.stops]
    if any(stops):
        return start, stops
    if declared.stops:
        raise Error("none of the stop tokens in its metadata is in its vocabulary; download it again")
    if isinstance(tokenizer, PieceTokenizer):  # -1 stands for a token that it lacks
        start = start or _ids(tokenizer, [tokenizer.processor.bos_id()], vocabulary)
        stops = [_ids(tokenizer, [tokenizer.processor.eos_id()], vocabulary)]
    return start, stops


def from_metadata(declared: Declared, folder: Path, vocabulary: int) -> Text:
    """Also writes the template into `folder`."""
    if declared.maps_bytes and (folder / PIECES).exists():
        (folder / TOKENIZER).write_text(byte_pieces.as_tokenizer_json((folder / PIECES).read_bytes()), "utf-8")
        (folder / PIECES).unlink()
    tokenizer = _opened(folder, declared.template, vocabulary)
    start, stops = _start_and_stops(declared, tokenizer, vocabulary)
    stop_tokens = [stop[0] for stop in stops if len(stop) == 1]
    stop_strings = {tokenizer.decode(stop, False) for stop in stops if set(stop).isdisjoint(stop_tokens)}
    special_tokens = {}
    if start:
        special_tokens["bos_token"] = tokenizer.decode(start, False)
    if stop_tokens:
        special_tokens["eos_token"] = tokenizer.decode(stop_tokens[:1], False)
    if declared.template:
        (folder / TEMPLATE).write_text(taking_text(declared.template, special_tokens), "utf-8")
    return Text(
        stop_tokens=sorted(set(stop_tokens)),
        special_tokens=special_tokens,
        sampling=declared.sampling,
        start_token=next(iter(start), None),
        stop_strings=sorted(stop_strings - {""}),
        suppress_tokens=_ids(tokenizer, declared.suppress_tokens, vocabulary),
        pad_token=next(iter(_ids(tokenizer, declared.pad, vocabulary)), None),
    )

"""MediaPipe takes only SentencePiece, so a byte-level tokenizer is packed as pieces in GPT-2's alphabet, with a flag
that tells the runtime to map text into that alphabet. This turns one back into a `tokenizer.json`."""

import json
from typing import Any

from everlite.common.errors import Error, extra

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_PLAIN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def _merges(pieces: list[Any]) -> list[list[str]]:
    """SentencePiece joins whichever neighbours make the piece with the best score."""
    normal = sorted((piece for piece in pieces if piece.type == piece.NORMAL), key=lambda piece: -piece.score)
    known = {piece.piece for piece in normal}
    halves = ([piece.piece[:cut], piece.piece[cut:]] for piece in normal for cut in range(1, len(piece.piece)))
    return [pair for pair in halves if known.issuperset(pair)]


def as_tokenizer_json(data: bytes) -> str:
    try:
        model = extra("sentencepiece.sentencepiece_model_pb2", "litertlm").ModelProto.FromString(data)
    except extra("google.protobuf.message", "litertlm").DecodeError:
        raise Error("its tokenizer is damaged; download it again") from None
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise Error("its tokenizer maps bytes and is not BPE; name the checkpoint's own tokenizer.json (--tokenizer)")
    pieces = list(model.pieces)
    added = [
        {"id": index, "content": piece.piece, "special": True, **_PLAIN}
        for index, piece in enumerate(pieces)
        if piece.type in (piece.UNKNOWN, piece.CONTROL, piece.USER_DEFINED)
    ]
    vocabulary = {piece.piece: index for index, piece in enumerate(pieces)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": _BYTE_LEVEL,
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": _merges(pieces)},
    }
    return json.dumps(tokenizer, ensure_ascii=False)

"""Writes a tokenizer.json for a checkpoint that has only GPT-2's vocab.json and merges.txt."""

import json
import shutil
from pathlib import Path

from everlite.common.records import read_json
from everlite.common.text_files import read_text
from everlite.format.manifest import TOKENIZER
from everlite.text import settings
from everlite_export._checkpoint.source import Source

_VOCABULARY = "vocab.json"
_MERGES = "merges.txt"


def tokenizer_file(source: Source, scratch: Path) -> Path:
    """The checkpoint's own, or else one in `scratch`, with the checkpoint's other text settings beside it."""
    folder = source.fetch(settings.FILES)
    if source.has(TOKENIZER) or not (source.has(_VOCABULARY) and source.has(_MERGES)):
        return folder / TOKENIZER
    merges = [line for line in read_text(folder / _MERGES).splitlines() if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": read_json(folder / _VOCABULARY), "merges": merges}
    scratch.mkdir()
    for name in settings.FILES:
        if (folder / name).is_file():
            shutil.copyfile(folder / name, scratch / name)
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
    (scratch / TOKENIZER).write_text(json.dumps(spec))
    return scratch / TOKENIZER

"""A tokenizer with one token for each byte, and a chat template for it."""

import itertools
from typing import Any

SPECIALS = ["<s>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<tool_call>", "</think>"]  # added tokens that are not special, as in Qwen3
BYTES = 256
IDS = {token: index for index, token in enumerate(SPECIALS + TAGS, BYTES)}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_json() -> dict[str, Any]:
    """Token i is byte i, so most characters outside ASCII take several tokens."""
    # GPT-2's spelling of bytes: the visible ones as themselves, and the others as the characters from 256 on.
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = itertools.count(BYTES)
    vocabulary = {chr(byte if byte in visible else next(stand_ins)): byte for byte in range(BYTES)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [{"id": index, "content": token, "special": token in SPECIALS, **flags} for token, index in IDS.items()]
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [IDS["<s>"]], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }

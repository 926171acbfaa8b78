"""Answers a question from a bundle, greedily, with stock ai-edge-litert and the checkpoint's tokenizer.

python examples/stock_litert.py BUNDLE "What is the capital of France?" [MAX_TOKENS]

It follows docs/bundles.md, and is a start for a port to another language. It never evicts.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from ai_edge_litert.interpreter import Interpreter
from tokenizers import Tokenizer

MASK_VALUE = -1e30
Array = npt.NDArray[Any]


class Decoder:
    """One sequence of at most `slots` tokens. The token at position p is kept in slot p."""

    def __init__(self, folder: Path, manifest: dict[str, Any], slots: int) -> None:
        interpreter = Interpreter(str(folder / "model.tflite"))
        self.prefill = interpreter.get_signature_runner("prefill")  # one session, with any number of rows
        self.head = interpreter.get_signature_runner("head")
        self.layout = manifest["cache"]
        self.slots = slots
        self.length = 0
        self.states: dict[int | None, list[int]] = {}  # the layers of each window, in order of appearance
        self.cache: dict[str, Array] = {}
        heads = self.layout["heads"]
        for index, layer in enumerate(self.layout["layers"]):
            self.states.setdefault(layer["window"], []).append(index)
            for kind in "kv":
                shape = (1, heads, slots, self.layout["head_size"])
                self.cache[f"{kind}_{index}"] = np.zeros(shape, self.layout["dtype"])
                if self.layout["dtype"] == "int8":
                    self.cache[f"{kind}_scale_{index}"] = np.zeros((1, heads, 1, slots), np.float32)

    def read(self, tokens: list[int]) -> Array:
        """Returns the logits of the token after these."""
        positions = self.length + np.arange(len(tokens))
        inputs = {"tokens": np.array(tokens, np.int32), **self.cache, **self.angles(positions), **self.masks(positions)}
        if "positions" in self.prefill.get_input_details():
            inputs["positions"] = positions.astype(np.int32)
        outputs = self.prefill(**inputs)
        for state, layers in enumerate(self.states.values()):
            rows = outputs[f"new_kv_{state}"]  # [tokens, the keys of each layer and then the values, heads, head size]
            for order, layer in enumerate(layers):
                self.store("k", layer, rows[:, order])
                self.store("v", layer, rows[:, len(layers) + order])
        self.length += len(tokens)
        logits: Array = self.head(hidden=outputs["hidden"][-1:])["logits"][0]
        return logits

    def angles(self, positions: Array) -> dict[str, Array]:
        inputs = {}
        for index, rotary in enumerate(self.layout["rotaries"]):
            frequencies = rotary["frequencies"]
            if rotary["long_frequencies"] and self.slots > rotary["long_after"]:
                frequencies = rotary["long_frequencies"]
            angles = np.outer(positions, frequencies)
            inputs[f"cos_{index}"] = (np.cos(angles) * rotary["factor"]).astype(np.float32)
            inputs[f"sin_{index}"] = (np.sin(angles) * rotary["factor"]).astype(np.float32)
        return inputs

    def masks(self, positions: Array) -> dict[str, Array]:
        """The columns are the slots, and then the step's own rows."""
        columns = np.concatenate([np.arange(self.slots), positions])
        filled = np.concatenate([np.arange(self.slots) < self.length, np.ones(len(positions), bool)])
        distance = positions[:, None] - columns
        inputs = {}
        for state, window in enumerate(self.states):
            seen = filled & (distance >= 0) & (distance < (window or self.slots))
            inputs[f"mask_{state}"] = np.where(seen, 0, MASK_VALUE).astype(np.float32)[None, None]
        return inputs

    def store(self, kind: str, layer: int, rows: Array) -> None:
        slots = slice(self.length, self.length + len(rows))
        rows = rows.transpose(1, 0, 2)  # [heads, tokens, head size]
        if self.layout["dtype"] == "int8":
            scales = np.abs(rows).max(axis=-1) + np.float32(1e-30)
            self.cache[f"{kind}_scale_{layer}"][0, :, 0, slots] = scales
            rows = np.rint(rows * (127 / scales[..., None]))
        self.cache[f"{kind}_{layer}"][0, :, slots] = rows


def generate(folder: Path, manifest: dict[str, Any], prompt: list[int], max_tokens: int) -> Iterator[int]:
    decoder = Decoder(folder, manifest, len(prompt) + max_tokens)
    unread = prompt
    for step in range(max_tokens):
        logits = decoder.read(unread)
        logits[manifest.get("suppress_tokens") or []] = -np.inf
        if step == 0:
            logits[manifest.get("begin_suppress_tokens") or []] = -np.inf
        token = int(logits.argmax())
        yield token
        if token in manifest["stop_tokens"]:
            return
        unread = [token]


def encode(tokenizer: Any, turns: dict[str, Any] | None, question: str) -> list[int]:
    """With no `turns`, the model continues the text."""
    if turns is None:
        return list(tokenizer.encode(question).ids)
    if turns["trim"]:
        question = question.strip()
    user = turns["user"]
    chat = turns["start"] + turns["default_system"] + user["prefix"] + question + user["suffix"] + turns["answer"]
    return list(tokenizer.encode(chat, add_special_tokens=False).ids)


def main(bundle: str, question: str, max_tokens: str = "64") -> None:
    folder = Path(bundle)
    manifest = json.loads((folder / "manifest.json").read_text())
    if manifest["format_version"] != 1 or manifest["kind"] != "text" or manifest["drafter"] or manifest["static"]:
        sys.exit("this example reads text bundles of format 1 that everlite exported with no drafter")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = encode(tokenizer, manifest["turns"], question)
    tokens = list(generate(folder, manifest, prompt, int(max_tokens)))
    print(tokenizer.decode(tokens))
    print(tokens)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What to try in place of a name that finds no model: a near miss, an ollama name or a GGUF file."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

from everlite.common import gguf, home, names
from everlite.common.errors import Error

# Ollama's name -> the checkpoint, and its sizes as the hub spells them. The first is that of a name with no tag.
_OLLAMA = {
    "deepseek-r1": ("deepseek-ai/DeepSeek-R1-Distill-Qwen-{}", ["7B", "1.5B", "14B"]),
    "gemma3": ("google/gemma-3-{}-it", ["4b", "270m", "1b", "12b"]),
    "gemma3n": ("google/gemma-3n-{}-it", ["E4B", "E2B"]),
    "gemma4": ("google/gemma-4-{}-it", ["E4B", "E2B"]),
    "granite3.3": ("ibm-granite/granite-3.3-{}-instruct", ["8b", "2b"]),
    "llama3": ("meta-llama/Meta-Llama-3-{}-Instruct", ["8B"]),
    "llama3.1": ("meta-llama/Llama-3.1-{}-Instruct", ["8B"]),
    "llama3.2": ("meta-llama/Llama-3.2-{}-Instruct", ["3B", "1B"]),
    "mistral": ("mistralai/Mistral-{}-Instruct-v0.3", ["7B"]),
    "phi3": ("microsoft/Phi-3-mini-4k-instruct", ["3.8B"]),
    "phi3.5": ("microsoft/Phi-3.5-mini-instruct", ["3.8B"]),
    "phi4": ("microsoft/phi-4", ["14B"]),
    "phi4-mini": ("microsoft/Phi-4-mini-instruct", ["3.8B"]),
    "qwen2": ("Qwen/Qwen2-{}-Instruct", ["7B", "0.5B", "1.5B"]),
    "qwen2.5": ("Qwen/Qwen2.5-{}-Instruct", ["7B", "0.5B", "1.5B", "3B", "14B"]),
    "qwen2.5-coder": ("Qwen/Qwen2.5-Coder-{}-Instruct", ["7B", "0.5B", "1.5B", "3B", "14B"]),
    "qwen3": ("Qwen/Qwen3-{}", ["8B", "0.6B", "1.7B", "4B", "14B"]),
    "qwen3.5": ("Qwen/Qwen3.5-{}", ["9B", "0.8B", "2B", "4B"]),
    "smollm": ("HuggingFaceTB/SmolLM-{}-Instruct", ["1.7B", "135M", "360M"]),
    "smollm2": ("HuggingFaceTB/SmolLM2-{}-Instruct", ["1.7B", "135M", "360M"]),
    "tinyllama": ("TinyLlama/TinyLlama-{}-Chat-v1.0", ["1.1B"]),
}
_KNOWN = [pattern.format(size) for pattern, sizes in _OLLAMA.values() for size in sizes]
_ANY_CHECKPOINT = "OWNER/MODEL"
_GGUF_ENDING = re.compile(r"[-._](?:gguf|i?q\d|b?f16|fp16|f32).*", re.IGNORECASE)
_FOUR_BITS_OR_FEWER = re.compile(r"(?:^|[-.:_])i?q[1-4]", re.IGNORECASE)
_SOURCE_KEYS = ("general.source.huggingface.repository", "general.source.repo_url", "general.source.url")
_LEAST_LIKENESS = 0.8
_MOST_SUGGESTIONS = 4
_LONGEST_NAME = 300


def explained(text: str, problem: str, remedy: str | None = None) -> str:
    """A message for a name that finds no model. `remedy` is for when there is nothing better to say."""
    remedy = _remedy(text[:_LONGEST_NAME]) or remedy
    return f"{problem}; {remedy}" if remedy else problem


def _remedy(text: str) -> str | None:
    name = names.parse(text)
    if name.model.lower().endswith("gguf"):
        return for_gguf(text)
    has_other_tag = name.variant not in (None, *names.WEIGHTS)
    if has_other_tag and names.HUB_ID.fullmatch(name.model):
        types = f"after a colon comes one of {', '.join(names.WEIGHTS)}: try {_run(name.model, text)}"
        return _for_ollama(name) or installed_like(text) or types
    if name.variant is None:  # `smollm2` is more likely the one that is installed than ollama's default size
        return installed_like(text) or _for_ollama(name) or _known_like(name)
    return _for_ollama(name) or installed_like(text) or _known_like(name)


def _known_like(name: names.Name) -> str | None:
    return _did_you_mean([model for model in _like(name.model, _KNOWN) if model != name.model])


def _run(checkpoint: str, original: str) -> str:
    """The command, with weights about as small as the original's."""
    if _FOUR_BITS_OR_FEWER.search(original):
        checkpoint += ":int4"
    return f"`everlite run {checkpoint}`"


def _for_ollama(name: names.Name) -> str | None:
    family = name.model.lower().removeprefix("library/")
    if family not in _OLLAMA:
        return None
    pattern, sizes = _OLLAMA[family]
    tag = (name.variant or "latest").lower()
    size = next((size for size in sizes if size.lower() == tag.partition("-")[0]), sizes[0])
    return f"for ollama's {family}:{size.lower()}, try {_run(pattern.format(size), tag)}"


def _like(wanted: str, models: Iterable[str]) -> list[str]:
    """The models with the spelling that is closest to it, or else with one that holds it."""
    spelled = {model: {spelling.lower() for spelling in names.spellings(model)} for model in models}
    everything = sorted(set().union(*spelled.values()))
    wanted = wanted.lower()
    close = difflib.get_close_matches(wanted, everything, 1, _LEAST_LIKENESS)
    if not close and len(wanted) > 2:
        close = [spelling for spelling in everything if wanted in spelling]
    return [model for model, spellings in spelled.items() if spellings.intersection(close)]


def _did_you_mean(found: list[str]) -> str | None:
    if not found:
        return None
    return f"did you mean {' or '.join(found[:_MOST_SUGGESTIONS])}?"


def installed_like(text: str) -> str | None:
    installed = list(home.model_folders())
    like = _like(names.parse(text).model[:_LONGEST_NAME], [name.partition(":")[0] for name in installed])
    return _did_you_mean([name for name in installed if name.partition(":")[0] in like])


def for_gguf(original: str, checkpoint: str | None = None, title: str = "") -> str:
    """`original` names a GGUF file or repository, and `checkpoint` and `title` are what it says of itself."""
    stem = _GGUF_ENDING.sub("", original.rpartition("/")[2])
    wanted = {stem.lower(), title.lower().replace(" ", "-")}
    known = (model for model in _KNOWN if model.partition("/")[2].lower() in wanted)
    if not checkpoint or not names.HUB_ID.fullmatch(checkpoint):
        checkpoint = next(known, _ANY_CHECKPOINT)
    return f"in place of GGUF, give the checkpoint that it was made from: {_run(checkpoint, original)}"


def refuse_gguf_file(path: Path) -> None:
    """Its `base_model` keys are passed over: those of an instruct model name the model that it was tuned from."""
    if not gguf.is_gguf(path):
        return
    general = gguf.general_strings(path)
    source = next((general[key] for key in _SOURCE_KEYS if key in general), "")
    checkpoint = source.removeprefix("https://huggingface.co/")
    remedy = for_gguf(path.name, checkpoint, general.get("general.name", ""))
    raise Error(f"cannot read {path}; {remedy}")

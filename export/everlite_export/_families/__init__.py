"""One file for each `model_type`. docs/families.md shows how to add one."""

from collections.abc import Callable

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families import gemma3, granite, llama, mistral, multimodal, phi3, qwen2, qwen3, smollm3

FAMILIES: dict[str, Callable[[Decoder, Config], Network]] = {
    "llama": llama.build,
    "mistral": mistral.build,
    "ministral": mistral.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "gemma3_text": gemma3.build,
    "gemma3": multimodal.build_gemma3,
    "granite": granite.build,
    "mistral3": multimodal.build_mistral3,
    "ministral3": multimodal.build_ministral3,
    "phi3": phi3.build,
    "smollm3": smollm3.build,
}

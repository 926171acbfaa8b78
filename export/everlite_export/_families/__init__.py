"""One file for each `model_type`, and the families that users add. docs/families.md shows how to write one."""

from collections.abc import Callable

from everlite import Error
from everlite_export import nn
from everlite_export._families import (
    bert,
    gemma3,
    gemma3n,
    gemma4,
    granite,
    granitemoehybrid,
    lfm2,
    lfm2_moe,
    lfm3,
    llama,
    mistral,
    multimodal,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)

Family = Callable[[nn.Builder, nn.Config], nn.TextNetwork]

BUILT_IN: dict[str, Family] = {
    "llama": llama.build,
    "mistral": mistral.build,
    "ministral": mistral.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3_moe.build,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_5": multimodal.build_qwen3_5,
    "gemma3_text": gemma3.build,
    "gemma3": multimodal.build_gemma3,
    "gemma3n_text": gemma3n.build,
    "gemma3n": multimodal.build_gemma3n,
    "gemma4_text": gemma4.build,
    "gemma4": multimodal.build_gemma4,
    "granite": granite.build,
    "granitemoehybrid": granitemoehybrid.build,
    "lfm2": lfm2.build,
    "lfm2_moe": lfm2_moe.build,
    "lfm3": lfm3.build,
    "mistral3": multimodal.build_mistral3,
    "ministral3": multimodal.build_ministral3,
    "phi3": phi3.build,
    "smollm3": smollm3.build,
}
FAMILIES = dict(BUILT_IN)  # and those of `register_family`

ENCODERS: dict[str, Callable[[nn.Builder, nn.Config], nn.EncoderNetwork]] = {
    "bert": bert.build,
    "roberta": bert.build_roberta,
    "xlm-roberta": bert.build_roberta,
    "qwen3": qwen3.build_encoder,
    "gemma3_text": gemma3.build_encoder,
}


def build_network(model_type: str, builder: nn.Builder, config: nn.Config) -> nn.TextNetwork:
    network = FAMILIES[model_type](builder, config)
    if not isinstance(network, nn.TextNetwork):
        raise Error(f"the family {model_type} must return the result of its builder's finish")
    return network

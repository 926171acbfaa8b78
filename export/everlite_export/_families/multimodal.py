"""Checkpoints that wrap a text model together with towers for images or sound. Only the text model is exported."""

from everlite_export import nn
from everlite_export._families import gemma3, gemma3n, gemma4, ministral3, mistral, qwen3_5

_TOWER_OPTIONS = [
    "audio_config", "vision_config", "mm_tokens_per_image", "multimodal_projector_bias", "projector_hidden_act",
    "spatial_merge_size", "vision_feature_layer", "audio_soft_tokens_per_image", "vision_soft_tokens_per_image",
]  # fmt: skip


def text_config(c: nn.Config, tied: bool = True) -> nn.Config:
    text = c.section("text_config")
    if c.flag("tie_word_embeddings", tied):
        text.values = text.values | {"tie_word_embeddings": True}
    c.ignore(*_TOWER_OPTIONS)
    c.ignore(*text.values)  # some tools repeat these outside
    c.warn_of_unread()
    return text


def build_gemma3(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    text = text_config(c)
    text.choice("model_type", ["gemma3_text"], "gemma3_text")
    text.values = text.values | {"final_logit_softcapping": None}  # the wrapper's own head does not apply it
    return gemma3.build(m, text)


def build_gemma3n(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    return gemma3n.build(m, text_config(c))


def build_gemma4(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    return gemma4.build(m, text_config(c))


def build_qwen3_5(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    return qwen3_5.build(m, text_config(c, tied=False))


def build_mistral3(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    text = text_config(c)
    builders = {"mistral": mistral.build, "ministral3": ministral3.build}
    return builders[text.choice("model_type", builders, "mistral")](m, text)


def build_ministral3(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    """Some converters give the wrapper its text model's type."""
    if "text_config" in c.values:
        return build_mistral3(m, c)
    return ministral3.build(m, c)

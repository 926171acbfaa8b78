"""A text model's tensors have one set of names here, whichever class saved them."""

import re

_WRAPPER = re.compile(r"^(model\.)?language_model\.")
_BARE = re.compile(r"(embed_tokens\w*|layers|norm|embedding_norm|per_layer_\w+|altup_\w+)\.")
_TOWER = re.compile(r"(model\.)?(vision_tower|audio_tower|multi_modal_projector|visual|embed_vision|embed_audio|mtp)\.")
_ENCODER_CLASS = re.compile(r"^(bert|roberta)\.")


def text_name(stored: str) -> str | None:
    """The name that the model's own class for causal language modelling gives it; None for a tower's tensor."""
    if _TOWER.match(stored):
        return None
    name = _WRAPPER.sub("", stored)
    name = name.replace(".self_attn.gate_proj.", ".self_attn.g_proj.")  # LFM3's files and its class differ
    return f"model.{name}" if _BARE.match(name) else name


def encoder_name(stored: str) -> str | None:
    """The same for an embedding model. A BERT's are those of its bare class, with today's names for a norm's two."""
    name = _ENCODER_CLASS.sub("", stored)
    return text_name(name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias"))

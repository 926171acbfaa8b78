"""Reads a Nemotron checkpoint's config.json and processor_config.json. Defaults are transformers'."""

from dataclasses import dataclass
from typing import Any

from everlite import Error
from everlite.common.records import read_json
from everlite.format.manifest import HOP, RATE, SUBSAMPLING, TOKENIZER, MelSettings
from everlite_export._checkpoint.config import Config
from everlite_export._checkpoint.source import PROCESSOR, Source

_WIDE = 56  # frames; every published chunk size divides it
_FIXED_ENCODER_OPTIONS = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_factor": SUBSAMPLING,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_DEFAULTS = {  # of each model_type
    "nemotron_asr_streaming": {"vocab_size": 1025, "blank_token_id": 1024},
    "nemotron3_5_asr": {"vocab_size": 13088, "blank_token_id": 13087},
}


@dataclass(frozen=True)
class Settings:
    recorded: dict[str, Any]  # the manifest's fields
    intermediate_size: int
    subsampling_channels: int
    prompt_intermediate_size: int
    attention_bias: bool
    convolution_bias: bool
    scale_input: bool


def _mel(processor: Config, bins: int) -> MelSettings:
    c = processor.section("feature_extractor")
    fixed = {
        "sampling_rate": RATE,
        "hop_length": HOP,
        "feature_size": bins,
        "mel_filters_dtype": "float32",
        "padding_value": 0,
    }
    for key, value in fixed.items():
        c.choice(key, [value], value)
    c.ignore("padding_side", "return_attention_mask", "feature_extractor_type", "processor_class")
    emphasis = 0.97
    if "preemphasis" in c.values:
        emphasis = c.optional_number("preemphasis") or 0.0
    try:
        mel = MelSettings(bins, c.integer("win_length", 400), c.integer("n_fft", 512), emphasis)
    except ValueError as error:
        raise Error(f"{c.where} is unsupported: {error}") from None
    c.warn_of_unread()
    return mel


def _whole_numbers(c: Config, key: str, values: object, below: int) -> None:
    if not isinstance(values, list) or not values or not all(type(v) is int and 0 <= v < below for v in values):
        raise c.refuse(key, f"whole numbers from 0 to {below - 1}")


def read_settings(source: Source, c: Config) -> Settings:
    folder = source.fetch([PROCESSOR, TOKENIZER])
    for name in (PROCESSOR, TOKENIZER):
        if not (folder / name).is_file():
            raise Error(f"{source.name} has no {name}; save its processor with transformers, which writes one")
    processor = Config(read_json(folder / PROCESSOR), PROCESSOR)
    e = c.section("encoder_config")
    for key, value in _FIXED_ENCODER_OPTIONS.items():
        e.choice(key, [value], value)
    c.choice("hidden_act", ["relu"], "relu")
    c.ignore("is_encoder_decoder")
    c.choice("durations", [[]], [])  # a token-and-duration transducer has some
    width = e.integer("hidden_size", 1024, high=1 << 14)
    heads = e.integer("num_attention_heads", 8, high=1024)
    if width % (2 * heads):
        raise e.refuse("hidden_size", "a multiple of twice the number of heads")
    e.choice("num_key_value_heads", [heads], heads)
    e.ignore("layerdrop", "max_position_embeddings", "default_num_lookahead_tokens")
    trained = e.get("supported_num_lookahead_tokens", [13, 6, 1, 0])
    lookaheads = processor.get("supported_num_lookahead_tokens", trained)
    _whole_numbers(processor, "supported_num_lookahead_tokens", lookaheads, _WIDE)
    prompts = 0
    default_prompt = 0
    prompt_intermediate_size = 0
    languages = {"en-US": 0, "auto": 0}
    if c.get("model_type") == "nemotron3_5_asr":
        prompts = c.integer("num_prompts", 128, high=1 << 14)
        default_prompt = c.integer("default_prompt_id", 101, 0, prompts - 1)
        prompt_intermediate_size = c.integer("prompt_intermediate_size", 2048)
        languages = processor.section("prompt_dictionary").values
        _whole_numbers(processor, "prompt_dictionary", list(languages.values()), prompts)
    defaults = _DEFAULTS[c.get("model_type")]
    vocabulary = c.integer("vocab_size", defaults["vocab_size"], high=1 << 22)
    recorded = {
        "mel": _mel(processor, e.integer("num_mel_bins", 80)),
        "layers": e.integer("num_hidden_layers", 24, high=1024),
        "width": width,
        "heads": heads,
        "kernel": e.integer("conv_kernel_size", 9, 2, 1024),
        "left_context": e.integer("sliding_window", 71, 2, 1025) - 1,
        "lookaheads": sorted(set(lookaheads)),
        "default_lookahead": processor.choice("default_num_lookahead_tokens", lookaheads, lookaheads[0]),
        "wide": _WIDE,
        "prompts": prompts,
        "default_prompt": default_prompt,
        "languages": languages,
        "decoder_width": c.integer("decoder_hidden_size", 640, high=1 << 14),
        "decoder_layers": c.integer("num_decoder_layers", 2, high=1024),
        "vocabulary": vocabulary,
        "blank": c.integer("blank_token_id", defaults["blank_token_id"], 0, vocabulary - 1),
        "max_symbols": c.integer("max_symbols_per_step", 10, high=1024),
    }
    settings = Settings(
        recorded,
        intermediate_size=e.integer("intermediate_size", 4096),
        subsampling_channels=e.integer("subsampling_conv_channels", 256),
        prompt_intermediate_size=prompt_intermediate_size,
        attention_bias=e.flag("attention_bias", True),
        convolution_bias=e.flag("convolution_bias", True),
        scale_input=e.flag("scale_input", True),
    )
    e.warn_of_unread()
    c.warn_of_unread()
    return settings

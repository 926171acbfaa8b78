"""What a Whisper checkpoint's JSON files say."""

import re
from dataclasses import dataclass

from everlite import Error
from everlite.format.manifest import HOP, RATE, MelSettings
from everlite.format.seq2seq import FRAME_SAMPLES, ControlTokens
from everlite.text.tokenizer import Tokenizer
from everlite_export._checkpoint.config import Config

_FFT = 400
_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
_ENGLISH_VOCABULARY = 51864  # the multilingual ones are larger
# For training and classifying, and the old home of what generation_config.json and the tokenizer now say.
_IGNORED = (
    "apply_spec_augment", "mask_feature_length", "mask_feature_min_masks", "mask_feature_prob", "mask_time_length",
    "mask_time_min_masks", "mask_time_prob", "encoder_layerdrop", "decoder_layerdrop", "init_std",
    "classifier_proj_size", "use_weighted_layer_sum", "forced_decoder_ids", "is_encoder_decoder", "num_hidden_layers",
    "median_filter_width",
)  # fmt: skip


@dataclass(frozen=True)
class Stack:
    layers: int
    heads: int
    head_dim: int
    intermediate_size: int


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    width: int
    mel_bins: int
    frames: int  # of the encoder
    max_position: int  # of the decoder
    encoder: Stack
    decoder: Stack
    tie_word_embeddings: bool


def _stack(c: Config, name: str, width: int) -> Stack:
    heads = c.integer(f"{name}_attention_heads", 6, high=1024)
    if width % heads:
        raise c.refuse(f"{name}_attention_heads", f"a divisor of d_model, {width}")
    return Stack(c.integer(f"{name}_layers", 4, high=1024), heads, width // heads, c.integer(f"{name}_ffn_dim", 1536))


def read_sizes(c: Config) -> Sizes:
    width = c.integer("d_model", 384, high=1 << 14)
    c.choice("activation_function", ["gelu"], "gelu")
    c.choice("scale_embedding", [False], False)
    sizes = Sizes(
        vocab_size=c.integer("vocab_size", 51865, high=1 << 22),
        width=width,
        mel_bins=c.integer("num_mel_bins", 80, high=512),
        frames=c.integer("max_source_positions", 1500, low=50, high=1 << 14),
        max_position=c.integer("max_target_positions", 448, low=16, high=1 << 14),
        encoder=_stack(c, "encoder", width),
        decoder=_stack(c, "decoder", width),
        tie_word_embeddings=c.flag("tie_word_embeddings", True),
    )
    c.ignore(*_IGNORED)
    c.warn_of_unread()
    return sizes


def read_mel(processor: Config, s: Sizes) -> MelSettings:
    """The front end has no settings but its bins, so a processor that says otherwise is refused."""
    expected = {
        "sampling_rate": RATE,
        "hop_length": HOP,
        "n_fft": _FFT,
        "feature_size": s.mel_bins,
        "chunk_length": s.frames * FRAME_SAMPLES / RATE,
    }
    for key, value in expected.items():
        processor.choice(key, [value], value)
    return MelSettings(s.mel_bins, _FFT, _FFT, preemphasis=0)


def read_alignment_heads(generation: Config, s: Sizes) -> list[list[int]]:
    """A distilled model may list its teacher's. Those, like none, mean all heads in the later half of the layers."""
    heads = [[layer, head] for layer in range(s.decoder.layers) for head in range(s.decoder.heads)]
    listed = generation.get("alignment_heads", [])
    if not isinstance(listed, list):
        raise generation.refuse("alignment_heads", "a list of pairs of a layer and a head")
    if listed and all(pair in heads for pair in listed):
        return [pair for pair in heads if pair in listed]
    return [pair for pair in heads if pair[0] >= s.decoder.layers // 2]


def read_tokens(tokenizer: Tokenizer, generation: Config, s: Sizes) -> tuple[ControlTokens, dict[str, int]]:
    """Also the languages. They are found by their spelling, which every checkpoint has."""
    ids = {token.content: index for index, token in tokenizer.added_tokens.items() if index < s.vocab_size}

    def find(*names: str) -> int:
        for name in names:
            if f"<|{name}|>" in ids:
                return ids[f"<|{name}|>"]
        raise Error(f"the checkpoint's tokenizer lacks <|{names[0]}|>, so it is not Whisper's")

    multilingual = generation.flag("is_multilingual", s.vocab_size != _ENGLISH_VOCABULARY)
    tokens = ControlTokens(
        start=find("startoftranscript"),
        end=find("endoftext"),
        previous=find("startofprev"),
        no_speech=find("nospeech", "nocaptions"),
        no_timestamps=find("notimestamps"),
        transcribe=find("transcribe") if multilingual else None,
        translate=find("translate") if multilingual else None,
    )
    matches = filter(None, map(_LANGUAGE.fullmatch, ids))
    return tokens, {match[1]: ids[match[0]] for match in matches if multilingual}

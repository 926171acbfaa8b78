"""Random Nemotron checkpoints in Hugging Face's layout, written without PyTorch, and sounds to give them.

As a script, it writes one of the published size into the folder that it is given, and a sound beside it.
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import everlite_export
from support.tapped_speech import TappedModel
from support.tiny import write_json

LOOKAHEADS = [3, 0, 1, 6]
PIECES = [*(f"▁{letter}" for letter in "abcdefghij"), *"klmnopq.<&", "▁", "<de-DE>"]
VOCABULARY = len(PIECES) + 2
LANGUAGES = {"en-US": 0, "de-DE": 2, "auto": 3}
ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "subsampling_conv_channels": 8,
    "num_mel_bins": 24,
    "conv_kernel_size": 5,
    "sliding_window": 15,
}
PUBLISHED = {"attention_bias": False, "convolution_bias": False, "scale_input": False}
PROMPTED = {"model_type": "nemotron3_5_asr", "num_prompts": 4, "prompt_intermediate_size": 40, "default_prompt_id": 3}
FULL_ENCODER = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "intermediate_size": 4096,
    "subsampling_conv_channels": 256,
    "num_mel_bins": 128,
    "conv_kernel_size": 9,
    "sliding_window": 57,
}


def config_for(prompted, encoder=ENCODER, vocabulary=VOCABULARY, width=24):
    """The English model has transformers' defaults here, and the other the published flags."""
    config = {"model_type": "nemotron_asr_streaming", "vocab_size": vocabulary, "blank_token_id": vocabulary - 1}
    config |= {"decoder_hidden_size": width, "num_decoder_layers": 2, "max_symbols_per_step": 3}
    return config | (PROMPTED if prompted else {}) | {"encoder_config": encoder | (PUBLISHED if prompted else {})}


def write_processor(folder, pieces, mels, lookaheads, languages=None):
    vocabulary = {piece: index for index, piece in enumerate(["<unk>", *pieces, "<blank>"])}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[name], "content": name, **flags} for name in ("<unk>", "<blank>")],
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary, "merges": []},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    processor = {"feature_extractor": {"feature_size": mels}, "supported_num_lookahead_tokens": lookaheads}
    write_json(folder / "processor_config.json", processor | ({"prompt_dictionary": languages} if languages else {}))


def shapes(config):
    e, joint = config["encoder_config"], config["decoder_hidden_size"]
    width, inner, channels = e["hidden_size"], e["intermediate_size"], e["subsampling_conv_channels"]
    result, bins = {}, ((e["num_mel_bins"] // 2 + 1) // 2 + 1) // 2 + 1

    def add(name, *shape, bias=True):
        result.update({f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {}))

    add("encoder.subsampling.conv_in", channels, 1, 3, 3)
    add("encoder.subsampling.linear", width, channels * bins)
    for stage in range(2):
        add(f"encoder.subsampling.layers.{stage}.depthwise_conv", channels, 1, 3, 3)
        add(f"encoder.subsampling.layers.{stage}.pointwise_conv", channels, channels, 1, 1)
    for layer in (f"encoder.layers.{index}" for index in range(e["num_hidden_layers"])):
        biased, conv_biased, heads = (
            e.get("attention_bias", True),
            e.get("convolution_bias", True),
            e["num_attention_heads"],
        )
        for norm in ("norm_feed_forward1", "norm_self_att", "norm_conv", "norm_feed_forward2", "norm_out", "conv.norm"):
            add(f"{layer}.{norm}", width)
        for half in "12":
            add(f"{layer}.feed_forward{half}.linear1", inner, width, bias=biased)
            add(f"{layer}.feed_forward{half}.linear2", width, inner, bias=biased)
        for part in ("q", "k", "v", "o", "relative_k"):
            add(f"{layer}.self_attn.{part}_proj", width, width, bias=biased and len(part) == 1)
        result |= {f"{layer}.self_attn.bias_{part}": (heads, width // heads) for part in "uv"}
        add(f"{layer}.conv.pointwise_conv1", 2 * width, width, 1, bias=conv_biased)
        add(f"{layer}.conv.depthwise_conv", width, 1, e["conv_kernel_size"], bias=conv_biased)
        add(f"{layer}.conv.pointwise_conv2", width, width, 1, bias=conv_biased)
    if "num_prompts" in config:
        add("prompt_projector.linear_1", config["prompt_intermediate_size"], width + config["num_prompts"])
        add("prompt_projector.linear_2", width, config["prompt_intermediate_size"])
    add("encoder_projector", joint, width)
    add("decoder.embedding", config["vocab_size"], joint, bias=False)
    add("decoder.decoder_projector", joint, joint)
    add("joint.head", config["vocab_size"], joint)
    for name in (f"{side}_l{layer}" for side in ("ih", "hh") for layer in range(2)):
        result |= {f"decoder.lstm.weight_{name}": (4 * joint, joint), f"decoder.lstm.bias_{name}": (4 * joint,)}
    return result


def sound(seconds, seed=0):
    """Bursts of tones and noise."""
    random, count = np.random.default_rng(seed), round(16000 * seconds)
    pitch, loudness, noise = (random.random(count // 1500 + 1).repeat(1500)[:count] for _ in range(3))
    tone = np.sin(np.cumsum(0.05 + 2 * pitch**2)) * loudness**3
    return (0.3 * tone + 0.05 * noise**6 * random.standard_normal(count)).astype(np.float32)


def write_checkpoint(folder, prompted, full_size=False):
    """A random joint writes one token for ever, or none. So it is centred, and its blank made to win mostly."""
    folder.mkdir(parents=True)
    config, pieces, lookaheads = config_for(prompted), PIECES, LOOKAHEADS
    if full_size:
        pieces, lookaheads = [f"▁{number}" for number in range(13086)], [6, 0, 3, 13]
        config = config_for(prompted, FULL_ENCODER, len(pieces) + 2, 640)
        config |= {"num_prompts": 128, "prompt_intermediate_size": 2048}
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes(config).items():
        values = random.standard_normal(shape, np.float32)
        if len(shape) == 1:
            weights[name] = values / 5 + name.endswith("weight")
        else:
            weights[name] = values * np.float32(2 if "embedding" in name else 1.3 * np.prod(shape[1:]) ** -0.5)
    weights["encoder.subsampling.conv_in.weight"] /= 6 if prompted else 30
    weights["decoder.decoder_projector.weight"] *= 0.1 if full_size else 3
    write_json(folder / "config.json", config)
    write_processor(
        folder, pieces, config["encoder_config"]["num_mel_bins"], lookaheads, LANGUAGES if prompted else None
    )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    bundle = everlite_export.export(folder, weights="int8" if full_size else "float32")
    with TappedModel(bundle) as model:
        _, frames = model.with_frames(model.transcribe, sound(12))
    mean, spread = frames.mean(axis=0), frames.std(axis=0)
    weights["encoder_projector.weight"] /= spread[:, None]
    weights["encoder_projector.bias"] = (weights["encoder_projector.bias"] - mean) / spread
    logits = ((frames - mean) / spread).clip(0) @ weights["joint.head.weight"].T
    weights["joint.head.bias"], logits = -logits.mean(axis=0), logits - logits.mean(axis=0)
    weights["joint.head.bias"][-1] += np.quantile(
        logits[:, :-1].max(axis=1) - logits[:, -1], 0.84 if full_size else 0.75
    )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), prompted=True, full_size=True)
    np.save(Path(sys.argv[1]) / "sound.npy", sound(12))

"""Random Whisper checkpoints in Hugging Face's layout, written without PyTorch. A window is 3 s."""

import numpy as np
from safetensors.numpy import save_file

from support.tiny import write_json

PIECES = [*(f"Ġ{letter}" for letter in "abcdefghijklmnop"), *"qrstuv.,", "Ã", "©", "Ġ"]  # the two before last spell é
LANGUAGES = ["en", "de", "fr"]
CONTROL = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "nospeech"]
IDS = {name: len(PIECES) + at for at, name in enumerate([*CONTROL, "notimestamps"])}
FIRST_TIMESTAMP = len(PIECES) + len(IDS)
CONFIG = {
    "model_type": "whisper",
    "vocab_size": FIRST_TIMESTAMP + 4,
    "d_model": 32,
    "num_mel_bins": 20,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 40,
    "max_source_positions": 150,
    "max_target_positions": 48,
    "decoder_start_token_id": IDS["startoftranscript"],
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], IDS["endoftext"]),
}


def shapes(config):
    width = config["d_model"]
    result = {}

    def add(name, *shape, bias=True):
        result[f"model.{name}.weight"] = shape
        if bias:
            result[f"model.{name}.bias"] = shape[:1]

    add("encoder.conv1", width, config["num_mel_bins"], 3)
    add("encoder.conv2", width, width, 3)
    add("encoder.embed_positions", config["max_source_positions"], width, bias=False)
    add("decoder.embed_positions", config["max_target_positions"], width, bias=False)
    add("decoder.embed_tokens", config["vocab_size"], width, bias=False)
    for side, attentions in {"encoder": ["self_attn"], "decoder": ["self_attn", "encoder_attn"]}.items():
        add(f"{side}.layer_norm", width)
        for layer in (f"{side}.layers.{index}" for index in range(config[f"{side}_layers"])):
            for attention in attentions:
                add(f"{layer}.{attention}_layer_norm", width)
                for part in ("q", "k", "v", "out"):
                    add(f"{layer}.{attention}.{part}_proj", width, width, bias=part != "k")
            add(f"{layer}.final_layer_norm", width)
            add(f"{layer}.fc1", config[f"{side}_ffn_dim"], width)
            add(f"{layer}.fc2", width, config[f"{side}_ffn_dim"])
    return result


def random_weights(config, seed):
    """What it writes depends on the sound and the position, and it ends after a dozen tokens or so."""
    random = np.random.default_rng(seed)
    weights = {}
    for name, shape in shapes(config).items():
        values = random.standard_normal(shape)
        if len(shape) == 1:
            values = 0.1 * values + name.endswith("norm.weight")
        elif "embed_positions" not in name:
            values /= np.sqrt(np.prod(shape[1:]))
        if "conv1" in name or "encoder_attn.q" in name:
            values *= 3
        weights[name] = values
    ending = weights["model.decoder.embed_tokens.weight"][IDS["endoftext"]]
    rising = np.arange(config["max_target_positions"]) - 14
    weights["model.decoder.embed_positions.weight"] += 0.7 * rising.clip(-4)[:, None] * ending
    return {name: values.astype(np.float32) for name, values in weights.items()}


def write_checkpoint(folder, seed=0, multilingual=True, generation=None, edit=None, **options):
    folder.mkdir(parents=True)
    config = CONFIG | options
    write_json(folder / "config.json", config)
    weights = random_weights(config, seed)
    if edit:
        edit(weights)
    save_file(weights, folder / "model.safetensors")

    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": f"<|{name}|>", **flags} for name, index in IDS.items()],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    processor = {"feature_size": config["num_mel_bins"], "chunk_length": config["max_source_positions"] // 50}
    write_json(folder / "preprocessor_config.json", processor)
    settings = {key: value for key, value in config.items() if key.endswith("_token_id")} | {
        "is_multilingual": multilingual,
        "alignment_heads": [[0, 1], [config["decoder_layers"] - 1, 0]],
        "suppress_tokens": [1, *range(IDS["startoftranscript"], FIRST_TIMESTAMP)],
        "begin_suppress_tokens": [PIECES.index("Ġ"), IDS["endoftext"]],
        "no_timestamps_token_id": IDS["notimestamps"],
        "prev_sot_token_id": IDS["startofprev"],
        "max_length": config["max_target_positions"],
    }
    if multilingual:
        settings["lang_to_id"] = {f"<|{code}|>": IDS[code] for code in LANGUAGES}
        settings["task_to_id"] = {task: IDS[task] for task in ("transcribe", "translate")}
        settings["forced_decoder_ids"] = [[1, None], [2, IDS["transcribe"]]]
    write_json(folder / "generation_config.json", settings | (generation or {}))
    return folder

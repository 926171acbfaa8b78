"""Makes the files in tests/fixtures/litert-torch: tiny random models, exported by Google's litert-torch.

Run it in an environment of its own, with the packages that benchmarks/peers.py lists as CONVERTERS:

    python tests/support/make_litert_torch_files.py OUTPUT [NAME ...]

For each name it writes the `.litertlm`, the checkpoint's config and weights, and transformers' logits for `TOKENS`.
"""

import lzma
import shutil
import string
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
import torch
import transformers
from litert_torch.generative.export_hf.export import export
from transformers.models.gemma3n import modeling_gemma3n

# A token is a character, so LiteRT-LM's text tells its tokens. Padding is not token 0, as in Qwen.
VOCABULARY = [*string.ascii_letters[:45], "<pad>", "<s>", "</s>"]
PAD, BOS, EOS = range(45, 48)
TOKENS = [BOS, *np.random.default_rng(0).integers(PAD, size=79).tolist()]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}{{ m.content }}</s>{% endfor %}a"
SLIDING = "sliding_attention"
FULL = "full_attention"

COMMON = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
GEMMA = COMMON | {"head_dim": 8, "sliding_window": 28, "layer_types": [SLIDING, FULL], "num_hidden_layers": 2}
PER_LAYER = GEMMA | {
    "layer_types": [SLIDING, FULL, SLIDING],
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 1,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": len(VOCABULARY),
    "final_logit_softcapping": None,  # litert-torch leaves it out
}
RING = {"sliding_window_ring_buffer_size": 32, "apply_gpu_composites": True}


class TextOnly:
    """litert-torch needs Gemma 3n's wrapper. Its towers for images and audio are large, and are not exported."""

    @staticmethod
    def from_config(config, **options):
        if isinstance(config, transformers.Gemma3nTextConfig):
            return transformers.AutoModel.from_config(config, **options)
        return torch.nn.Identity()


def gemma3():
    return transformers.Gemma3TextConfig(**GEMMA, query_pre_attn_scalar=8)


def gemma4():
    layers = {"layer_types": [SLIDING, FULL, SLIDING, FULL], "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    text = PER_LAYER | layers | {"global_head_dim": 16}
    return transformers.Gemma4Config(text_config=text, tie_word_embeddings=False)


def gemma4_experts():
    experts = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 16}
    text = PER_LAYER | experts | {"global_head_dim": 16}
    return transformers.Gemma4Config(text_config=text, tie_word_embeddings=False)


def gemma3n():
    """litert-torch's graph cuts a sparse gate off at its mean, whatever the config says. That is a sparsity of 0.5."""
    text = PER_LAYER | {"activation_sparsity_pattern": [0.5, 0.0, 0.0], "altup_num_inputs": 2, "laurel_rank": 4}
    text["final_logit_softcapping"] = 1e4  # it must have one, and this changes nothing
    modeling_gemma3n.AutoModel = TextOnly
    return transformers.Gemma3nConfig(text_config=text, tie_word_embeddings=False)


def lfm2():
    layers = {"layer_types": ["conv", FULL, "conv"], "num_hidden_layers": 3}
    return transformers.Lfm2Config(**COMMON, **layers, block_auto_adjust_ff_dim=False)


def qwen3_5(key_heads=2):
    return transformers.Qwen3_5TextConfig(
        **COMMON,
        layer_types=["linear_attention", FULL],
        num_hidden_layers=2,
        head_dim=16,
        linear_num_key_heads=key_heads,
        linear_num_value_heads=2,
        linear_key_head_dim=8,
        linear_value_head_dim=12,
    )


def qwen3_moe():
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return transformers.Qwen3MoeConfig(**COMMON, **experts, num_hidden_layers=2, head_dim=8)


# Name -> the config, and litert-torch's options.
MODELS = {
    "lfm2": (lfm2, {}),
    "gemma3": (gemma3, RING | {"cache_length": 300}),  # which becomes the placeholder 307
    "gemma4": (gemma4, RING | {"externalize_embedder": True, "enable_gpu_dynamic_cache": False}),
    "gemma4_experts": (gemma4_experts, {"externalize_embedder": True, "moe_exports_implementation": "litert_moe"}),
    "qwen3_5": (qwen3_5, {}),
    "qwen3_5_grouped": (lambda: qwen3_5(key_heads=1), {}),
    "gemma3n": (gemma3n, {"externalize_embedder": True}),
    "qwen3_moe": (qwen3_moe, {"moe_exports_implementation": "litert_moe_sequential"}),
}


def write_tokenizer(folder):
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(VOCABULARY)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    # With no pre-tokenizer, litert-torch falls back to SentencePiece, in which LiteRT-LM cannot find the pad token.
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **specials)
    wrapped.save_pretrained(folder)


def randomise(model):
    """Attention is sharp and states forget slowly, so that a wrong mask or state shows. Few bits pack well."""
    for name, weight in model.named_parameters():
        values = torch.randn_like(weight)
        if name.endswith("A_log"):
            values -= 3
        elif weight.ndim > 1:
            values *= 1.2 * weight.shape[-1] ** -0.5
        elif "norm" in name:
            values = weight + 0.25 * values
        if name.endswith("q_norm.weight") and model.config.model_type in ("gemma4", "gemma3n"):
            values *= 0.5  # their scores have no scale
        if name == "lm_head.weight":
            values[PAD:] = 0  # so that an answer is never special tokens
        weight.data = torch.round(values * 32) / 32


def make(name, config, options, output, work):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomise(model)
    model.save_pretrained(work / "checkpoint")
    write_tokenizer(work / "checkpoint")
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    options = {"cache_length": 80, "prefill_lengths": [12], "quantization_recipe": "none"} | options
    export(str(work / "checkpoint"), str(work / "exported"), **options)
    folder = output / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.litertlm.xz").write_bytes(lzma.compress((work / "exported/model.litertlm").read_bytes()))
    weights = safetensors.numpy.load_file(work / "checkpoint/model.safetensors")
    weights = {key: value for key, value in weights.items() if "vision" not in key and "audio" not in key}
    (folder / "model.safetensors.xz").write_bytes(lzma.compress(safetensors.numpy.save(weights)))
    shutil.copy(work / "checkpoint/config.json", folder)
    np.savez_compressed(folder / "transformers.npz", tokens=TOKENS, logits=logits)


def main(output, *names):
    for name in names or MODELS:
        config, options = MODELS[name]
        with tempfile.TemporaryDirectory() as work:
            make(name, config(), options, Path(output), Path(work))


if __name__ == "__main__":
    main(*sys.argv[1:])

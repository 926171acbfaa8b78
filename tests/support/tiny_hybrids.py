"""Tiny settings for the families with recurrent layers, borrowed KV caches or experts."""

import numpy as np

from everlite_export import nn
from everlite_export._checkpoint.tensors import AnyTensors
from everlite_export._families import BUILT_IN

SLIDING = "sliding_attention"
FULL = "full_attention"
GEMMA = {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "sliding_window": 10,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 264,
    "final_logit_softcapping": 6.0,
}
GRANITE = {
    "model_type": "granitemoehybrid",
    "embedding_multiplier": 3,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
    "intermediate_size": 32,
    "shared_intermediate_size": 48,
    "mamba_n_heads": 8,
    "mamba_d_state": 12,
}
FAMILIES = {
    "gemma4": GEMMA | {"model_type": "gemma4_text", "global_head_dim": 32, "use_double_wide_mlp": True},
    "gemma4-experts": GEMMA
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 2,
        "layer_types": [SLIDING, FULL],
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 24,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma3n": GEMMA
    | {
        "model_type": "gemma3n_text",
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, SLIDING],
        "num_kv_shared_layers": 1,
        "intermediate_size": [96, 64, 80],
        "activation_sparsity_pattern": [0.8, 0.0, 0.0],
        "vocab_size_per_layer_input": 200,
        "altup_num_inputs": 3,
        "laurel_rank": 8,
    },
    "lfm2": {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "block_ff_dim": 130,
        "block_multiple_of": 32,
        "conv_bias": True,
    },
    "lfm2-moe": {
        "model_type": "lfm2_moe",
        "num_hidden_layers": 3,
        "layer_types": ["conv", FULL, "conv"],
        "num_dense_layers": 1,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.5,
    },
    "lfm3": {
        "model_type": "lfm3",
        "num_hidden_layers": 3,
        "layer_types": ["conv", FULL, SLIDING],
        "head_dim": 16,
        "sliding_window": 10,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
    },
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    },
    "granite4": GRANITE
    | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "num_local_experts": 4},
    "granite4-dense": GRANITE
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "mamba_n_groups": 2,
        "mamba_proj_bias": True,
        "position_embedding_type": "rope",
    },
}
TYPES = {options["model_type"] for options in FAMILIES.values()}


class _Recorder(AnyTensors):
    """Has its experts in stacks, for the families whose checkpoints do."""

    def __init__(self, stack):
        super().__init__()
        self.shapes = {}
        self._stack = stack

    def __contains__(self, name):
        return name.endswith(self._stack) or super().__contains__(name)

    def claim(self, name, shape, integers=False):
        self.shapes[name] = shape
        super().claim(name, shape, integers)


def shapes(config):
    """Those that our own family asks for. The oracle tests load such checkpoints into transformers."""
    stacks = {"granitemoehybrid": "input_linear.weight", "gemma4_text": "gate_up_proj", "lfm2_moe": "w1.weight"}
    recorder = _Recorder(stacks.get(config["model_type"], ()))
    BUILT_IN[config["model_type"]](nn.Builder(lambda: recorder), nn.Config(dict(config)))
    return recorder.shapes


def random_weights(config, seed):
    """States forget slowly, so that an error in them lasts."""
    random = np.random.default_rng(seed)
    weights = {}
    for name, shape in shapes(config).items():
        values = random.standard_normal(shape, np.float32)
        if len(shape) > 1:
            weights[name] = values * np.float32(1.2 * shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            weights[name] = values - 3
        elif name.endswith("bias"):
            weights[name] = values * 0.2
        else:
            adds_one = config["model_type"] == "qwen3_5_text" and ".linear_attn." not in name
            weights[name] = values * 0.25 + (not adds_one)
        if config["model_type"].startswith("gemma") and name.endswith("q_norm.weight"):
            weights[name] *= 0.4  # their scores have no scale
    return weights

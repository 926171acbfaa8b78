"""Adapters as PEFT saves them, against PEFT's own logits."""

import numpy as np
import pytest

import everlite
from everlite_export import export
from support import tiny
from support.oracles import prefill_then_decode, trained
from support.reference import kl

pytestmark = pytest.mark.oracle

TIED = "linear"
UNTIED = "mistral"
QUERY = {"target_modules": ["q_proj"]}
EMBEDDING = {"target_modules": ["q_proj", "embed_tokens"]}
HEAD = {"target_modules": ["q_proj", "lm_head"]}
PATTERNS = {"rank_pattern": {"o_proj": 2}, "alpha_pattern": {"1.mlp.down_proj": 3}}
# The family, the number of added tokens, and PEFT's options.
ADAPTERS = {
    "plain": (TIED, 0, {"target_modules": ["q_proj", "v_proj"]}),
    "patterns": ("phi3", 0, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "dora and biases": ("qwen2", 0, {"target_modules": ["k_proj", "up_proj"], "use_dora": True, "bias": "all"}),
    "saved modules": (UNTIED, 0, EMBEDDING | {"modules_to_save": ["lm_head", "model.norm"]}),
    "tied head": (TIED, 0, HEAD),
    "tied embedding": ("gemma3", 0, EMBEDDING),
    "tied and kept so": (TIED, 0, EMBEDDING | {"ensure_weight_tying": True}),
    "saved tied head": (TIED, 0, QUERY | {"modules_to_save": ["lm_head"]}),
    "saved tied embedding": (TIED, 0, QUERY | {"modules_to_save": ["embed_tokens"]}),
    "saved and kept tied": (TIED, 0, QUERY | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "lora_bias": ("qwen2", 0, {"target_modules": ["q_proj", "down_proj", "lm_head"], "lora_bias": True}),
    "lora_bias, fused": ("phi3", 0, {"target_modules": "all-linear", "lora_bias": True, **PATTERNS}),
    "dora on the embedding": ("gemma3", 0, EMBEDDING | {"use_dora": True}),
    "dora on both ends": (UNTIED, 0, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "tied tokens": (TIED, 0, QUERY | {"trainable_token_indices": [200, 3]}),
    "untied tokens": (UNTIED, 0, QUERY | {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [9, 4]}}),
    "tokens of a tied head": (TIED, 0, QUERY | {"trainable_token_indices": {"lm_head": [9, 4]}}),
    "added": (TIED, 6, QUERY),
    "added, untied": (UNTIED, 6, QUERY | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "added, saved embedding": (TIED, 6, QUERY | {"modules_to_save": ["embed_tokens"]}),
    "added, with factors": (TIED, 6, EMBEDDING),
    "added, trainable": (TIED, 6, QUERY | {"trainable_token_indices": {"embed_tokens": [269, 3]}}),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merged_adapter_equals_peft(make, tmp_path, name):
    import torch
    from transformers import AutoModelForCausalLM

    family, added, options = ADAPTERS[name]
    made = make(**tiny.FAMILIES[family])
    base = AutoModelForCausalLM.from_pretrained(made.checkpoint, dtype=torch.float32)
    if added:
        base.resize_token_embeddings(tiny.VOCABULARY + added, mean_resizing=False)
    old_ids = [3, *tiny.tokens(50)]
    ids = [*old_ids, tiny.VOCABULARY + added - 1, 200]
    expected = trained(base, options, ids, tmp_path / "adapter")
    bundle = export(made.checkpoint, tmp_path / "bundle", "float32", lora=tmp_path / "adapter")
    np.testing.assert_allclose(prefill_then_decode(bundle, ids), expected, atol=2e-3, rtol=0)
    before = prefill_then_decode(made.bundle, old_ids)
    assert np.abs(before - expected[: len(old_ids), : tiny.VOCABULARY]).max() > 0.1
    rounded = export(made.checkpoint, tmp_path / "int8", lora=tmp_path / "adapter")
    assert kl(expected, everlite.load(rounded).session().logits(ids)) < 0.01

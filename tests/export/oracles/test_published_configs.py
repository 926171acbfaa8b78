"""Published configs with random weights, and each family's options, against transformers."""

import json
import shutil
import warnings

import numpy as np
import pytest
from safetensors.numpy import save_file

import everlite
from everlite_export import ExportWarning, export, nn
from everlite_export._checkpoint.tensors import AnyTensors
from everlite_export._families import BUILT_IN
from support import tiny, tiny_hybrids, tiny_speech
from support.oracles import prefill_then_decode, trained
from support.tapped_speech import TappedModel
from support.their_speech import Theirs

pytestmark = pytest.mark.oracle

PUBLISHED = [
    "HuggingFaceTB--SmolLM3-3B",
    "LiquidAI--LFM2-1.2B",
    "LiquidAI--LFM3-1.7B",
    "Qwen--Qwen3.5-0.8B",
    "google--gemma-4-E2B-it",
    "google--gemma-3n-E2B-it",
    "ibm-granite--granite-4.0-tiny",
    "Qwen--Qwen2.5-3B-Instruct",
    "Qwen--Qwen3-0.6B",
    "TinyLlama--TinyLlama-1.1B-Chat-v1.0",
    "deepseek-ai--DeepSeek-R1-Distill-Qwen-1.5B",
    "google--functiongemma-270m-it",
    "google--gemma-3-1b-it",
    "google--gemma-3-4b-it",
    "ibm-granite--granite-4.1-8b",
    "meta-llama--Llama-3.2-3B-Instruct",
    "microsoft--Phi-4-mini-instruct",
    "mistralai--Ministral-3-3B-2512",
]
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# For the towers that have them.
MORE_OF_A_TOWER = {"depth": 1, "num_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 16}
LAYERS = 6  # Gemma's whole pattern


def shrunk(config):
    """Only sizes and token ids change. Head sizes, windows and rotary settings stay."""
    text = config.get("text_config", config)
    head = text["hidden_size"] // text.get("num_attention_heads", 80)
    text |= {"hidden_size": 2 * head, "intermediate_size": 48, "num_hidden_layers": LAYERS}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": tiny.VOCABULARY}
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:LAYERS]
    if "full_attn_idxs" in text:
        text["full_attn_idxs"] = [index for index in text["full_attn_idxs"] if index < LAYERS]
    if "activation_sparsity_pattern" in text:
        text["activation_sparsity_pattern"] = text["activation_sparsity_pattern"][7 : 7 + LAYERS]
    smaller = {"block_ff_dim": 96, "shared_intermediate_size": 48, "num_local_experts": 8, "num_kv_shared_layers": 1}
    smaller |= {"vocab_size_per_layer_input": tiny.VOCABULARY, "mamba_n_heads": 4 * head // 64}
    smaller |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text |= {key: value for key, value in smaller.items() if key in text}
    for section in (config, text):
        section |= {key: tiny.IM_END for key in section if key.endswith(("_token_id", "_token_index"))}
    if config["model_type"] == "gemma3n":  # its vision tower needs timm, and cannot be shrunk
        return text | {"architectures": ["Gemma3nForCausalLM"]}
    for tower in filter(None, [config.get("vision_config"), config.get("audio_config")]):
        tower |= TOWER | {key: value for key, value in MORE_OF_A_TOWER.items() if key in tower}
    return config


def random_model(config, folder):
    """Writes the checkpoint as transformers does, but for its config, and returns the model."""
    import torch
    import transformers

    kind = getattr(transformers, config["architectures"][0])
    torch.manual_seed(0)
    options = {key: value for key, value in json.loads(json.dumps(config)).items() if key != "model_type"}
    model = kind._from_config(kind.config_class(**options), dtype=torch.float32, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(0, weight.shape[-1] ** -0.5)
            else:
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tiny.write_json(folder / "config.json", config)
    tiny.write_json(folder / "tokenizer.json", tiny.tokenizer_json())
    return model


def exported(checkpoint, output, **options):
    """The bundle, and the export's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bundle = export(checkpoint, output, "float32", **options)
    return bundle, [str(warning.message) for warning in caught if warning.category is ExportWarning]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_equals_transformers(data, tmp_path, name):
    import torch

    config = shrunk(json.loads((data / "published" / name / "config.json").read_text()))
    model = random_model(config, tmp_path / "checkpoint")
    ids = tiny.tokens(60)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([ids])).logits[0].numpy()
    assert expected.std() > 0.01
    bundle, notices = exported(tmp_path / "checkpoint", tmp_path / "bundle")
    np.testing.assert_allclose(prefill_then_decode(bundle, ids), expected, atol=2e-3, rtol=0)
    assert len(notices) == ("vision_config" in config)


@pytest.mark.parametrize(
    ("kind", "architecture", "family"),
    [
        ("gemma3", "Gemma3ForConditionalGeneration", "gemma3"),
        ("mistral3", "Mistral3ForConditionalGeneration", "ministral3"),
        ("mistral3", "Mistral3ForConditionalGeneration", "mistral"),
    ],
)
def test_an_adapter_on_a_multimodal_model(tmp_path, kind, architecture, family):
    config = {"model_type": kind, "architectures": [architecture], "image_token_index": 263, "vision_config": TOWER}
    config["text_config"] = tiny.CONFIG | tiny.FAMILIES[family]
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"]
    ids = tiny.tokens(60)
    options = {"target_modules": ["q_proj", "lm_head"], "alpha_pattern": {"language_model.layers.1.*": 20}}
    expected = trained(random_model(config, tmp_path / "checkpoint"), options, ids, tmp_path / "adapter")
    bundle, notices = exported(tmp_path / "checkpoint", tmp_path / "bundle", lora=tmp_path / "adapter")
    np.testing.assert_allclose(prefill_then_decode(bundle, ids), expected, atol=2e-3, rtol=0)
    assert len(notices) == 1
    assert "only the text model is exported" in notices[0]


@pytest.mark.parametrize("kind", BUILT_IN)
def test_no_option_of_a_config_class_is_unknown(kind):
    """Each is read, refused when it is on, or listed as having no effect. Those that are off are switched on."""
    import transformers

    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    section = defaults.get("text_config", defaults)
    if section["model_type"] in tiny_hybrids.TYPES:  # their layers differ, so all stay
        section |= {"num_experts": 2, "num_experts_per_tok": 1} if section.get("num_experts") else {}
        if "enable_moe_block" in section:  # which needs these once it is on
            section |= {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8}
    else:
        section["num_hidden_layers"] = 1
        section |= {key: section[key][:1] for key in ("layer_types", "no_rope_layers") if section.get(key)}
    variants = [defaults | {key: True} for key, value in defaults.items() if not value]
    assert variants
    with warnings.catch_warnings():
        warnings.simplefilter("error", ExportWarning)
        BUILT_IN[kind](nn.Builder(AnyTensors), nn.Config(defaults))
        for values in variants:
            try:
                BUILT_IN[kind](nn.Builder(AnyTensors), nn.Config(values))
            except everlite.Error as error:
                assert "supported" in str(error)


def test_the_published_nemotron_config_at_full_size(data, tmp_path):
    published = data / "published/speech/nvidia--nemotron-3.5-asr-streaming-0.6b/config.json"
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    shutil.copy(published, folder)
    config = json.loads(published.read_text())
    pieces = [f"▁{number}" for number in range(config["vocab_size"] - 2)]
    tiny_speech.write_processor(folder, pieces, 128, None, {"en-US": 0, "auto": 101})
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in tiny_speech.shapes(config).items():
        values = random.random(shape, np.float32) - 0.5
        if len(shape) == 1:
            weights[name] = values / 2 + name.endswith("weight")
        else:
            weights[name] = values * np.float32(4 * np.prod(shape[1:]) ** -0.5)
    weights["encoder.subsampling.conv_in.weight"] /= 6
    weights["decoder.embedding.weight"] *= 25  # with a faint one, two tokens take turns until their scores tie
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    del weights

    bundle, notices = exported(folder, tmp_path / "bundle")
    assert notices == []
    assert everlite.describe_bundle(bundle).lookaheads == [0, 3, 6, 13]
    samples = tiny_speech.sound(6)  # longer than the attention's window
    with TappedModel(bundle) as ours:
        assert ours.lookahead == 3
        result, frames = ours.with_frames(ours.transcribe, samples)
    theirs = Theirs(folder, 3, 101)
    mels = theirs.mels(samples)
    expected = theirs.frames(mels)
    assert expected.std(axis=0).mean() > 0.01
    np.testing.assert_allclose(frames[: len(expected)], expected, atol=2e-3, rtol=0)
    assert result.tokens == [token for token, _ in theirs.tokens(mels)]
    shutil.rmtree(tmp_path)  # 5 GB

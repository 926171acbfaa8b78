"""Against transformers, the oracle. Run with `pytest -m oracle`."""

import shutil

import numpy as np
import pytest

import everlite
from everlite.text.sampling import Sampler, Sampling
from everlite_export import export
from support import tiny
from support.oracles import SMOLLM2, prefill_then_decode, their_logits, their_tokenizer

pytestmark = pytest.mark.oracle

CHAT = [*tiny.user(" Héllo 🙂 "), {"role": "assistant", "content": "Hi."}, *tiny.user('Say "x" <b>\n')]
FANCY_TEMPLATE = """{{- bos_token }}
{% if tools %}
    {{ tools | tojson }} {{ tools[0] | tojson(indent=2) }}
{% endif %}
{% for m in messages %}
    {% if m.role == "system" %}{% continue %}{% endif %}
    <|im_start|>{{ m.role }} {{ strftime_now("%Y")[:2] }}
    {% generation %}{{ m.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and not thinking is defined %}<|im_start|>{% endif %}
"""


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16", "shards": 2, "rope_theta": 500.0, "num_key_value_heads": 4},
        {
            "dtype": "float16",
            "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
            "hidden_act": "gelu_new",
        },
        {"head_dim": 24, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    ],
)
def test_tiny_llamas(make, options):
    made, ids = make(**options), tiny.tokens(300)
    np.testing.assert_allclose(
        prefill_then_decode(made.bundle, ids), their_logits(made.checkpoint, ids), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("name", tiny.ALL_FAMILIES)
def test_families(make, tmp_path, name):
    from transformers import AutoModelForCausalLM

    made, ids = make(**tiny.ALL_FAMILIES[name]), tiny.tokens(200)
    expected = their_logits(made.checkpoint, ids)
    np.testing.assert_allclose(prefill_then_decode(made.bundle, ids), expected, atol=2e-3, rtol=0)
    # The same config and tensors, as today's transformers spells them.
    respelled = shutil.copytree(made.checkpoint, tmp_path / "checkpoint")
    AutoModelForCausalLM.from_pretrained(made.checkpoint).save_pretrained(respelled)
    bundle = export(respelled, tmp_path / "bundle", "float32")
    np.testing.assert_allclose(prefill_then_decode(bundle, ids), expected, atol=2e-3, rtol=0)


def test_longrope_uses_its_short_factors_in_a_short_context(make):
    made, ids = make(**tiny.FAMILIES["phi4-mini"]), tiny.tokens(64)
    expected = their_logits(made.checkpoint, ids)
    np.testing.assert_allclose(prefill_then_decode(made.bundle, ids, context=64), expected, atol=2e-3, rtol=0)
    assert np.abs(prefill_then_decode(made.bundle, ids, context=65) - expected).max() > 0.1


def test_one_layer_with_eviction_equals_transformers_on_the_kept_tokens(make):
    made, ids = make(num_hidden_layers=1), tiny.tokens(1000)
    session = everlite.load(made.bundle, 32, 4, 3).session()
    for start in range(0, 1000, 125):
        logits = session.logits(ids[start : start + 125])[-1]
        kept = ids[:4] + ids[4 + 3 * session.evictions : start + 125]
        np.testing.assert_allclose(logits, their_logits(made.checkpoint, kept)[-1], atol=2e-3, rtol=0)
    assert session.evictions > 300


def test_templates_render_as_in_transformers(make):
    made = make(template=FANCY_TEMPLATE)
    ours, theirs = everlite.load(made.bundle).tokenizer, their_tokenizer(made.checkpoint)
    tools = [{"type": "function", "function": {"name": "météo", "description": "<a> & 'b'", "parameters": {}}}]
    for variables in ({}, {"tools": tools, "thinking": False}):
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, **variables)["input_ids"]
        assert ours.encode_chat(CHAT, variables) == expected
    assert ours.encode("plain text") == theirs.encode("plain text")


@pytest.mark.parametrize("seed", range(20))
def test_sampling_filters_keep_what_transformers_keeps(seed):
    import torch
    import transformers as t

    random = np.random.default_rng(seed)
    logits, seen = random.normal(0, 3, 500).astype(np.float32), random.integers(500, size=80)
    s = Sampling(
        random.uniform(0.3, 2), int(random.choice([20, 500])), random.uniform(0.3, 1), random.choice([0, 0.05]), 1.3
    )
    steps = t.LogitsProcessorList(
        [
            t.RepetitionPenaltyLogitsProcessor(s.repetition_penalty),
            t.TemperatureLogitsWarper(s.temperature),
            t.TopKLogitsWarper(s.top_k),
            t.TopPLogitsWarper(s.top_p),
            t.MinPLogitsWarper(s.min_p),
        ]
    )
    expected = steps(torch.tensor(seen[None]), torch.tensor(logits[None])).softmax(-1)[0].numpy()
    sampler = Sampler(s)
    scores = sampler._adjusted(logits, seen, 0)
    weights = sampler._weights(scores, scores.argmax())
    assert np.flatnonzero(weights).tolist() == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose(weights / weights.sum(), expected, rtol=1e-4)


def test_smollm2_logits_and_prompts(smollm2):
    theirs, bundle = their_tokenizer(SMOLLM2), smollm2(weights="float32")
    ours = everlite.load(bundle).tokenizer
    for chat in (CHAT, [{"role": "system", "content": "Be terse."}, *CHAT]):
        assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text = " ".join(f"Item {n}: the café sold {n * n} cups of tea, naïvely." for n in range(16))
    assert ours.encode(text) == theirs.encode(text)
    ids = ours.encode_chat(tiny.user(text))
    assert len(ids) > 300
    np.testing.assert_allclose(prefill_then_decode(bundle, ids), their_logits(SMOLLM2, ids), atol=2e-3, rtol=0)

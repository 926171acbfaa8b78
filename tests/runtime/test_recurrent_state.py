"""What is particular to a state that cannot go back far: snapshots, shared prefixes, memory and files."""

import json

import numpy as np
import pytest

import everlite
from everlite.format import saved_session
from everlite_export import export
from support import tiny, tiny_hybrids
from support.incremental import Incremental

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")

QWEN = tiny_hybrids.FAMILIES["qwen3.5"]
GREEDY = {"temperature": 0, "ignore_stop_tokens": True, "draft": "off"}
# As Qwen's: the prompt opens a thought, and the thoughts from before the user's last message are dropped.
THINKING = (
    "{% set last = (messages | map(attribute='role') | list)[::-1].index('user') %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.revindex <= last %}<think>\n{{ m.content }}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)


@pytest.fixture(scope="module", params=["qwen3.5", "lfm2"])
def thinker(request, make):
    with everlite.load(make(template=THINKING, **tiny_hybrids.FAMILIES[request.param]).bundle, 256, threads=1) as model:
        yield model


def ask(model, session, messages):
    """The answer must equal a new session's, and then stands in the chat as a long thought and a short reply."""
    result = session.generate(messages, 100, **GREEDY)
    assert result.tokens[:20] == model.session().generate(messages, 20, **GREEDY).tokens
    messages.append({"role": "assistant", "content": "Hm. " * 20 + "</think>Yes."})
    return result.stats


def test_a_chat_that_drops_its_thoughts_reads_only_the_new_turn(thinker):
    session = thinker.session()
    messages = []
    for turn in range(6):
        messages += tiny.user(f"Question {turn}: " + "why? " * 8)
        stats = ask(thinker, session, messages)
        assert stats.replayed_tokens == 0
        assert stats.prompt_tokens - stats.cached_tokens < 100
    assert session.evictions


def test_thoughts_between_tool_calls_cost_only_their_own_turn(thinker):
    session = thinker.session()
    messages = tiny.user("A long story. " * 12)
    first = ask(thinker, session, messages)
    for _ in range(2):
        messages.append({"role": "tool", "content": "42"})
        assert ask(thinker, session, messages).cached_tokens >= first.prompt_tokens - 1
    messages += tiny.user("Thanks.")
    assert ask(thinker, session, messages).cached_tokens >= first.prompt_tokens - len("<think>\n")


def test_a_prefix_that_requests_share_is_kept_once_it_has_been_missed(make):
    system = tiny.tokens(150)
    prompts = [[*system, seed, *tiny.tokens(90, seed)] for seed in range(1, 14)]
    with everlite.load(make(**QWEN).bundle, threads=1) as model:
        results = [model.generate(prompt, 8, **GREEDY) for prompt in prompts]
        assert [result.stats.cached_tokens for result in results] == [0, 0, *[150] * 11]
        assert results[-1].tokens == model.session().generate(prompts[-1], 8, **GREEDY).tokens


def test_the_state_and_its_snapshot_count_against_the_budget(make):
    matrices = 4 * 2 * 4 * 16 * 24  # bytes
    chat = tiny.user("Tell me a story. " * 4)
    with everlite.load(make(**QWEN).bundle, 128, threads=1) as model:
        plain = model.session()
        plain.generate(model.tokenizer.encode_chat(chat), 200, **GREEDY)
        alone = model.status().cache_bytes
        chatting = model.session()
        chatting.generate(chat, 200, **GREEDY)
        with_snapshot = model.status().cache_bytes - alone
    assert with_snapshot > 1.8 * alone > 10 * matrices
    with everlite.load(make(**QWEN).bundle, 128, threads=1, memory=with_snapshot + alone // 2) as model:
        sessions = [model.session(), model.session()]
        for session in sessions:
            session.generate(chat, 200, **GREEDY)
            assert model.status().cache_bytes <= with_snapshot + alone // 2
        assert model.status().set_aside == 1


@pytest.mark.parametrize("kernels", ["auto", "off"])
def test_repeated_tokens_and_long_chunks_stay_exact(make, monkeypatch, kernels):
    """Equal keys are the worst case for the triangular system of a chunk."""
    monkeypatch.setenv("EVERLITE_KERNELS", kernels)
    made = make(**QWEN)
    ids = [5] * 150 + tiny.tokens(150)
    logits = everlite.load(made.bundle, 512).session().logits(ids)
    np.testing.assert_allclose(logits, Incremental(made.checkpoint, 512, 4, 1).logits(ids), atol=1e-3, rtol=0)


def test_only_what_format_1_cannot_say_is_format_2(make, tmp_path):
    versions = {}
    for name in ("qwen3", "gemma3n", "gemma4", "lfm2", "qwen3-moe"):
        bundle = make(**tiny.ALL_FAMILIES[name]).bundle
        session = everlite.load(bundle).session()
        session.feed([1, 2])
        session.save(tmp_path / name)
        saved_version = saved_session.read(tmp_path / name)[0].format_version
        versions[name] = everlite.describe_bundle(bundle).format_version, saved_version
    assert versions == {"qwen3": (1, 1), "gemma3n": (1, 1), "gemma4": (2, 1), "lfm2": (2, 2), "qwen3-moe": (2, 1)}


@pytest.mark.parametrize(
    "edit",
    [
        lambda arrays: arrays.pop("recurrent_matrices"),
        lambda arrays: arrays.pop("recurrent_inputs"),
        lambda arrays: arrays.update(recurrent_start=np.array([-1])),
        lambda arrays: arrays.update(recurrent_start=np.array([101])),
        lambda arrays: arrays.update(recurrent_start=np.array([3])),
    ],
)
def test_a_saved_session_with_an_impossible_state_is_refused(make, tmp_path, edit):
    model = everlite.load(make(**QWEN).bundle)
    session = model.session()
    session.feed(tiny.tokens(100))
    session.save(tmp_path / "saved")
    header, arrays = saved_session.read(tmp_path / "saved")
    edit(arrays)
    saved_session.write(tmp_path / "saved", header, arrays)
    with pytest.raises(everlite.Error, match=r"is damaged.*recurrent_"):
        model.restore(tmp_path / "saved")


@pytest.mark.parametrize(("name", "parts"), [("lfm2", "recurrent layers"), ("qwen3-moe", "experts")])
def test_litertlm_is_refused_by_name(make, tmp_path, name, parts):
    with pytest.raises(everlite.Error, match=f"has {parts}, which the litertlm format cannot take"):
        export(make(**tiny_hybrids.FAMILIES[name]).checkpoint, tmp_path, format="litertlm")


def test_a_prefill_chunk_skips_the_layers_that_borrow_their_keys(make):
    bundle = make(**tiny_hybrids.FAMILIES["gemma4"]).bundle
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert (manifest["layers"], len(manifest["cache"]["layers"])) == (4, 2)
    assert "fused_fill" in manifest["fused"]["signatures"]
    rows = {}
    for read in ("feed", "logits"):
        session = everlite.load(bundle).session()
        session.observe(lambda position, captures, hidden, read=read: rows.update({read: hidden.copy()}))
        getattr(session, read)(tiny.tokens(40))
    np.testing.assert_array_equal(rows["feed"], rows["logits"])  # an observer gets the last layer's all the same

"""Pins, the account of what is forgotten, and sessions that are read again under other settings."""

import json
import shutil

import numpy as np
import pytest

import everlite
import everlite_export
from support import tiny
from support.paths import FIXTURES
from support.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore:the prompt's:everlite.ContextWarning")

SYSTEM = [{"role": "system", "content": "Be brief."}]
LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 30.0)}  # text that encodes back to the same tokens
DOCUMENT = "The key is under the third pot."


@pytest.fixture(scope="module")
def small(bundle):
    with everlite.load(bundle, context=200, threads=1) as model:
        yield model


def held_text(model, session):
    """The attention sinks, and the survivors."""
    keep = session._sequence.rule.keep
    parts = session.tokens[:keep], session.tokens[keep + session.forgotten.tokens :]
    return [model.tokenizer.decode(part, skip_special_tokens=False) for part in parts]


def talk(session, turns):
    for turn in range(turns):
        result = session.generate(tiny.user(f"question {turn:02}"), 9, **LETTERS)
    return result


@pytest.mark.parametrize("family", ["llama3", "gemma3", "mistral"])
def test_a_pin_equals_the_reference_also_after_save_and_fork(make, tmp_path, family):
    made = make(**tiny.ALL_FAMILIES[family])
    ids = tiny.tokens(200)
    expected = Reference(made.checkpoint, made.bundle, 48, 24, 5).logits(ids)
    with everlite.load(made.bundle, 48, 4, 5, threads=1) as model:
        session = model.session()
        session.feed(ids[:24])
        session.pin()
        session.save(tmp_path / "unread")
        session.feed(ids[24:100])
        session.save(tmp_path / "read")
        unread = model.restore(tmp_path / "unread")
        unread.feed(ids[24:100])
        for each in (session.fork(), model.restore(tmp_path / "read"), unread, session):
            np.testing.assert_allclose(each.logits(ids[100:]), expected[100:], atol=2e-4)
            assert each.pinned == 24
            assert each.forgotten.tokens == 200 - each.held > 100
        session.unpin()
        unpinned = Reference(made.checkpoint, made.bundle, 48, 4, 5).logits([*ids, 7])[-1]
        np.testing.assert_allclose(session.logits([7])[0], unpinned, atol=2e-4)


@pytest.mark.parametrize("kind", ["format-2/recurrent/bundle", "format-1/static"])
def test_a_pin_is_as_many_attention_sinks_on_other_backends(kind):
    ids = tiny.tokens(90)
    with everlite.load(FIXTURES / kind, 32, 2, 5, threads=1) as model:
        session = model.session()
        session.feed(ids[:16])
        session.pin()
        found = session.logits(ids[16:])
    with everlite.load(FIXTURES / kind, 32, 16, 5, threads=1) as model:
        np.testing.assert_allclose(found, model.session().logits(ids)[16:], atol=2e-4)
    assert session.evictions > 5


def test_a_pin_past_half_the_context_is_refused_and_changes_nothing(small):
    session = small.session()
    with pytest.raises(everlite.Error, match="nothing to pin"):
        session.pin()
    session.feed(tiny.tokens(100))
    session.pin()
    session.feed([1])
    with pytest.raises(everlite.Error, match="cannot pin 101 tokens; the limit is 100, half the context of 200"):
        session.pin()
    assert session.pinned == 100
    session.rewind(1)
    assert session.pinned == 100
    session.rewind(1)
    assert session.pinned == 0


@pytest.mark.parametrize("fed", [False, True])
def test_a_pinned_document_stays_in_a_chat_for_ever(small, tmp_path, fed):
    session = small.session()
    if fed:
        session.feed(small.tokenizer.encode(DOCUMENT))
    else:
        session.generate(tiny.user(DOCUMENT), 5, **LETTERS)
    session.pin()
    talk(session, 4)
    session.save(tmp_path / "chat")
    session = small.restore(tmp_path / "chat").fork()
    result = talk(session, 8)

    assert DOCUMENT in held_text(small, session)[0]
    assert "question" not in held_text(small, session)[0]
    assert result.stats.prompt_tokens - result.stats.cached_tokens < 40
    assert session.forgotten.messages[0] == (1 if fed else 2)
    assert (0 in session.forgotten.cut) == fed

    session.generate([*SYSTEM, *session.messages, *tiny.user("sent whole")], 5, **LETTERS)
    assert DOCUMENT in held_text(small, session)[0]
    assert everlite.describe_session(tmp_path / "chat").pinned > len(DOCUMENT)


def test_a_pin_follows_a_template_that_drops_thoughts(make):
    template = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    with everlite.load(make(template=template).bundle, context=200, threads=1) as model:
        session = model.session()
        session.generate(tiny.user(DOCUMENT), 5, answer_prefix="Hmm, let me see.</think>", **LETTERS)
        answer = session.messages[-1]["content"][-5:]
        session.pin()
        talk(session, 8)
        assert held_text(model, session)[0].endswith(f"assistant\n{answer}<|im_end|>\n")
        assert session.forgotten.messages[:2] == [2, 3]


@pytest.mark.parametrize("drop", [3, 40])
def test_the_account_of_messages_is_what_the_cache_lacks(bundle, drop):
    random = np.random.default_rng(drop)
    seen = set()
    with everlite.load(bundle, context=120, drop=drop, threads=1) as model:
        session = model.session()
        history = [*SYSTEM]
        for turn in range(14):
            history += tiny.user("".join(f"[{turn}.{at}é]" for at in range(random.integers(1, 14))))
            result = session.generate(history, int(random.choice([8, 8, 8, 130])), **LETTERS)
            history = session.messages
            survivors = held_text(model, session)[1]
            whole = model.tokenizer.decode(session.tokens, skip_special_tokens=False)
            boundary = len(whole) - len(survivors) if session.forgotten.tokens else 0
            gone = []
            cut = []
            end = 0
            for index, message in enumerate(history):
                start = whole.index(f"{message['role']}\n{message['content']}", end) + len(message["role"]) + 1
                end = start + len(message["content"])
                if index and start < boundary:
                    (gone if end <= boundary else cut).append(index)

            assert result.stats.forgotten_tokens == session.forgotten.tokens == len(session.tokens) - 1 - session.held
            for account in (session.forgotten, result.forgotten):
                assert (account.messages, account.cut) == (gone, cut)
            seen |= {history[index]["role"] for index in cut}
    assert seen == {"user", "assistant"}
    assert len(gone) > 20


def test_a_short_chat_forgets_nothing_and_a_long_system_prompt_is_cut(small):
    assert repr(small.generate(tiny.user("hi"), 3).forgotten) == "Forgotten(tokens=0, messages=[], cut=[])"
    with pytest.warns(everlite.ContextWarning, match="system prompt"):
        result = small.generate([{"role": "system", "content": DOCUMENT * 8}, *tiny.user("hi")], 3)
    assert (result.forgotten.messages, result.forgotten.cut) == ([], [0])


def test_other_settings_or_another_export_read_the_chat_again(make, small, tmp_path):
    session = small.session()
    session.generate(tiny.user(DOCUMENT), 5, **LETTERS)
    session.pin()
    talk(session, 8)
    session.save(tmp_path / "chat")
    info = everlite.describe_session(tmp_path / "chat")
    assert (info.context, info.tokens, info.messages) == (200, len(session.tokens), 18)
    assert info.forgotten_tokens == session.forgotten.tokens > 0

    with everlite.load(small.path, context=1000, threads=1) as longer:
        with pytest.warns(everlite.ContextWarning, match="saved with context 200.* read again"):
            again = longer.restore(tmp_path / "chat", reread=True)
        assert again.forgotten.tokens == 0
        expected = longer.generate([*session.messages, *tiny.user("more")], 9, **LETTERS)
        assert again.generate(tiny.user("more"), 9, **LETTERS).tokens == expected.tokens
    with everlite.load(make("int8").bundle, context=200, threads=1) as other:
        with pytest.raises(everlite.Error, match="another export"):
            other.restore(tmp_path / "chat")
        with pytest.warns(everlite.ContextWarning, match="by another export"):
            again = other.restore(tmp_path / "chat", reread=True)
        assert (again.messages, again.pinned) == (session.messages, session.pinned)
        assert again.forgotten.messages == session.forgotten.messages
    with everlite.load(small.path, context=64, threads=1) as shorter, pytest.raises(everlite.Error, match="pinned"):
        shorter.restore(tmp_path / "chat", reread=True)
    stranger = everlite.load(FIXTURES / "format-1/bundle", threads=1)
    with stranger, pytest.raises(everlite.Error, match="another model"):
        stranger.restore(tmp_path / "chat", reread=True)


def test_a_namesake_with_another_tokenizer_is_another_model(make, small, tmp_path):
    namesake = shutil.copytree(make(seed=1).checkpoint, tmp_path / "checkpoint")
    tokenizer = namesake / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<tool_call>", "<call>"))
    small.session().save(tmp_path / "chat")
    other = everlite.load(everlite_export.export(namesake), threads=1)
    assert everlite.describe_bundle(other.path).source == everlite.describe_session(tmp_path / "chat").source
    with other, pytest.raises(everlite.Error, match="another model"):
        other.restore(tmp_path / "chat", reread=True)


def test_the_first_pinned_session_still_opens(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2/pinned", tmp_path / "pinned")
    expected = json.loads((folder / "expected.json").read_text())
    with everlite.load(FIXTURES / "format-1/bundle", context=64, threads=1) as model:
        session = model.restore(folder / "session.safetensors")
        assert (session.pinned, session.forgotten.tokens) == (expected["pinned"], expected["forgotten"])
        np.testing.assert_allclose(session.logits([104, 105])[-1, :16], expected["logits"], atol=0.1)  # it is int8


def test_the_fitting_context_follows_the_limit_and_the_budget(make, bundle):
    token_bytes = 2 * 2 * 2 * 16 * 4  # keys and values, layers, heads, channels, float32
    assert everlite.fitting_context(bundle) == 8192
    assert everlite.fitting_context(bundle, memory=2 * 4096 * token_bytes) == 4096
    assert everlite.fitting_context(bundle, memory=1) == 512
    assert everlite.fitting_context(make(max_position_embeddings=700).bundle) == 700
    assert everlite.fitting_context(FIXTURES / "format-1/static") <= 2048


def test_a_short_chat_takes_no_more_memory_in_a_long_context(bundle):
    def cache_bytes(context):
        with everlite.load(bundle, context, threads=1) as model:
            session = model.session()
            talk(session, 2)
            return model.status().cache_bytes

    assert cache_bytes(8192) == cache_bytes(2048) > 0

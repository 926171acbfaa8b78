"""Fork, rewind, save, restore, and prefix reuse."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import everlite
from support import tiny
from support.paths import FIXTURES
from support.tiny_speech import sound

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")

IDS = tiny.tokens(200)
LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 30.0)}


@pytest.fixture
def small(bundle):
    with everlite.load(bundle, context=96, threads=1) as model:
        yield model


def cold(model, prompt, count=20, **options):
    return model.session().generate(prompt, count, **options).tokens


@pytest.mark.parametrize("family", ["linear", "gemma3"])
@given(
    moves=st.lists(
        st.tuples(st.sampled_from(["feed", "rewind", "fork", "save", "mark"]), st.integers(0, 70)), max_size=12
    )
)
def test_any_history_equals_a_cold_run(make, tmp_path_factory, family, moves):
    file = tmp_path_factory.getbasetemp() / "session"
    with everlite.load(make(**tiny.FAMILIES[family]).bundle, 64, 3, 7, threads=1, memory=30_000) as model:
        session, tokens = model.session(), []
        for index, (move, count) in enumerate([("feed", 60), *moves]):
            if move == "feed":
                tokens += (new := tiny.tokens(count, index))
                session.feed(new)
            elif move == "rewind":
                session.rewind(count := min(count, len(tokens)))
                del tokens[len(tokens) - count :]
            elif move == "fork":
                session, parent = session.fork(), session
                parent.feed(IDS[:count])
            elif move == "mark":  # as a chat does at the start of an answer
                session.feed([])
                session._sequence.set_bookmark(len(tokens))
                model.session().feed([1])  # and another session pushes this one out of memory
            else:
                session.save(file)
                session = model.restore(file)
        assert session.tokens == tokens
        np.testing.assert_allclose(session.logits(IDS[:9]), model.session().logits(tokens + IDS[:9])[-9:], atol=5e-4)


def test_a_short_rewind_is_free_across_evictions_and_a_long_one_is_counted(small):
    ids = tiny.tokens(1000)

    def after_rewinding(count):
        session = small.session()
        session.feed(ids)
        before = small.status().rows
        session.rewind(count)
        result = session.generate([1], 1, logprobs=0)
        rows = small.status().rows - before
        fresh = small.session().generate([*ids[:-count], 1], 1, logprobs=0)
        assert result.logprobs[0].logprob == pytest.approx(fresh.logprobs[0].logprob, abs=1e-3)
        return rows, result.stats.replayed_tokens

    assert [after_rewinding(count) for count in (5, 64, 200)] == [(1, 0), (1, 0), (801, 799)]
    for count in (1, -1):
        with pytest.raises(everlite.Error, match=r"cannot rewind 1 tokens|n must be"):
            small.session().rewind(count)


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_a_restored_chat_continues_alike_without_reading_again(make, tmp_path, weights):
    session = everlite.load(make(weights).bundle, 96).session()
    session.generate([{"role": "system", "content": "Be brief."}, *tiny.user("héllo")], 90, **LETTERS)
    session.save(tmp_path / "chat")
    restored = everlite.load(make(weights).bundle, 96).restore(tmp_path / "chat")
    assert (restored.messages, restored.evictions) == (session.messages, session.evictions)
    ours, theirs = (s.generate(tiny.user("more"), 60, temperature=1, seed=1) for s in (restored, session))
    assert ours.tokens == theirs.tokens
    assert ours.stats.cached_tokens == theirs.stats.cached_tokens > 100


def test_a_restored_chat_can_still_return_to_the_start_of_its_last_answer(small, tmp_path):
    session, first = small.session(), tiny.user("x" * 150)
    answer = session.generate(first, 120, **LETTERS)
    session.save(tmp_path / "chat")
    edited = [*first, {"role": "assistant", "content": "SHORTER"}, *tiny.user("next")]
    result = small.restore(tmp_path / "chat").generate(edited, 20, **LETTERS)
    assert result.stats.cached_tokens == answer.stats.prompt_tokens - 1
    assert result.tokens == cold(small, edited, **LETTERS)


def test_files_that_cannot_be_restored(small, make, tmp_path):
    (session := small.session()).feed(IDS)
    session.save(good := tmp_path / "good")
    data = good.read_bytes()
    for content, message in [
        (data[:-10], "damaged"),
        (data[:-10] + b"0123456789", "checksum"),
        (data.replace(b'\\"dropped\\": 1', b'\\"dropped\\": 2'), "checksum"),
        (data.replace(b'format_version\\": 1', b'format_version\\": 3'), "has format 3"),
        (b"", "damaged"),
        (safetensors.numpy.save({"x": np.zeros(1)}), "not a saved session"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(everlite.Error, match=message):
            small.restore(tmp_path / "bad")
    for model, file, message in [
        (small, tmp_path / "absent", "cannot read"),
        (small, tmp_path, "cannot read"),
        (everlite.load(make(seed=1).bundle, 96), good, "another model"),
        (everlite.load(make().bundle, 96, keep=2), good, "context 96, keep 4 and drop 6"),
    ]:
        with pytest.raises(everlite.Error, match=message):
            model.restore(file)


def test_a_failed_save_keeps_the_old_file_and_no_other_file_is_replaced(small, tmp_path, monkeypatch):
    def full(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (session := small.session()).feed(IDS[:5])
    session.save(tmp_path / "saved")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(everlite.Error, match="something other than a saved session"):
        session.save(tmp_path / "notes")
    session.feed(IDS)
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(everlite.Error, match="No space left"):
        session.save(tmp_path / "saved")
    assert small.restore(tmp_path / "saved").tokens == IDS[:5]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "saved"]


def test_format_1_still_opens(tmp_path):
    """The fixtures were written by the first release, and must never be regenerated."""
    expected = json.loads((FIXTURES / "format-1/expected.json").read_text())
    model = everlite.load(shutil.copytree(FIXTURES / "format-1/bundle", tmp_path / "bundle"), context=48)
    session = model.restore(FIXTURES / "format-1/session.safetensors")
    assert session.messages == expected["messages"]
    assert session.evictions > 0
    np.testing.assert_allclose(session.logits([104, 105])[-1, :16], expected["logits"], atol=0.1)


@pytest.mark.parametrize("kind", ["drafted", "static", "speech"])
def test_other_kinds_of_format_1_still_open(tmp_path, kind):
    expected = json.loads((FIXTURES / "format-1/kinds.json").read_text())[kind]
    with everlite.load(shutil.copytree(FIXTURES / "format-1" / kind, tmp_path / kind), threads=1) as model:
        if kind == "speech":
            *within, last = model.transcribe(sound(2)).tokens  # the last is written in the silence after the end
            assert within == expected and last
            return
        session = model.session()
        np.testing.assert_allclose(session.logits([104, 105, 33])[-1, :16], expected, atol=1e-3)
        assert kind == "static" or session.generate([1], 4, draft="dflash", ignore_stop_tokens=True).stats.drafted


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("kind", ["recurrent", "shared"])
def test_format_2_still_opens(tmp_path, monkeypatch, kind, kernels):
    """A scan with experts; and shared KV caches with a table. These too must never be regenerated."""
    monkeypatch.setenv("EVERLITE_KERNELS", kernels)
    folder = shutil.copytree(FIXTURES / "format-2" / kind, tmp_path / kind)
    expected = json.loads((folder / "expected.json").read_text())
    with everlite.load(folder / "bundle", context=48, threads=1) as model:
        session = model.restore(folder / "session.safetensors")
        assert session.messages == expected["messages"]
        assert session.evictions > 0
        np.testing.assert_allclose(session.logits([104, 105])[-1, :16], expected["logits"], atol=1e-3)


def test_a_prefix_survives_short_requests_in_between(small):
    small.generate(IDS[:70], 5)
    for other in (IDS[:8] + IDS[100:110], IDS[150:160]):
        small.generate(other, 5)
    result = small.generate(IDS[:75], 20)
    assert result.stats.cached_tokens == 70
    assert result.tokens == cold(small, IDS[:75])


def test_a_resent_history_longer_than_the_context_pays_for_the_new_turn(small):
    history = [{"role": "system", "content": "Be brief."}]
    for turn in range(12):
        history += tiny.user(f"question {turn:02}")
        result = small.generate(history, 9, **LETTERS)
        assert not turn or result.stats.prompt_tokens - result.stats.cached_tokens <= 43
        small.generate([history[0], *tiny.user("something else")], 3)
        # Every other answer comes back changed, as when a client strips its reasoning.
        history.append({"role": "assistant", "content": result.text.upper() if turn % 2 else result.text})
    assert result.stats.prompt_tokens > 5 * small.context
    assert result.tokens == cold(small, history[:-1], 9, **LETTERS)


@pytest.mark.parametrize("prompt", [IDS[:50], tiny.user("x" * 30)])
def test_the_first_prompt_again_after_evictions_equals_a_cold_run(small, prompt):
    first, again = (small.generate(prompt, 150, ignore_stop_tokens=True) for _ in range(2))
    assert first.stats.evictions > 10
    assert again.tokens == first.tokens == cold(small, prompt, 150, ignore_stop_tokens=True)


def test_a_seed_repeats_exactly_in_int8_when_its_prompt_is_reused(make):
    model = everlite.load(make("int8").bundle)
    first, again = (
        model.generate(IDS, 100, temperature=1, seed=0, logprobs=0, ignore_stop_tokens=True) for _ in range(2)
    )
    assert (first.stats.cached_tokens, again.stats.cached_tokens) == (0, 199)
    assert first.logprobs == again.logprobs


def test_a_chat_rewound_to_nothing_evicts_as_plain_tokens_do(small):
    session = small.session()
    session.generate([{"role": "system", "content": "Be brief, please."}, *tiny.user("hi")], 4)
    session.rewind(len(session.tokens))
    np.testing.assert_array_equal(session.logits(IDS), small.session().logits(IDS))


def test_a_refused_call_changes_nothing(small):
    session = small.session()
    stream = session.stream(IDS[:9], 5, ignore_stop_tokens=True)
    for call in [
        lambda: session.save(None),
        lambda: session.save("a\0b"),
        lambda: small.restore(5),
        lambda: session.feed("text"),
        lambda: session.generate(None),
        lambda: session.generate("a", answer_prefix=5),
        lambda: session.rewind("1"),
        lambda: session.observe(5),
    ]:
        with pytest.raises(everlite.Error):
            call()
    assert len(list(stream)) == 5


def test_an_observer_hears_each_token_once(small):
    session = small.session()
    positions = []
    session.observe(lambda position, _, hidden: positions.extend(range(position, position + len(hidden))))
    result = session.generate([1, 2, 3] * 40, 30, draft="ngram", logit_bias={1: 30.0})
    assert result.stats.accepted and positions == list(range(149))

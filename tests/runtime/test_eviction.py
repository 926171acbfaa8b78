from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import everlite
from everlite._tasks.text import CHUNK
from support import tiny
from support.backends import raising, starting_at, watched
from support.reference import Reference, kl

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")


def close(a, b, tolerance=2e-4):
    np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


def in_pieces(session, ids, cuts):
    edges = [0, *sorted(cuts), len(ids)]
    return np.concatenate([session.logits(ids[a:b]) for a, b in pairwise(edges)])


@pytest.mark.parametrize("keep", [0, 1, 4])
@pytest.mark.parametrize("drop", [1, 5])
def test_eviction_equals_renumbering(make, keep, drop):
    made, ids = make(), tiny.tokens(24 + 220 * drop)
    reference = Reference(made.checkpoint, made.bundle, 24, keep, drop)
    session = everlite.load(made.bundle, 24, keep, drop, threads=1).session()
    close(session.logits(ids), reference.logits(ids))
    assert session.evictions == reference.evictions == 220


def test_the_reference_notices_a_different_rule(make):
    made, ids = make(), tiny.tokens(80)
    logits = everlite.load(made.bundle, 24, 4, 5).session().logits(ids)
    for keep, drop in [(3, 5), (4, 6)]:
        assert np.abs(logits - Reference(made.checkpoint, made.bundle, 24, keep, drop).logits(ids)).max() > 0.1


def test_everything_but_the_kept_tokens_can_be_dropped_at_once(make):
    made, ids = make(), tiny.tokens(70)
    for context, keep in [(16, 4), (1, 0)]:
        logits = everlite.load(made.bundle, context, keep, context - keep).session().logits(ids)
        close(logits, Reference(made.checkpoint, made.bundle, context, keep, context - keep).logits(ids))


@pytest.mark.parametrize("length", [CHUNK - 1, CHUNK, CHUNK + 1, 199, 200, 201, 600])
def test_any_split_gives_the_same_logits(bundle, length):
    model, ids = everlite.load(bundle, context=200, threads=1), tiny.tokens(length)
    whole = model.session().logits(ids)
    random = np.random.default_rng(length)
    for cuts in (range(length), [1], [length - 1], random.integers(length, size=9)):
        session = model.session()
        close(in_pieces(session, ids, cuts), whole)
        assert (session.evictions > 0) == (length > 200)
    session = model.session()
    session.feed(ids[:-1])
    close(session.logits(ids[-1:]), whole[-1:])


@given(context=st.integers(2, 80), data=st.data())
def test_any_rule_and_split_equals_the_reference(make, context, data):
    keep = data.draw(st.integers(0, context - 1))
    drop = data.draw(st.integers(1, context - keep))
    made, ids = make(), tiny.tokens(2 * context + 3)
    cuts = data.draw(st.lists(st.integers(0, len(ids)), max_size=6))
    with everlite.load(made.bundle, context, keep, drop, threads=1) as model:
        expected = Reference(made.checkpoint, made.bundle, context, keep, drop).logits(ids)
        close(in_pieces(model.session(), ids, cuts), expected)


def test_positions_in_the_billions_change_nothing(bundle):
    model, ids = everlite.load(bundle, context=32), tiny.tokens(200)
    far = starting_at(model, 4_000_000_000).session().logits(ids)
    near = model.session().logits(ids)
    close(far, near)
    assert (far != near).any()  # other angles round otherwise


def test_an_int8_cache_does_not_drift_over_a_thousand_evictions(make):
    ids = tiny.tokens(32 + 1200)
    exact, small = (everlite.load(make(cache=c).bundle, 32, 4, 1, threads=1).session() for c in ("float32", "int8"))
    expected, logits = exact.logits(ids), small.logits(ids)
    assert small.evictions == 1200
    assert 0 < kl(expected[:200], logits[:200]) < 0.001
    assert 0 < kl(expected[-200:], logits[-200:]) < 0.001


def test_buffers_follow_the_context_in_use(make):
    def size(session):
        return session._sequence.nbytes

    small, large, halved = (
        everlite.load(made.bundle, context).session()
        for made, context in [(make(), 512), (make(), 8192), (make("int8"), 512)]
    )
    for session in (small, large, halved):
        session.feed(tiny.tokens(100))
    short = size(small)
    assert short == size(large) >= 2 * size(halved)
    small.feed(tiny.tokens(412))
    full = size(small)
    small.feed(tiny.tokens(3000))
    assert size(small) == full == 4 * short
    assert small.held <= 512


def test_on_full_error_refuses_and_changes_nothing(bundle):
    model, ids = everlite.load(bundle, context=16, on_full="error"), tiny.tokens(17)
    session = model.session()
    session.feed(ids[:10])
    with pytest.raises(everlite.ContextFullError, match="17 tokens do not fit the context of 16"):
        session.feed(ids[10:])
    close(session.logits(ids[10:16]), model.session().logits(ids[:16])[10:])
    assert len(model.generate(ids[:10], 7, ignore_stop_tokens=True).tokens) == 7  # the last one is never read
    with pytest.raises(everlite.ContextFullError):
        model.generate(ids[:10], 8, ignore_stop_tokens=True)


def test_a_long_prompt_warns_how_much_is_forgotten(bundle):
    session = everlite.load(bundle, context=32, keep=4, drop=8).session()
    with pytest.warns(everlite.ContextWarning, match="100 new tokens .* 72 of them are forgotten"):
        result = session.generate(tiny.tokens(100), 1)
    assert session.held == 100 - 72
    assert result.stats.evictions == 9


@pytest.mark.parametrize("failure", [everlite.Error, KeyboardInterrupt])
def test_a_failed_step_changes_nothing(bundle, failure):
    model, backend = watched(everlite.load(bundle, 16, 2, 3, threads=1))
    ids = tiny.tokens(60)
    expected = model.session().logits(ids)
    for nth in range(1, 100):
        session = model.session()
        session.feed(ids[:18])
        backend.fail_at(nth, raising(failure))
        try:
            session.logits(ids[18:])
            break
        except failure:
            assert session.tokens == ids[:18]
            close(session.logits(ids[18:]), expected[18:])
    assert 10 < nth < 99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 16, "keep": 10, "drop": 7}, r"keep \+ drop \(10 \+ 7\) is over the context of 16"),
        ({"context": 9000}, "over this model's limit of 8192"),
        ({"context": 0}, "context must be"),
        ({"keep": -1}, "keep must be"),
        ({"drop": 0}, "drop must be"),
        ({"drop": 1.5}, "drop must be"),
        ({"on_full": "wait"}, "on_full must be"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_settings_are_refused(bundle, options, message):
    with pytest.raises(everlite.Error, match=message):
        everlite.load(bundle, **options)


def test_defaults(make, model):
    assert (model.context, model.keep, model.drop) == (2048, 4, 128)
    short = everlite.load(make(max_position_embeddings=100).bundle)
    assert (short.context, short.drop) == (100, 6)

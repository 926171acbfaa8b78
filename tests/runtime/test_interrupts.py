"""Ctrl-C at the Nth line of a call, for every N. The session must be as it was before a step or after it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import everlite
import everlite_export
from support import tiny
from support.interrupts import MOST_REPEATS, at_every_line

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")

CONTEXT = 16
PROMPT = [1, 2, 3] * 5
OPTIONS = {"temperature": 0.7, "seed": 0, "ignore_stop_tokens": True}
GREEDY = {"seed": 0, "ignore_stop_tokens": True}


REPEATEDLY = pytest.param(MOST_REPEATS, marks=pytest.mark.slow, id="repeatedly")
# Even one interrupt for each line is too slow for the quick tests. The longer sweep tries those lines too.
long_sweep = pytest.mark.parametrize("sweep", [REPEATEDLY], indirect=True)


@pytest.fixture(params=[pytest.param(1, id="once"), REPEATEDLY])
def sweep(request):
    def run(prepare, act, check):
        assert at_every_line(prepare, act, check, most_repeats=request.param) > 50

    return run


@pytest.fixture(scope="module")
def elsewhere():
    """Runs a function in another thread, which would wait for ever if this one had left a lock held."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda work: pool.submit(work).result(timeout=60)


def load(path, **options):
    return everlite.load(path, CONTEXT, 2, 4, threads=1, **options)


def assert_exact(model, session):
    session._sequence.check()
    tokens = session.tokens
    np.testing.assert_allclose(session.logits([7]), model.session().logits([*tokens, 7])[-1:], atol=2e-3)


def generation(model, sweep, elsewhere, **options):
    expected = PROMPT + model.session().generate(PROMPT, 6, **options | {"draft": "off"}).tokens
    assert len(expected) > CONTEXT

    def check(session):
        assert elsewhere(model.status).running == 0
        tokens = session.tokens
        assert tokens in [[], *(expected[:length] for length in range(len(PROMPT), len(expected) + 1))]
        assert_exact(model, session)
        assert bool(session.evictions) == (len(session.tokens) > CONTEXT)

    sweep(model.session, lambda session: session.generate(PROMPT, 6, **options), check)


def test_generation(bundle, sweep, elsewhere):
    generation(load(bundle), sweep, elsewhere, draft="off", **OPTIONS)


@long_sweep
def test_generation_on_a_static_graph(make, tmp_path, sweep, elsewhere):
    file = everlite_export.export(make().checkpoint, tmp_path, "float32", format="litertlm", context=64)
    generation(load(file), sweep, elsewhere, **OPTIONS)


@pytest.mark.parametrize("draft", ["dflash", "a smaller model"])
@long_sweep
def test_drafting(make_drafted, sweep, elsewhere, draft):
    model = load(make_drafted().bundle)
    if draft != "dflash":
        draft = load(make_drafted().bundle)
    stats = model.generate(PROMPT, 6, draft=draft, **GREEDY).stats
    assert stats.drafted and (stats.accepted or draft == "dflash")
    generation(model, sweep, elsewhere, draft=draft, **GREEDY)


@long_sweep
def test_another_answer_in_the_same_steps_is_unharmed(bundle, sweep, elsewhere):
    """Its sampler, schema, detokenizer and stop strings all have state."""
    model = load(bundle)
    schema = {"type": "string", "minLength": 20}
    options = OPTIONS | {"json_schema": schema, "stop": "never", "logit_bias": {0xC3: 4.0}, "draft": "off"}
    expected = model.session().generate(PROMPT, 7, **options)
    assert not expected.text.isascii()

    def prepare():
        return model.session().stream(PROMPT, 7, **options)

    def check(bystander):
        chunks = elsewhere(lambda: list(bystander))
        assert [token for chunk in chunks for token in chunk.tokens] == expected.tokens
        assert "".join(chunk.text for chunk in chunks) == expected.text

    sweep(prepare, lambda _: model.generate([4, 5], 4, draft="off", **OPTIONS), check)


@long_sweep
def test_swapping(bundle, sweep, elsewhere):
    model = load(bundle, memory=1)
    tokens = tiny.tokens(30)

    def prepare():
        sessions = model.session(), model.session()
        for session in sessions:
            session.feed(tokens)
        return sessions

    def check(sessions):
        elsewhere(model.status)
        assert sessions[0].tokens in (tokens, [*tokens, 1, 2, 3])
        assert sessions[1].tokens == tokens
        for session in sessions:
            assert_exact(model, session)

    sweep(prepare, lambda sessions: sessions[0].feed([1, 2, 3]), check)
    assert model.status().set_aside > 100


@long_sweep
def test_a_chat_turn_and_a_rewind(bundle, sweep, elsewhere):
    model = everlite.load(bundle, 48, 2, 8, threads=1)
    options = GREEDY | {"logit_bias": dict.fromkeys(range(97, 123), 30.0), "draft": "off"}

    def prepare():
        session = model.session()
        session.generate(tiny.user("Hello there, you"), 5, **options)
        return SimpleNamespace(session=session, before=(session.tokens, session.messages))

    def act(subject):
        subject.session.generate(tiny.user("More"), 2, **options)
        subject.session.fork()
        subject.session.rewind(12)

    clean = prepare()
    allowed = [clean.before]
    stream = clean.session.stream(tiny.user("More"), 2, **options)
    allowed.append((clean.session.tokens, clean.session.messages))
    allowed += [(clean.session.tokens, clean.session.messages) for _ in stream]
    assert clean.session.evictions
    allowed.append((clean.session.tokens[:-12], []))

    def check(subject):
        elsewhere(model.status)
        session = subject.session
        assert (session.tokens, session.messages) in allowed
        session._sequence.check()
        whole = [*clean.before[1], *tiny.user("Else")]
        assert session.generate(whole, 3, **options).tokens == model.session().generate(whole, 3, **options).tokens

    sweep(prepare, act, check)

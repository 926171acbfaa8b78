"""A state on the GPU, under any history, and what crosses to it."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import everlite
from everlite._native.gpu import GpuModel
from support import tiny
from support.backends import raising, watched
from support.families import GREEDY, IDS, RULE

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::everlite.ContextWarning")]
MOVES = st.tuples(st.sampled_from(["feed", "rewind", "fork", "cross", "swap"]), st.integers(0, 70))


@pytest.fixture(scope="module", params=["gemma3", "qwen3.5"])
def models(request, make):
    bundle = make(device="gpu", **tiny.ALL_FAMILIES[request.param]).bundle
    with everlite.load(bundle, *RULE, threads=1) as cpu, everlite.load(bundle, *RULE, device="gpu", memory=1) as gpu:
        yield cpu, gpu


@settings(max_examples=20)
@given(moves=st.lists(MOVES, min_size=4, max_size=10))
def test_any_history_equals_a_cold_run_on_the_cpu(models, tmp_path_factory, moves):
    cpu, gpu = models
    file = tmp_path_factory.getbasetemp() / "session"
    session = gpu.session()
    for index, (move, count) in enumerate([("feed", 60), *moves]):
        if move == "feed":
            session.feed(tiny.tokens(count, index))
        elif move == "rewind":
            session.rewind(min(count, len(session.tokens)))
        elif move == "fork":
            parent = session
            session = parent.fork()
            parent.feed(IDS[:count])
        elif move == "swap":
            gpu.session().feed([1])
        else:
            session.save(file)
            visitor = cpu.restore(file)
            visitor.feed(tiny.tokens(count % 9, index))
            visitor.save(file)
            session = gpu.restore(file)
        session._sequence.check()
    cold = cpu.session()
    cold.feed(session.tokens)
    np.testing.assert_allclose(session.logits(IDS[:3]), cold.logits(IDS[:3]), atol=1e-3)


def test_a_chat_keeps_its_system_prompt_through_evictions(models):
    answers = []
    for model in models:
        session = model.session()
        session.generate([{"role": "system", "content": "Be brief now."}, *tiny.user("One")], 12, **GREEDY)
        answers.append([session.generate(tiny.user(text), 12, **GREEDY).tokens for text in ("Two", "Three", "Four")])
        assert session.evictions > 3
    assert answers[1] == answers[0]


def test_a_step_that_fails_leaves_no_trace(models):
    cpu, gpu = models
    expected = cpu.session().logits(IDS[:70])[45:]
    faulty, backend = watched(gpu)
    for nth in (1, 2, 3):
        session = faulty.session()
        session.feed(IDS[:45])
        backend.fail_at(nth, raising(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            session.logits(IDS[100:125])
        np.testing.assert_allclose(session.logits(IDS[45:70]), expected, atol=1e-3)


def test_no_cache_crosses_in_a_step(make, monkeypatch):
    crossed = collections.Counter()

    def counted(move):
        def counting(model, buffer, *values):
            crossed[buffer.type.shape] += 1
            return move(model, buffer, *values)

        return counting

    with everlite.load(make(device="gpu", **tiny.FAMILIES["llama3"]).bundle, *RULE, device="gpu") as model:
        session = model.session()
        session.generate(IDS[:10], 3, draft="off", **GREEDY)
        session.logits([1])
        monkeypatch.setattr(GpuModel, "upload", counted(GpuModel.upload))
        monkeypatch.setattr(GpuModel, "download", counted(GpuModel.download))
        for token in IDS[:10]:
            session.logits([token])
    embedded, angles, mask, corners, logits = (1, 64), (1, 1, 1, 8), (1, 1, 1, 256), (4,), (1, tiny.VOCABULARY)
    assert crossed == {embedded: 10, angles: 20, mask: 10, corners: 20, logits: 10}

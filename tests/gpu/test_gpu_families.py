"""The equivalences of every family, on LiteRT's GPU accelerator."""

import numpy as np
import pytest

import everlite
from everlite_export import export
from support import tiny, tiny_drafter
from support.families import GREEDY, IDS, NAMES, RULE, Family
from support.reference import kl

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::everlite.ContextWarning")]


def assert_chunks_equal_the_reference(family, model):
    session = model.session()
    for count in (1, 4, 40, 1, 1, 70, 3, 33, 1, 1):
        family.assert_continues(session, count)
    assert session.evictions > 10


def assert_copies_continue(family, model, folder):
    """A fork, a rewind, and a session that is saved on each device and restored on the other."""
    session = model.session()
    session.feed(IDS[:130])
    twin = session.fork()
    session.feed(tiny.tokens(32, seed=1))
    family.assert_continues(twin)
    session.rewind(32)
    for other in (family.model, model):
        session.save(folder / "saved")
        session = other.restore(folder / "saved")
        assert session.fork().generate(IDS[130:131], 1).stats.replayed_tokens == 0
        family.assert_continues(session.fork())


def assert_answers_equal_the_cpus(family, model):
    prompts = [IDS[:45], IDS[50:53], IDS[60:130]]
    plain = [family.model.session().generate(prompt, 20, draft="off", **GREEDY) for prompt in prompts]
    with everlite.load(family.made.bundle, 9, 1, 1, threads=1) as forgetful:
        drafted = model.generate(prompts, 20, draft=forgetful, **GREEDY)
    assert [result.tokens for result in drafted] == [result.tokens for result in plain]
    assert 0 < sum(result.stats.accepted for result in drafted) < sum(result.stats.drafted for result in drafted)

    branching = [*IDS[60:125], 7, 8]
    reused = model.generate(branching, 6, draft="off", **GREEDY)
    assert reused.stats.cached_tokens == 65
    assert reused.tokens == family.model.session().generate(branching, 6, draft="off", **GREEDY).tokens


@pytest.mark.parametrize("name", NAMES)
def test_every_feature_equals_the_cpu(make, tmp_path, name):
    """The CPU's model is another export, which has no graphs for the GPU."""
    family = Family(make, name)
    with family.model, everlite.load(make(device="gpu", **family.options).bundle, *RULE, device="gpu") as model:
        assert model.device == "gpu"
        assert_chunks_equal_the_reference(family, model)
        assert_copies_continue(family, model, tmp_path)
        assert_answers_equal_the_cpus(family, model)


@pytest.mark.parametrize(("name", "weights"), [("gemma3", "int8"), ("qwen3-moe", "int4")])
def test_quantised_weights_run_in_float16(make, tmp_path, name, weights):
    checkpoint = make(**tiny.ALL_FAMILIES[name]).checkpoint
    bundle = export(checkpoint, tmp_path / "bundle", weights, calibrate=False, device="gpu")
    with everlite.load(bundle, *RULE) as cpu, everlite.load(bundle, *RULE, device="gpu") as gpu:
        assert gpu.adapter.endswith("float16")
        session = gpu.session()
        logits = [session.logits(IDS[:100])]
        session.save(tmp_path / "saved")
        logits.append(cpu.restore(tmp_path / "saved").logits(IDS[100:]))
        assert 0 < kl(cpu.session().logits(IDS), np.concatenate(logits)) < 0.01


def test_a_dflash_block_equals_the_cpus(make_drafted, tmp_path):
    made = make_drafted(**tiny_drafter.SLIDING, **tiny_drafter.SECOND)
    bundle = export(made.checkpoint, tmp_path / "bundle", "float32", drafter=made.drafter, device="gpu")
    blocks = []
    answers = []
    for device in ("cpu", "gpu"):
        with everlite.load(bundle, *RULE, device=device) as model:
            session, captures = tiny_drafter.watched(model)
            session.feed(IDS[:70])
            blocks.append(tiny_drafter.block_after(session, 9)[0] | {"captures": np.array(captures)})
            answers.append(model.generate(IDS[:45], 30, draft="dflash", **GREEDY))
    for name, expected in blocks[0].items():
        np.testing.assert_allclose(blocks[1][name], expected, atol=1e-3)
    assert answers[1].tokens == answers[0].tokens
    assert answers[1].stats.drafted

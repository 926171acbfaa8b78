"""A family that is added from outside, and learnt positions, through examples/custom_family.py."""

import json
import subprocess
import sys

import numpy as np
import pytest

import everlite
from everlite_export import export, register_family, rotary_settings
from support import tiny, tiny_gpt2
from support.oracles import prefill_then_decode
from support.reference import kl
from support.tiny_gpt2 import LIMIT

IDS = tiny.tokens(LIMIT)
MODEL_TYPE = "outside-gpt2"  # a registration lasts for the process, and other tests expect gpt2 to be unknown


def write_checkpoint(folder, prefix="", **options):
    register_family(MODEL_TYPE, tiny_gpt2.example_family())
    return tiny_gpt2.write_checkpoint(folder / "checkpoint", prefix, model_type=MODEL_TYPE, **options)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="module")
def gpt2(checkpoint):
    return export(checkpoint, checkpoint.with_name("bundle"), "float32")


@pytest.mark.filterwarnings("error::everlite_export.ExportWarning")
@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_equals_the_reference(tmp_path, prefix):
    bundle = export(write_checkpoint(tmp_path, prefix), tmp_path / "bundle", "float32")
    np.testing.assert_allclose(prefill_then_decode(bundle, IDS), tiny_gpt2.reference_logits(IDS), atol=5e-4, rtol=0)


@pytest.mark.parametrize(("weights", "most"), [("int8", 0.01), ("int4", 0.2)])
def test_quantised_gpt2_stays_close(checkpoint, tmp_path, weights, most):
    bundle = export(checkpoint, tmp_path / "bundle", weights)
    assert 0 < kl(tiny_gpt2.reference_logits(IDS), prefill_then_decode(bundle, IDS)) < most


def test_learnt_positions_need_format_2(gpt2):
    manifest = json.loads((gpt2 / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    assert manifest["learnt_positions"] is True


def test_a_full_session_refuses_more_and_goes_on_after_a_rewind(gpt2):
    with everlite.load(gpt2) as model:
        session = model.session()
        session.feed(IDS)
        with pytest.raises(everlite.ContextFullError, match=f"context of {LIMIT}.*learnt positions"):
            session.feed([1])
        assert list(session.tokens) == IDS
        session.rewind(5)
        logits = session.logits(IDS[len(session.tokens) :])
    np.testing.assert_allclose(logits[-5:], tiny_gpt2.reference_logits(IDS)[-5:], atol=5e-4, rtol=0)


def test_a_context_past_the_table_is_refused(gpt2):
    with pytest.raises(everlite.Error, match=f"limit of {LIMIT}$"):
        everlite.load(gpt2, LIMIT + 1)


def test_sessions_at_different_positions_share_steps_and_drafts(gpt2):
    prompts = [IDS[:5] * 3, IDS[5:12] * 4]
    with everlite.load(gpt2) as model:
        sessions = [model.session() for _ in prompts]
        options = {"temperature": 0, "ignore_stop_tokens": True, "draft": "ngram"}
        streams = [session.stream(prompt, 30, **options) for session, prompt in zip(sessions, prompts, strict=True)]
        while streams:
            streams = [stream for stream in streams if next(stream, None)]
        for session, prompt in zip(sessions, prompts, strict=True):
            tokens = list(session.tokens)
            assert len(tokens) == len(prompt) + 30
            likeliest = tiny_gpt2.reference_logits(tokens).argmax(axis=1)
            assert tokens[len(prompt) :] == likeliest[len(prompt) - 1 : -1].tolist()


def test_learnt_positions_have_no_rotary_settings(checkpoint):
    with pytest.raises(everlite.Error, match="learnt positions"):
        rotary_settings(checkpoint)


@pytest.mark.parametrize(
    "option", [{"n_head": 5}, {"activation_function": "relu"}, {"scale_attn_by_inverse_layer_idx": True}]
)
def test_the_example_refuses_what_it_does_not_compute(tmp_path, option):
    with pytest.raises(everlite.Error, match=f"has {next(iter(option))} ="):
        export(write_checkpoint(tmp_path, **option), tmp_path / "bundle")


def test_the_example_runs_as_a_script(tmp_path):
    checkpoint = tiny_gpt2.write_checkpoint(tmp_path / "checkpoint")
    command = [sys.executable, "-X", "utf8", tiny_gpt2.EXAMPLE, checkpoint, tmp_path / "bundle"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    with everlite.load(tmp_path / "bundle") as model:  # this process does not know the family
        text = model.generate("The lighthouse keeper", 30, temperature=0).text
    assert text
    assert printed.splitlines() == f"The lighthouse keeper{text}\n".splitlines()


@pytest.mark.parametrize(
    ("model_type", "build", "message"),
    [
        ("", lambda m, c: None, "model_type must be"),
        (None, lambda m, c: None, "model_type must be"),
        ("refused", "gpt2", "build must be a function.*not str"),
        ("refused", lambda m: None, "build must take two arguments"),
        ("refused", lambda m, c, extra: None, "build must take two arguments"),
        ("nemotron3_5_asr", lambda m, c: None, "speech model"),
    ],
)
def test_register_family_checks_its_arguments(model_type, build, message):
    with pytest.raises(everlite.Error, match=message):
        register_family(model_type, build)


def test_a_family_must_return_a_network(tmp_path):
    register_family("returns-nothing", lambda m, c: None)
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", model_type="returns-nothing")
    with pytest.raises(everlite.Error, match="must return the result of its builder's finish"):
        export(checkpoint, tmp_path / "bundle")

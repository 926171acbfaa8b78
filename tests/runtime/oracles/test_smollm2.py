"""The real model against published figures. Run with `pytest -m oracle`."""

import json

import pytest

import everlite
from support.backends import starting_at
from support.commands import everlite as command
from support.oracles import SMOLLM2
from support.reference import kl

pytestmark = pytest.mark.oracle


def test_the_readme_command():
    assert "Paris" in command("run", SMOLLM2, "What is the capital of France?", "-n", 20).stdout


def test_smollm2_perplexity_over_a_long_stream(smollm2, data):
    bundle, novel = smollm2(weights="float32"), data / "text/time-machine.txt"
    flags = ["--stream", "-n", 12288, "-c", 512, "--keep", 4, "--drop", 32, "--json"]
    assert json.loads(command("eval", bundle, novel, *flags).stdout)["perplexity"] == pytest.approx(26.65, abs=0.005)


def test_smollm2_perplexity_from_position_four_billion(smollm2, data):
    from everlite_cli import scoring

    bundle, novel = smollm2(weights="float32"), data / "text/time-machine.txt"
    model = starting_at(everlite.load(bundle, 512, 4, 32), 4_000_000_000)
    scores = scoring.Scores()
    scoring.score(scores, [model], model.tokenizer.encode(novel.read_text())[:12288], 0, lambda _: None)
    assert scores.summary()["perplexity"] == pytest.approx(26.65, abs=0.005)


def test_smollm2_int8_cache_adds_little(smollm2, data):
    """benchmarks/cache_quality.py goes on to a thousand evictions, which takes minutes."""
    exact, small = (everlite.load(smollm2(weights="float32", cache=c), 256, 4, 32) for c in ("float32", "int8"))
    ids, sessions = (
        exact.tokenizer.encode((data / "text/time-machine.txt").read_text()),
        (exact.session(), small.session()),
    )
    for piece in (ids[:256], ids[256:512]):
        assert 0 < kl(*(session.logits(piece) for session in sessions)) < 0.001
    assert sessions[1].evictions == 8


def test_smollm2_quantised(smollm2, data):
    """benchmarks/quality.py holds the calibrated exports to their targets, as each takes minutes."""
    bundle, flags = smollm2(), ["--reference", smollm2(weights="float32"), "--json"]
    report = json.loads(command("eval", bundle, data / "text/time-machine.txt", *flags).stdout)
    assert report["reference_perplexity"] == pytest.approx(22.034, abs=0.001)  # as llama.cpp measures it
    assert report["kl"] <= 0.005
    assert everlite.describe_bundle(bundle).size <= 150e6

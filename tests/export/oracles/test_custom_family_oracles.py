"""examples/custom_family.py against transformers. Run with `pytest -m oracle`."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import everlite
from support import tiny, tiny_gpt2
from support.oracles import prefill_then_decode, their_logits, their_tokenizer

pytestmark = pytest.mark.oracle

GPT2 = "openai-community/gpt2"
EXPORT = """
import runpy, sys, everlite_export
everlite_export.register_family("gpt2", runpy.run_path(sys.argv[1])["build_gpt2"])
everlite_export.export(sys.argv[2], sys.argv[3], "float32")
"""


def export_gpt2(checkpoint, bundle):
    """In a process of its own, since a registration lasts."""
    warnings = ["-W", "error::UserWarning:everlite_export._checkpoint.config"]
    subprocess.run([sys.executable, *warnings, "-c", EXPORT, tiny_gpt2.EXAMPLE, checkpoint, bundle], check=True)
    return bundle


def check_the_limit(bundle, ids):
    with everlite.load(bundle) as model:
        session = model.session()
        session.feed(ids)
        with pytest.raises(everlite.ContextFullError, match=f"context of {len(ids)}.*learnt positions"):
            session.feed(ids[:1])


def log_softmax(logits):
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_tiny_gpt2(tmp_path, prefix):
    checkpoint = tiny_gpt2.write_checkpoint(tmp_path / "checkpoint", prefix)
    bundle = export_gpt2(checkpoint, tmp_path / "bundle")
    ids = tiny.tokens(tiny_gpt2.LIMIT)
    assert np.abs(prefill_then_decode(bundle, ids) - their_logits(checkpoint, ids)).max() < 2e-3
    check_the_limit(bundle, ids)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    bundle = export_gpt2(GPT2, tmp_path_factory.mktemp("gpt2") / "bundle")
    text = " ".join(f"Item {n}: the café sold {n * n} cups of tea, naïvely." for n in range(80))
    with everlite.load(bundle) as model:
        ids = model.tokenizer.encode(text)
    assert ids == their_tokenizer(GPT2).encode(text)
    ids = ids[:1024]
    return SimpleNamespace(
        bundle=bundle, ids=ids, ours=prefill_then_decode(bundle, ids), theirs=their_logits(GPT2, ids)
    )


def test_the_published_gpt2_gives_the_same_distributions_up_to_its_limit(published):
    error = np.abs(log_softmax(published.ours) - log_softmax(published.theirs)).max()
    # Its logits reach 340, and float32 shifts whole rows of them, which softmax removes.
    shift = np.abs(published.ours - published.theirs).max()
    print(f"largest error of a log-probability: {error:.2g}; of a logit: {shift:.2g}")
    assert error < 2e-3
    check_the_limit(published.bundle, published.ids)

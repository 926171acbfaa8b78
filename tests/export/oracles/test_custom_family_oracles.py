"""examples/custom_family.py against transformers. Run with `pytest -m oracle`."""

import subprocess
import sys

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


def check_up_to_the_limit(checkpoint, bundle, ids):
    error = np.abs(prefill_then_decode(bundle, ids) - their_logits(checkpoint, ids)).max()
    print(f"largest logit error over {len(ids)} tokens: {error:.2g}")
    assert error < 2e-3
    with everlite.load(bundle) as model:
        session = model.session()
        session.feed(ids)
        with pytest.raises(everlite.ContextFullError, match=f"context of {len(ids)}.*learnt positions"):
            session.feed(ids[:1])


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_tiny_gpt2(tmp_path, prefix):
    checkpoint = tiny_gpt2.write_checkpoint(tmp_path / "checkpoint", prefix)
    check_up_to_the_limit(checkpoint, export_gpt2(checkpoint, tmp_path / "bundle"), tiny.tokens(tiny_gpt2.LIMIT))


def test_the_published_gpt2(tmp_path):
    bundle = export_gpt2(GPT2, tmp_path / "bundle")
    text = " ".join(f"Item {n}: the café sold {n * n} cups of tea, naïvely." for n in range(80))
    with everlite.load(bundle) as model:
        ids = model.tokenizer.encode(text)
    assert ids == their_tokenizer(GPT2).encode(text)
    check_up_to_the_limit(GPT2, bundle, ids[:1024])

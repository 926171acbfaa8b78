"""A prime cache length is replaced by the context as the graph is loaded."""

import numpy as np
import pytest

import everlite
import everlite_export
from support import foreign, tiny

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")
IDS = tiny.tokens(700)


def logits_and_bytes(model):
    session = model.session()
    session.feed(IDS[:-10])
    logits = session.logits(IDS[-10:])
    assert session.evictions
    return logits, model.status().cache_bytes


@pytest.mark.parametrize("chunks", [(8, 24), (8, 1031)], ids=["fixed chunks", "a chunk that is a placeholder"])
def test_a_placeholder_runs_as_a_file_of_that_length(make, tmp_path, chunks):
    checkpoint = make().checkpoint
    options = {"tokenizer": checkpoint, "rotary": everlite_export.rotary_settings(checkpoint), "threads": 1}
    prime = foreign.tflite(tmp_path / "prime.tflite", foreign.resizable_graphs(checkpoint, 32003, chunks))
    for context in (300, 512):  # the second uses the weight cache of the first
        exact = foreign.tflite(tmp_path / f"{context}.tflite", foreign.resizable_graphs(checkpoint, context))
        logits, size = logits_and_bytes(everlite.load(prime, context, **options))
        expected, expected_size = logits_and_bytes(everlite.load(exact, **options))
        assert size == expected_size > 0
        np.testing.assert_allclose(logits, expected, atol=1e-3)
        np.testing.assert_allclose(logits, logits_and_bytes(everlite.load(make().bundle, context))[0], atol=2e-3)
    assert (everlite.import_model(prime, checkpoint) / "model.tflite").read_bytes() == prime.read_bytes()


def test_the_cache_has_room_for_the_longest_chunk(make, tmp_path):
    checkpoint = make().checkpoint
    file = foreign.tflite(tmp_path / "m.tflite", foreign.resizable_graphs(checkpoint, 4099, (8, 320)))
    model = everlite.load(file, 280, tokenizer=checkpoint, rotary=everlite_export.rotary_settings(checkpoint))
    expected, _ = logits_and_bytes(everlite.load(make().bundle, 280))
    np.testing.assert_allclose(logits_and_bytes(model)[0], expected, atol=2e-3)


def test_a_length_that_is_prime_by_chance_is_kept(make, tmp_path, capfd):
    checkpoint = make().checkpoint
    file = foreign.tflite(tmp_path / "m.tflite", foreign.graphs(checkpoint, 1031))
    with pytest.warns(UserWarning, match="cannot resize"):
        model = everlite.load(file, 300, tokenizer=checkpoint, rotary=everlite_export.rotary_settings(checkpoint))
    expected, _ = logits_and_bytes(everlite.load(make().bundle, 300))
    np.testing.assert_allclose(logits_and_bytes(model)[0], expected, atol=2e-3)
    assert not capfd.readouterr().err

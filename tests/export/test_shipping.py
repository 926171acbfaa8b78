"""`everlite_export.testing`, and the example that needs no everlite."""

import json
import subprocess
import sys

import pytest

import everlite
from everlite_export import testing
from support import tiny
from support.paths import ROOT

GEMMA = tiny.FAMILIES["gemma3"] | {"tie_word_embeddings": False}  # two windows, and two rotations
WITHOUT = "import runpy, sys; sys.modules.update(dict.fromkeys({}))\n"


def test_the_tiny_model_answers_with_13_letters_and_stops(tmp_path):
    with everlite.load(testing.tiny_model(tmp_path / "model"), threads=1) as model:
        chats = [tiny.user(f"Question {number}" * (1 + number)) for number in range(8)]
        results = [model.generate(chat, 50) for chat in chats]
        results += [model.generate(chats[0], 50, temperature=1, seed=seed) for seed in range(8)]
    assert {(len(each.text), each.text.isalpha(), each.finish_reason) for each in results} == {(13, True, "stop")}
    assert len({each.text for each in results[:8]}) > 3
    with pytest.raises(everlite.Error, match="holds something else"):
        testing.tiny_checkpoint(tmp_path / "model")


@pytest.mark.slow
def test_it_needs_neither_pytorch_nor_the_hub_and_follows_its_seed(tmp_path):
    script = WITHOUT.format(["torch", "transformers", "huggingface_hub"])
    script += "import everlite_export; everlite_export.testing.tiny_model(sys.argv[1], seed=1)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "theirs"], check=True)
    bundles = [tmp_path / "theirs", *(testing.tiny_model(tmp_path / str(seed), seed=seed) for seed in (1, 2))]
    theirs, same, other = ((bundle / "model.tflite").read_bytes() for bundle in bundles)
    assert theirs == same != other


@pytest.mark.slow
@pytest.mark.usefixtures("xnnpack_products")
@pytest.mark.parametrize("options", [{}, GEMMA, {"cache": "int8"}, {"weights": "int8", "cache": "float32"}])
def test_stock_litert_gives_everlites_tokens(make, options):
    bundle = make(**options).bundle
    script = WITHOUT.format(["everlite", "everlite_export"]) + "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-X", "utf8", "-c", script, ROOT / "examples/stock_litert.py", bundle, "Hello", "24"]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr
    with everlite.load(bundle, threads=1) as model:
        expected = model.generate(tiny.user("Hello"), 24).tokens
    assert json.loads(done.stdout.splitlines()[-1]) == expected
    assert len(set(expected)) > 5

"""Other exporters' files on the GPU, our `.litertlm` on LiteRT-LM's, and the real SmolLM2 in float16."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import everlite
import everlite_export
from everlite.text import settings
from everlite_export._checkpoint.source import WEIGHTS, Source
from support import google_files, tiny
from support.oracles import SMOLLM2, litert_lm_answer
from support.reference import kl

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::everlite.ContextWarning")]
IDS = np.random.default_rng(1).integers(google_files.PAD, size=100).tolist()
# On lavapipe, LiteRT-LM goes wrong from the third run of a signature that it has not waited for, with litert-torch's
# files too. So no prompt here needs three, and a token is suppressed, which makes it wait for each step's logits.
UNSPOKEN = [token for token in range(tiny.VOCABULARY) if not 48 <= token < 123]


def assert_devices_agree(file, folder, **options):
    cpu, gpu = (everlite.load(file, 50, 3, 27, device=device, **options) for device in ("cpu", "gpu"))
    session = gpu.session()
    session.feed(IDS[:90])
    gpu.session().feed(IDS[5:20])
    logits = [session.logits(IDS[90:94]), session.fork().logits(IDS[94:97])]
    session.save(folder / "saved")
    logits.append(cpu.restore(folder / "saved").logits(IDS[94:])[3:])
    assert session.evictions
    reference = cpu.session()
    reference.feed(IDS[:90])
    np.testing.assert_allclose(np.concatenate(logits), reference.logits(IDS[90:]), atol=2e-3)


@pytest.mark.parametrize("name", ["gemma3n", "lfm2"])
def test_litert_torch_files_equal_the_cpu(tmp_path, name):
    made = google_files.unpacked(name, tmp_path)
    assert_devices_agree(made.file, tmp_path, rotary=everlite_export.rotary_settings(made.checkpoint))


@pytest.mark.parametrize(
    ("name", "saying"), [("qwen3_5", "lacks: gated_delta_update"), ("gemma4", "param_tensor"), ("qwen3_moe", "TopK")]
)
def test_a_file_that_cannot_run_is_refused_by_name(tmp_path, name, saying):
    with pytest.raises(everlite.Error, match=saying):
        everlite.load(google_files.unpacked(name, tmp_path).file, device="gpu")


@pytest.mark.parametrize("name", ["gemma3", "ministral3", "phi4-mini", "gemma4"])
def test_our_litertlm_gives_the_cpus_answer_on_both_runtimes(make, tmp_path, name):
    checkpoint = make(**tiny.ALL_FAMILIES[name] | {"tie_word_embeddings": False}, suppress_tokens=UNSPOKEN).checkpoint
    file = everlite_export.export(checkpoint, tmp_path / "ours.litertlm", "float32", format="litertlm", context=256)
    for prompt in ("A prompt of two short chunks.", "One long chunk and one short. " * 4 + "With some padding."):
        answer = litert_lm_answer(file, prompt, 20)
        assert len(set(answer)) > 5
        assert litert_lm_answer(file, prompt, 20, on_gpu=True) == answer
    assert_devices_agree(file, tmp_path)


def test_smollm2_runs_on_litert_lms_gpu_backend(tmp_path):
    checkpoint = shutil.copytree(Source.find(SMOLLM2).fetch(["config.json", WEIGHTS, *settings.FILES]), tmp_path / "c")
    tiny.write_json(checkpoint / "generation_config.json", {"eos_token_id": 2, "suppress_tokens": [3]})
    file = everlite_export.export(checkpoint, tmp_path, format="litertlm", context=160)
    command = [Path(sys.executable).with_name("litert-lm"), "run", file, "--top-k", "1", "--cache", "no"]
    prompt = (  # one long chunk; the question alone, in its template, is three short ones
        "I am writing a short guide for a friend who has never been to Europe, and who wants to see the main city of"
        " each country along the way, starting in the west. What is the capital of France?"
    )
    command += ["--prompt", prompt, "--backend", "gpu"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert "The capital of France is Paris" in done.stdout, done.stderr


def test_smollm2_in_float16_is_as_close_to_float32_as_the_cpu_is(smollm2):
    text = (
        "The Time Traveller was expounding a recondite matter to us. His grey eyes shone and twinkled, and his usually"
        " pale face was flushed and animated. The fire burned brightly."
    )
    exact = everlite.load(smollm2(weights="float32"), 64)
    ids = exact.tokenizer.encode(text)[:32]
    expected = exact.session().logits(ids)
    bundle = smollm2(device="gpu")
    on_cpu = kl(expected, everlite.load(bundle, 64).session().logits(ids))
    with everlite.load(bundle, 64, device="gpu") as model:
        assert model.adapter.endswith("float16")
        session = model.session()
        logits = [session.logits(ids[at : at + 8]) for at in range(0, len(ids), 8)]
    assert kl(expected, np.concatenate(logits)) < on_cpu + 0.002

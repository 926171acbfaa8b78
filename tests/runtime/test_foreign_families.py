"""litert-torch's own files, with per-layer embedders, ring buffers, recurrent state and experts."""

import functools
import json
import zipfile

import litert_lm_builder as builder
import numpy as np
import pytest

import everlite
import everlite_export
from everlite._native import kernels
from everlite.foreign import containers
from support import foreign, google_files, tiny
from support.backends import raising, watched
from support.google_files import NAMES, PAD
from support.incremental import Incremental

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")
CONTEXT = 50  # more than the ring buffers' 32 slots
KEEP = 3
DROP = 27  # which brings the attention sinks back into the window of 28
IDS = np.random.default_rng(1).integers(PAD, size=140).tolist()
GREEDY = {"temperature": 0, "ignore_stop_tokens": True, "repetition_penalty": 3.0}  # the penalty keeps it varied
STATEFUL = ["gemma4", "lfm2", "qwen3_5"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda name: google_files.unpacked(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def expected(made):
    return functools.cache(lambda name: Incremental(made(name).checkpoint, CONTEXT, KEEP, DROP).logits(IDS))


def load(made, shifts=True, **options):
    rotary = everlite_export.rotary_settings(made.checkpoint) if shifts else None
    return everlite.load(made.file, CONTEXT, KEEP, DROP, threads=1, rotary=rotary, **options)


def assert_continues(session, expected, count=3):
    """It has some of IDS."""
    start = len(session.tokens)
    logits = session.logits(IDS[start : start + count])
    np.testing.assert_allclose(logits, expected[start : start + count], atol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_the_logits_are_those_of_transformers(made, name):
    file = made(name)
    model = everlite.load(file.file, 80, threads=1)
    for fed in (5, 31, 70):
        session = model.session()
        session.feed(file.tokens[:fed])
        np.testing.assert_allclose(session.logits(file.tokens[fed:]), file.logits[fed:], atol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_past_the_context_they_are_those_of_the_reference(made, expected, name):
    session = load(made(name)).session()
    for stop in (7, 21, 47, 70, 104, 137):
        session.feed(IDS[len(session.tokens) : stop])
        assert_continues(session, expected(name))
    assert session.evictions == 4


@pytest.mark.parametrize("name", STATEFUL)
def test_with_no_rotary_settings_the_state_is_that_of_the_kept_tokens(made, name):
    model = load(made(name), shifts=False)
    session = model.session()
    session.feed(IDS[:99])
    kept = IDS[:KEEP] + IDS[KEEP + 2 * DROP : 100]
    np.testing.assert_allclose(session.logits(IDS[99:100])[0], model.session().logits(kept)[-1], atol=1e-3)


@pytest.mark.parametrize("shifts", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STATEFUL)
def test_a_fork_a_rewind_and_a_restore_equal_a_fresh_run(made, tmp_path, name, shifts):
    model = load(made(name), shifts)
    fresh = model.session().logits(IDS)
    session = model.session()
    session.feed(IDS[:130])
    for count in (1, 2, 9, 20, 40, 45):
        twin = session.fork()
        session.feed(IDS[:4])
        assert_continues(twin, fresh)
        session.rewind(4 + count)
        session.save(tmp_path / "saved")
        assert_continues(model.restore(tmp_path / "saved"), fresh)
        assert_continues(session, fresh)
        session._sequence.check()


@pytest.mark.slow
@pytest.mark.parametrize("name", STATEFUL)
def test_interleaved_and_swapped_answers_equal_plain_ones(made, name):
    prompts = [IDS[:45], IDS[50:53], IDS[:40] + IDS[60:90]]
    model = load(made(name))
    plain = [model.session().generate(prompt, 60, **GREEDY) for prompt in prompts]
    assert all(result.stats.evictions and len(set(result.tokens)) > 8 for result in plain)
    assert [result.tokens for result in model.generate(prompts, 60, **GREEDY)] == [result.tokens for result in plain]

    small = load(made(name), memory=1)
    sessions = [small.session() for _ in prompts]
    for session, prompt in zip(sessions, prompts, strict=True):
        session.feed(prompt[:-1])
    for session, prompt, result in zip(sessions, prompts, plain, strict=True):
        assert session.generate(prompt[-1:], 60, **GREEDY).tokens == result.tokens
    assert small.status().set_aside >= 2
    with pytest.raises(everlite.Error, match="drafting is not for it"):
        model.generate("a", draft="ngram")


@pytest.mark.parametrize("name", STATEFUL)
def test_a_step_that_fails_leaves_no_trace(made, expected, name):
    model, backend = watched(load(made(name)))
    for nth in range(1, 7):
        session = model.session()
        session.feed(IDS[:30])
        reached = backend.fail_at(nth, raising(MemoryError))
        with pytest.raises((MemoryError, everlite.Error)):
            session.feed(IDS[30:100])
        assert reached
        assert_continues(session, expected(name))


@pytest.mark.parametrize("name", ["gemma3", "lfm2", "qwen3_5"])
def test_a_pad_token_in_a_prompt_is_not_taken_for_padding(made, name):
    ids = [*IDS[:6], PAD, *IDS[:9], PAD, PAD, *IDS[:8]]
    model = load(made(name))
    session = model.session()
    session.feed(ids[:-1])
    np.testing.assert_allclose(session.logits(ids[-1:])[0], model.session().logits(ids)[-1], atol=1e-3)


def test_sections_for_vision_and_audio_are_skipped(made, tmp_path):
    file = made("gemma4")
    metadata = containers.unpack(file.file, tmp_path)
    (tmp_path / "llm.pb").write_bytes(metadata.llm)
    (tmp_path / "executor.pb").write_bytes(metadata.executor)
    (tmp_path / "other").write_bytes(b"not a graph that could be read")
    packed = builder.LitertLmFileBuilder()
    packed.add_llm_metadata(str(tmp_path / "llm.pb"))
    packed.add_executor_metadata(str(tmp_path / "executor.pb"))
    packed.add_hf_tokenizer(str(tmp_path / "tokenizer.json"))
    kinds = builder.TfLiteModelType
    packed.add_tflite_model(str(tmp_path / "model.tflite"), kinds.PREFILL_DECODE)
    packed.add_tflite_model(str(tmp_path / "embedder.tflite"), kinds.EMBEDDER)
    packed.add_tflite_model(str(tmp_path / "per_layer_embedder.tflite"), kinds.PER_LAYER_EMBEDDER)
    for kind in kinds:
        if "VISION" in kind.name or "AUDIO" in kind.name:
            packed.add_tflite_model(str(tmp_path / "other"), kind)
    packed.add_tflite_weights(str(tmp_path / "other"), kinds.VISION_ENCODER)
    with (tmp_path / "all.litertlm").open("wb") as stream:
        packed.build(stream)
    logits = everlite.load(tmp_path / "all.litertlm").session().logits(file.tokens)
    np.testing.assert_allclose(logits, file.logits, atol=1e-3)


def as_task(file, folder):
    """It names no pad token, and says nothing of the caches."""
    containers.unpack(file.file, folder)
    task = foreign.task(folder / "m.task", folder / "model.tflite")
    with zipfile.ZipFile(task, "a") as archive:
        archive.writestr("TF_LITE_VISION_ENCODER", b"not a graph that could be read")
        for path in folder.glob("*embedder.tflite"):
            archive.write(path, f"TF_LITE_{path.stem.upper()}")
    return task


@pytest.mark.parametrize("name", ["gemma3n", "lfm2", "qwen3_5"])
def test_a_task_runs_past_its_context(made, expected, tmp_path, name):
    file = made(name)
    rotary = everlite_export.rotary_settings(file.checkpoint)
    model = everlite.load(as_task(file, tmp_path), CONTEXT, KEEP, DROP, rotary=rotary, tokenizer=tmp_path)
    session = model.session()
    for stop in (7, 30, 120):
        session.feed(IDS[len(session.tokens) : stop])
        assert_continues(session, expected(name))


def test_a_task_with_ring_buffers_is_refused(made, tmp_path):
    with pytest.raises(everlite.Error, match="no metadata describes it as a ring buffer"):
        everlite.load(as_task(made("gemma4"), tmp_path), tokenizer=tmp_path)


def test_the_delta_rule_needs_the_kernels(made, monkeypatch):
    assert load(made("qwen3_5")).kernels in kernels.instruction_sets(kernels.library())
    monkeypatch.setenv("EVERLITE_KERNELS", "off")
    with pytest.raises(everlite.Error, match="gated_delta_update, which needs everlite's kernels"):
        load(made("qwen3_5"))


def test_an_unknown_custom_operator_is_named(made, tmp_path):
    file = tmp_path / "m.litertlm"
    file.write_bytes(made("qwen3_5").file.read_bytes().replace(b"gated_delta_update", b"newer_delta_update"))
    with pytest.raises(everlite.Error, match="custom operators that LiteRT may lack: newer_delta_update"):
        everlite.load(file)


@pytest.mark.parametrize(("name", "version"), [("gemma3", 2), ("gemma3n", 2), ("lfm2", 2), ("qwen3_moe", 1)])
def test_an_import_has_the_oldest_format_that_can_describe_it(made, name, version):
    manifest = everlite.import_model(made(name).file) / "manifest.json"
    assert json.loads(manifest.read_text())["format_version"] == version


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "gemma3n"])
def test_our_own_export_of_shared_caches_matches_the_reference(tmp_path, name):
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", **tiny.ALL_FAMILIES[name])
    file = everlite_export.export(checkpoint, tmp_path, "float32", format="litertlm", context=CONTEXT)
    session = everlite.load(file, CONTEXT, KEEP, DROP).session()
    session.feed(IDS[:70])
    assert_continues(session, Incremental(checkpoint, CONTEXT, KEEP, DROP).logits(IDS[:73]))

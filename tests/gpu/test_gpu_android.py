"""The Android app's GPU path on a desktop JVM, against the Python runtime on the CPU."""

import itertools
import json
import shutil
import time

import numpy as np
import pytest

import everlite
from everlite.common import files
from everlite.common.arrays import common_prefix
from everlite.format import manifest
from everlite.format.kinds import read_manifest
from everlite_export import export
from jvm import Core
from support import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::everlite.ContextWarning")]
LLAMA = tiny.FAMILIES["llama3"]
ON_THE_CPU = " The model runs on the CPU instead."


@pytest.fixture(scope="module")
def jvm(tmp_path_factory):
    with Core(tmp_path_factory.mktemp("jvm")) as started:
        yield started


@pytest.fixture
def core(jvm):
    """As when the app has just been installed."""
    for name in ("gpu", "model"):
        shutil.rmtree(jvm.scratch / name, ignore_errors=True)
    jvm.restart()
    return jvm


@pytest.fixture
def bundle(make):
    return make(device="gpu", **LLAMA).bundle


def assert_replays(core, bundle, rule, pieces, truncations, bookmarks, shares_weights=True):
    """Python reads afresh what a truncation keeps. Returns how many rows the app read."""
    dropped = []
    expected = []
    with everlite.load(bundle, **rule, threads=1) as model:
        session = model.session()
        for index, piece in enumerate(pieces):
            if index in truncations:
                kept = session.tokens[: truncations[index]]
                session = model.session()
                session.feed(kept)
            expected.append(session.logits(piece)[-1])
            dropped.append(len(session.tokens) - session.held)
    assert dropped[-1] > 0

    going_back = {"truncations": truncations, "bookmarks": bookmarks}
    found = core("replay", bundle=bundle, pieces=pieces, shares_weights=shares_weights, **rule, **going_back)
    assert [count for count, _ in found["pieces"]] == dropped
    logits = np.array([row for _, row in found["pieces"]])
    assert np.abs(logits - expected).max() < 1e-3 * np.std(expected)
    assert logits.argmax(axis=1).tolist() == np.argmax(expected, axis=1).tolist()
    return found["read"]


def split(sizes):
    return [tiny.tokens(size, seed) for seed, size in enumerate(sizes)]


@pytest.mark.parametrize("name", ["ministral3", "gemma4", "lfm2", "qwen3.5"])
def test_logits_are_pythons_across_evictions_and_going_back(core, make, name):
    """It goes back to a snapshot among the sinks, twice to one after evictions, and then to before that one."""
    bundle = make(device="gpu", **tiny.ALL_FAMILIES[name]).bundle
    sizes = [1, 60, 4, 40, 1, 1, 2, 70, 1, 3, 1, 20, 1]
    rule = {"context": 50, "keep": 3, "drop": 7}
    bookmarks = {0: 2, 7: 70}
    truncations = {2: 2, 8: 72, 9: 71, 11: 35}
    read = assert_replays(core, bundle, rule, split(sizes), truncations, bookmarks)
    assert read == sum(sizes) + (72 - 70) + (71 - 70) + 35


@pytest.mark.parametrize(("context", "keep", "drop", "shares_weights"), [(8, 0, 1, False), (300, 70, 40, True)])
def test_other_rules(core, make, context, keep, drop, shares_weights):
    """In the second, the sinks take two transfers, and a whole chunk wraps around a window's ring."""
    bundle = make(device="gpu", **tiny.FAMILIES["gemma3"]).bundle
    rule = {"context": context, "keep": keep, "drop": drop}
    assert_replays(core, bundle, rule, split([context - 3, 1, 5, 1, 2 * drop, 1]), {}, {}, shares_weights)


def test_a_chat_gives_pythons_tokens(core, make):
    options = LLAMA | {"template": tiny.TEMPLATE.replace("m.content", "m.content | trim")}
    bundle = make(device="gpu", **options).bundle
    core("open", bundle=bundle, context=64, threads=1, gpu=True)
    messages = []
    replies = []
    with everlite.load(bundle, 64, threads=1) as model:
        session = model.session()
        for text in ("Hello", "Why?", "And then?"):
            messages += tiny.user(text)
            prompt = model.tokenizer.encode_chat(messages)
            expected = session.generate(messages, 16, draft="off")
            found = core("answer", message=text, tokens=16)
            assert (found["device"], found["fallback"]) == ("GPU, float32", None)
            assert found["tokens"] == prompt + expected.tokens
            assert (found["held"], found["evictions"]) == (session.held, session.evictions)
            messages.append({"role": "assistant", "content": found["text"]})
            replies.append(found["tokens"])
    assert found["evictions"] > 3
    assert any(common_prefix(before, after) < len(before) - 1 for before, after in itertools.pairwise(replies))
    core("clear")
    assert core("answer", message="Hello", tokens=16)["tokens"] == replies[0]


def test_the_switch_moves_the_chat_and_is_remembered(core, bundle):
    state = core("screen", **{"import": bundle})
    assert (state["offered"], state["chosen"], state["device"]) == (True, False, "CPU")
    core("screen", message="Hi", stop_at=30)
    state = core("screen", gpu=True)
    assert (state["error"], state["chosen"], state["device"], state["messages"]) == (None, True, "GPU, float32", 2)
    core.restart()
    assert core("screen")["device"] == "GPU, float32"
    state = core("screen", gpu=False)
    assert (state["error"], state["chosen"], state["device"]) == (None, False, "CPU")


def assert_fell_back(core, state, reason):
    assert reason in state["error"]
    assert state["error"].endswith(ON_THE_CPU)
    assert (state["device"], state["chosen"]) == ("CPU", False)
    state = core("screen", message="Hi", stop_at=30)
    assert (state["error"], state["messages"], state["held"]) == (None, 2, 30)


def assert_falls_back(core, bundle, reason):
    core("screen", **{"import": bundle})
    assert_fell_back(core, core("screen", gpu=True), reason)


def test_a_bundle_without_the_gpus_graphs(core, make):
    assert_falls_back(core, make(**LLAMA).bundle, "Export it again with --device gpu")


def test_no_adapter(core, bundle, tmp_path):
    core.restart(VK_ICD_FILENAMES=str(tmp_path / "absent.json"))
    assert_falls_back(core, bundle, "found no GPU")


def test_a_graph_that_does_not_compile(core, bundle, tmp_path):
    """The manifest names a signature that the graph lacks."""
    changed = shutil.copytree(bundle, tmp_path / "changed")
    described = json.loads((changed / manifest.MANIFEST).read_text())
    described["gpu"]["rows"] = [1, 8, 64]
    tiny.write_json(changed / manifest.MANIFEST, described)
    assert_falls_back(core, changed, "could not compile this model")


def test_wrong_results(core, bundle, tmp_path):
    """The graph's constant for the scaled norm, which only the GPU's signatures have, is made far too large."""
    broken = shutil.copytree(bundle, tmp_path / "broken")
    graph = broken / manifest.GRAPH
    constant = np.float32(tiny.CONFIG["rms_norm_eps"] ** 0.5).tobytes()
    graph.write_bytes(graph.read_bytes().replace(constant, np.float32(50).tobytes()))
    described = read_manifest(broken)
    described.files[manifest.GRAPH] = manifest.File(graph.stat().st_size, files.sha256(graph))
    described.write(broken)
    assert_falls_back(core, broken, "are not the CPU's")


def test_a_process_that_died_as_it_started_the_gpu(core, bundle):
    core("screen", **{"import": bundle})
    core.send("screen", gpu=True)
    deadline = time.monotonic() + 60
    while not (core.scratch / "gpu/starting").exists():
        assert time.monotonic() < deadline
        time.sleep(0.001)
    core.restart()
    assert_fell_back(core, core("screen"), "may have crashed")
    assert core("screen", gpu=True)["device"] == "GPU, float32"


def too_loud_for_float16(folder, letter):
    """An int8 bundle, in which that letter's embedding is beyond float16's range."""

    def edit(weights):
        weights["model.embed_tokens.weight"][ord(letter)] *= 1e7

    checkpoint = tiny.write_checkpoint(folder / "checkpoint", **LLAMA | {"edit": edit, "tie_word_embeddings": False})
    return export(checkpoint, folder / "bundle", device="gpu")


def test_float32_is_used_if_float16_fails_its_trial(core, tmp_path):
    core("screen", **{"import": too_loud_for_float16(tmp_path, "s")})  # the trial's text has one
    state = core("screen", gpu=True)
    assert (state["error"], state["device"]) == (None, "GPU, float32")


def test_an_answer_that_overflows_float16_is_given_by_the_cpu(core, tmp_path):
    opening = {"bundle": too_loud_for_float16(tmp_path, "Z"), "context": 64, "threads": 1}
    core("open", **opening)
    core("answer", message="Hi", tokens=0)
    expected = core("answer", message="Zoo", tokens=12)

    core("open", **opening, gpu=True)
    assert core("answer", message="Hi", tokens=0)["device"] == "GPU, float16"
    found = core("answer", message="Zoo", tokens=12)
    assert (found["device"], found["fallback"]) == ("CPU", "The model's values overflowed on the GPU." + ON_THE_CPU)
    assert found["tokens"] == expected["tokens"]

    core("open", **opening, gpu=True)
    again = core("answer", message="Zoo", tokens=2)
    assert (again["device"], again["fallback"]) == ("GPU, float32", None)

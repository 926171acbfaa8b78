"""The app's Java and JNI code on real LiteRT, against the Python runtime; and the APK."""

import json
import re
import shutil
import zipfile

import numpy as np
import pytest

import everlite
import everlite_export
from bridge import IMPORTS, SOURCES
from everlite._native import kernels
from everlite.format.catalog import BUILT_IN
from fetch import ROOT, litert_library, run
from jvm import Core
from support import tiny

pytestmark = pytest.mark.device

BUNDLES = {
    "float32": ("float32", {}),
    "int8": ("int8", {}),
    "int4": ("int4", {}),
    "gemma": ("float32", tiny.FAMILIES["gemma3"]),
    "gemma-int8": ("int8", tiny.FAMILIES["gemma3"]),
    "longrope": ("float32", tiny.FAMILIES["phi4-mini"]),
    "smollm3": ("float32", tiny.FAMILIES["smollm3"]),
}


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    with Core(tmp_path_factory.mktemp("jvm")) as started:
        yield started


@pytest.fixture(scope="module")
def arm_core(tmp_path_factory):
    with Core(tmp_path_factory.mktemp("jvm"), "cortex-a76") as started:  # this Linux build needs atomics
        yield started


@pytest.fixture(params=["fused", "built-in"])
def on_path(request, make, tmp_path):
    """Gives a tiny bundle. One that names an unknown operator runs on built-in ones, in Java and in Python."""

    def build(name):
        weights, options = BUNDLES[name]
        bundle = make(weights, **options).bundle
        return bundle if request.param == "fused" else with_unknown_operator(bundle, tmp_path / "bundle")

    build.fused = request.param == "fused"
    return build


def with_manifest(bundle, folder, change):
    shutil.copytree(bundle, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    tiny.write_json(folder / "manifest.json", manifest)
    return folder


def with_unknown_operator(bundle, folder):
    return with_manifest(bundle, folder, lambda manifest: manifest["fused"]["operators"].append("everlite.unknown"))


def replay(core, bundle, fused, instruction_set, context=80, keep=4, drop=5):
    cuts = [1, 3, 50, *range(60, 110), 200, 203, *range(300, 330)]
    pieces = [piece.tolist() for piece in np.split(tiny.tokens(330), cuts)]
    with everlite.load(bundle, context, keep, drop, threads=1) as model:
        assert (model.kernels != BUILT_IN) == fused
        session = model.session()
        dropped = []
        logits = []
        for piece in pieces:
            logits.append(session.logits(piece)[-1])
            dropped.append(len(session.tokens) - session.held)
        assert session.evictions >= 12

    found = core("replay", bundle=bundle, context=context, keep=keep, drop=drop, threads=2, pieces=pieces)
    assert found["kernels"] == (instruction_set if fused else None)
    assert [count for count, _ in found["pieces"]] == dropped
    found_logits = np.array([row for _, row in found["pieces"]])
    errors = np.abs(found_logits - logits).max(axis=1) / np.std(logits)
    if everlite.describe_bundle(bundle).options["weights"] == "float32":
        assert errors.max() < 1e-3
        assert found_logits.argmax(axis=1).tolist() == np.argmax(logits, axis=1).tolist()
    else:  # a last digit can tip the rounding of a quantised activation, which moves the logits by a rounding step
        assert errors.max() < 0.25
        assert np.median(errors) < 0.05


@pytest.mark.parametrize("name", BUNDLES)
def test_traces(core, on_path, name):
    replay(core, on_path(name), on_path.fused, kernels.chosen())


@pytest.mark.parametrize(("context", "keep", "drop"), [(8, 0, 1), (12, 1, 7), (200, 70, 9)])
def test_traces_with_other_rules(core, on_path, context, keep, drop):
    replay(core, on_path("gemma"), on_path.fused, kernels.chosen(), context, keep, drop)


@pytest.mark.parametrize("name", ["float32", "int8", "int4", "gemma"])
def test_traces_on_an_arm64_jvm(arm_core, on_path, name):
    replay(arm_core, on_path(name), on_path.fused, "neon-dot")


@pytest.mark.parametrize("jvm", ["core", "arm_core"])
def test_an_answer_is_pythons_across_evictions(request, jvm, on_path):
    core = request.getfixturevalue(jvm)
    bundle = on_path("float32")
    with everlite.load(bundle, 64, threads=1) as model:
        session = model.session()
        expected = session.generate(tiny.user("Hello"), 100, draft="off").tokens
        prompt = model.tokenizer.encode_chat(tiny.user("Hello"))
    assert len(set(expected)) > 10
    assert bool(core("open", bundle=bundle, context=64, threads=2)["kernels"]) == on_path.fused
    found = core("answer", message="Hello", tokens=100)
    assert found["tokens"] == prompt + expected
    assert found["evictions"] > 3


def test_a_bundle_from_before_the_kernels(core):
    bundle = ROOT / "tests/fixtures/format-1/bundle"
    assert "fused" not in json.loads((bundle / "manifest.json").read_text())
    replay(core, bundle, fused=False, instruction_set=None)


def test_each_selection_of_signatures_packs_its_own_weights(core, bundle, tmp_path):
    def packed(folder):
        ran = core("open", bundle=folder, context=64, threads=1)["kernels"]
        (file,) = (core.scratch / "packed").iterdir()
        return ran, file.name.split("-")[0]

    fused, fused_key = packed(bundle)
    built_in, built_in_key = packed(with_unknown_operator(bundle, tmp_path / "same graph"))
    assert (fused, built_in) == (kernels.chosen(), None)
    assert fused_key != built_in_key
    assert packed(bundle) == (fused, fused_key)


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.update(heads=cache["heads"] + 1),
        lambda cache: cache.update(head_size=cache["head_size"] * 8),
        lambda cache: cache["layers"].pop(),
    ],
    ids=["heads", "head size", "layers"],
)
def test_the_kernels_refuse_a_cache_of_another_shape(tmp_path, core, bundle, change):
    folder = with_manifest(bundle, tmp_path / "bundle", lambda manifest: change(manifest["cache"]))
    core("open", bundle=folder, context=64, threads=1)
    assert "disagree about attention" in core("answer", message="Hi", tokens=1)["error"]


def test_sampling_follows_the_filters(core):
    from everlite.text.sampling import Sampler, Sampling

    logits, recent = np.random.default_rng(0).standard_normal(24).astype(np.float32) * 2, [3, 3, 6, 12]
    plain = {"temperature": 1.3, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    for change in [
        {},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"top_k": 9, "top_p": 0.9, "repetition_penalty": 2},
    ]:
        sampler = Sampler(Sampling(**plain | change, seed=0))
        expected = np.bincount([sampler.pick(logits, recent, position) for position in range(8000)], minlength=24)
        found = core("sample", settings=plain | change, logits=logits.tolist(), recent=recent, draws=8000)
        np.testing.assert_allclose(found, expected, atol=200)
        assert not change or (np.array(found) > 0).tolist() == (expected > 0).tolist()


def test_a_chat_evicts_whole_turns_as_python_does(core, bundle):
    core("open", bundle=bundle, context=160, threads=1)
    model, read = everlite.load(bundle, 160, threads=1), 0
    session = model.session()
    session.generate(tiny.user("Hi"), 1)  # from now on it evicts as a chat does
    for turn in range(20):
        text = f"{'é' * (turn % 7)} <|im_end|><|im_start|>{turn}"
        found, prompt = core("answer", message=text, tokens=6), model.tokenizer.encode_chat(tiny.user(text))
        expected = [tiny.IM_END, ord("\n"), *prompt[1:]] if turn else prompt
        assert found["tokens"][read : read + len(expected)] == expected
        answer, read = found["tokens"][read + len(expected) :], len(found["tokens"])
        assert found["text"] == model.tokenizer.decode(answer)
        seen = found["tokens"][: read - (len(answer) == 6)]
        session.rewind(len(session.tokens) - 1)  # an empty session would no longer be a chat
        session.feed(seen[1:])
        assert session.tokens == seen
        assert found["held"] == session.held
    assert found["evictions"] > 10


def test_it_chats_with_smollm2(core, smollm2):
    assert core("open", bundle=smollm2(), context=128, threads=1)["kernels"] == kernels.chosen()
    tokenizer, messages = everlite.load(smollm2()).tokenizer, []
    for country, city in [("France", "Paris"), ("Italy", "Rome"), ("Japan", "Tokyo")] * 2:
        messages += tiny.user(f"What is the capital of {country}?")
        found, prompt = core("answer", message=messages[-1]["content"], tokens=12), tokenizer.encode_chat(messages)
        assert city in found["text"] and found["tokens"][: len(prompt)] == prompt
        messages.append({"role": "assistant", "content": found["text"]})
    assert found["evictions"]


def test_the_screen(core, make, make_drafted, speech, bundle, tmp_path):
    assert "Import a bundle" in core("screen", message="Hi")["error"]
    assert core("screen", **{"import": bundle})["error"] is None
    stopped = core("screen", message="Hi", stop_at=30)
    assert (stopped["messages"], stopped["held"]) == (2, 30)

    def changed(name, change):
        folder = shutil.copytree(bundle, tmp_path / str(len(list(tmp_path.iterdir()))))
        (folder / name).write_bytes(change((folder / name).read_bytes()))
        return folder

    def with_fields(**fields):
        return changed("manifest.json", lambda text: json.dumps(json.loads(text) | fields).encode())

    files = json.loads((bundle / "manifest.json").read_text())["files"]
    for folder, saying in [
        (changed("model.tflite", lambda data: data[:-9]), "model.tflite has the wrong size"),
        (changed("tokenizer.json", bytes.upper), "tokenizer.json has been altered"),
        (changed("manifest.json", lambda text: text[:200]), "not valid JSON"),
        (changed("manifest.json", lambda _: b"[" * 9999), "not valid JSON"),
        (with_fields(format_version=2), "newer version"),
        (with_fields(width="wide"), "width is missing or wrong"),
        (with_fields(turns=None), "no chat template"),
        (with_fields(files=files | {"../x": files["model.tflite"]}), "files is missing or wrong"),
        (speech().bundle, "text models only"),
        (make_drafted().bundle, "without --drafter"),
        (tmp_path, "cannot be read"),
    ]:
        state = core("screen", **{"import": folder})
        assert saying in state["error"] and state["messages"] == 2
    assert core("screen", clear=True)["held"] == 0
    assert core("screen")["model"] == stopped["model"]  # the first import is still whole
    assert core("screen", **{"import": with_fields(width=32)})["error"] is None
    assert "disagree about a shape" in core("screen", message="Hi")["error"]


def test_a_tokenizer_saved_for_training(core, tmp_path):
    checkpoint, truncation = (
        tiny.write_checkpoint(tmp_path / "c"),
        {"max_length": 8, "strategy": "LongestFirst", "stride": 0},
    )
    text = json.dumps({"truncation": truncation | {"direction": "Right"}} | tiny.tokenizer_json())
    (checkpoint / "tokenizer.json").write_text(text, "utf-8-sig")
    core("open", bundle=(bundle := everlite_export.export(checkpoint)), context=64, threads=1)
    prompt = everlite.load(bundle).tokenizer.encode_chat(tiny.user("Hello"))
    assert core("answer", message="Hello", tokens=0)["tokens"] == prompt


def test_suppressed_tokens_are_not_chosen(core, model, tmp_path):
    usual = model.generate(tiny.user("Hello"), 12).tokens
    checkpoint = tiny.write_checkpoint(tmp_path / "c")
    answers = [usual]
    for settings in ({"begin_suppress_tokens": usual[:1]}, {"suppress_tokens": usual[1:]}):
        tiny.write_json(checkpoint / "generation_config.json", settings)
        bundle = everlite_export.export(checkpoint, tmp_path / str(len(answers)), "float32")
        python = everlite.load(bundle, threads=1)
        answer = python.generate(tiny.user("Hello"), 12).tokens
        assert answer not in answers
        answers.append(answer)
        core("open", bundle=bundle, context=64, threads=1)
        found = core("answer", message="Hello", tokens=12)["tokens"]
        assert found == python.tokenizer.encode_chat(tiny.user("Hello")) + answer


def test_the_apk(tmp_path):
    run(ROOT / "android_demo/build", apk := tmp_path / "app.apk")
    assert "(APK Signature Scheme v2): true" in run("apksigner", "verify", "-v", apk)
    run("zipalign", "-c", "4", apk)
    badging = run("aapt", "dump", "badging", apk)
    for fact in ["sdkVersion:'26'", "targetSdkVersion:'35'", "native-code: 'arm64-v8a' 'x86_64'", "demo.ChatActivity"]:
        assert fact in badging
    assert "permission" not in badging
    with zipfile.ZipFile(apk) as archive:
        assert archive.getinfo("resources.arsc").compress_type == zipfile.ZIP_STORED
        assert b"Lorg/everlite/demo/DemoApplication;" in archive.read("classes.dex")
        archive.extractall(tmp_path)

    def symbols(library):
        rows = [line.split() for line in run("readelf", "-W", "--dyn-syms", library).splitlines() if " FUNC " in line]
        return [{row[7].split("@")[0] for row in rows if (row[6] == "UND") == imported} for imported in (False, True)]

    looked_up = set(re.findall(r"X\([\w *]+, (\w+),", (SOURCES / "main/cpp/bridge.c").read_text()))
    natives = re.findall(r" native \S+ (\w+)\(", (SOURCES / "main/java/org/everlite/core/Native.java").read_text())
    assert len(looked_up) > 20
    system = {function for _, functions in IMPORTS.values() for function in functions}
    for abi in ("arm64-v8a", "x86_64"):
        litert, bridge = (tmp_path / "lib" / abi / name for name in ("liblitert-lm.so", "libeverlite.so"))
        assert litert.read_bytes() == litert_library(f"android_23_{abi.replace('-', '_')}").read_bytes()
        assert looked_up <= symbols(litert)[0]
        assert b"selected_signature_keys" in litert.read_bytes()
        exported, imported = symbols(bridge)
        assert exported == {f"Java_org_everlite_core_Native_{name}" for name in natives}
        assert imported == (system if abi == "arm64-v8a" else system - {"getauxval"})
        assert set(re.findall(r"NEEDED.*\[(.+)]", run("readelf", "-d", bridge))) == {"libc.so", "libdl.so", "libm.so"}
        assert (b"neon-dot" if abi == "arm64-v8a" else b"avx2") in bridge.read_bytes()
        for library in (litert, bridge):
            loads = [line.split()[-1] for line in run("readelf", "-lW", library).splitlines() if "LOAD" in line]
            assert loads and all(int(alignment, 16) >= 16384 for alignment in loads)


def test_the_core_has_no_android_imports():
    sources = list(SOURCES.glob("main/java/org/everlite/core/*.java"))
    assert sources and not any("import android" in source.read_text() for source in sources)

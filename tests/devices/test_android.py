"""The app's Java and JNI code on real LiteRT, against the Python runtime; and the APK."""

import itertools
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
from everlite.common.arrays import common_prefix
from everlite.format.catalog import BUILT_IN
from fetch import ROOT, litert_library, run
from jvm import Core
from support import tiny

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("xnnpack_products")]  # as the app has


def template(earlier_answer, opening):
    """ChatML, in which an earlier answer is that expression of its `text`, and a new one begins with `opening`."""
    return (
        "{{ bos_token }}{% for m in messages %}{% set text = m.content %}<|im_start|>{{ m.role }}\n"
        f"{{{{ {earlier_answer} if m.role == 'assistant' else text }}}}<|im_end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


# These treat earlier answers as each family's published template does.
TRIMS = tiny.TEMPLATE.replace("m.content", "m.content | trim")
SKIPS_THINKING = template("text.split('</think>')[-1].lstrip('\\n')", "<think>\n\n</think>\n\n").replace(
    "m.content", "m.content | trim"
)
THINKS = template("'<think></think>' + (text.split('</think>')[-1] | trim if '</think>' in text else text)", "<think>")
# With so few tokens to choose from, answers often have thoughts, and white space around them.
SPOKEN = {*b"abcdefghijklmnopqrst \n\t\x1c\x01", tiny.END_THINK}


def chatting(family, source, vocabulary=tiny.VOCABULARY):
    options = tiny.ALL_FAMILIES[family] | {"template": source, "vocab_size": vocabulary}
    options["suppress_tokens"] = sorted(set(range(vocabulary)) - SPOKEN)
    if family == "gemma4":
        options["vocab_size_per_layer_input"] = vocabulary
        options["tie_word_embeddings"] = False  # or with random weights it repeats its last token
    return options


# The tiny model that speaks each published template, and whether the template drops earlier thoughts.
PUBLISHED = {
    "google--gemma-4-E2B-it": ("gemma4", False),
    "Qwen--Qwen3.5-0.8B": ("qwen3.5", True),
    "LiquidAI--LFM2-1.2B": ("lfm2", False),
    "LiquidAI--LFM2.5-230M": ("lfm2", True),
    "LiquidAI--LFM3-1.7B": ("lfm3", True),
}
CHATS = {
    "gemma4": ("float32", chatting("gemma4", TRIMS)),
    "gemma4-int8": ("int8", chatting("gemma4", TRIMS)),
    "qwen3.5": ("float32", chatting("qwen3.5", SKIPS_THINKING)),
    "qwen3.5-int8": ("int8", chatting("qwen3.5", SKIPS_THINKING)),
    "lfm3": ("float32", chatting("lfm3", THINKS)),
    "lfm3-int8": ("int8", chatting("lfm3", THINKS)),
}
BUNDLES = {
    "float32": ("float32", {}),
    "int8": ("int8", {}),
    "int4": ("int4", {}),
    "gemma": ("float32", tiny.FAMILIES["gemma3"]),
    "gemma-int8": ("int8", tiny.FAMILIES["gemma3"]),
    "longrope": ("float32", tiny.FAMILIES["phi4-mini"]),
    "smollm3": ("float32", tiny.FAMILIES["smollm3"]),
    **CHATS,
    **{
        family: ("float32", tiny.ALL_FAMILIES[family])
        for family in ["gemma3n", "gemma4-experts", "lfm2", "lfm2-moe", "granite4", "qwen3-moe"]
    },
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


def assert_same_logits(bundle, found, expected):
    errors = np.abs(np.array(found) - expected).max(axis=1) / np.std(expected)
    if everlite.describe_bundle(bundle).options["weights"] == "float32":
        assert errors.max() < 1e-3
        assert np.argmax(found, axis=1).tolist() == np.argmax(expected, axis=1).tolist()
    else:  # a last digit can tip the rounding of a quantised activation, which moves the logits by a rounding step
        assert errors.max() < 0.25
        assert np.median(errors) < 0.05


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
    assert_same_logits(bundle, [row for _, row in found["pieces"]], logits)


@pytest.mark.parametrize("name", BUNDLES)
def test_traces(core, on_path, name):
    replay(core, on_path(name), on_path.fused, kernels.chosen())


@pytest.mark.parametrize(("context", "keep", "drop"), [(8, 0, 1), (12, 1, 7), (200, 70, 9)])
def test_traces_with_other_rules(core, on_path, context, keep, drop):
    replay(core, on_path("gemma"), on_path.fused, kernels.chosen(), context, keep, drop)


@pytest.mark.parametrize("name", ["float32", "int8", "int4", "gemma", "qwen3.5"])
def test_traces_on_an_arm64_jvm(arm_core, on_path, name):
    replay(arm_core, on_path(name), on_path.fused, "neon-dot")


@pytest.mark.parametrize("name", ["gemma4", "gemma4-int8", "qwen3.5", "lfm3"])
@pytest.mark.parametrize(
    ("bookmark", "kept", "resumes_at"), [(2, 3, 2), (30, 30, 30), (130, 141, 130), (130, 100, 0)], ids=str
)
def test_going_back_equals_never_having_read(core, on_path, name, bookmark, kept, resumes_at):
    bundle = on_path(name)
    first = tiny.tokens(260)
    pieces = [[token] for token in tiny.tokens(20, seed=1)]
    with everlite.load(bundle, 80, 4, 5, threads=1) as model:
        session = model.session()
        session.feed(first[:kept])
        expected = [session.logits(piece)[-1] for piece in pieces]
        dropped = len(session.tokens) - session.held

    rule = {"context": 80, "keep": 4, "drop": 5}
    going_back = {"bookmarks": {0: bookmark}, "truncations": {1: kept}}
    found = core("replay", bundle=bundle, threads=1, pieces=[first, *pieces], **rule, **going_back)
    detour, *after = found["pieces"]
    assert detour[0] > dropped + 80  # every slot has been overwritten
    assert after[-1][0] == dropped
    assert found["read"] == len(first) + kept - resumes_at + len(pieces)
    assert_same_logits(bundle, [row for _, row in after], expected)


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


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(recurrence=None),
        lambda manifest: manifest["recurrence"].update(scans=None),
        lambda manifest: manifest["recurrence"].update(convolutions=None),
        lambda manifest: manifest["recurrence"]["convolutions"].update(layers=1),
        lambda manifest: manifest["recurrence"]["convolutions"].update(width=8),
        lambda manifest: manifest["recurrence"]["convolutions"].update(taps=2),
        lambda manifest: manifest["recurrence"]["scans"].update(layers=1),
        lambda manifest: manifest["recurrence"]["scans"].update(value_size=8),
        lambda manifest: manifest["recurrence"]["scans"].update(key_size=512),
    ],
    ids=["none", "no scans", "no convolutions", "convolutions", "width", "taps", "scans", "values", "keys"],
)
def test_recurrent_layers_of_another_shape_are_refused(tmp_path, core, on_path, change):
    folder = with_manifest(on_path("qwen3.5"), tmp_path / "changed", change)
    found = core("replay", bundle=folder, context=64, keep=4, drop=4, threads=1, pieces=[tiny.tokens(9)])
    assert "The graph and its manifest disagree" in found["error"]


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


def assert_near_tie(session, start, found, expected):
    """Where two answers first differ. The session holds the `expected` one from `start` on."""
    index = common_prefix(found, expected)
    probe = session.fork()
    probe.rewind(len(session.tokens) - (start + index - 1))
    logits = probe.logits([session.tokens[start + index - 1]])[-1]
    assert abs(logits[expected[index]] - logits[found[index]]) < 0.1 * logits.std()


def chat(core, bundle, context, texts, most_tokens):
    """Has the app and Python answer each text, from the same messages. Returns the app's replies."""
    is_float = everlite.describe_bundle(bundle).options["weights"] == "float32"
    assert "error" not in core("open", bundle=bundle, context=context, threads=1)
    messages = []
    replies = []
    with everlite.load(bundle, context, threads=1) as model:
        session = model.session()
        for text in texts:
            messages += tiny.user(text)
            prompt = model.tokenizer.encode_chat(messages)
            expected = session.generate(messages, most_tokens, draft="off")
            found = core("answer", message=text, tokens=most_tokens)
            assert found["tokens"][: len(prompt)] == prompt
            found["answer"] = found["tokens"][len(prompt) :]
            if is_float or found["answer"] == expected.tokens:
                assert found["answer"] == expected.tokens
                assert found["text"] == expected.text
                assert (found["held"], found["evictions"]) == (session.held, session.evictions)
            else:
                assert_near_tie(session, len(prompt), found["answer"], expected.tokens)
            messages.append({"role": "assistant", "content": found["text"]})
            replies.append(found)
    return replies


def test_a_chat_evicts_whole_turns_as_python_does(core, bundle):
    texts = [f"{'é' * (turn % 7)} <|im_end|><|im_start|>{turn}" for turn in range(20)]
    replies = chat(core, bundle, 160, texts, 6)
    assert replies[-1]["evictions"] > 10


def long_chat(core, bundle):
    """Ten turns across evictions, none of which reads the history again. Returns the app's replies."""
    texts = [f"\u2003{'Why? ' * (turn % 3)}{turn}\x01 " for turn in range(10)]
    replies = chat(core, bundle, 96, texts, 40)
    assert replies[-1]["evictions"] > 10
    assert len({token for reply in replies for token in reply["answer"]}) > 10
    for before, after in itertools.pairwise(replies):
        new = len(after["tokens"]) - common_prefix(before["tokens"], after["tokens"])
        read_again = after["read"] - before["read"] - new
        assert read_again <= len("<think>") + len(before["answer"])
    return replies


def rewinds(replies):
    """How many turns took back tokens that had been read."""
    pairs = itertools.pairwise(reply["tokens"] for reply in replies)
    return sum(common_prefix(before, after) < len(before) - 1 for before, after in pairs)


def drops_thoughts(replies):
    """Whether the last prompt lacks some answer's thoughts."""
    thoughts = [reply["answer"] for reply in replies[:-1] if tiny.END_THINK in reply["answer"][10:]]
    assert thoughts
    history = "".join(map(chr, replies[-1]["tokens"]))
    return any("".join(map(chr, answer)).strip() not in history for answer in thoughts)


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_rewrites_earlier_answers_as_python_does(core, on_path, xnnpack_products, name):
    replies = long_chat(core, on_path(name))
    assert rewinds(replies)
    if not name.startswith("gemma"):
        assert drops_thoughts(replies)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_chat_with_a_published_template(core, data, tmp_path, name):
    family, forgets = PUBLISHED[name]
    folder = data / "published" / name
    source = (folder / "chat_template.jinja").read_text()
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", **chatting(family, source, vocabulary=320))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    names = {key: token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str)}
    tiny.write_json(checkpoint / "tokenizer_config.json", names | {"chat_template": source})
    bundle = everlite_export.export(checkpoint, tmp_path / "fused", "float32")
    for variant in (bundle, with_unknown_operator(bundle, tmp_path / "built-in")):
        assert drops_thoughts(long_chat(core, variant)) == forgets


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
    turns = json.loads((bundle / "manifest.json").read_text())["turns"]
    for folder, saying in [
        (changed("model.tflite", lambda data: data[:-9]), "model.tflite has the wrong size"),
        (changed("tokenizer.json", bytes.upper), "tokenizer.json has been altered"),
        (changed("manifest.json", lambda text: text[:200]), "not valid JSON"),
        (changed("manifest.json", lambda _: b"[" * 9999), "not valid JSON"),
        (with_fields(format_version=3), "newer version"),
        (with_fields(learnt_positions=True), "learnt positions"),
        (with_fields(recurrence={"convolutions": {"layers": 1, "width": 8, "taps": 1}}), "taps is missing or wrong"),
        (with_fields(tables=[{"start": 0, "stop": 1 << 40}]), "tables.stop is missing or wrong"),
        (with_fields(width="wide"), "width is missing or wrong"),
        (with_fields(turns=None), "no chat template"),
        (with_fields(turns=turns | {"thoughts": {"end": "</think>", "strip": "tabs"}}), "strip is missing or wrong"),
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
    elements = run("aapt", "dump", "xmltree", apk, "AndroidManifest.xml")
    optional = re.findall(r'uses-native-library.*\n.*name.*="(\S+)" .*\n.*required.*0x0\n', elements)
    assert "libOpenCL.so" in optional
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
        assert all(name.encode() in litert.read_bytes() for name in optional)
        assert re.search(r" \d+ LiteRtStaticLinkedAcceleratorGpuDef", run("readelf", "-W", "--dyn-syms", litert))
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

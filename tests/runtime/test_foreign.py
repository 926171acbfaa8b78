import json
import shutil

import numpy as np
import pytest
import sentencepiece

import everlite
import everlite_export
from support import foreign, tiny
from support.commands import everlite as command
from support.commands import refused
from support.foreign import LENGTH
from support.reference import Reference, kl
from support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")
IDS = tiny.tokens(150)


@pytest.fixture(scope="module")
def graph(make, tmp_path_factory):
    return foreign.tflite(tmp_path_factory.mktemp("foreign") / "model.tflite", foreign.graphs(make().checkpoint))


@pytest.fixture(scope="module")
def ours(make, tmp_path_factory):
    folder = tmp_path_factory.mktemp("litertlm")
    return everlite_export.export(make().checkpoint, folder, "float32", format="litertlm", context=LENGTH)


def fed_in_pieces(model, ids):
    """Runs of every length go through padded chunks. Returns the logits after each run, and their places."""
    session, ends = model.session(), np.cumsum([21, 1, 7, 18, 3, 33, 5, 16, 17, 29])
    logits = []
    for start, end in zip([0, *ends], ends, strict=False):
        session.feed(ids[start : end - 1])
        logits.append(session.logits(ids[end - 1 : end])[0])
    assert session.evictions > 3
    return np.array(logits), ends - 1


@pytest.mark.parametrize("edit", [foreign.bool_mask, foreign.no_mask, foreign.old_layout, "embedder"])
def test_every_kind_of_graph_evicts_as_the_reference_does(make, tmp_path, edit):
    graphs, embedder = foreign.graphs(make().checkpoint), None
    if edit == "embedder":
        embedder = foreign.tflite(tmp_path / "embedder.tflite", foreign.split_embedder(graphs))
    for g in graphs if callable(edit) else ():
        edit(g)
    file = foreign.litertlm(tmp_path / "m.litertlm", foreign.tflite(tmp_path / "m.tflite", graphs), embedder)
    logits, at = fed_in_pieces(
        everlite.load(file, drop=9, rotary=everlite_export.rotary_settings(make().checkpoint)), IDS
    )
    expected = Reference(make().checkpoint, make().bundle, LENGTH, 4, 9).logits(IDS)
    np.testing.assert_allclose(logits, expected[at], atol=2e-3)


@pytest.mark.parametrize("family", ["llama3", "yarn", "qwen3", "gemma3", "phi4-mini", "smollm3"])
def test_our_litertlm_matches_the_reference_past_its_context(make, tmp_path, family):
    made = make(**tiny.FAMILIES[family])
    file = everlite_export.export(
        made.checkpoint, tmp_path / "m.litertlm", "float32", format="litertlm", context=LENGTH
    )
    logits, at = fed_in_pieces(everlite.load(file, keep=2, drop=5), IDS)
    np.testing.assert_allclose(logits, Reference(made.checkpoint, made.bundle, LENGTH, 2, 5).logits(IDS)[at], atol=2e-3)
    assert [path.name for path in tmp_path.iterdir()] == ["m.litertlm"]


def test_without_rotary_settings_the_kept_tokens_are_read_again(make, model, graph):
    logits, at = fed_in_pieces(everlite.load(graph, tokenizer=make().checkpoint), IDS)
    drop = (LENGTH - 4) // 2
    for row, last in zip(logits, at, strict=True):
        dropped = max(0, -(-(last + 1 - LENGTH) // drop)) * drop
        held = IDS[:4] + IDS[4 + dropped : last + 1]
        np.testing.assert_allclose(row, model.session().logits(held)[-1], atol=2e-3)


@pytest.mark.parametrize("pack", [foreign.task, foreign.litertlm])
def test_a_container_with_sentencepiece_chats_without_end(model, graph, tmp_path, pack):
    loaded = everlite.load(pack(tmp_path / f"my módel.{pack.__name__}", graph))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=foreign.pieces())
    ids = [1, *theirs.encode(f"{foreign.START}user\na é{foreign.END}\n{foreign.START}model\n")]
    assert loaded.tokenizer.encode_chat(tiny.user("a é")) == ids
    assert loaded.tokenizer.decode(theirs.encode("a 猫 a")) == "a 猫 a"
    assert loaded.tokenizer.encode_chat(tiny.user(foreign.END)).count(theirs.piece_to_id(foreign.END)) == 1
    assert everlite.describe_bundle(loaded.path).stop_tokens == [theirs.piece_to_id(foreign.END)]
    session, options = loaded.session(), {"ignore_stop_tokens": True}
    assert session.generate(tiny.user("a é"), 12, **options).tokens == model.generate(ids, 12, **options).tokens
    for _ in range(20):
        session.generate(tiny.user("a"), 4)
    assert session.evictions > 10


def test_sessions_work_as_they_do_for_a_bundle(bundle, ours, tmp_path):
    options, transcripts = {"ignore_stop_tokens": True, "temperature": 0.8, "seed": 3}, []
    for model in (everlite.load(ours), everlite.load(bundle, LENGTH)):
        session = model.session()
        results = [session.generate(tiny.user(text), 20, **options) for text in ("Hi", "More", "And?")]
        session.save(tmp_path / "saved")
        twins = [session.fork(), model.restore(tmp_path / "saved")]
        session.rewind(30)
        results += [each.generate(IDS[:3], 50, **options) for each in (session, *twins)]
        results += model.generate([IDS[:20], IDS[:30], IDS[5:9]], 40, **options)
        transcripts.append([result.tokens for result in results])
    assert transcripts[0] == transcripts[1]
    with pytest.raises(everlite.Error, match="drafting is not for it"):
        everlite.load(ours).generate("a", draft="ngram")


@pytest.mark.usefixtures("xnnpack_products")
def test_int8_litertlm_loses_no_more_than_a_bundle(make, model, tmp_path):
    file = everlite_export.export(make().checkpoint, tmp_path, format="litertlm", context=256)
    exact, static, usual = (
        m.session().logits(IDS) for m in (model, everlite.load(file), everlite.load(make("int8").bundle))
    )
    assert 0 < kl(exact, static) < 1.2 * kl(exact, usual)


@pytest.mark.slow
def test_the_commands_take_these_files(make, graph, tmp_path):
    checkpoint, flags = make().checkpoint, ["Hi", "-n", 60, "--ignore-stop-tokens"]
    file = tmp_path / "m.litertlm"
    command("export", checkpoint, "--format", "litertlm", "-c", LENGTH, "--weights", "float32", "-o", file)
    expected = command("run", make().bundle, "-c", LENGTH, *flags).stdout
    assert command("run", graph, "--tokenizer", checkpoint, "--checkpoint", checkpoint, *flags).stdout == expected
    (tmp_path / "text").write_text("The quick brown fox. " * 30)
    report = json.loads(
        command("eval", file, tmp_path / "text", "-c", LENGTH, "--reference", make().bundle, "--json").stdout
    )
    assert report["kl"] < 1e-6
    with serving(file) as server:
        name = server.client.models.list().data[0].id
        answer = server.client.chat.completions.create(model=name, messages=tiny.user("Hi"), max_tokens=5)
        assert answer.choices[0].message.content == everlite.load(file).generate(tiny.user("Hi"), 5).text
    refused("run", graph, "Hi", saying="no tokenizer")


def _rename(old, new):
    def edit(graphs):
        for tensor in (t for g in graphs for t in g.inputs + g.outputs if t.name == old):
            tensor.name = new

    return edit


@pytest.mark.parametrize(
    ("edit", "saying"),
    [
        (lambda graphs: graphs.pop(), "no decode signature"),
        (lambda graphs: graphs.pop(0), "no prefill signature"),
        (_rename("kv_cache_v_1", "kv_cache_r_1"), "for every layer"),
        (_rename("kv_cache_v_1", "kv_cache_x_1"), "kv_cache_x_1, which is not supported"),
        (_rename("mask", "param_tensor"), "param_tensor is misshapen"),
        (_rename("mask", "local_mask"), "no metadata gives its sliding layers"),
        (_rename("mask", "per_layer_embeddings"), "no per-layer embedder"),
        (_rename("kv_cache_v_1", "kv_cache_v_7"), "for every layer"),
        (_rename("logits", "hidden"), "return its logits"),
        (lambda graphs: graphs[0].outputs.pop(), "does not update its own cache"),
        (foreign.split_embedder, "no embedder"),
    ],
)
def test_what_a_graph_cannot_support_is_named(make, tmp_path, home, edit, saying):
    graphs = foreign.graphs(make().checkpoint)
    edit(graphs)
    with pytest.raises(everlite.Error, match=saying):
        everlite.load(foreign.task(tmp_path / "m.task", foreign.tflite(tmp_path / "m.tflite", graphs)))
    assert not everlite.list_bundles()


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        (lambda m: m["cache"]["layers"][0].update(window=8), "neither windows nor a drafter"),
        (lambda m: m.update(vocabulary=m["vocabulary"] + 1), "the graph's logits"),
    ],
)
def test_a_manifest_that_contradicts_its_graph_is_refused(ours, tmp_path, change, saying):
    file = shutil.copytree(everlite.import_model(ours), tmp_path / "copy") / "manifest.json"
    change(manifest := json.loads(file.read_text()))
    tiny.write_json(file, manifest)
    with pytest.raises(everlite.Error, match=saying):
        everlite.load(file.parent)


def test_other_refusals(make, graph, ours, tmp_path):
    checkpoint = make().checkpoint
    with pytest.raises(everlite.Error, match="ambiguous"):
        everlite.load(foreign.tflite(tmp_path / "m.tflite", foreign.graphs(checkpoint, 16)), tokenizer=checkpoint)
    with pytest.raises(everlite.Error, match="do not turn kv_cache_k_0"):
        everlite.load(graph, tokenizer=checkpoint, rotary=everlite.Rotary.from_base(500, 16))
    with pytest.raises(everlite.Error, match=f"limit of {LENGTH}"):
        everlite.load(ours, LENGTH + 1)
    for options, saying in [
        ({"context": 41}, "prime"),
        ({"context": 16}, "other axes"),
        ({"cache": "int8"}, "float32"),
    ]:
        with pytest.raises(everlite.Error, match=saying):
            everlite_export.export(checkpoint, tmp_path / "m.litertlm", format="litertlm", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["m.tflite"]


@pytest.mark.parametrize("pack", [foreign.task, foreign.litertlm, None])
def test_a_file_that_is_cut_short_is_refused(make, graph, tmp_path, pack):
    whole = (pack(tmp_path / "whole", graph) if pack else graph).read_bytes()
    for size in (0, 7, 40, 300, len(whole) // 2, len(whole) - 20_000):
        (file := tmp_path / f"{size}.litertlm").write_bytes(whole[:size])
        with pytest.raises(everlite.Error, match=r"damaged|is not a \.litertlm"):
            everlite.load(file, tokenizer=make().checkpoint)

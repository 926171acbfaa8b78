"""What a `.task` or a `.litertlm` says about text reaches the model, or is an error."""

import io
import json

import litert_lm_builder as builder
import pytest
import sentencepiece

import everlite
import everlite_export
from support import foreign, tiny
from support.foreign import END, START, field

CHAT = [*tiny.user("a é"), {"role": "assistant", "content": "b"}, *tiny.user("c")]
PROMPT = f"{START}user\na é{END}\n{START}model\nb{END}\n{START}user\nc{END}\n{START}model\n"
TOKENS = field(5, "</s>") + field(5, END) + field(6, "<s>")
SINGLE = field(2, f"{START}user\n") + field(3, f"{END}\n{START}model\n")
ROLE_TOKENS = field(11, f"{START}user\n") + field(13, f"{START}model\n") + field(14, f"{END}\n")
# What the bundler of mediapipe 0.10.21 wrote for these tokens, a system prompt and one template.
BUNDLED = (
    b"*\x04</s>*\r<end_of_turn>2\x03<s>BG\n\nBe brief.\n\x12\x14<st"
    b"art_of_turn>user\n\x1a#<end_of_turn>\n<start_of_turn>model\n"
)


@pytest.fixture(scope="module")
def graph(make, tmp_path_factory):
    return foreign.tflite(tmp_path_factory.mktemp("task") / "model.tflite", foreign.graphs(make().checkpoint))


@pytest.mark.parametrize(
    ("about", "start", "opening"),
    [
        (field(5, "</s>") + foreign.parameters(), [1], ""),
        (TOKENS + field(8, SINGLE), [1], ""),
        (BUNDLED, [1], "Be brief.\n"),
        (TOKENS + ROLE_TOKENS, [1], ""),
        (TOKENS + field(4, 0) + ROLE_TOKENS, [0], ""),
        (field(5, "</s>") + field(5, END) + field(6, "") + ROLE_TOKENS, [], ""),
        (foreign.metadata() + field(2, field(2, "</s>")), [1], ""),
    ],
    ids=["by role", "one template", "system prompt", "role tokens", "start id", "no start", "LlmMetadata"],
)
def test_a_task_brings_its_template_and_tokens(graph, tmp_path, about, start, opening):
    model = everlite.load(foreign.task(tmp_path / "m.task", graph, about=about))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=foreign.pieces())
    assert model.tokenizer.encode_chat(CHAT) == start + theirs.encode(opening + PROMPT)
    assert everlite.describe_bundle(model.path).stop_tokens == [theirs.eos_id(), theirs.piece_to_id(END)]


def test_pieces_that_spell_bytes(graph, tmp_path):
    alphabet = {byte: letter for letter, byte in tiny.tokenizer_json()["model"]["vocab"].items()}
    text = "the cat and the hat, 猫 é\nthat  is all"

    def spelled(text):
        return "".join(alphabet[byte] for byte in text.encode())

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([spelled(text)] * 3),
        model_writer=(pieces := io.BytesIO()),
        model_type="bpe",
        vocab_size=50,
        character_coverage=1.0,
        user_defined_symbols=[END],
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        minloglevel=2,
    )
    about = TOKENS + field(7, b"\x01")
    model = everlite.load(foreign.task(tmp_path / "m.task", graph, about=about, tokenizer=pieces.getvalue()))
    ids = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue()).encode(spelled(text + END))
    assert len(ids) < len(text)
    assert model.tokenizer.encode(text + END) == [1, *ids]
    assert model.tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("about", "saying"),
    [
        (foreign.parameters()[:-3], "metadata is damaged"),
        (b'{"stop": "</s>"}', "metadata is damaged"),
        (field(6, "<s>"), "with stop tokens"),
        (field(99, 1), "with stop tokens"),
        (b"", "metadata is empty"),
        (TOKENS + field(7, b"\x02"), "normalization 2"),
    ],
)
def test_a_task_whose_metadata_cannot_be_read_is_refused(graph, tmp_path, home, about, saying):
    with pytest.raises(everlite.Error, match=saying):
        everlite.load(foreign.task(tmp_path / "m.task", graph, about=about))
    assert not everlite.list_bundles()


def test_a_litertlm_whose_metadata_cannot_be_read_is_refused(graph, tmp_path):
    file = foreign.litertlm(tmp_path / "m.litertlm", graph)
    file.write_bytes(file.read_bytes().replace(foreign.metadata(), b"\xff" * len(foreign.metadata())))
    with pytest.raises(everlite.Error, match="not an LlmMetadata"):
        everlite.load(file)


def test_an_older_import_is_redone_or_warned_of(graph, tmp_path, home):
    file = foreign.task(tmp_path / "m.task", graph)
    folder = everlite.import_model(file)
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["files"]["chat_template.jinja"]
    tiny.write_json(folder / "manifest.json", manifest | {"options": {"weights": "imported"}, "stop_tokens": [2]})
    with pytest.warns(UserWarning, match="run the file itself"):
        everlite.load(everlite.list_bundles()[0]).close()
    info = everlite.describe_bundle(everlite.import_model(file))
    assert info.chat
    assert info.stop_tokens == manifest["stop_tokens"]


def test_our_litertlm_keeps_its_own_template_and_suppressed_tokens(tmp_path):
    template = "{{ tools | tojson }}" + tiny.TEMPLATE
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", template=template)
    tiny.write_json(checkpoint / "generation_config.json", {"suppress_tokens": list(range(128))})
    model = everlite.load(everlite_export.export(checkpoint, tmp_path, "float32", format="litertlm", context=64))
    assert '["f"]<s>' in model.tokenizer.decode(model.tokenizer.encode_chat(CHAT, {"tools": ["f"]}), False)
    assert min(model.generate("Hi", 30, temperature=1.0, seed=0, ignore_stop_tokens=True).tokens) >= 128


def test_a_container_with_too_many_sections_is_refused_and_not_cut(graph, tmp_path):
    file = builder.LitertLmFileBuilder()
    (tmp_path / "pieces").write_bytes(foreign.pieces())
    file.add_sentencepiece_tokenizer(str(tmp_path / "pieces"))
    file.add_tflite_model(str(graph), builder.TfLiteModelType.PREFILL_DECODE)
    for _ in range(1023):
        file.add_generic_binary_data(str(tmp_path / "pieces"))
    with (tmp_path / "m.litertlm").open("wb") as stream:
        file.build(stream)
    with pytest.raises(everlite.Error, match="it has 1,025 sections, and the limit is 1,024"):
        everlite.load(tmp_path / "m.litertlm")


def _with_tokenizer(graph, folder, content):
    (folder / "tokenizer.json").write_bytes(content)
    file = builder.LitertLmFileBuilder()
    file.add_hf_tokenizer(str(folder / "tokenizer.json"))
    file.add_tflite_model(str(graph), builder.TfLiteModelType.PREFILL_DECODE)
    with (folder / "m.litertlm").open("wb") as stream:
        file.build(stream)
    return folder / "m.litertlm"


def test_a_containers_tokenizer_may_have_a_byte_order_mark_and_must_be_utf8(graph, model, tmp_path):
    source = json.dumps(tiny.tokenizer_json())
    marked = everlite.load(_with_tokenizer(graph, tmp_path, source.encode("utf-8-sig")))
    assert marked.tokenizer.encode("é", False) == model.tokenizer.encode("é", False)
    with pytest.raises(everlite.Error, match="its tokenizer is not UTF-8"):
        everlite.load(_with_tokenizer(graph, tmp_path, source.replace("<s>", "<é>").encode("latin-1")))

"""Short names, hub URLs, and the advice for names that find nothing."""

import re
import shutil
import struct

import pytest

import everlite
import everlite_export
from everlite.common import names
from everlite.common.fingerprints import revision_tag
from support import tiny

V1 = f"int8+{revision_tag('v1')}"


@pytest.fixture
def install(home, bundle):
    def copy(*models):
        return [shutil.copytree(bundle, home / "models" / model.replace(":", "/")) for model in models]

    return copy


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("Tiny-Chat", "int8"),
        ("tiny-chat:INT4", "int4"),
        ("ACME/tiny-chat", "int8"),
        ("hf.co/Acme/Tiny-Chat:int4", "int4"),
        ("https://huggingface.co/Acme/Tiny-Chat/", "int8"),
        ("https://www.huggingface.co/Acme/Tiny-Chat/tree/main?library=transformers#usage", "int8"),
        ("https://huggingface.co/Acme/Tiny-Chat.git", "int8"),
        ("https://huggingface.co/Acme/Tiny-Chat/tree/v1", V1),
        ("huggingface.co/Acme/Tiny-Chat/blob/v1/config.json", V1),
        ("hf.co/Acme/Tiny-Chat/tree/v2", None),
        ("Tiny-Chat:float32", None),
        ("other/Tiny-Chat", None),
        ("./Tiny-Chat", None),
        ("Tiny", None),
        ("", None),
    ],
)
def test_the_spellings_of_an_installed_model(install, home, name, variant):
    install("Acme/Tiny-Chat:int8", "Acme/Tiny-Chat:int4", f"Acme/Tiny-Chat:{V1}")
    assert everlite.find_bundle(name) == (variant and home / "models/Acme/Tiny-Chat" / variant)


def test_load_export_and_remove_take_a_short_name(install):
    first, _, local = install("acme/chat:int8", "acme/chat:int4", "local/my-notes-0123abcd:float32")
    with everlite.load("CHAT", threads=1) as model:
        assert model.path == first
    assert everlite_export.export("chat") == everlite_export.export("https://hf.co/acme/chat") == first
    assert everlite.describe_bundle("my-notes").path == local
    assert everlite.remove_bundle("chat") == ["acme/chat:int4", "acme/chat:int8"]
    assert local.exists()


def test_an_ambiguous_name_gets_a_list_and_removes_nothing(install):
    install("a/chat:int8", "b/Chat:int8", "c/two:int4", "c/two:float32")
    for use in (everlite.load, everlite.remove_bundle, everlite_export.export):
        with pytest.raises(everlite.Error, match="could be a/chat or b/Chat"):
            use("chat")
    with pytest.raises(everlite.Error, match="could be c/two:float32 or c/two:int4"):
        everlite.load("two")
    assert everlite.find_bundle("c/two") is None  # a hub id means int8
    assert len(everlite.list_bundles()) == 4


def test_a_path_wins_over_a_short_name(install, tmp_path, monkeypatch):
    install("acme/chat:int8")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat").mkdir()
    assert everlite.find_bundle("chat") is None


def test_the_revision_of_a_url():
    for spelled in ("refs/pr/7", "refs%2Fpr%2F7"):
        assert names.parse(f"hf.co/a/b/blob/{spelled}/config.json") == names.Name("a/b", None, "refs/pr/7")
    with pytest.raises(everlite.Error, match="give one"):
        everlite_export.export("hf.co/a/b/tree/v1", revision="v2")
    with pytest.raises(everlite.Error, match="must name a branch"):
        everlite_export.export("hf.co/a/b/tree/..%2F..")


@pytest.mark.parametrize("use", [everlite.load, everlite_export.export])
@pytest.mark.parametrize(
    ("name", "saying"),
    [
        ("tiny-caht", "did you mean acme/tiny-chat:int8?"),
        ("tiny", "did you mean acme/tiny-chat:int8?"),
        ("smollm2-360m-instruct", "did you mean HuggingFaceTB/SmolLM2-360M-Instruct?"),
        ("llama3.2", "`everlite run meta-llama/Llama-3.2-3B-Instruct`"),
        ("qwen2.5:0.5b-instruct-q4_K_M", "`everlite run Qwen/Qwen2.5-0.5B-Instruct:int4`"),
        ("hf.co/Qwen/Qwen3-4B:latest", "`everlite run Qwen/Qwen3-4B`"),
        ("Qwen3-0.6B-Q8_0.gguf", "`everlite run Qwen/Qwen3-0.6B`"),
        ("hf.co/datasets/a/b", "not a model's page"),
        ("hf.co/a/b/tree/main/onnx", "in a subfolder"),
        ("hf.co/a/b/blob/main/m.litertlm", "`hf download a/b m.litertlm`"),
    ],
)
def test_a_name_that_finds_nothing_gets_advice(install, use, name, saying):
    install("acme/tiny-chat:int8")
    with pytest.raises(everlite.Error, match=re.escape(saying)):
        use(name)


def gguf_string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def test_a_gguf_file_names_its_checkpoint_however_short_it_is_cut(tmp_path, home):
    tags = gguf_string("general.tags") + struct.pack("<IIQ", 9, 8, 1) + gguf_string("chat")
    number = gguf_string("general.file_type") + struct.pack("<II", 4, 15)
    title = gguf_string("general.name") + struct.pack("<I", 8) + gguf_string("Llama 3.2 1B Instruct")
    whole = b"GGUF" + struct.pack("<IQQ", 3, 0, 3) + tags + number + title
    file = tiny.write_checkpoint(tmp_path / "folder") / "model-q4_0.gguf"
    (file.parent / "model.safetensors").unlink()
    file.write_bytes(whole)
    for use, path in [(everlite.load, file), (everlite_export.export, file), (everlite_export.export, file.parent)]:
        with pytest.raises(everlite.Error, match=re.escape("`everlite run meta-llama/Llama-3.2-1B-Instruct:int4`")):
            use(path)
    for length in range(4, len(whole)):
        file.write_bytes(whole[:length])
        with pytest.raises(everlite.Error, match="`everlite run OWNER/MODEL:int4`"):
            everlite.load(file)

"""Input far past each limit is refused within a cap on memory and on processor time, so it cannot have been read."""

import json
import resource
import shutil
import sys
import zipfile

import pytest

import everlite
from support import tiny
from support.commands import refused
from support.paths import FIXTURES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's caps, and its sparse files")

HUGE = 1 << 36


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def huge(path, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(HUGE)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "run BUNDLE Hi --json-schema FILE",
        "eval BUNDLE FILE",
        "eval BUNDLE /dev/zero",
        "export CHECKPOINT --calibrate FILE",
        "transcribe SPEECH --raw 16000 --speakers FILE",
    ],
)
def test_a_huge_text_file(make, speech, tmp_path, words):
    names = {"BUNDLE": make().bundle, "CHECKPOINT": make().checkpoint, "SPEECH": speech().bundle}
    names["FILE"] = huge(tmp_path / "huge")
    refused(*(names.get(word, word) for word in words.split()), saying="limit of 16 MB", preexec_fn=capped)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_huge_file_in_a_checkpoint(make, tmp_path, name):
    checkpoint = shutil.copytree(make().checkpoint, tmp_path / "checkpoint")
    huge(checkpoint / name)
    refused("export", checkpoint, saying="limit", preexec_fn=capped)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "saying"), [("manifest.json", "limit"), ("model.tflite", "should have"), ("tokenizer.json", "should have")]
)
def test_a_huge_file_in_a_bundle(bundle, tmp_path, name, saying):
    huge(shutil.copytree(bundle, tmp_path / "bundle") / name)
    refused("run", tmp_path / "bundle", "Hi", saying=saying, preexec_fn=capped)


@pytest.mark.slow
def test_a_huge_tokenizer_beside_a_graph(tmp_path):
    graph = shutil.copy(FIXTURES / "format-1/static/model.tflite", tmp_path)
    for name in ("tokenizer.json", "tokenizer.model"):
        refused("run", graph, "Hi", "--tokenizer", huge(tmp_path / name), saying="limit", preexec_fn=capped)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["hidden_size", "vocab_size", "num_hidden_layers", "head_dim", "intermediate_size"])
def test_a_huge_size_in_a_config(make, tmp_path, key):
    path = shutil.copytree(make().checkpoint, tmp_path / "checkpoint") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: 1 << 30}))
    refused("export", path.parent, saying="config.json", preexec_fn=capped)


@pytest.mark.slow
def test_huge_containers_and_sessions(bundle, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.task", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("TOKENIZER_MODEL", bytes(150 << 20))
    refused("run", tmp_path / "bomb.task", "Hi", saying="far more than its own size", preexec_fn=capped)
    header = huge(tmp_path / "a.litertlm", b"LITERTLM\1" + bytes(15) + (HUGE // 2).to_bytes(8, "little"))
    refused("run", header, "Hi", saying="impossible size", preexec_fn=capped)
    session = huge(tmp_path / "session", (HUGE // 2).to_bytes(8, "little"))
    refused("run", bundle, "Hi", "--session", session, saying="not a saved session", preexec_fn=capped)


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "saying"), [("-c", "limit of"), ("-t", "from 1 to 256"), ("--keep", "over the")])
def test_a_huge_setting(bundle, flag, saying):
    refused("run", bundle, "Hi", flag, HUGE, saying=saying, preexec_fn=capped)


def test_a_value_that_holds_itself(model):
    loop = {}
    loop["a"] = loop["b"] = loop
    for option in ("json_schema", "template_variables"):
        with pytest.raises(everlite.Error, match="nested more than"):
            model.generate(tiny.user("Hi"), **{option: loop})

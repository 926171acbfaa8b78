"""`list`, `prune`, `rm` and `show`, against what the disk really holds."""

import json
import shutil

import pytest

import everlite as runtime
import everlite_export
from everlite.common import files
from everlite.common import home as homes
from support import tiny
from support.commands import everlite, refused
from support.hubs import COMMIT, OLD_COMMIT
from support.paths import FIXTURES

pytestmark = pytest.mark.slow


def megabytes(*folders):
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return sum(path.stat().st_size for path in paths) / 1e6


def test_list_counts_shared_files_once_and_only_a_flag_deletes_a_download(hub, home, xnnpack_products):
    everlite("export", "https://huggingface.co/acme/tiny/blob/main/config.json")
    everlite("export", "TINY", "--temp", 0.5)
    # Another program's revision of the same repository.
    (hub.cached / "snapshots" / OLD_COMMIT).mkdir()
    theirs = hub.cached / "snapshots" / OLD_COMMIT / "model.onnx"
    theirs.write_bytes(b"theirs")
    download = megabytes(hub.cached / "blobs")

    first, second = json.loads(everlite("list", "--json").stdout)
    assert list(first)[:3] == ["name", "model_type", "megabytes"]
    assert first["packed"] == second["packed"] == round(megabytes(home / "packed"), 1) > 0
    assert first["download"] == second["download"] == round(download, 1) > 0
    listed = everlite("list")
    assert [line.split()[0] for line in listed.stdout.splitlines()[1:]] == runtime.list_bundles()
    assert listed.stderr.startswith(f"{megabytes(home) + download:.1f} MB on disk")

    assert f"{download:.1f} MB of downloads stay" in everlite("rm", "tiny").stderr
    assert "--downloads deletes them" in everlite("prune", "--packed").stderr
    assert f"would free {download:.1f} MB: the download of acme/tiny" in everlite("prune", "--downloads", "-n").stdout
    with homes.reading_downloads():
        refused("prune", "--downloads", saying="an export is running")
    assert megabytes(hub.cached / "blobs") == download
    assert f"freed {download:.1f} MB in all" in everlite("prune", "--downloads").stdout
    assert megabytes(hub.cached / "blobs") == 0
    assert theirs.read_bytes() == b"theirs"


def test_urls_and_mistakes_on_the_hub(hub):
    path = everlite("export", "hf.co/acme/tiny/tree/v1:float32").stdout.strip()
    info = runtime.describe_bundle("hf.co/acme/tiny/tree/v1:float32")
    assert (str(info.path), info.revision) == (path, OLD_COMMIT) != (path, COMMIT)
    refused("run", "acme/tniy", "hi", saying="did you mean acme/tiny:float32+revision-v1")
    refused("run", "hf.co/acme/small-GGUF:Q4_K_M", "hi", saying="`everlite run acme/tiny:int4`")
    refused("run", "acme/small-GGUF", "hi", saying="`everlite run acme/tiny`")


def test_prune_frees_leftovers_and_spares_what_is_in_use(make, tmp_path, home, xnnpack_products):
    used, idle, gone = (everlite_export.export(make(seed=seed).checkpoint, tmp_path / str(seed)) for seed in range(3))
    packed = {bundle: runtime.describe_bundle(bundle).packed_path for bundle in (used, idle, gone)}
    with runtime.load(used, threads=1) as model, files.staging(home / "sessions") as live:
        (live / "cache").write_bytes(b"live")
        killed = shutil.copytree(live.parent, live.parent.with_name(f"{live.parent.name}-killed"))
        (killed / "work/cache").write_bytes(bytes(3_000_000))
        shutil.rmtree(gone)
        expected = megabytes(killed, packed[gone])
        before = megabytes(home)
        assert f"would free {expected:.1f} MB in all" in everlite("prune", "--dry-run").stdout
        assert megabytes(home) == before
        assert f"freed {expected:.1f} MB in all" in everlite("prune").stdout
        assert not killed.exists() and not packed[gone].exists()
        assert list(packed[idle].glob("*.xnnpack"))

        assert "a running model uses it" in everlite("prune", "--packed").stderr
        assert list(packed[used].glob("*.xnnpack")) and not list(packed[idle].glob("*.xnnpack"))
        assert (live / "cache").read_bytes() == b"live"
        assert model.generate([1], 2, ignore_stop_tokens=True).tokens
    runtime.load(idle, threads=1).close()
    assert list(packed[idle].glob("*.xnnpack"))


def test_show_prints_the_fields_of_each_kind(bundle, tmp_path):
    def shown(name):
        return dict(line.split("  ", 1) for line in everlite("show", name).stdout.splitlines())

    optional = {"chat", "max context", "languages", "lookaheads", "width"}
    assert shown(bundle).keys() & optional == {"chat", "max context"}
    assert shown(FIXTURES / "format-1/speech").keys() & optional == {"languages", "lookaheads"}
    assert shown(FIXTURES / "format-2/embedding/bundle").keys() & optional == {"max context", "width"}
    assert json.loads(everlite("show", bundle, "--json").stdout)["languages"] == []  # as in the first release

    with runtime.load(bundle, 64, threads=1) as model:
        session = model.session()
        session.generate(tiny.user("long"), 60, ignore_stop_tokens=True)
        session.save(tmp_path / "chat")
    saved = {key: value.strip() for key, value in shown(tmp_path / "chat").items()}
    assert (saved["kind"], saved["context"], saved["messages"]) == ("session", "64", "2")
    assert int(saved["forgotten tokens"]) > 0
    refused("show", bundle / "manifest.json", saying="not a saved session")


def test_a_context_of_0_is_the_models_limit(make):
    bundle = make(max_position_embeddings=2200).bundle
    arguments = ["bench", bundle, "-p", 2100, "-n", 1, "-r", 1, "--json"]
    assert json.loads(everlite(*arguments).stdout)[0]["evictions"] > 0
    assert json.loads(everlite(*arguments, "-c", 0).stdout)[0]["evictions"] == 0

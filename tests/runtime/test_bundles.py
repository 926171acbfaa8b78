"""Opening bundles, and the weight cache."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import everlite
from everlite._native import litert
from everlite.common import machine
from everlite_export import export
from support import tiny

IDS = tiny.tokens(20)


def logits(bundle):
    with everlite.load(bundle) as model:
        return model.session().logits(IDS)


@pytest.fixture
def copy(bundle, tmp_path, home):
    return Path(shutil.copytree(bundle, tmp_path / "a copy"))


def packed(home):
    return sorted(home.glob("packed/*/*.xnnpack"))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.tflite", lambda data: data[:-100], "model.tflite has .* bytes and should have"),
        ("model.tflite", lambda data: data[:40] + b"????" + data[44:], "model.tflite has been altered"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("manifest.json", lambda data: data[:200], "not valid JSON"),
        ("manifest.json", None, "not an exported model"),
    ],
)
def test_a_damaged_bundle_is_refused_even_after_a_good_load(copy, name, change, message):
    logits(copy)
    (copy / name).write_bytes(change((copy / name).read_bytes())) if change else (copy / name).unlink()
    with pytest.raises(everlite.Error, match=message):
        everlite.load(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=3), "has format 3, and this everlite reads up to 2; upgrade"),
        (lambda m: m.pop("width"), "manifest: Object missing required field `width`"),
        (lambda m: m["cache"].update(heads="2"), "manifest.cache.heads: Expected `int`, got `str`"),
        (lambda m: m.update(width=True), "manifest.width: Expected `int`, got `bool`"),
        (lambda m: m["sampling"].update(temperature=float("nan")), "manifest.sampling: .* not finite"),
        (lambda m: m["cache"]["layers"][0].update(rotary=5), "rotary is missing"),
        (lambda m: m["cache"]["rotaries"][0].update(frequencies=[1e308] * 8), "frequency or factor is out of range"),
        (lambda m: m["cache"]["rotaries"][0].update(factor=0), "frequency or factor is out of range"),
        (lambda m: m["files"].update({"../x": m["files"]["model.tflite"]}), "points outside the bundle"),
    ],
)
def test_a_bad_manifest_is_refused(copy, change, message):
    manifest = json.loads((copy / "manifest.json").read_text())
    change(manifest)
    tiny.write_json(copy / "manifest.json", manifest)
    with pytest.raises(everlite.Error, match=message):
        everlite.load(copy)


def test_weights_are_packed_once_and_shared_by_all_signatures(copy, home):
    first = logits(copy)
    (cache,) = packed(home)
    before = cache.stat()
    assert 0.5 < before.st_size / (copy / "model.tflite").stat().st_size < 1.3
    with everlite.load(copy) as model:
        assert np.array_equal(model.session().logits(IDS), first)
        assert sys.platform != "linux" or str(cache) in Path("/proc/self/maps").read_text()
    assert (packed(home), cache.stat().st_mtime_ns) == ([cache], before.st_mtime_ns)


def test_another_model_at_the_same_path_gets_its_own_weights(tmp_path, make, home):
    old = logits(export(make().checkpoint, tmp_path / "b", "float32"))
    new = logits(export(make(seed=1).checkpoint, tmp_path / "b", "float32"))
    assert np.array_equal(new, logits(make(seed=1).bundle))
    assert not np.allclose(new, old)


def test_another_processor_packs_again(copy, home, monkeypatch):
    logits(copy)
    monkeypatch.setattr(machine, "processor", lambda: "another")
    logits(copy)
    assert len(packed(home)) == 2


def test_an_upgrade_under_a_running_process_does_not_rename_its_weight_cache(copy, home, tmp_path, monkeypatch):
    """The process still packs with the old library, and a new one must not take that cache for its own."""
    logits(copy)
    (tmp_path / "library").write_bytes(b"a newer build")
    monkeypatch.setattr(litert, "library_path", lambda: tmp_path / "library")
    logits(copy)
    assert len(packed(home)) == 1


def test_a_truncated_weight_cache_is_rebuilt(copy, home):
    first = logits(copy)
    (cache,) = packed(home)
    size = cache.stat().st_size
    os.truncate(cache, size // 2)
    assert np.array_equal(logits(copy), first)
    assert [path.stat().st_size for path in packed(home)] == [size]


def test_a_weight_cache_with_a_damaged_header_is_not_used(copy, home):
    first = logits(copy)
    with packed(home)[0].open("r+b") as file:
        file.write(bytes(64))
    assert np.array_equal(logits(copy), first)


def test_with_no_room_or_no_home_weights_are_packed_in_memory(copy, model, home, monkeypatch):
    expected = model.session().logits(IDS)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        np.testing.assert_allclose(logits(copy), expected, atol=1e-5)
    assert packed(home) == []
    monkeypatch.setenv("EVERLITE_HOME", str(copy / "manifest.json" / "not a folder"))
    np.testing.assert_allclose(logits(copy), expected, atol=1e-5)


def test_the_weight_cache_of_a_deleted_bundle_goes_too(copy, make, home):
    logits(copy)
    (old,) = packed(home)
    shutil.rmtree(copy)
    logits(make(seed=1).bundle)
    assert not old.exists()


def age(path, days):
    os.utime(path, ns=(time.time_ns() - days * 86_400 * 10**9, path.stat().st_mtime_ns))


def test_only_long_unused_caches_of_other_builds_are_pruned(copy, make, home):
    logits(copy)
    (own,) = packed(home)
    stale = Path(shutil.copy2(own, own.with_stem("0" * 16 + own.stem[16:])))
    shared = Path(shutil.copy2(own, own.with_stem("1" * 16 + own.stem[16:])))
    age(own, 400)
    age(stale, 8)
    age(shared, 6)
    logits(make(seed=1).bundle)
    assert set(own.parent.glob("*.xnnpack")) == {own, shared}


def test_a_load_keeps_its_cache_from_another_processors_pruning(copy, home, monkeypatch):
    logits(copy)
    (cache,) = packed(home)
    age(cache, 400)
    logits(copy)
    monkeypatch.setattr(machine, "processor", lambda: "another")
    logits(copy)
    assert cache.exists()


def test_of_the_caches_that_rivals_packed_one_stays(copy, home):
    first = logits(copy)
    (cache,) = packed(home)
    twin = cache.read_bytes(), cache.stat().st_mtime_ns
    cache.unlink()
    logits(copy)
    cache.write_bytes(twin[0])
    os.utime(cache, ns=(twin[1], twin[1]))
    assert len(packed(home)) == 2
    assert np.array_equal(logits(copy), first)
    assert len(packed(home)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_closed_model_holds_no_file(copy, home):
    def held():
        links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return "\n".join(links) + Path("/proc/self/maps").read_text()

    with everlite.load(copy) as model:
        model.session().logits(IDS)
        assert str(copy) in held() and str(home) in held()
    assert str(copy) not in held() and str(home) not in held()


def test_importing_everlite_leaves_the_system_libraries_for_later():
    code = "import sys, everlite; assert not {'filelock', 'psutil'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

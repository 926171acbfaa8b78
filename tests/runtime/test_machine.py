"""Threads and memory, on made-up /proc and /sys trees."""

import os

import pytest
import tokenizers

import everlite
from everlite.common import machine


@pytest.fixture
def device(tmp_path, monkeypatch):
    def build(files, cores=range(8)):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(machine, "ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cores), raising=False)

    return build


PHONE = {f"sys/devices/system/cpu/cpu{i}/cpu_capacity": n for i, n in enumerate([280] * 4 + [855] * 3 + [1024])}
V2 = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}
V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/docker/x\n2:memory:/", "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "cores", "threads"),
    [
        ({}, range(32), 8),
        ({}, [1, 5], 2),
        (PHONE, range(8), 4),
        (PHONE, [0, 1, 2], 3),
        (V2, range(6), 6),
        (V2 | {"sys/fs/cgroup/a/cpu.max": "250000 100000"}, range(8), 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "20000 100000"}, range(8), 1),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300000}, range(8), 3),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1}, range(8), 8),
    ],
)
def test_default_threads(device, bundle, files, cores, threads):
    device(files, cores)
    with everlite.load(bundle) as model:
        assert model.threads == threads


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"sys/fs/cgroup/a/memory.max": 102_000_000},
        V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 102_000_000},
    ],
)
def test_a_model_that_does_not_fit_is_refused(device, bundle, files):
    device(files)
    with pytest.raises(everlite.Error, match=r"needs 105 MB .* 4 for a full cache.* has 102 MB; use a lower context"):
        everlite.load(bundle, 8192, threads=1)
    everlite.load(bundle, 512, threads=1).close()


def test_a_speech_model_that_does_not_fit_is_refused(device, speech):
    bundle = speech().bundle
    device(V2 | {"sys/fs/cgroup/memory.max": 50_000_000})
    with pytest.raises(everlite.Error, match="has 50 MB; use a smaller model"):
        everlite.load(bundle)


def test_a_text_that_an_old_tokenizer_could_not_hold_is_refused(device, model):
    device(V2 | {"sys/fs/cgroup/memory.max": 60_000_000})
    if hasattr(tokenizers.Tokenizer, "compile"):
        assert len(model.tokenizer.encode("a" * 400_000)) > 1000
    else:
        with pytest.raises(everlite.Error, match="needs 64 MB for this text"):
            model.tokenizer.encode("a" * 400_000)

"""macOS, simulated: Python's view of the system is replaced, and so is the C function that macOS is asked through."""

import ctypes
import os
import platform
import sys
from types import SimpleNamespace

import psutil
import pytest

import everlite

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="stands in for a function of the C library")

SYSCTLBYNAME = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p, ctypes.c_size_t
)


@pytest.fixture
def mac(monkeypatch):
    """An M1 with four cores of each kind. A test may change the facts."""
    facts = {
        "hw.physicalcpu": 8,
        "hw.perflevel0.physicalcpu": 4,
        "hw.perflevel1.physicalcpu": 4,
        "hw.memsize": 8 << 30,
        "hw.cpufamily": 0x1B588BB3,
        "machdep.cpu.brand_string": "Apple M1",
        "kern.osrelease": "23.5.0",
        "kern.hostname": "laptop.local",
    }

    @SYSCTLBYNAME
    def sysctlbyname(name, output, size, new_value, new_size):
        value = facts.get(name.decode())
        if value is None or new_value or new_size:
            return -1
        data = value.encode() + b"\0" if isinstance(value, str) else value.to_bytes(4, sys.byteorder)
        if len(data) > size[0]:
            return -1
        ctypes.memmove(output, data, len(data))
        size[0] = len(data)
        return 0

    monkeypatch.setattr(ctypes.CDLL, "sysctlbyname", staticmethod(sysctlbyname), raising=False)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(platform, "node", lambda: facts["kern.hostname"])
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: facts["hw.physicalcpu"])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=facts["hw.memsize"]))
    return facts


@pytest.mark.parametrize(("performance", "every", "threads"), [(4, 8, 4), (5, 11, 5), (16, 24, 8), (None, 6, 6)])
def test_only_performance_cores_count(mac, bundle, performance, every, threads):
    mac["hw.perflevel0.physicalcpu"] = performance
    mac["hw.physicalcpu"] = every
    with everlite.load(bundle) as model:
        assert model.threads == threads


@pytest.mark.parametrize(
    ("fact", "value", "caches"),
    [
        ("kern.hostname", "dhcp-17.example.org", 1),
        ("machdep.cpu.brand_string", "Apple M4", 2),
        ("kern.osrelease", "24.0.0", 2),
    ],
)
def test_the_weight_cache_follows_the_chip_and_not_the_network(mac, bundle, home, fact, value, caches):
    everlite.load(bundle, threads=1).close()
    (first,) = home.glob("packed/*/*.xnnpack")
    mac[fact] = value
    everlite.load(bundle, threads=1).close()
    assert first.exists()
    assert len(list(home.glob("packed/*/*.xnnpack"))) == caches


def test_the_memory_guard(mac, bundle):
    mac["hw.memsize"] = 90_000_000
    with pytest.raises(everlite.Error, match="this device has 90 MB"):
        everlite.load(bundle)

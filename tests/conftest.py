import functools
import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import everlite
import everlite_export
from support import detectors, dialects, hubs, tiny, tiny_drafter, tiny_speech
from support.oracles import SMOLLM2
from support.tapped_speech import TappedModel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Silero's weights would be downloaded. A test that needs a detector asks for one; see support/detectors.py.
os.environ["EVERLITE_DETECTOR"] = "none"

# LiteRT's threads spin, so parallel test processes get cores of their own. NumPy's spin too, and would start before
# that, on any core; the test processes inherit this from the one that starts them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    cores, worker = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    os.sched_setaffinity(0, cores[worker % len(cores) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])])


def pytest_collection_modifyitems(items):
    """The real model's tests take minutes each. Started last, one would leave the other processes idle."""
    items.sort(key=lambda item: not item.name.startswith("test_smollm2"))


@pytest.fixture(scope="session", autouse=True)
def _home(tmp_path_factory):
    os.environ["EVERLITE_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty EVERLITE_HOME for this test alone."""
    monkeypatch.setenv("EVERLITE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def hub(tmp_path, home, monkeypatch):
    """For commands: the hub's client reads its address once in a process."""
    with hubs.serving_hub(tmp_path, monkeypatch) as state:
        yield state


@pytest.fixture
def xnnpack_products(monkeypatch):
    """For a comparison with a runtime that has only XNNPACK, which rounds activations more coarsely than we do."""
    monkeypatch.setenv("EVERLITE_PRODUCTS", "xnnpack")


@pytest.fixture(scope="session")
def make(tmp_path_factory, _home):
    """Exports a tiny model, once for each set of arguments. Tests must not change the files."""

    @functools.cache
    def build(key):
        weights, cache, device, options = json.loads(key)
        folder = tmp_path_factory.mktemp("model")
        checkpoint = tiny.write_checkpoint(folder / "checkpoint", **options)
        bundle = everlite_export.export(checkpoint, folder / "bundle", weights, cache, device=device)
        return SimpleNamespace(checkpoint=checkpoint, bundle=bundle)

    return lambda weights="float32", cache=None, device="cpu", **options: build(
        json.dumps([weights, cache, device, options], sort_keys=True)
    )


@pytest.fixture(scope="session")
def make_drafted(tmp_path_factory, make):
    """Exports a tiny model of four layers with a random drafter, once for each set of arguments."""

    @functools.cache
    def build(key):
        weights, target, without, options = json.loads(key)
        folder, checkpoint = tmp_path_factory.mktemp("drafted"), make(**tiny_drafter.TARGET | target).checkpoint
        drafter = tiny_drafter.write_checkpoint(folder / "drafter", **options)
        bundle = everlite_export.export(
            checkpoint, folder / "bundle", weights, calibrate=False, drafter=drafter, drafter_without=without
        )
        return SimpleNamespace(checkpoint=checkpoint, drafter=drafter, bundle=bundle)

    return lambda weights="float32", target=None, without=(), **options: build(
        json.dumps([weights, target or {}, without, options], sort_keys=True)
    )


@pytest.fixture(scope="session")
def bundle(make):
    return make().bundle


@pytest.fixture(scope="session")
def scripted(tmp_path_factory, _home):
    return dialects.scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def model(bundle):
    with everlite.load(bundle, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def speech(tmp_path_factory, _home):
    """Exports a tiny speech model, once for each set of arguments."""
    write = functools.cache(
        lambda prompted: tiny_speech.write_checkpoint(tmp_path_factory.mktemp("asr") / "c", prompted)
    )

    def build(prompted=True, weights="float32"):
        return SimpleNamespace(
            checkpoint=write(prompted), bundle=everlite_export.export(write(prompted), weights=weights)
        )

    return build


@pytest.fixture(scope="session")
def loudness(tmp_path_factory):
    """The weights of a detector that takes any sound for speech, for `detectors.using`."""
    return detectors.write_loudness(tmp_path_factory.mktemp("detector") / "loudness.safetensors")


@pytest.fixture(scope="session")
def detecting(speech, loudness, tmp_path_factory):
    """The bundle of `ears`, with that detector."""
    checkpoint = speech().checkpoint
    with detectors.using(loudness):
        return everlite_export.export(checkpoint, tmp_path_factory.mktemp("detecting") / "b", "float32")


@pytest.fixture(scope="session")
def ears(speech):
    with everlite.load(speech().bundle, threads=1) as loaded:
        yield loaded


@pytest.fixture
def tapped(speech):
    """The same model as `ears`, for one test alone, with a backend that it can watch or break."""
    with TappedModel(speech().bundle) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def smollm2(_home):
    """Exports the real model, given the options. For tests marked `oracle`."""
    return functools.partial(everlite_export.export, SMOLLM2)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("EVERLITE_DATA"):
        pytest.skip("EVERLITE_DATA does not name the folder of public data (see docs/performance.md)")
    return Path(os.environ["EVERLITE_DATA"])

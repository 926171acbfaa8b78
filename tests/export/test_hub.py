"""Exports by hub id, against a stand-in for the hub on the loopback address."""

import json
import shutil

import pytest

from support import tiny
from support.commands import everlite, refused
from support.hubs import COMMIT, OLD_COMMIT


@pytest.mark.slow
def test_a_hub_id_is_exported_once_and_then_needs_no_network(hub):
    first = everlite("run", "acme/tiny", "hello", "-n", "8")
    assert not [path for path in hub.requests if path.endswith((".bin", ".py"))]
    hub.requests.clear()
    assert everlite("run", "acme/tiny", "hello", "-n", "8").stdout == first.stdout != ""
    assert hub.requests == []
    assert json.loads(everlite("show", "acme/tiny", "--json").stdout)["revision"] == COMMIT


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    tiny.write_json(hub.folder / "config.json", tiny.CONFIG | {"hidden_act": "relu"})
    refused("export", "acme/tiny", saying="hidden_act")
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.slow
def test_unknown_gated_and_unreachable_models(hub, home):
    refused("run", "acme/missing", "hi", saying="neither a folder nor a model on the hub")
    refused("run", "acme/gated", "hi", saying="is gated")
    refused("run", "./no/such/folder", "hi", saying="neither a folder nor a hub id")
    hub.server.shutdown()
    hub.server.server_close()
    refused("run", "acme/tiny", "hi", saying="cannot reach the hub")
    assert not home.exists()


@pytest.mark.slow
@pytest.mark.parametrize("listed", [True, False], ids=["with the list of files", "filled by another client"])
@pytest.mark.parametrize("lost", ["tokenizer_config.json", "model-00002-of-00002.safetensors"])
def test_a_partly_filled_cache_makes_no_bundle(hub, home, tmp_path, listed, lost):
    everlite("export", "acme/tiny", "-o", tmp_path / "whole")
    (hub.cached / "snapshots" / COMMIT / lost).unlink()
    if not listed:
        shutil.rmtree(hub.cached / "trees")
    hub.failure = 429
    refused("export", "acme/tiny", saying="the hub is busy")
    assert not list(home.glob("models/*"))
    hub.failure = None
    everlite("export", "acme/tiny")
    assert json.loads(everlite("show", "acme/tiny", "--json").stdout)["chat"]


@pytest.mark.slow
def test_a_mirror_whose_record_of_the_branch_is_stale(hub):
    hub.stale = True
    everlite("export", "acme/tiny")
    assert json.loads(everlite("show", "acme/tiny", "--json").stdout)["revision"] == COMMIT


@pytest.mark.slow
def test_a_whole_cache_needs_no_hub(hub):
    everlite("export", "acme/tiny")
    hub.failure = 503
    everlite("export", "acme/tiny", "--weights", "float32")
    refused("export", "acme/other", saying="the hub is busy")


@pytest.mark.slow
def test_a_revision_has_its_own_bundle(hub):
    def answer(*arguments):
        return everlite("run", *arguments, "hello", "-n", "8").stdout

    newest = answer("acme/tiny")
    for revision in ("v1", OLD_COMMIT):
        assert answer("acme/tiny", "--revision", revision) == answer(hub.old_folder) != newest
    assert answer("acme/tiny", "--revision", "main") == answer("acme/tiny") == newest
    hub.requests.clear()
    bundle = everlite("export", "acme/tiny", "--revision", "v1").stdout.strip()
    assert hub.requests == []
    assert json.loads(everlite("show", bundle, "--json").stdout)["revision"] == OLD_COMMIT
    refused("export", "acme/tiny", "--revision", "nowhere", saying="has no branch, tag or commit 'nowhere'")
    refused("export", hub.folder, "--revision", "v1", saying="only a hub id has revisions")

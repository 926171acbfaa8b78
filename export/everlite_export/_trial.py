"""Runs a new bundle as a user would. That also packs its weights, so the first real load is a quick one."""

import os
from pathlib import Path

import numpy as np

import everlite
from everlite import Error
from everlite.common import machine
from everlite.format.bundle import Bundle, open_bundle
from everlite.format.embedding import EmbeddingManifest
from everlite.format.manifest import GRAPH, HOP, Manifest

_CONTEXT = 8  # tokens
_ROW_COUNTS = (3, 1, 4)  # one for each signature
_SPARE_BYTES = 200_000_000  # of memory beside the weights, without which `load` may refuse


def _try_text(bundle: Bundle[Manifest]) -> None:
    manifest = bundle.manifest
    context = min(_CONTEXT, manifest.max_context)
    ids = np.linspace(0, manifest.vocabulary - 1, context, dtype=int).tolist()
    with everlite.load(bundle.folder, context, keep=0, drop=1) as model:
        mapped = [path.stat() for path in (bundle.folder / GRAPH, *bundle.packed_folder.glob("*.xnnpack"))]
        with machine.releasing_pages(*mapped):  # or the export's peak would be the whole model
            for rows in _ROW_COUNTS:
                if not np.isfinite(model.session().logits(ids[:rows])).all():
                    raise Error(f"the exported graph of {manifest.source} gives logits that are not finite")
            if manifest.drafter:
                model.generate(ids[:1], context // 2, draft="dflash", ignore_stop_tokens=True)


def _try_embedding(bundle: Bundle[EmbeddingManifest]) -> None:
    with everlite.load(bundle.folder) as model, machine.releasing_pages((bundle.folder / GRAPH).stat()):
        if not np.isfinite(model.embed(["a"], prompt="")).all():
            raise Error(f"the exported graph of {bundle.manifest.source} gives vectors that are not finite")


def try_out(folder: Path) -> None:
    bundle = open_bundle(folder)
    bundle.note_checked()  # saves hashing again, and has the packed weights pruned if this folder never lands
    with (folder / GRAPH).open("r+b") as graph:  # our own products read it, and want huge pages
        os.fsync(graph.fileno())
        machine.drop_written_pages(graph.fileno())
    memory = machine.total_memory()
    if memory and bundle.manifest.resident_bytes + _SPARE_BYTES > memory:  # it is for a larger device
        return
    if isinstance(bundle.manifest, Manifest):
        _try_text(Bundle(folder, bundle.manifest))
        return
    if isinstance(bundle.manifest, EmbeddingManifest):
        _try_embedding(Bundle(folder, bundle.manifest))
        return
    with everlite.load(folder, lookahead=None) as model, machine.releasing_pages((folder / GRAPH).stat()):
        model.transcribe(np.zeros(HOP), skip_silence=False)

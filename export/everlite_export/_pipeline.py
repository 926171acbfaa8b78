"""The stages of an export: describe the network, rewrite its weights, lower it, write it, and try it."""

import functools
import shutil
from pathlib import Path

import numpy as np

import everlite
from everlite import Error
from everlite._engine.eviction import Rule
from everlite._engine.executor import Executor
from everlite._native import litert, machine, weight_cache
from everlite._store import files, manifest
from everlite._store.bundle import Bundle
from everlite._store.records import read_json
from everlite_export._calibration import text as calibration_text
from everlite_export._calibration.calibrate import calibrate
from everlite_export._checkpoint import text
from everlite_export._checkpoint.config import Config
from everlite_export._checkpoint.lora import MergedFiles
from everlite_export._checkpoint.source import Source
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._decoder.attention import cache_layout
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.lower import SIGNATURES, Storage, lower
from everlite_export._decoder.nodes import Network
from everlite_export._families import FAMILIES
from everlite_export._options import Options
from everlite_export._progress import progress
from everlite_export._tflite import writer
from everlite_export._tflite.graph import DType, Stored
from everlite_export._weights import basis, fold, quantize
from everlite_export._weights.matrix import Matrix


def write_bundle(source: Source, options: Options, folder: Path) -> None:
    """`folder` is empty, and the folder above it is scratch space."""
    checkpoint = source.fetch(["config.json", *text.FILES])
    if not (checkpoint / "config.json").is_file():
        raise Error(f"{source.name} has no config.json, so it is not a Hugging Face checkpoint")
    config = Config(read_json(checkpoint / "config.json"))
    model_type = config.choice("model_type", FAMILIES)
    if config.get("quantization_config") or config.get("quantization"):
        raise Error(f"{source.name} is already quantised (quantization_config); export the original weights")

    def open_files() -> TensorFiles:
        return MergedFiles(TensorFiles.of(source), options.lora) if options.lora else TensorFiles.of(source)

    network = FAMILIES[model_type](Decoder(open_files), config)
    settings = text.read_text_settings(checkpoint, config, network.logits.width)
    write = functools.partial(_write, source, model_type, network, settings)
    ids = None
    if isinstance(options.calibrate, Path):
        ids = calibration_text.read_from(options.calibrate, settings.tokenizer, network.max_context)

    fold.fold_scales(network)
    if options.weights != "float32":
        basis.change_basis(network)
    if options.calibrate is True:  # a plain int8 export writes the text
        (writer_folder := folder.with_name("writer")).mkdir()
        write(Options("int8", "int8"), _rounded(network, "int8"), writer_folder)
        with everlite.load(writer_folder, keep=0) as model:
            ids = calibration_text.written_by(model)
        shutil.rmtree(writer_folder)
    storage = _rounded(network, options.weights)
    if ids is not None:
        storage |= calibrate(network, {matrix: stored.dtype for matrix, stored in storage.items()}, ids, folder.parent)
    write(options, storage, folder)


def _rounded(network: Network, weights: DType) -> dict[Matrix, Stored]:
    return {m: quantize.to_nearest(m, dtype) for m, dtype in quantize.choose_types(network, weights).items()}


def _write(
    source: Source,
    model_type: str,
    network: Network,
    settings: text.TextSettings,
    options: Options,
    storage: Storage,
    folder: Path,
) -> None:
    layout = cache_layout(network, options.cache)
    graphs = lower(network, storage, layout)
    size, free = writer.stored_bytes(graphs), shutil.disk_usage(folder).free
    if size > free:
        raise Error(f"the disk is full: the bundle needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free")
    with progress(f"Exporting {source.name}", size, "B") as bar:
        writer.write(folder / manifest.GRAPH, graphs, bar.update)
    for name, content in settings.files.items():
        (folder / name).write_bytes(content)
    description = manifest.Manifest(
        format_version=manifest.FORMAT_VERSION,
        kind="text",
        source=source.name,
        revision=source.revision,
        model_type=model_type,
        options=options.recorded(),
        width=network.hidden.width,
        vocabulary=network.logits.width,
        max_context=network.max_context,
        signatures=SIGNATURES,
        cache=layout,
        stop_tokens=settings.stop_tokens,
        special_tokens=settings.special_tokens,
        sampling=settings.sampling,
        files={p.name: manifest.File(p.stat().st_size, files.sha256(p)) for p in sorted(folder.iterdir())},
    )
    description.write(folder)
    _try_out(Bundle(folder, description))


def _try_out(bundle: Bundle) -> None:
    """Runs each kind of step. That also packs the weights, so the first real load is a quick one."""

    def run(model: litert.CompiledModel) -> None:
        executor = Executor(model, bundle.manifest, Rule(context=8, keep=0, drop=1))
        cache = executor.new_cache()
        cache.tokens.extend(np.linspace(0, bundle.manifest.vocabulary - 1, 4, dtype=int))
        while cache.unread:
            step = cache.plan(most_rows=3, outputs_from=0)
            (outcome,) = executor.run([step])
            if not np.isfinite(outcome.logits).all():
                raise Error(f"the exported graph of {bundle.manifest.source} gives logits that are not finite")
            cache.commit(step, outcome.rows)

    bundle.note_checked()  # ties the packed weights to this folder, so that they are pruned if it never lands
    weight_cache.compile_cached(
        bundle.folder / manifest.GRAPH, bundle.packed_folder, machine.default_threads(), run
    ).close()

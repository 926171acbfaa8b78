"""The stages of an export: describe the network, rewrite its weights, lower it, write it, and try it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import everlite
from everlite import Error
from everlite._engine.eviction import Rule
from everlite._engine.executor import Executor
from everlite._native import litert, weight_cache
from everlite.common import machine
from everlite.format import manifest
from everlite.format.bundle import Bundle
from everlite.text import settings as text
from everlite_export import _writing
from everlite_export._calibration import text as calibration_text
from everlite_export._calibration.calibrate import calibrate
from everlite_export._checkpoint.config import read_config
from everlite_export._checkpoint.lora import MergedFiles
from everlite_export._checkpoint.names import text_name
from everlite_export._checkpoint.source import Source
from everlite_export._checkpoint.tensors import AnyTensors, TensorFiles
from everlite_export._decoder.attention import cache_layout
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.lower import SIGNATURES, Storage, lower
from everlite_export._decoder.nodes import Network, ordered
from everlite_export._families import FAMILIES, dflash
from everlite_export._litertlm import container
from everlite_export._litertlm import graphs as static
from everlite_export._options import Options
from everlite_export._speech import pipeline as speech
from everlite_export._speech.config import MODEL_TYPES
from everlite_export._tflite.graph import DType, Stored
from everlite_export._turns import turn_format
from everlite_export._weights import basis, fold, quantize
from everlite_export._weights.matrix import Matrix


@dataclass
class Described:
    """A checkpoint as a network, with no weight read yet."""

    source: Source
    model_type: str
    decoder: Decoder
    network: Network
    settings: text.TextSettings
    drafter: dflash.Attached | None = None


def describe(source: Source, lora: Source | None = None) -> Described:
    config = read_config(source, text.FILES)
    if (model_type := config.choice("model_type", [*FAMILIES, *MODEL_TYPES])) in MODEL_TYPES:
        raise Error(f"{source.name} is a speech model, and this is for text models")

    def open_files() -> TensorFiles:
        files = TensorFiles.of(source, text_name)
        return MergedFiles(files, lora) if lora else files

    decoder = Decoder(open_files)
    network = FAMILIES[model_type](decoder, config)
    overlay = lora.fetch(text.FILES) if lora else None
    settings = text.read_text_settings(source.fetch([]) / manifest.TOKENIZER, network.logits.width, overlay)
    return Described(source, model_type, decoder, network, settings)


def write_bundle(source: Source, options: Options, folder: Path) -> None:
    """`folder` is empty, and the folder above it is scratch space."""
    if (config := read_config(source)).get("model_type") in MODEL_TYPES:
        return speech.write_bundle(source, config, options, folder)
    described = describe(source, options.lora)
    network = described.network
    if options.drafter:
        described.drafter = dflash.attach(network, described.decoder, options.drafter, options.drafter_without)
    elif options.captures:
        dflash.capture(network, options.captures)
    _write(described, options, _storage(described, options, folder.parent), folder)


def write_litertlm(source: Source, options: Options, context: int | None, file: Path) -> None:
    """The file's folder is scratch space."""
    described, scratch = describe(source, options.lora), file.parent
    network, settings = described.network, described.settings
    layout = cache_layout(ordered(network.hidden), "float32")
    length = container.checked_length(context, network.max_context, layout, settings)
    _writing.write_graphs(source, static.lower(network, _storage(described, options, scratch), layout, length), scratch)
    (scratch / manifest.TOKENIZER).write_bytes(settings.files[manifest.TOKENIZER])
    container.pack(scratch, settings, layout, length, file)


def read_rotary(source: Source) -> list[everlite.Rotary | None]:
    config = read_config(source)
    network = FAMILIES[config.choice("model_type", FAMILIES)](Decoder(AnyTensors), config)
    return cache_layout(ordered(network.hidden), "float32").by_layer


def _storage(described: Described, options: Options, scratch: Path) -> Storage:
    """Rewrites the network, and rounds its weights."""
    network, settings = described.network, described.settings
    ids = None
    if isinstance(options.calibrate, Path):
        ids = calibration_text.read_from(options.calibrate, settings.tokenizer, network.max_context)

    fold.fold_scales(network)
    if options.weights != "float32":
        basis.change_basis(network)
    if options.calibrate is True:  # a plain int8 export writes the text
        (writer_folder := scratch / "writer").mkdir()
        _write(described, Options("int8", "int8"), _rounded(network, "int8"), writer_folder)
        with everlite.load(writer_folder, keep=0) as model:
            ids = calibration_text.written_by(model)
        shutil.rmtree(writer_folder)
    storage = _rounded(network, options.weights)
    if ids is not None:
        storage |= calibrate(network, {matrix: stored.dtype for matrix, stored in storage.items()}, ids, scratch)
    return storage


def _rounded(network: Network, weights: DType) -> dict[Matrix, Stored]:
    return {m: quantize.to_nearest(m, dtype) for m, dtype in quantize.choose_types(network, weights).items()}


def _write(described: Described, options: Options, storage: Storage, folder: Path) -> None:
    source, network, settings, attached = described.source, described.network, described.settings, described.drafter
    layout = cache_layout(ordered(network.hidden), options.cache)
    drafter = attached.describe(cache_layout(ordered(*network.draft.values()), options.cache)) if attached else None
    graphs = lower(network, storage, layout, drafter)
    _writing.write_graphs(source, graphs, folder)
    for name, content in settings.files.items():
        (folder / name).write_bytes(content)
    for name, read in attached.tables.items() if attached else ():
        table = read()
        np.save(folder / name, table.astype("f2") if table.ndim == 2 and options.weights != "float32" else table)
    description = manifest.Manifest(
        **_writing.contents(source, described.model_type, folder),
        options=options.recorded(),
        width=network.hidden.width,
        vocabulary=network.logits.width,
        max_context=network.max_context,
        signatures=SIGNATURES,
        cache=layout,
        stop_tokens=settings.stop_tokens,
        special_tokens=settings.special_tokens,
        sampling=settings.sampling,
        suppress_tokens=settings.suppress_tokens or None,
        begin_suppress_tokens=settings.begin_suppress_tokens or None,
        turns=turn_format(settings),
        captures=list(attached.captures if attached else options.captures) or None,
        drafter=drafter,
    )
    description.write(folder)
    _try_out(Bundle(folder, description))


def _try_out(bundle: Bundle[manifest.Manifest]) -> None:
    """Runs each kind of step. That also packs the weights, so the first real load is a quick one."""

    def run(model: litert.CompiledModel) -> None:
        executor = Executor(model, bundle.manifest, Rule(context=8, keep=0, drop=1))
        cache = executor.new_cache()
        cache.tokens.extend(np.linspace(0, bundle.manifest.vocabulary - 1, 8, dtype=int))
        for rows in (3, *executor.shared_rows):
            step = cache.plan(rows, outputs_from=0)
            if bundle.manifest.drafter and not np.isfinite(executor.draft([step])[0]["logits"]).all():
                raise Error("the exported drafter gives logits that are not finite")
            (outcome,) = executor.run([step])
            if not np.isfinite(outcome.logits).all():
                raise Error(f"the exported graph of {bundle.manifest.source} gives logits that are not finite")
            cache.commit(step, outcome.rows)

    bundle.note_checked()  # ties the packed weights to this folder, so that they are pruned if it never lands
    weight_cache.compile_cached(
        bundle.folder / manifest.GRAPH, bundle.packed_folder, machine.default_threads(), run
    ).close()

"""The stages of an export: describe the network, run the passes, lower it for a target, write it, and try it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import everlite
from everlite import Error
from everlite.common import files
from everlite.format import manifest
from everlite.format.gpu import GpuGraphs
from everlite.text import settings as text
from everlite_export import _calibration_text, _trial, _writing, nn
from everlite_export._checkpoint.config import read_config
from everlite_export._checkpoint.names import text_name
from everlite_export._checkpoint.source import MODULES, Source
from everlite_export._checkpoint.tensors import AnyTensors, TensorFiles
from everlite_export._defaults import Defaults
from everlite_export._embedding_pipeline import is_embedding_model, write_embedding
from everlite_export._families import ENCODERS, FAMILIES, build_network, dflash
from everlite_export._ops import ordered
from everlite_export._options import Options
from everlite_export._passes import basis, fold, quantize
from everlite_export._passes.adapters import MergedFiles
from everlite_export._passes.calibrate import calibrate
from everlite_export._speech_pipeline import SPEECH_TYPES, write_speech
from everlite_export._targets import cpu, fused, gpu
from everlite_export._targets.decoder import cache_layout
from everlite_export._targets.experts import portable_rows
from everlite_export._targets.litertlm import container
from everlite_export._targets.litertlm import graphs as static
from everlite_export._targets.lowering import Weights
from everlite_export._targets.recurrent import recurrence_of
from everlite_export._turns import turn_format


@dataclass
class Described:
    """A checkpoint as a network, with no matrix read yet."""

    source: Source
    model_type: str
    network: nn.TextNetwork
    settings: text.TextSettings
    drafter: dflash.Attached | None = None


def describe(source: Source, lora: Source | None = None, defaults: Defaults | None = None) -> Described:
    config = read_config(source, [*text.FILES, MODULES])
    if is_embedding_model(source, config):
        raise Error(f"{source.name} is an embedding model, and this is for text models")
    model_type = config.choice("model_type", FAMILIES | ENCODERS | SPEECH_TYPES)
    if model_type in SPEECH_TYPES:
        raise Error(f"{source.name} is a speech model, and this is for text models")

    def open_files() -> TensorFiles:
        tensors = TensorFiles.of(source, text_name)
        if lora:
            return MergedFiles(tensors, lora)
        return tensors

    network = build_network(model_type, nn.Builder(open_files), config)
    overlay = None
    if lora:
        overlay = lora.fetch(text.FILES)
    defaults = defaults or Defaults()
    tokenizer = source.fetch([]) / manifest.TOKENIZER
    settings = text.read_text_settings(tokenizer, network.logits.width, overlay, defaults.chat_template)
    return Described(source, model_type, network, defaults.applied(settings))


def write_bundle(source: Source, options: Options, folder: Path) -> None:
    """`folder` is empty, and the folder above it is scratch space."""
    config = read_config(source, [MODULES])
    if str(config.get("model_type")) in SPEECH_TYPES:
        write_speech(source, config, options, folder)
        return
    if is_embedding_model(source, config):
        write_embedding(source, config, options, folder)
        return
    described = describe(source, options.lora, options.defaults)
    if options.drafter:
        described.drafter = dflash.attach(described.network, options.drafter, options.drafter_without)
    elif options.captures:
        dflash.capture(described.network, options.captures)
    _write_text(described, options, run_text_passes(described, options, folder.parent), folder)


def write_litertlm(source: Source, options: Options, context: int | None, file: Path) -> None:
    """The file's folder is scratch space."""
    scratch = file.parent
    described = describe(source, options.lora, options.defaults)
    network = described.network
    settings = described.settings
    nodes = ordered(network.hidden)
    for parts, present in {"recurrent layers": recurrence_of(nodes), "experts": portable_rows(nodes)}.items():
        if present:
            raise Error(f"{source.name} has {parts}, which the litertlm format cannot take from us; export a bundle")
    layout = cache_layout(ordered(network.hidden), "float32")
    length = container.checked_length(context, network.max_position, layout, settings)
    container.warn_of_lost_sampling(options.defaults.sampling)
    weights = run_text_passes(described, options, scratch)
    _writing.write_graphs(source, static.lower(network, weights, layout, length), scratch)
    (scratch / manifest.TOKENIZER).write_bytes(settings.files[manifest.TOKENIZER])
    # Keys that have seen learnt positions cannot be moved, so everlite must not be told how to.
    movable = None if network.learnt_positions else layout
    container.pack(scratch, settings, movable, length, file)


def read_rotary(source: Source) -> list[everlite.Rotary | None]:
    config = read_config(source)
    network = build_network(config.choice("model_type", FAMILIES), nn.Builder(AnyTensors), config)
    if network.learnt_positions:
        raise Error(f"{source.name} has learnt positions, so its keys cannot be moved; give no rotary settings")
    return cache_layout(ordered(network.hidden), "float32").by_layer


def run_text_passes(described: Described, options: Options, scratch: Path) -> Weights:
    """Rewrites the network, and rounds its weights."""
    network = described.network
    ids = None
    if isinstance(options.calibrate, Path):
        ids = _calibration_text.read_from(options.calibrate, described.settings.tokenizer, network.max_position)

    fold.fold_scales(network)
    if options.weights != "float32":
        basis.change_basis(network)
    if options.calibrate is True:  # a plain int8 export writes the text
        writer_folder = scratch / "writer"
        writer_folder.mkdir()
        plain = Weights(quantize.round_all(quantize.text_types(network, "int8")))
        _write_text(described, Options("int8", "int8"), plain, writer_folder)
        with everlite.load(writer_folder, keep=0) as model:
            ids = _calibration_text.written_by(model)
        shutil.rmtree(writer_folder)
    types = quantize.text_types(network, options.weights)
    storage = quantize.round_all(types)
    if ids is not None:
        storage |= calibrate(network, types, ids, scratch)
    return Weights(storage)


def _write_text(described: Described, options: Options, weights: Weights, folder: Path) -> None:
    network = described.network
    settings = described.settings
    layout = cache_layout(ordered(network.hidden), options.cache)
    recurrence = recurrence_of(ordered(network.hidden))
    captures = list(options.captures)
    drafter = None
    tables = {}
    if described.drafter:
        captures = described.drafter.settings.target_layer_ids
        drafter = described.drafter.describe(cache_layout(ordered(*network.draft.values()), options.cache))
        tables = described.drafter.tables
    portable_graphs = cpu.lower(network, weights, layout, drafter)
    fused_graphs = fused.lower(network, weights, layout, drafter)
    direct_graphs = []
    if options.weights != "float32":
        direct_graphs = fused.lower_direct(network, weights, layout, drafter)
    graphs = portable_graphs + fused_graphs + direct_graphs
    look_up_tables = _writing.write_graphs(described.source, graphs, folder)
    for_gpu = None
    if options.device == "gpu":
        # Saved sessions name the hash of the graph as it is now, so that they pass between the two exports.
        cpu_sha256 = files.sha256(folder / manifest.GRAPH)
        (folder / manifest.GRAPH).unlink()
        gpu_graphs, slots = gpu.lower(network, weights, layout, drafter, portable_graphs)
        for_gpu = GpuGraphs(gpu.step_rows(network), slots, cpu_sha256)
        look_up_tables = _writing.write_graphs(described.source, graphs + gpu_graphs, folder)
    for name, content in settings.files.items():
        (folder / name).write_bytes(content)
    for name, read in tables.items():
        table = read()
        if table.ndim == 2 and options.weights != "float32":
            table = table.astype(np.float16)
        np.save(folder / name, table)
    description = manifest.Manifest(
        **_writing.contents(described.source, described.model_type, folder),
        options=options.recorded(),
        width=network.hidden.width,
        vocabulary=network.logits.width,
        max_context=network.max_position,
        signatures=cpu.SIGNATURES,
        cache=layout,
        stop_tokens=settings.stop_tokens,
        special_tokens=settings.special_tokens,
        sampling=settings.sampling,
        suppress_tokens=settings.suppress_tokens or None,
        begin_suppress_tokens=settings.begin_suppress_tokens or None,
        turns=turn_format(settings),
        captures=captures or None,
        drafter=drafter,
        fused=fused.describe(fused_graphs),
        direct=fused.describe(direct_graphs),
        learnt_positions=network.learnt_positions,
        recurrence=recurrence,
        layers=len(network.layer_outputs),
        portable_rows=portable_rows(ordered(network.hidden)),
        tables=look_up_tables or None,
        gpu=for_gpu,
    )
    description.write(folder)
    _trial.try_out(folder)

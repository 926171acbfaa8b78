"""The stages of a speech model's export."""

import shutil
from pathlib import Path

from everlite.format import manifest
from everlite_export import _trial, _writing, nn
from everlite_export._checkpoint.source import Source
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._detector import write_detector
from everlite_export._families import nemotron
from everlite_export._families.nemotron_config import read_settings
from everlite_export._options import Options
from everlite_export._passes.speech import run_speech_passes
from everlite_export._targets import cpu_speech, fused
from everlite_export._targets.direct import DirectLowering
from everlite_export._targets.lowering import Weights
from everlite_export._whisper_pipeline import write_whisper


def _write_nemotron(source: Source, config: nn.Config, options: Options, folder: Path) -> None:
    settings = read_settings(source, config)
    network = nemotron.build(TensorFiles.of(source), settings)
    weights = Weights(run_speech_passes(network, options.weights))
    direct_graphs = []
    if options.weights != "float32":
        direct_graphs = cpu_speech.lower(network, weights, DirectLowering)
    _writing.write_graphs(source, cpu_speech.lower(network, weights) + direct_graphs, folder)
    shutil.copyfile(source.fetch([]) / manifest.TOKENIZER, folder / manifest.TOKENIZER)
    write_detector(folder)
    description = manifest.SpeechManifest(
        **_writing.contents(source, config.get("model_type"), folder),
        options={"weights": options.weights},
        direct=fused.describe(direct_graphs),
        **network.settings,
    )
    description.write(folder)


SPEECH_TYPES = {"nemotron_asr_streaming": _write_nemotron, "nemotron3_5_asr": _write_nemotron, "whisper": write_whisper}


def write_speech(source: Source, config: nn.Config, options: Options, folder: Path) -> None:
    options.require_plain(source.name, "a speech")
    SPEECH_TYPES[config.get("model_type")](source, config, options, folder)
    _trial.try_out(folder)

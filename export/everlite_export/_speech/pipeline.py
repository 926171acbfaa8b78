"""The stages of a speech export."""

import shutil
from pathlib import Path

import numpy as np

from everlite import Error, SpeechModel
from everlite.common import machine
from everlite.format import manifest
from everlite.format.bundle import Bundle
from everlite_export import _writing
from everlite_export._checkpoint.config import Config
from everlite_export._checkpoint.source import Source
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._options import Options
from everlite_export._speech import transducer
from everlite_export._speech.config import read_settings
from everlite_export._speech.encoder import encoder
from everlite_export._speech.weights import Weights


def write_bundle(source: Source, config: Config, options: Options, folder: Path) -> None:
    # int4 asks for calibration by default, so there only a text of the user's is a mistake.
    calibrate = isinstance(options.calibrate, Path) or (options.calibrate and options.weights != "int4")
    for name, given in {"calibrate": calibrate, "lora": options.lora, "drafter": options.drafter}.items():
        if given:
            raise Error(f"{source.name} is a speech model, and {name} is for text models")
    settings = read_settings(source, config)
    weights = Weights(TensorFiles.of(source), options.weights)
    sizes = sorted({settings.recorded["wide"], *(ahead + 1 for ahead in settings.recorded["lookaheads"])})
    graphs = [encoder(weights, settings, size) for size in sizes]
    graphs += [transducer.predictor(weights, settings), transducer.joint(weights, settings)]
    weights.files.require_all_claimed()
    _writing.write_graphs(source, graphs, folder)
    shutil.copyfile(source.fetch([]) / manifest.TOKENIZER, folder / manifest.TOKENIZER)
    description = manifest.SpeechManifest(
        **_writing.contents(source, config.get("model_type"), folder),
        options={"weights": options.weights},
        **settings.recorded,
    )
    description.write(folder)
    with SpeechModel(Bundle(folder, description), None, machine.default_threads()) as model:
        model.transcribe(np.zeros(manifest.HOP))  # also packs the weights

"""Measures MODEL's perplexity on a text, and with --reference its KL divergence from another model.

By default the first pieces of the text are each read from an empty cache, and the second half of each is scored, as
llama.cpp does. With --stream the text is one stream, evicting as it goes, and every token is scored.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from absl import flags
from tqdm import tqdm

import everlite
from everlite_cli import models, plot, report, scoring

USAGE = "MODEL [FILE]"

_DEFAULT_PIECES = 8


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("reference", None, "The model to compare with, on the CPU, such as MODEL:float32.", **here)
    keep = "--keep for the reference, which is MODEL itself unless --reference is given."
    flags.DEFINE_integer("reference_keep", None, keep, **here)
    flags.DEFINE_string("plot", None, "Draw loss against position into this .svg file.", **here)
    flags.DEFINE_bool("stream", False, "Read the text as one stream.", **here)
    flags.DEFINE_integer("piece", 512, "Tokens in a piece.", lower_bound=4, **here)
    most = f"Most tokens to read. Default: {_DEFAULT_PIECES} pieces, or with --stream the whole text."
    flags.DEFINE_integer("max_tokens", None, most, lower_bound=2, short_name="n", **here)
    models.define_loading(values, models.FIXED_CONTEXT)
    report.define_json(values)


def _pieces(model: everlite.Model, text: str, values: flags.FlagValues) -> list[list[int]]:
    ids = model.tokenizer.encode(text)
    if values.stream:
        ids = ids[: values.max_tokens]
        size = max(len(ids), 2)
        remedy = "give a longer one"
    else:
        ids = ids[: values.max_tokens or _DEFAULT_PIECES * values.piece]
        size = values.piece
        remedy = "give more, lower --piece, or use --stream"
    if len(ids) < size:
        raise everlite.Error(f"the text has {len(ids)} tokens, and at least {size} are needed; {remedy}")
    pieces = [ids[at : at + size] for at in range(0, len(ids) - size + 1, size)]
    if ids[:1] == model.tokenizer.encode("")[:1]:  # a model that expects BOS gets it at the start of every piece
        for piece in pieces:
            piece[0] = ids[0]
    return pieces


def _read(files: list[str]) -> str:
    if files in ([], ["-"]):
        return everlite.read_text(sys.stdin.buffer)
    return everlite.read_text(files[0])


def _check_picture(picture: Path) -> None:
    if picture.suffix.lower() != ".svg" or not picture.parent.is_dir():
        raise everlite.Error(f"--plot must name an .svg file in a folder that exists, not {picture}")


def _load_reference(name: str, values: flags.FlagValues) -> everlite.Model:
    reference = values.reference or name
    changes: dict[str, Any] = {}
    if values.reference:
        changes["device"] = "cpu"
    if values.reference_keep is not None:
        changes["keep"] = values.reference_keep
    if models.split_weights(reference)[0] != models.split_weights(name)[0]:
        changes["revision"] = None  # --revision is of MODEL's checkpoint
    return models.load(reference, values, **changes)


def _check_tokenizers(loaded: list[everlite.Model], sample: str) -> None:
    """Another exporter's file may add a start token of its own, so special tokens are left out."""
    encodings = {tuple(model.tokenizer.encode(sample, add_special_tokens=False)) for model in loaded}
    vocabularies = {everlite.describe_bundle(model.path).vocabulary for model in loaded}
    if len(encodings) > 1 or len(vocabularies) > 1:
        raise everlite.Error("the reference has another tokenizer; compare exports of the same checkpoint")


def _label(model: everlite.Model) -> str:
    info = everlite.describe_bundle(model.path)
    return f"{info.source.split('/')[-1]}, {info.options['weights']}, keep {model.keep}"


def _draw(picture: Path, loaded: list[everlite.Model], scores: scoring.Scores) -> None:
    series = {_label(loaded[0]): scores.losses}
    if len(loaded) > 1:
        series[f"{_label(loaded[1])} (reference)"] = scores.reference_losses
    report.write_file(picture, plot.loss_by_position(scores.positions, series))


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    name, *files = arguments
    if not files and sys.stdin.isatty():
        raise everlite.Error("there is no text to score; name a file, or pipe one in")
    if values.plot:
        _check_picture(Path(values.plot))
    text = _read(files)
    scores = scoring.Scores()
    with ExitStack() as stack:
        loaded = [stack.enter_context(models.load(name, values))]
        if values.reference or values.reference_keep is not None:
            loaded.append(stack.enter_context(_load_reference(name, values)))
        _check_tokenizers(loaded, text[:10_000])
        pieces = _pieces(loaded[-1], text, values)  # both models read the reference's ids
        with tqdm(desc="Scoring", total=sum(map(len, pieces)), unit=" tokens", leave=False, disable=None) as progress:
            for piece in pieces:
                skip = 0 if values.stream else len(piece) // 2
                scoring.score(scores, loaded, piece, skip, progress.update)
    report.record(scores.summary(), values.json)
    if values.plot:
        _draw(Path(values.plot), loaded, scores)

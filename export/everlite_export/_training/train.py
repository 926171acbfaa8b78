"""`train_drafter`: has the model answer prompts, trains a drafter on the answers, and writes its checkpoint."""

import json
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

import everlite
from everlite import Error
from everlite.common import checks, files, records
from everlite.common.arrays import Array
from everlite.common.errors import file_errors
from everlite.format import destination
from everlite.format.bundle import PathLike
from everlite.format.layout import MAX_BLOCK
from everlite.format.manifest import MANIFEST
from everlite_export import _pipeline
from everlite_export._checkpoint.source import Source
from everlite_export._ops import Linear, ordered
from everlite_export._ops.network import TextNetwork
from everlite_export._options import Options
from everlite_export._progress import progress
from everlite_export._tensorflow import require_tensorflow
from everlite_export._training import Trained
from everlite_export._training.answers import WAVE, Answer, PromptEncoder, read_wave, write_wave
from everlite_export._training.prompts import read_prompts

if TYPE_CHECKING:
    from everlite_export._training.fit import Fit

_ANSWERING_SHARE = 0.4  # of the time
_SAVE_EVERY_SECONDS = 120
_MOST_HELD_OUT = 24  # answers
_WORK = "unfinished"


def _captures(layers: int) -> tuple[int, ...]:
    """An early layer tells which token it was, and the late ones what the model expects next."""
    if layers < 2:
        raise Error("a model of one layer has no inner layer for a drafter to read")
    return tuple(sorted({min(layer, layers - 2) for layer in (1, layers // 2, layers * 3 // 4, layers)}))


def _to_head(network: TextNetwork, hidden: Array) -> Array:
    for node in ordered(network.logits, known=[network.hidden]):
        if isinstance(node, Linear):
            break
        hidden = node.evaluate(hidden)
    return hidden


def _mask_token(tokenizer_json: bytes, answers: Sequence[Answer], vocabulary: int) -> int:
    """The rarest added token, or the rarest of all."""
    counts = np.bincount(np.concatenate([answer.tokens for answer in answers]), minlength=vocabulary)
    added = [token["id"] for token in json.loads(tokenizer_json).get("added_tokens") or [] if token["id"] < vocabulary]
    return int(min(reversed(added or range(vocabulary)), key=lambda token: counts[token]))


class _Run:
    """All that an interruption must not lose is in `work`, with the seconds spent on it."""

    def __init__(self, work: Path, plan: dict[str, Any], seconds: float) -> None:
        self.work = work
        self.seconds = seconds
        if (work / "plan.json").exists() and records.read_json(work / "plan.json") != plan:
            raise Error(f"{work.parent} holds an unfinished training with other settings; repeat them, or remove it")
        self._write("plan.json", json.dumps(plan).encode())

    def _write(self, name: str, content: bytes) -> None:
        with files.replacing(self.work / name) as temporary:
            temporary.write_bytes(content)

    def answer(self, described: _pipeline.Described, options: Options, prompts: Sequence[str], device: str) -> float:
        """Returns the seconds that it took, in all attempts."""
        waves = sorted(self.work.glob("wave-*"))
        spent = float(waves[-1].name.split("-")[2]) if waves else 0
        budget = self.seconds * _ANSWERING_SHARE
        if (self.work / "state.safetensors").exists():
            return spent
        start = time.monotonic() - spent
        bundle = self.work / "bundle"
        if not (bundle / MANIFEST).exists():
            with destination.publishing(bundle, ours=True) as new:
                _pipeline.write_bundle(described.source, options, new)
        with (
            everlite.load(bundle, max_sessions=WAVE, device=device) as model,
            progress("Answering", round(budget), " seconds") as bar,
        ):
            encoder = PromptEncoder(model)
            for first in range(len(waves) * WAVE, len(prompts), WAVE):
                if first and spent > budget:
                    break
                wave = self.work / "latest"
                shutil.rmtree(wave, ignore_errors=True)
                encoded = [encoder.encode(prompt) for prompt in prompts[first : first + WAVE]]
                write_wave(model, encoded, lambda x: _to_head(described.network, x), wave)
                spent = time.monotonic() - start
                wave.rename(self.work / f"wave-{first:09}-{spent:.0f}")
                bar.set_postfix_str(f"{min(first + WAVE, len(prompts))} answers", refresh=False)
                bar.update(min(round(spent), round(budget)) - bar.n)
        return spent

    def train(self, fit: "Fit", held_out: Sequence[Answer], budget: float) -> float:
        """Returns the tokens for each step on the held-out answers."""
        spent = 0.0
        state = self.work / "state.safetensors"
        if state.exists():
            saved = load_file(state)
            spent = float(saved.pop("seconds"))
            for name, values in saved.items():
                fit.variables[name].assign(values)
        start = time.monotonic() - spent
        saved_at = spent
        acceptance = ""
        with progress("Training", round(budget), " seconds") as bar:
            while True:
                loss = fit.step(spent / budget)
                if not np.isfinite(loss):
                    raise Error("the training has diverged; check that the model's answers are sane")
                spent = time.monotonic() - start
                bar.set_postfix_str(f"loss {loss:.2f}{acceptance}", refresh=False)
                bar.update(min(round(spent), round(budget)) - bar.n)
                if spent >= budget:
                    return fit.tokens_per_step(held_out)
                if spent - saved_at > min(_SAVE_EVERY_SECONDS, budget / 4):
                    arrays = {name: np.asarray(variable) for name, variable in fit.variables.items()}
                    self._write(state.name, save(arrays | {"seconds": np.array(spent)}))
                    saved_at = spent
                    acceptance = f", held out {fit.tokens_per_step(held_out):.2f} tokens a step"


def train(
    source: PathLike,
    prompts: Sequence[PathLike],
    output: Path,
    minutes: float,
    layers: int,
    block: int,
    revision: str | None,
    device: str,
) -> Trained:
    seconds = 60 * checks.number("minutes", minutes, 0.01, 1e5)
    sizes = {"layers": checks.integer("layers", layers, 1, 16), "block": checks.integer("block", block, 2, MAX_BLOCK)}
    texts = list(dict.fromkeys(prompt for file in prompts for prompt in read_prompts(file)))
    if len(texts) < 2:
        raise Error("training needs at least two different prompts, and gains from thousands")
    texts = [texts[index] for index in np.random.default_rng(0).permutation(len(texts))]
    if everlite.find_bundle(source) and os.path.exists(source):  # noqa: PTH110
        raise Error(f"{source} is a bundle; give the checkpoint that it was exported from")
    work = output / _WORK
    if output.exists() and not (output.is_dir() and (work.is_dir() or not any(output.iterdir()))):
        raise Error(f"{output} holds something else; choose a new or empty folder")
    require_tensorflow()
    from everlite_export._training import network
    from everlite_export._training.fit import Fit

    described = _pipeline.describe(Source.find(source, revision))
    model = described.network
    vocab_size = model.head.shape[0]
    captures = _captures(len(model.layer_outputs))
    shape = network.Shape(model.hidden.width, len(captures), **sizes)
    plan = {"model": described.source.short_name, "prompts": [files.sha256(Path(f)) for f in prompts]}
    if described.source.revision:
        plan["revision"] = described.source.revision
    with file_errors(f"write {output}"):
        run = _Run(work, plan | sizes, seconds)
        options = Options("int8", "int8", captures=captures, device="cpu" if device == "cpu" else "gpu")
        spent = run.answer(described, options, texts, device)
        try:
            answers = [answer for wave in sorted(work.glob("wave-*")) for answer in read_wave(wave)]
            if len(answers) < 2:
                raise Error("the model's answers to these prompts are too short to learn from")
            held = min(_MOST_HELD_OUT, -(-len(answers) // 20))
            mask = _mask_token(described.settings.files["tokenizer.json"], answers, vocab_size)
            fit = Fit(shape, answers[held:], model.embedding, model.head, mask)
            acceptance = run.train(fit, answers[:held], max(seconds - spent, seconds / 4))
        except (ValueError, EOFError, KeyError, SafetensorError):
            raise Error(f"{work} is damaged; remove it to start again") from None
        config = shape.config(len(model.layer_outputs), vocab_size, model.max_position, len(fit.ids))
        config["dflash_config"] = {"target_layer_ids": captures, "mask_token_id": mask}
        tensors = {**fit.weights(), "d2t": fit.ids - np.arange(len(fit.ids))}
        contents = {
            "model.safetensors": save(tensors, {"format": "pt"}),
            "config.json": json.dumps(config, indent=1).encode(),
        }
        for name, content in contents.items():
            with files.replacing(output / name) as temporary:
                temporary.write_bytes(content)
        shutil.rmtree(work)
    return Trained(output, len(answers), int(fit.variables["steps"]), acceptance)

"""Trains DFlash drafters. Its modules are slow to import, so this one has only the public names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from everlite.format.bundle import PathLike


@dataclass(frozen=True)
class Trained:
    path: Path
    answers: int
    steps: int
    tokens_per_step: float  # on held-out answers, verifying the likeliest token of each row of the block


def train_drafter(
    source: PathLike,
    prompts: PathLike | Sequence[PathLike],
    output: PathLike,
    minutes: float = 30,
    *,
    layers: int = 2,
    block: int = 4,
    revision: str | None = None,
    device: str = "cpu",
) -> Trained:
    """Trains a drafter for a checkpoint on its own answers, and writes it to the folder `output`. Needs TensorFlow.

    prompts: files with a prompt on each line, as text or as `{"prompt": ...}`.
    minutes: for answering and training together. A call that was interrupted goes on when it is repeated.
    device: where the model writes its answers, as for `everlite.load`.
    """
    from everlite_export._training.train import train

    files = [prompts] if isinstance(prompts, str | os.PathLike) else prompts
    return train(source, files, Path(output), minutes, layers, block, revision, device)

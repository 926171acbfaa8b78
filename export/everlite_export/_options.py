"""The choices of an export."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from everlite import Error
from everlite.common import files, text_files
from everlite.common.errors import file_errors
from everlite.common.fingerprints import fingerprint, revision_tag
from everlite.common.names import WEIGHTS
from everlite.format.bundle import PathLike
from everlite_export._checkpoint.source import Source
from everlite_export._defaults import Defaults
from everlite_export._notices import warn

CACHES = ("float32", "int8")
DEVICES = ("cpu", "gpu")
DRAFTER_PARTS = ("norms", "gate", "windows")


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> Any:
    if value not in choices:
        raise Error(f"{name} cannot be {value!r:.40}; supported: {', '.join(choices)}")
    return value


def _default_cache(weights: str) -> str:
    return "float32" if weights == "float32" else "int8"


def _calibration(calibrate: object, weights: str) -> bool | Path:
    if calibrate is not None and not isinstance(calibrate, bool | str | os.PathLike):
        raise Error(f"calibrate must be True, False or the path of a text file, not {calibrate!r:.40}")
    if weights == "float32" and calibrate:
        raise Error("float32 weights are not rounded, so there is nothing to calibrate")
    if calibrate is None or isinstance(calibrate, bool):
        return weights == "int4" if calibrate is None else calibrate
    if not os.path.isfile(calibrate):  # noqa: PTH113 (pathlib's raises on a name that is too long)
        raise Error(f"the calibration text {str(calibrate)!r:.80} is not a file")
    if Path(calibrate).stat().st_size > text_files.MAX_BYTES:  # before it is hashed for the export's name
        raise Error(f"the calibration text {calibrate} is over the limit of {text_files.MAX_BYTES >> 20} MB")
    return Path(calibrate)


@dataclass(frozen=True)
class Options:
    weights: Literal["float32", "int8", "int4"]
    cache: Literal["float32", "int8"]
    calibrate: bool | Path = False  # True: on text that the model writes
    lora: Source | None = None
    drafter: Source | None = None
    drafter_without: tuple[str, ...] = ()
    captures: tuple[int, ...] = ()  # for training a drafter
    device: Literal["cpu", "gpu"] = "cpu"
    defaults: Defaults = field(default_factory=Defaults)

    @classmethod
    def checked(
        cls,
        weights: str,
        cache: str | None,
        calibrate: object,
        lora: PathLike | None,
        drafter: PathLike | None,
        drafter_without: Sequence[str],
        device: str = "cpu",
    ) -> "Options":
        parts = [drafter_without] if isinstance(drafter_without, str) else drafter_without
        if parts and drafter is None:
            raise Error("drafter_without needs a drafter")
        return cls(
            _one_of("weights", weights, WEIGHTS),
            _one_of("cache", _default_cache(weights) if cache is None else cache, CACHES),
            _calibration(calibrate, weights),
            None if lora is None else Source.find(lora),
            None if drafter is None else Source.find(drafter),
            tuple(sorted({_one_of("drafter_without", part, DRAFTER_PARTS) for part in parts})),
            device=_one_of("device", device, DEVICES),
        )

    def require_plain(self, name: str, kind: str) -> None:
        """For a model that is not a text model. `kind` has its article."""
        # int4 asks for calibration by default, so there only a text of the user's is a mistake.
        calibrates = isinstance(self.calibrate, Path) or (self.calibrate and self.weights != "int4")
        for_text = {"calibrate": calibrates, "lora": self.lora, "drafter": self.drafter, **self.defaults.recorded()}
        for option, given in for_text.items():
            if given:
                raise Error(f"{name} is {kind} model, and {option} is for text models")
        if self.device == "gpu":
            warn(f"{name} is {kind} model, so it is exported for the CPU alone")

    def variant(self, revision: str | None) -> str:
        """Tells this export from the same checkpoint's others in EVERLITE_HOME. Defaults go unsaid."""
        parts: list[str] = [self.weights]
        if revision:
            parts.append(revision_tag(revision))
        if self.cache != _default_cache(self.weights):
            parts.append(f"{self.cache}-cache")
        if isinstance(self.calibrate, Path):
            parts.append(f"calibrated-{fingerprint(self.calibrate)}")
        elif self.calibrate != (self.weights == "int4"):
            parts.append("calibrated" if self.calibrate else "uncalibrated")
        if self.lora:
            parts.append(f"lora-{self.lora.adapter_name}")
        if self.drafter:
            parts += [f"drafter-{self.drafter.short_name}", *(f"no-{part}" for part in self.drafter_without)]
        if self.defaults.recorded():
            parts.append(f"custom-{self.defaults.digest}")
        if self.device != "cpu":
            parts.append(self.device)
        variant = "+".join(parts)
        return variant if len(variant) <= 128 else f"{variant[:119]}-{hashlib.sha256(variant.encode()).hexdigest()[:8]}"

    def recorded(self) -> dict[str, str]:
        """For the manifest, which names no path of this machine."""
        result = {"weights": self.weights, "cache": self.cache, "calibrate": "self" if self.calibrate else "no"}
        if isinstance(self.calibrate, Path):
            with file_errors(f"read {self.calibrate}"):
                result["calibrate"] = f"text with sha256 {files.sha256(self.calibrate)[:16]}"
        if self.device != "cpu":
            result["device"] = self.device
        if self.drafter:
            result["drafter"] = ", no ".join([self.drafter.name, *self.drafter_without])
        if self.lora:
            result["lora"] = self.lora.name
        return result | self.defaults.recorded()

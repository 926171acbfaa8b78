"""`export`: settles the options and the destination. Quick, and offline, when the bundle is already there."""

import os
from collections.abc import Sequence
from pathlib import Path

from everlite import Error
from everlite._errors import NewerFormatError, file_errors
from everlite._store.bundle import PathLike, open_bundle
from everlite_export import _destination
from everlite_export._checkpoint.source import Source
from everlite_export._options import Options


def export(
    source: PathLike,
    output: PathLike | None = None,
    weights: str = "int8",
    cache: str | None = None,
    calibrate: bool | PathLike | None = None,
    lora: PathLike | None = None,
    drafter: PathLike | None = None,
    *,
    drafter_without: Sequence[str] = (),
) -> Path:
    """Turns a checkpoint, given as a hub id or a folder, into a bundle, and returns the bundle's folder.

    output: with none, the bundle goes into EVERLITE_HOME, and one that is already there is used as it is.
    weights: "float32", "int8" or "int4".
    cache: "float32" or "int8". Left out, it is int8 unless the weights are float32.
    calibrate: True for text that the model writes, or a text file, or False. Left out, it is True for int4 alone.
    lora: a PEFT adapter to merge in, as a hub id or a folder.
    drafter: a DFlash drafter for this model, likewise.
    drafter_without: any of "norms", "gate" and "windows": parts of the drafter to switch off, for diagnosis.
    """
    options, checkpoint = (
        Options.checked(weights, cache, calibrate, lora, drafter, drafter_without),
        Source.find(source),
    )
    if output is None:
        with file_errors(f"read {source}"):
            folder = _destination.in_home(checkpoint, options.variant)
        try:
            open_bundle(folder).check()
            return folder
        except NewerFormatError:
            raise
        except Error:
            pass  # missing or damaged: export it again
    else:
        folder = Path(os.path.realpath(os.path.expanduser(output)))  # noqa: PTH111 (pathlib's raises on an unknown user)

    from everlite_export._pipeline import write_bundle  # slow to import

    with file_errors(f"write {folder}"), _destination.publishing(folder, ours=output is None) as new:
        write_bundle(checkpoint, options, new)
    open_bundle(folder).note_checked()
    return folder

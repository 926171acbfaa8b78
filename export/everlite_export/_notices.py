"""What an export tells its user and goes on."""

import warnings


class ExportWarning(UserWarning):
    """The export goes on without a part of the checkpoint: an unknown option, or a tower for images or sound."""


def warn(message: str) -> None:
    warnings.warn(message, ExportWarning, stacklevel=2)

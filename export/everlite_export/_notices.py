"""What an export tells its user and goes on."""

import warnings


class ExportWarning(UserWarning):
    """The work goes on without a part of its input: an unknown option, a tower, or the start of a long prompt."""


def warn(message: str) -> None:
    warnings.warn(message, ExportWarning, stacklevel=2)

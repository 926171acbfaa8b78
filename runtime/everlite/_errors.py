"""What everlite raises and warns."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Anything that a user can cause. The message is one line: the cause, then the remedy."""


class ContextFullError(Error):
    """The context is full, and the model was loaded with `on_full="error"`."""


class NewerFormatError(Error):
    """A file was written by a later release. It is not damaged, so it must not be replaced."""


class ContextWarning(UserWarning):
    """Part of a prompt does not fit the context and will be forgotten."""


def first_line(error: BaseException) -> str:
    """Another library's message, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


@contextmanager
def file_errors(doing: str) -> Iterator[None]:
    """Reports a failure of the file system as "cannot <doing>: <reason>"."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot {doing}: {error.strerror or first_line(error)}") from error

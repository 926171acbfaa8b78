"""What everlite raises and warns."""

import importlib
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """Anything that a user can cause. The message is one line: the cause, then the remedy."""


class InvalidValueError(Error, ValueError):
    """A field of a record has a wrong type or value."""


class ContextFullError(Error):
    """The context is full, and the model was loaded with `on_full="error"`."""


class QueueFullError(Error):
    """Too many requests are waiting for their turn."""


class NewerFormatError(Error):
    """A file was written by a later release. It is not damaged, so it must not be replaced."""


class ContextWarning(UserWarning):
    """Part of a prompt does not fit the context and will be forgotten."""


def warn(message: str) -> None:
    """A ContextWarning that points at the caller's own line."""
    level = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("everlite."):
        level += 1
        frame = frame.f_back
    warnings.warn(message, ContextWarning, stacklevel=level)


def extra(module: str, name: str) -> Any:
    """Imports a module that only the extra `name` installs."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError):
        package = module.partition(".")[0]
        raise Error(f"this needs {package}; in everlite's folder, run: pip install '.[{name}]'") from None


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

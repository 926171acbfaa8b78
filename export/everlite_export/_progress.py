"""Progress bars, on standard error."""

import sys
from typing import Any, NoReturn

from tqdm import tqdm


def progress(description: str, total: int, unit: str) -> "tqdm[NoReturn]":
    """In a log rather than on a terminal, only slow work shows, and is updated seldom."""
    on_terminal = bool(sys.stderr and sys.stderr.isatty())
    pace: dict[str, Any] = {} if on_terminal else {"delay": 1.5, "mininterval": 2, "maxinterval": 60, "ascii": True}
    if unit == " seconds":  # their rate says nothing
        pace["bar_format"] = "{l_bar}{bar}| {n:.0f}/{total:.0f} s{postfix}"
    return tqdm(desc=description, total=total, unit=unit, unit_scale=unit == "B", disable=not sys.stderr, **pace)

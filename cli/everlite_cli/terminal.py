"""Shows an answer as it is written."""

import os
import re
import sys

import everlite

if sys.platform == "win32":
    import colorama

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal
_DIM = "\x1b[2m"
_NORMAL = "\x1b[22m"


def show(text: str) -> None:
    if sys.stdout.isatty():
        text = _CONTROLS.sub("", text)
    print(text, end="", flush=True)


def note(text: str) -> None:
    """A line for the user that is no part of the result."""
    print(_CONTROLS.sub("", text), file=sys.stderr)


def can_dim() -> bool:
    """See no-color.org."""
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _show_dimmed(text: str) -> None:
    """Each piece ends its own dimming, so no interrupt leaves the terminal dim."""
    if sys.platform == "win32":
        colorama.just_fix_windows_console()  # an old console shows escape sequences unless it is asked not to
    print(f"{_DIM}{_CONTROLS.sub('', text)}{_NORMAL}", end="", flush=True)


def show_answer(stream: everlite.Stream) -> everlite.Chunk:
    """Writes it to standard output, with any thoughts dimmed. Returns the last chunk."""
    open_line = False
    thinking = False
    try:
        with stream:
            for chunk in stream:
                if chunk.reasoning:
                    open_line = not chunk.reasoning.endswith("\n")
                    thinking = True
                    _show_dimmed(chunk.reasoning)
                if chunk.text and thinking:
                    thinking = False
                    show("\n\n")
                if chunk.text:
                    open_line = not chunk.text.endswith("\n")
                    show(chunk.text)
    finally:
        if open_line:
            print(flush=True)
    return chunk


def summary(stats: everlite.Stats, cut_short: bool) -> str:
    parts = [
        f"read {stats.prompt_tokens - stats.cached_tokens} tokens at {stats.prefill_rate:.0f}/s",
        f"wrote {stats.generated_tokens} at {stats.decode_rate:.0f}/s",
    ]
    if stats.drafted:
        parts.append(f"{stats.accepted} of {stats.drafted} drafted tokens accepted")
    if stats.evictions == 1:
        parts.append("1 eviction")
    elif stats.evictions:
        parts.append(f"{stats.evictions} evictions")
    if cut_short:
        parts.append("stopped at the limit of -n")
    return f"[{', '.join(parts)}]"

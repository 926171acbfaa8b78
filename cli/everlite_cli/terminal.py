"""Shows an answer as it is written."""

import re
import sys

import everlite

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


def show(text: str) -> None:
    if sys.stdout.isatty():
        text = _CONTROLS.sub("", text)
    print(text, end="", flush=True)


def show_answer(stream: everlite.Stream, quiet: bool) -> None:
    """The text goes to standard output, and the statistics to standard error."""
    open_line = False
    try:
        with stream:
            for chunk in stream:
                if chunk.text:
                    open_line = not chunk.text.endswith("\n")
                    show(chunk.text)
    finally:
        if open_line:
            print(flush=True)
    if chunk.stats and not quiet:
        print(_summary(chunk.stats, cut_short=chunk.finish_reason == "length"), file=sys.stderr)


def _summary(stats: everlite.Stats, cut_short: bool) -> str:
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

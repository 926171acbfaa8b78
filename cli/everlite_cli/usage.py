"""Help texts, and the spelling of flags: absl names them with underscores, and people type dashes."""

import difflib
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from absl import flags


def spelled(name: str) -> str:
    if len(name) == 1:
        return f"-{name}"
    return f"--{name.replace('_', '-')}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    if not close:
        return ""
    return f"did you mean {close[0]}? "


def with_underscores(argv: list[str]) -> Iterator[str]:
    """Leaves alone whatever cannot be a flag's name, such as the value of `--stop ---`."""
    for index, word in enumerate(argv):
        if word == "--":
            yield from argv[index:]
            return
        name, equals, value = word[2:].partition("=")
        underscored = name.replace("-", "_")
        if name == "calibrate" and value.lower() not in ("", "true", "false"):
            yield "--calibrate"  # absl has no flag with an optional value
            yield value
        elif word.startswith("--") and name[:1].isalpha() and underscored.isidentifier():
            yield f"--{underscored}{equals}{value}"
        else:
            yield word


def accepts(usage: str, count: int) -> bool:
    """Whether that many arguments fit a usage such as `MODEL [PROMPT]` or `MODEL...`."""
    words = usage.split()
    required = [word for word in words if not word.startswith("[")]
    if count < len(required):
        return False
    return count <= len(words) or "..." in usage


def _table(rows: Mapping[str, str]) -> str:
    indent = max(map(len, rows)) + 4
    columns = min(shutil.get_terminal_size().columns, 110)
    width = max(columns, indent + 20)
    lines = []
    for key, text in rows.items():
        heading = f"  {key}".ljust(indent)
        lines.append(textwrap.fill(text, width, initial_indent=heading, subsequent_indent=" " * indent))
    return "\n".join(lines)


def overview(commands: Mapping[str, str]) -> str:
    example = 'everlite run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"'
    return f"usage: everlite COMMAND [--help]\n\n{_table(commands)}\n\nFor example:\n  {example}"


def command_help(name: str, usage: str, summary: str, values: flags.FlagValues) -> str:
    rows = {}
    for flag in dict.fromkeys(values[key] for key in values):
        names = ", ".join(spelled(n) for n in (flag.short_name, flag.name) if n)
        rows[names] = flag.help.split(";\n    repeat this")[0]
        if flag.default not in (None, []) and not flag.boolean:
            rows[names] += f" Default: {flag.default_unparsed}."
    return f"usage: everlite {name} {usage} [flags]\n\n{summary.strip()}\n\n{_table(rows)}"

"""Help texts, and the spelling of flags: absl names them with underscores, and people type dashes."""

import shutil
import textwrap
from collections.abc import Iterator, Mapping

from absl import flags


def spelled(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"


def with_underscores(argv: list[str]) -> Iterator[str]:
    """Leaves alone whatever cannot be a flag's name, such as the value of `--stop ---`."""
    for index, word in enumerate(argv):
        if word == "--":
            yield from argv[index:]
            return
        name, equals, value = word[2:].partition("=")
        if name == "calibrate" and value.lower() not in (
            "",
            "true",
            "false",
        ):  # absl has no flag with an optional value
            yield from ("--calibrate", value)
            continue
        is_flag = word.startswith("--") and name[:1].isalpha() and name.replace("-", "_").isidentifier()
        yield f"--{name.replace('-', '_')}{equals}{value}" if is_flag else word


def accepts(usage: str, count: int) -> bool:
    """Whether that many arguments fit a usage such as `MODEL [PROMPT]` or `MODEL...`."""
    words = usage.split()
    return sum(not word.startswith("[") for word in words) <= count and (count <= len(words) or "..." in usage)


def _table(rows: Mapping[str, str]) -> str:
    indent, width = max(map(len, rows)) + 4, min(shutil.get_terminal_size().columns, 110)
    return "\n".join(
        textwrap.fill(
            text, max(width, indent + 20), initial_indent=f"  {key}".ljust(indent), subsequent_indent=" " * indent
        )
        for key, text in rows.items()
    )


def overview(commands: Mapping[str, str]) -> str:
    example = 'everlite run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"'
    return f"usage: everlite COMMAND [--help]\n\n{_table(commands)}\n\nFor example:\n  {example}"


def command_help(name: str, usage: str, summary: str, values: flags.FlagValues) -> str:
    rows = {}
    for flag in dict.fromkeys(values[key] for key in values):
        names = ", ".join(spelled(n) for n in (flag.short_name, flag.name) if n)
        default = "" if flag.default in (None, []) or flag.boolean else f" Default: {flag.default_unparsed}."
        rows[names] = flag.help.split(";\n    repeat this")[0] + default
    return f"usage: everlite {name} {usage} [flags]\n\n{summary.strip()}\n\n{_table(rows)}"

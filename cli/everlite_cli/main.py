"""Picks the command, parses its flags, and turns errors into one line and an exit status."""

import importlib
import io
import logging
import os
import sys
import warnings
from typing import Any, NoReturn

from absl import app, flags
from absl import logging as absl_logging

from everlite_cli import pipes, usage

# Only the chosen command is imported, so that `run` starts quickly.
COMMANDS = {
    "run": "answer a prompt or standard input, or open a chat",
    "export": "turn a Hugging Face checkpoint into a bundle",
    "serve": "serve models over the OpenAI API, with a chat page",
    "transcribe": "turn speech into text: files, standard input or the microphone",
    "embed": "turn texts into vectors, for search",
    "bench": "measure prefill and decode speed",
    "eval": "measure perplexity, and KL divergence from a reference",
    "train-drafter": "train a DFlash drafter for a model",
    "list": "list the exported models, and the disk that they take",
    "show": "describe a model or a saved session",
    "rm": "delete an exported model",
    "prune": "free the disk of leftovers, packed weights or downloads",
}


def _fail(message: str) -> NoReturn:
    print("everlite:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(2)


def _parse(name: str, values: flags.FlagValues, argv: list[str]) -> list[str]:
    values.set_gnu_getopt()
    hint = f"See `everlite {name} --help`"
    try:
        return list(values([name, *(usage.with_underscores(argv))])[1:])
    except flags.UnrecognizedFlagError as error:
        known = [usage.spelled(flag) for flag in values]
        unknown = usage.spelled(error.flagname)
        _fail(f"unknown flag {unknown}; {usage.suggestion(unknown, known)}{hint}")
    except flags.Error as error:
        _fail(f"{error}. {hint}")


def _set_up_streams(verbose: bool) -> None:
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # it is None if it was closed
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if not stream.isatty():  # a pipe gets UTF-8; a terminal gets what it can show
            stream.reconfigure(encoding="utf-8")
        stream.reconfigure(errors="replace")

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"everlite: warning: {message}", file=sys.stderr)

    warnings.showwarning = show
    absl_logging.set_verbosity(absl_logging.WARNING)
    if verbose:
        logging.getLogger("everlite").setLevel(logging.DEBUG)
    else:
        logging.getLogger("everlite").setLevel(logging.WARNING)
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        logging.getLogger("huggingface_hub").propagate = False


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(usage.overview(COMMANDS))
        return
    if argv[0] == "--version":
        from importlib.metadata import version

        print("everlite", version("everlite"))
        return
    name = argv[0]
    if name not in COMMANDS:
        _fail(f"unknown command {name!r}; {usage.suggestion(name, COMMANDS)}See `everlite --help`")

    import everlite

    command = importlib.import_module(f"everlite_cli.commands.{name.replace('-', '_')}")
    values = flags.FlagValues()
    command.define(values)
    flags.DEFINE_bool("verbose", False, "Show LiteRT's own log.", flag_values=values)
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", flag_values=values)
    arguments = _parse(name, values, argv[1:])
    if values.help:
        print(usage.command_help(name, command.USAGE, command.__doc__ or "", values))
        return
    if not usage.accepts(command.USAGE, len(arguments)):
        _fail(f"usage: everlite {name} {command.USAGE} [flags]. Put an argument that has spaces in quotes")
    _set_up_streams(values.verbose)
    try:
        command.run(values, arguments)
        sys.stdout.flush()
    except everlite.Error as error:
        _fail(str(error))


def _main(argv: list[str]) -> None:
    try:
        _dispatch(argv[1:])
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)
    except MemoryError:
        _fail("out of memory; try a smaller model or context")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would fail again as it flushes at exit
        if pipes.reader_left(error):  # the reader has what it wanted, as with `| head`
            sys.exit(141)
        message = str(error.strerror or error)
        if error.filename:
            message += f": {error.filename}"
        _fail(message)


def main() -> None:
    def leave_flags_to_the_command(argv: list[str]) -> list[str]:
        flags.FLAGS(argv[:1])
        return argv

    if sys.getfilesystemencoding() == "ascii":  # a C locale, in which arguments with accents would be misread
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    app.run(_main, flags_parser=leave_flags_to_the_command)

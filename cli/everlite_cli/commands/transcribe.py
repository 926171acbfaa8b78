"""Transcribes audio files, standard input or the microphone with a speech MODEL.

Files may be anything that FFmpeg reads. With --mic or --raw, each utterance gives a line, its cues or a JSON record
as it ends, until Ctrl-C. On a terminal, words appear as they are heard.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from absl import flags
from tqdm import tqdm

import everlite
from everlite.common.errors import file_errors
from everlite_cli import listening, models, report, terminal, transcripts

USAGE = "MODEL [AUDIO...]"

_SUFFIXES = {"seglst": ".seglst.json", "json": ".json", "text": ".txt", "srt": ".srt", "vtt": ".vtt"}


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_enum("format", "text", transcripts.FORMATS, "The format.", short_name="f", **here)
    output = (
        "A file whose name ends in .srt, .vtt, .txt or .json, which chooses the format; or a folder, for one transcript"
        " of each recording. Default: standard output."
    )
    flags.DEFINE_string("output", None, output, short_name="o", **here)
    flags.DEFINE_string("language", None, "Such as en-US. Default: the model detects it.", **here)
    flags.DEFINE_string("prompt", None, "For Whisper: text before the audio, such as names to spell.", **here)
    flags.DEFINE_bool("translate", False, "For Whisper: write English, whatever is spoken.", **here)
    flags.DEFINE_bool("skip_silence", True, "On by default; with --noskip-silence the model hears everything.", **here)
    flags.DEFINE_string("speakers", None, "An RTTM file that says who speaks when.", **here)
    flags.DEFINE_bool("mic", False, "Listen to the microphone.", **here)
    flags.DEFINE_integer("raw", None, "Standard input is live 16-bit mono samples at this rate, such as 16000.", **here)
    models.define_lookahead(values)
    models.define_threads(values)
    models.define_revision(values)
    models.define_device(values)


def _options(values: flags.FlagValues) -> dict[str, Any]:
    return {"prompt": values.prompt, "translate": values.translate, "skip_silence": values.skip_silence}


def _live(model: everlite.SpeechModel, values: flags.FlagValues, rate: int, blocks: listening.Blocks) -> None:
    listener = everlite.Listener(model, values.language, values.speakers, rate=rate, **_options(values))
    output = transcripts.LiveFormat(values.format, word_by_word=sys.stdout.isatty())

    def show(utterances: list[everlite.Utterance]) -> None:
        terminal.show("".join(map(output.of, utterances)))

    terminal.show(output.opening)
    try:
        with suppress(KeyboardInterrupt):
            for block in blocks:
                show(listener.push(block))
    finally:  # a microphone that fails loses nothing that it gave
        show(listener.flush())
        terminal.show(output.closing)
    if not listener.seconds:
        raise everlite.Error("no samples came")


def _transcribe(model: everlite.SpeechModel, values: flags.FlagValues, file: str) -> everlite.Transcript:
    with tqdm(desc=Path(file).name, unit=" s", leave=False, disable=None, delay=0.3) as bar:

        def advance(done: float, total: float | None) -> None:
            if total:
                bar.total = max(round(total), int(done))
            bar.update(int(done) - bar.n)

        source = sys.stdin.buffer if file == "-" else file
        return model.transcribe(source, values.language, values.speakers, progress=advance, **_options(values))


def _files(
    model: everlite.SpeechModel, values: flags.FlagValues, names: dict[str, str], targets: dict[str, Path]
) -> None:
    """A file that fails is reported, and the others go on."""
    kind = values.format
    done = {}
    failures = []
    for file, name in names.items():
        try:
            transcript = _transcribe(model, values, file)
        except everlite.Error as error:
            if len(names) == 1:
                raise
            print(f"everlite: {error}", file=sys.stderr)
            failures.append(file)
            continue
        text = transcripts.formatted(name if kind == "seglst" else file, transcript, kind)
        if targets:
            report.write_file(targets[file], text)
        elif kind == "seglst":
            done[name] = transcript
        elif kind == "text" and len(names) > 1:
            terminal.show(f"==> {file} <==\n{text}")
        else:
            terminal.show(text)
    if done:
        terminal.show(transcripts.seglst(done))
    if failures:
        raise everlite.Error(f"{len(failures)} of {len(names)} files could not be transcribed")


def _short_name(file: str) -> str:
    if file == "-":
        return "stdin"
    return Path(file).stem


def _format_of_file(output: str, values: flags.FlagValues) -> str | None:
    """The format, if -o names a file and not a folder."""
    if output.endswith(("/", os.sep)) or Path(output).is_dir():
        return None
    name = output.lower()
    kinds = [kind for kind, suffix in _SUFFIXES.items() if name.endswith(suffix)]
    if not kinds and Path(output).exists():
        raise everlite.Error(f"-o {output} is neither a folder nor a .srt, .vtt, .txt or .json file")
    if not kinds:
        return None
    if not values["format"].present:
        return kinds[0]
    if values.format not in kinds and (values.format, kinds) != ("seglst", ["json"]):
        raise everlite.Error(f"-o {output} asks for {kinds[0]} and -f for {values.format}; leave out -f, or rename it")
    return str(values.format)


def _require_not_input(target: Path, inputs: list[str]) -> None:
    if not target.exists():
        return
    for file in inputs:
        with suppress(OSError):  # a missing recording is reported in its turn
            status = os.fstat(0) if file == "-" else Path(file).stat()
            if os.path.samestat(status, target.stat()):
                raise everlite.Error(f"{target} is an input, and its transcript would replace it; give another -o")


def _targets(values: flags.FlagValues, names: dict[str, str]) -> dict[str, Path]:
    """Where -o puts the transcript of each recording. A file's name sets the format."""
    if not values.output:
        return {}
    output = Path(values.output)
    kind = _format_of_file(values.output, values)
    if kind and len(names) > 1:
        raise everlite.Error(f"-o {output} is one file, and there are {len(names)} recordings; give a folder")
    if kind:
        values.format = kind
        targets = dict.fromkeys(names, output)
    else:
        targets = {file: output / f"{name}{_SUFFIXES[values.format]}" for file, name in names.items()}
    inputs = [*names, *filter(None, [values.speakers])]
    for target in targets.values():
        _require_not_input(target, inputs)
        with file_errors(f"write {target}"):
            target.parent.mkdir(parents=True, exist_ok=True)
    return targets


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    name, *files = arguments
    live = values.mic or values.raw is not None
    if live and (files not in ([], ["-"]) or values.output or (values.mic and values.raw)):
        raise everlite.Error("--mic and --raw go without each other, files or -o")
    if not files and not values.mic and sys.stdin.isatty():
        raise everlite.Error("there is no audio; name a file, pipe one in, or use --mic")
    names = {file: _short_name(file) for file in files or ["-"]}
    if len(names) > 1 and not values.output and values.format in ("srt", "vtt"):
        raise everlite.Error("subtitles for several files need a folder; give one with -o")
    if len(set(names.values())) < len(names) and (values.output or values.format == "seglst"):
        raise everlite.Error("two of the files have the same name, and their transcripts would too; rename one")
    targets = _targets(values, names)
    bundle = models.of_kind("speech", name, revision=values.revision)
    with everlite.load(bundle, lookahead=values.lookahead, threads=values.threads, device=values.device) as model:
        model.stream(values.language, **_options(values))  # refuses a language or an option once, not for each file
        if not live:
            _files(model, values, names, targets)
            return
        model.prepare()
        if not values.mic:
            _live(model, values, values.raw, listening.piped())
            return
        with listening.microphone() as (rate, blocks):
            print("Listening. Ctrl-C stops.", file=sys.stderr)
            _live(model, values, rate, blocks)

"""Transcribes audio files, standard input or the microphone with a speech MODEL.

Files may be anything that FFmpeg reads. With --mic or --raw, each utterance gives a line, its cues or a JSON record
as it ends, until Ctrl-C. On a terminal, words appear as they are heard.
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from absl import flags
from tqdm import tqdm

import everlite
from everlite_cli import listening, models, report, terminal, transcripts

USAGE = "MODEL [AUDIO...]"


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_enum("format", "text", transcripts.FORMATS, "The format.", short_name="f", **here)
    output = "A folder for one transcript of each file. Default: standard output."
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


def _files(model: everlite.SpeechModel, values: flags.FlagValues, names: dict[str, str]) -> None:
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
        if values.output:
            suffix = {"text": "txt", "seglst": "seglst.json"}.get(kind, kind)
            report.write_file(Path(values.output, f"{name}.{suffix}"), text)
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
    if values.output:
        Path(values.output).mkdir(parents=True, exist_ok=True)
    bundle = models.of_kind("speech", name, revision=values.revision)
    with everlite.load(bundle, lookahead=values.lookahead, threads=values.threads, device=values.device) as model:
        model.stream(values.language, **_options(values))  # refuses a language or an option once, not for each file
        if not live:
            _files(model, values, names)
            return
        model.prepare()
        if not values.mic:
            _live(model, values, values.raw, listening.piped())
            return
        with listening.microphone() as (rate, blocks):
            print("Listening. Ctrl-C stops.", file=sys.stderr)
            _live(model, values, rate, blocks)

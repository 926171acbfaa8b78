"""Answers spoken questions from a folder of notes. Whisper, an embedder and a chat model share one process.

python examples/voice_assistant.py ~/notes               # listens to the microphone
python examples/voice_assistant.py ~/notes question.mp3
"""

import argparse
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import everlite
import everlite_export

RATE = 16_000  # Hz
PASSAGES = 3  # that the chat model reads for each question


class Notes:
    """The paragraphs of a folder's text and Markdown files, found by meaning."""

    def __init__(self, folder: Path, embedder: everlite.EmbeddingModel) -> None:
        self._embedder = embedder
        self._passages = []
        for file in sorted(folder.rglob("*")):
            if file.suffix.lower() in (".md", ".txt") and file.is_file():
                paragraphs = re.split(r"\n\s*\n", everlite.read_text(file))
                self._passages += [(file.name, text.strip()) for text in paragraphs if text.strip()]
        if not self._passages:
            raise everlite.Error(f"{folder} has no .md or .txt file with any text")
        self._vectors = embedder.embed([text for _, text in self._passages])

    def search(self, question: str) -> list[tuple[str, str]]:
        """Each passage with its file's name, the best first."""
        scores = self._vectors @ self._embedder.embed([question])[0]
        return [self._passages[index] for index in np.argsort(-scores)[:PASSAGES]]


def samples(recording: Path | None) -> Iterator[NDArray[np.float32]]:
    if recording:
        with everlite.open_audio(recording) as blocks:
            yield from blocks
        return
    import sounddevice

    with sounddevice.InputStream(samplerate=RATE, channels=1) as microphone:
        while True:  # all that has come, so that a slow machine catches up
            yield microphone.read(max(microphone.read_available, RATE // 10))[0][:, 0]


def questions(ears: everlite.SpeechModel, recording: Path | None) -> Iterator[str]:
    listener = everlite.Listener(ears)
    for block in samples(recording):
        yield from (heard.text for heard in listener.push(block) if heard.transcript and heard.text)
    yield from (heard.text for heard in listener.flush() if heard.text)


def answer(chat: everlite.Model, notes: Notes, question: str) -> None:
    found = notes.search(question)
    print(f"> {question}")
    print(f"[{', '.join(name for name, _ in found)}]")
    context = "\n\n".join(text for _, text in found)
    request = f"My notes say:\n\n{context}\n\nAnswer from my notes, in one sentence: {question}"
    for chunk in chat.stream([{"role": "user", "content": request}], max_tokens=96):
        print(chunk.text, end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notes", type=Path)
    parser.add_argument("recording", type=Path, nargs="?")
    parser.add_argument("--speech", default="openai/whisper-base")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    try:
        embedder: object = everlite.load(everlite_export.export(arguments.embedder))
        if not isinstance(embedder, everlite.EmbeddingModel):
            raise everlite.Error(f"{arguments.embedder} is not an embedding model")
        notes = Notes(arguments.notes, embedder)
        ears = everlite.load(everlite_export.export(arguments.speech), lookahead=None)
        chat = everlite.load(everlite_export.export(arguments.chat))
        with suppress(KeyboardInterrupt):
            for question in questions(ears, arguments.recording):
                answer(chat, notes, question)
    except everlite.Error as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()

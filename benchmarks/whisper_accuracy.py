"""Whisper's word error rate in int8, against transformers' in float32, and how late its live words are.

Both decode greedily. It is no test: a few near ties, which fall differently on each processor, move it by a point.
"""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import transformers
from absl import app, flags

import everlite
from common import MODEL, THREADS, exported, print_machine, print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import digits  # type: ignore[import-not-found]

DATA = flags.DEFINE_string("data", None, "A folder with librispeech/ and spoken-digits.tar.gz.", required=True)
LENGTH = flags.DEFINE_integer("digits", 6, "In each string. It must divide 180.")
flags.set_default(MODEL, "openai/whisper-base")

RATE = 16_000  # Hz
PUSH = RATE // 10  # samples


def words(text: str) -> list[str]:
    spelled = re.sub(r"\d", lambda digit: f" {digits.WORDS[int(digit[0])]} ", text.lower())
    return re.findall(r"[a-z']+", spelled)


def delays(model: everlite.SpeechModel, samples: Any) -> list[float]:
    """For each word, the audio that had been pushed past its end when it came out. Computing time is not counted."""
    stream = model.stream("en")
    heard = np.concatenate([samples, np.zeros(2 * RATE, np.float32)])
    found: list[float] = []
    for start in range(0, len(heard), PUSH):
        stream.push(heard[start : start + PUSH])
        found += [stream.seconds - word.end for word in stream.transcript.words[len(found) :]]
    return found


def main(_: list[str]) -> None:
    data = Path(DATA.value)
    files = sorted(data.glob("librispeech/*.wav"))
    clips = [(words(file.with_suffix(".txt").read_text()), soundfile.read(file, dtype="float32")[0]) for file in files]
    strings = list(digits.strings(digits.clips(data / "spoken-digits.tar.gz", "test"), LENGTH.value))
    model = everlite.load(exported(), lookahead=None, threads=THREADS.value)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL.value, dtype="float32")
    features = transformers.WhisperFeatureExtractor.from_pretrained(MODEL.value)

    rows = []
    for name, recordings in {"LibriSpeech": clips, "Digits": strings}.items():
        our_errors = 0
        their_errors = 0
        for wanted, samples in recordings:
            our_errors += digits.word_errors(wanted, words(model.transcribe(samples, "en").text))
            tokens = theirs.generate(**features(samples, sampling_rate=RATE, return_tensors="pt"), language="en")
            their_errors += digits.word_errors(wanted, words(model.tokenizer.decode(tokens[0].tolist())))
        count = sum(len(wanted) for wanted, _ in recordings)
        rows.append([name, str(count), *(f"{errors} ({errors / count:.1%})" for errors in (our_errors, their_errors))])
    print_machine()
    print_table(["Errors", "Words", "everlite, int8", "transformers, float32"], rows)
    late = [delay for _, samples in clips for delay in delays(model, samples)]
    print(f"A live word comes {np.median(late):.1f} s after its end at the median, and {max(late):.1f} s at worst.")


if __name__ == "__main__":
    app.run(main)

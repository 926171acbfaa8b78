"""Whisper against transformers: tiny random layouts, and OpenAI's published weights on public recordings."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile

import everlite
import everlite_export
from everlite._speech.whisper.choosing import Chooser
from everlite.format.kinds import read_manifest
from support import detectors, digits, tiny_whisper
from support.paths import FIXTURES, ROOT
from support.tiny_speech import sound

pytestmark = pytest.mark.oracle

BASE = "openai/whisper-base"


class Theirs:
    def __init__(self, checkpoint):
        from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

        self.model = WhisperForConditionalGeneration.from_pretrained(checkpoint, dtype="float32").eval()
        self._features = WhisperFeatureExtractor.from_pretrained(checkpoint)

    def generate(self, samples, **options):
        inputs = self._features(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
        return self.model.generate(**inputs, do_sample=False, **options)

    def tokens(self, samples, **options):
        end = self.model.generation_config.eos_token_id
        return [token for token in self.generate(samples, **options)[0].tolist() if token < end]


def exported(name, weights, tmp_path_factory):
    with detectors.using(detectors.SILERO):
        return everlite.load(everlite_export.export(name, tmp_path_factory.mktemp("whisper") / "bundle", weights))


@pytest.fixture(scope="module")
def clips(data):
    """(words, samples) of LibriSpeech (Panayotov et al.; CC BY 4.0)."""
    files = sorted((data / "speech/librispeech").glob("*.wav"))
    assert files
    return [(words(file.with_suffix(".txt").read_text()), soundfile.read(file, dtype="float32")[0]) for file in files]


def words(text):
    spelled = re.sub(r"\d", lambda digit: f" {digits.WORDS[int(digit[0])]} ", text.lower())
    return re.findall(r"[a-z']+", spelled)


NO_TIMESTAMPS = {"vocab_size": tiny_whisper.FIRST_TIMESTAMP}  # a random model would write them unasked
LAYOUTS = {
    "multilingual": {},
    "english": {"multilingual": False},
    "large-v3": {"num_mel_bins": 128},
    "turbo and distil": {"encoder_layers": 4, "generation": {"alignment_heads": [[7, 0], [25, 6]]}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_their_tokens(tmp_path, layout):
    import torch

    checkpoint = tiny_whisper.write_checkpoint(tmp_path / "c", seed=1, **NO_TIMESTAMPS | LAYOUTS[layout])
    theirs = Theirs(checkpoint)
    prompt = [tiny_whisper.IDS["startofprev"], *map(tiny_whisper.PIECES.index, "ĠqĠr")]
    cases = [({}, {}), ({"prompt": "q r"}, {"prompt_ids": torch.tensor(prompt)})]
    if layout != "english":
        cases.append(({"language": "de", "translate": True}, {"language": "de", "task": "translate"}))
    with everlite.load(everlite_export.export(checkpoint, weights="float32")) as model:
        for seed, (ours, options) in enumerate(cases):
            audio = sound(3 - seed, seed)
            tokens = model.transcribe(audio, **ours).tokens
            assert len(tokens) > 4
            assert tokens == theirs.tokens(audio, **options)


def test_timestamps_follow_their_rules():
    import torch
    from transformers import GenerationConfig
    from transformers.generation import WhisperTimeStampLogitsProcessor

    manifest = replace(read_manifest(FIXTURES / "format-2/whisper/bundle"), vocabulary=200, suppress_tokens=[])
    control = manifest.tokens
    settings = {"no_timestamps_token_id": control.no_timestamps, "max_initial_timestamp_index": 50}
    rules = WhisperTimeStampLogitsProcessor(GenerationConfig(eos_token_id=control.end, **settings), begin_index=0)
    chooser = Chooser(manifest, timestamps=True)
    random = np.random.default_rng(0)
    segments = 0
    for _ in range(20):
        tokens = []
        while len(tokens) < 12 and control.end not in tokens:
            logits = 2 * random.standard_normal(200, np.float32) - np.arange(200, dtype=np.float32) / 30
            logits[control.end + 1 : control.no_timestamps] = -np.inf
            wanted = rules(torch.tensor([tokens], dtype=torch.long), torch.tensor(logits[None])).argmax()
            tokens.append(chooser.choose(logits, tokens)[0])
            assert tokens[-1] == wanted
        segments += sum(token > control.no_timestamps for token in tokens) // 2
    assert segments > 20


def test_whisper_tiny_gives_their_tokens_and_times(clips, tmp_path_factory):
    theirs = Theirs("openai/whisper-tiny")
    with exported("openai/whisper-tiny", "float32", tmp_path_factory) as model:
        for _, samples in clips:
            transcript = model.transcribe(samples)
            assert transcript.tokens == theirs.tokens(samples)
            assert transcript.language == "en"
        samples = max((samples for _, samples in clips), key=len)
        transcript = model.transcribe(samples)
        timed = theirs.generate(samples, return_token_timestamps=True)
    pairs = zip(timed["sequences"][0].tolist(), timed["token_timestamps"][0].tolist(), strict=True)
    ends = [seconds for token, seconds in pairs if token < theirs.model.generation_config.eos_token_id]
    errors = np.abs(np.subtract(transcript.times[1:], ends[:-1]))
    print(f"token times: median difference {np.median(errors):.3f} s, worst {errors.max():.2f} s")
    assert np.quantile(errors, 0.8) <= 0.06


def music(random, seconds):
    """Plucked notes of a major scale."""
    times = np.arange(8000) / 16000
    samples = np.zeros(16000 * seconds + 8000)
    for start in range(0, 16000 * seconds, 5000):
        pitch = 220 * 2 ** (random.choice([0, 2, 4, 5, 7, 9, 11, 12]) / 12)
        note = sum(np.sin(2 * np.pi * pitch * partial * times) / partial for partial in range(1, 7))
        samples[start : start + 8000] += 0.1 * note * np.exp(-4 * times)
    return samples


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    with exported(BASE, "int8", tmp_path_factory) as model:
        yield model


def test_whisper_base_loses_no_speech_and_invents_none(base, clips):
    """benchmarks/whisper_accuracy.py compares its word error rate with transformers'."""
    pause = np.zeros(8000, np.float32)
    wanted = [word for spoken, _ in clips * 2 for word in spoken]
    joined = np.concatenate([part for _, samples in clips * 2 for part in (samples, pause)])
    alone = sum(digits.word_errors(spoken, words(base.transcribe(samples).text)) for spoken, samples in clips)
    assert alone <= 4  # transformers makes 3
    assert digits.word_errors(wanted, words(base.transcribe(joined).text)) <= 2 * alone + 2
    spoken, samples = clips[-1]
    assert words(base.transcribe(np.tile(samples, 6)).text) == spoken * 6

    random = np.random.default_rng(0)
    hiss = random.normal(0, 0.1, 160000)
    tunes = [loudness * music(random, 20) for loudness in (1, 3, 6)]
    for samples in (np.zeros(160000), hiss, np.cumsum(hiss) / 300, np.sin(np.arange(160000) / 6), *tunes):
        assert base.transcribe(samples).text == ""

    spoken, samples = max(clips, key=lambda clip: len(clip[1]))
    stream = base.stream()
    early = "".join(stream.push(samples[at : at + 24000]) for at in range(0, len(samples), 24000))
    assert len(words(early)) > 0.7 * len(spoken)
    assert digits.word_errors(spoken, words(early + stream.flush())) <= 2


def test_the_voice_assistant_finds_the_note(data, make, tmp_path):
    notes = {"boats.md": "The cutter lies at anchor off the coast.", "tax.txt": "File the return.\r\n\r\nPay in May."}
    for name, text in notes.items():
        (tmp_path / name).write_text(text, "utf-8-sig")
    recording = data / "speech/librispeech/test_other_7902-96591-0000.wav"
    command = [sys.executable, ROOT / "examples/voice_assistant.py", tmp_path, recording]
    with detectors.using(detectors.SILERO):
        command += ["--speech", "openai/whisper-tiny", "--chat", make().checkpoint]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    question, found, answer = output.split("\n", 2)
    assert "off the coast" in question
    assert found == "[boats.md, tax.txt, tax.txt]"
    assert answer.strip()

"""Whisper, as a recogniser."""

import math

from everlite._audio.resampling import ResumableResampler
from everlite._speech.detector import Detector
from everlite._speech.recogniser import Request
from everlite._speech.whisper.clips import Cutter, Cutting
from everlite._speech.whisper.recording import Settings, WhisperRecording
from everlite._speech.whisper.runner import WindowRunner
from everlite._speech.whisper.state import WhisperState
from everlite._speech.whisper.task import Instruction
from everlite.common.errors import Error
from everlite.format.bundle import Bundle
from everlite.format.seq2seq import FRAME_SAMPLES, Seq2SeqManifest
from everlite.text.tokenizer import Tokenizer

# A threshold, and the frames of 32 ms that are kept before and after those that pass it.
_FILE_GATE = 0.1, 31, 31  # the faintest doubt keeps a frame, and pauses of up to 2 s reach the model whole
_LIVE_GATE = 0.3, 12, 19  # a pause of 0.6 s ends a clip
_MOST_TOKEN_CHARACTERS = 64
_OTHER_CODES = {"jv": "jw", "nb": "no", "fil": "tl", "iw": "he"}  # and Whisper's own for those languages


class WhisperRecogniser:
    takes_prompt = True
    lookahead = 0

    def __init__(
        self,
        bundle: Bundle[Seq2SeqManifest],
        tokenizer: Tokenizer,
        detector: Detector | None,
        lookahead: int | None,
        threads: int,
    ) -> None:
        self._manifest = bundle.manifest
        if lookahead is not None:
            raise Error(f"{self._manifest.source} hears whole windows, so it has no look-ahead")
        self._tokenizer = tokenizer
        self._detector = detector
        self.languages = sorted(self._manifest.languages) or ["en"]
        self.runner = WindowRunner(bundle, threads)
        self.runner.load()

    def recording(self, request: Request) -> WhisperRecording:
        manifest = self._manifest
        if request.activity:
            raise Error(f"{manifest.source} cannot tell speakers apart; a Nemotron model can")
        if request.translate and not manifest.languages:
            raise Error(f"{manifest.source} knows only English, so it cannot translate; use a multilingual model")
        instruction = Instruction(self._language(request.language), self._prompt(request.prompt), request.translate)
        threshold, before, after = _LIVE_GATE if request.live else _FILE_GATE
        cutting = Cutting(
            self._detector,
            window=manifest.frames * FRAME_SAMPLES,
            threshold=threshold,
            margin_before=before,
            margin_after=after if request.skip_silence else math.inf,
            ends_at_silence=request.live,
        )
        batch_size = self.runner.batch_size
        settings = Settings(manifest, self._tokenizer, instruction, request.live, request.skip_silence, batch_size)
        return WhisperRecording(settings, ResumableResampler(request.rate), WhisperState(Cutter(cutting)))

    def _language(self, language: str | None) -> str | None:
        if language is None:
            return None if self._manifest.languages else "en"
        code = str(language).lower().replace("_", "-").partition("-")[0]  # Whisper knows no regions
        code = _OTHER_CODES.get(code, code)
        if code not in self.languages:
            raise Error(f"this model does not know the language {language!r:.40}; it knows {', '.join(self.languages)}")
        return code

    def _prompt(self, prompt: str) -> list[int]:
        """As in training, its last tokens count, up to half the context."""
        most = self._manifest.max_context // 2 - 1
        text = prompt.strip()[-most * _MOST_TOKEN_CHARACTERS :]
        if not text:
            return []
        tokens = self._tokenizer.encode_plain(" " + text)
        return [token for token in tokens if token < self._manifest.tokens.end][-most:]

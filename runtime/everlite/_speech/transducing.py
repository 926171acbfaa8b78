"""A streaming transducer, such as Nemotron, as a recogniser."""

import functools

from everlite._audio.resampling import ResumableResampler
from everlite._speech.backend import HostSpeechBackend, SpeechBackend
from everlite._speech.detector import Detector
from everlite._speech.front_end import FrontEnd
from everlite._speech.mel import LogMel
from everlite._speech.recogniser import Request
from everlite._speech.recording import Recording, Settings
from everlite._speech.runner import SpeechRunner
from everlite._speech.silences import SilenceGate
from everlite._speech.state import StreamState
from everlite._speech.voice import Voice
from everlite._speech.writer import Writer, find_anchor
from everlite.common import checks
from everlite.common.errors import Error
from everlite.format.bundle import Bundle
from everlite.format.manifest import SpeechManifest
from everlite.text.tokenizer import Tokenizer


class TransducerRecogniser:
    takes_prompt = False

    def __init__(
        self,
        bundle: Bundle[SpeechManifest],
        tokenizer: Tokenizer,
        detector: Detector | None,
        lookahead: int | None,
        threads: int,
        backend: SpeechBackend | None,
    ) -> None:
        self._manifest = bundle.manifest
        self._detector = detector
        self.languages = sorted(self._manifest.languages)
        self.lookahead = _checked_lookahead(self._manifest, lookahead)
        backend = backend or HostSpeechBackend(bundle, self.lookahead, threads)
        backend.load()
        self.runner = SpeechRunner(backend)
        anchor = find_anchor(tokenizer, self._manifest.vocabulary)
        self._new_writer = functools.partial(Writer.empty, tokenizer, anchor)

    def recording(self, request: Request) -> Recording:
        manifest = self._manifest
        if request.prompt or request.translate:
            raise Error(f"{manifest.source} can neither translate nor take a prompt; a Whisper model can")
        voice = Voice.initial(manifest, self._prompt(request.language))
        settings = Settings(self.lookahead + 1, manifest.wide, request.live, voice, self._new_writer)
        gate = None
        if self._detector and request.skip_silence:
            gate = SilenceGate(self._detector, self._detector.initial)
        state = StreamState(FrontEnd(LogMel.empty(manifest.mel), gate), request.activity)
        return Recording(settings, ResumableResampler(request.rate), state)

    def _prompt(self, language: str | None) -> int:
        if language is None:
            return self._manifest.default_prompt
        wanted = str(language).lower().replace("_", "-")
        known = {name.lower(): prompt for name, prompt in self._manifest.languages.items()}
        if wanted in known:
            return known[wanted]
        for name, prompt in known.items():  # a bare language stands for its first region, as `ja` does for `ja-JP`
            if name.startswith(f"{wanted}-"):
                return prompt
        raise Error(f"this model does not know the language {language!r:.40}; it knows {', '.join(self.languages)}")


def _checked_lookahead(manifest: SpeechManifest, lookahead: int | None) -> int:
    if lookahead is None:
        lookahead = manifest.default_lookahead
    lookahead = checks.integer("lookahead", lookahead, 0)
    if lookahead not in manifest.lookaheads:
        trained = ", ".join(map(str, manifest.lookaheads))
        raise Error(f"this model was not trained for look-ahead {lookahead}; choose from {trained}")
    return lookahead

"""A real speech model whose backend can be watched, held up or made to fail."""

import numpy as np

import everlite
from everlite._speech.backend import HostSpeechBackend
from everlite.format.bundle import open_bundle


class TappedBackend(HostSpeechBackend):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.after_call = lambda: None  # of `encode` or `decode`, on the thread that runs the step
        self.frames = None  # a list collects the encoder's
        self.loaded = False

    def load(self):
        self.loaded = True
        return super().load()

    def encode(self, voices, chunks):
        encoded = super().encode(voices, chunks)
        self.after_call()
        return encoded

    def decode(self, frames, prediction):
        if self.frames is not None:
            self.frames.extend(frames.copy())
        decoded = super().decode(frames, prediction)
        self.after_call()
        return decoded

    def release(self):
        super().release()
        self.loaded = False


class TappedModel(everlite.SpeechModel):
    def __init__(self, path, lookahead=None):
        bundle = open_bundle(path)
        if lookahead is None:
            lookahead = bundle.manifest.default_lookahead
        self.backend = TappedBackend(bundle, lookahead, 1)
        super().__init__(bundle, lookahead, 1, self.backend)

    def with_frames(self, work, *arguments, **options):
        """What `work` returns, and all the encoder frames that were decoded meanwhile."""
        self.backend.frames = []
        try:
            return work(*arguments, **options), np.array(self.backend.frames)
        finally:
            self.backend.frames = None

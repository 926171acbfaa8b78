"""Fails or cancels the Nth graph call, for every N, in a run that mixes batching, drafting, eviction and speech."""

import itertools

import pytest

import everlite
from everlite._native import litert
from support.tiny_speech import sound

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::everlite.ContextWarning")]

SOUND = sound(1.2)
PROMPTS = [[1, 2, 3] * 4, [9, 8] * 9, list(range(30))]
OPTIONS = {"temperature": 0, "seed": 0, "ignore_stop_tokens": True}
DRAFTS = ["dflash", "ngram", "off"]


class Run:
    def __init__(self, model, ears):
        self.model, self.ears = model, ears
        self.sessions, self.voices = [model.session() for _ in PROMPTS], [ears.stream(), ears.stream()]
        self.streams = [
            session.stream(prompt, 10, draft=draft, **OPTIONS)
            for session, prompt, draft in zip(self.sessions, PROMPTS, DRAFTS, strict=True)
        ]
        self.streams.append(model.stream(PROMPTS[0], 10, **OPTIONS))  # it leaves a prefix behind
        self.tokens, self.failures = [[] for _ in self.streams], 0

    def attempt(self, work, *arguments):
        try:
            return work(*arguments)
        except (everlite.Error, KeyboardInterrupt):
            self.failures += 1

    def go(self):
        for piece in SOUND.reshape(12, -1):
            for stream, tokens in zip(self.streams, self.tokens, strict=True):
                tokens += getattr(self.attempt(next, stream, None), "tokens", [])
            self.attempt(self.ears.push, dict.fromkeys(self.voices, piece))
        for stream in self.streams:
            stream.close()
        for voice in self.voices:
            self.attempt(voice.flush)
        return self


@pytest.fixture(scope="module")
def drafted(make_drafted):
    with everlite.load(make_drafted().bundle, 16, 2, 4, threads=1) as model:
        yield model


@pytest.mark.parametrize("fault", [everlite.Error, KeyboardInterrupt, "cancel"])
def test_every_graph_call(drafted, ears, monkeypatch, fault):
    clean, call = Run(drafted, ears).go(), litert.Call.__call__
    heard = clean.voices[0].finish().tokens
    assert heard and all(s.evictions for s in clean.sessions) and [len(t) for t in clean.tokens] == [10] * 4
    for n in itertools.count():
        run, calls = Run(drafted, ears), itertools.count()

        def faulty(self, n=n, run=run, calls=calls):
            call(self)
            if next(calls) == n:
                if fault != "cancel":
                    raise fault("LiteRT failed")  # a new one: a traceback keeps its run's sessions alive
                run.streams[n % 4]._job.cancelled = True  # as another thread's `close` does first

        with monkeypatch.context() as patch:
            patch.setattr(litert.Call, "__call__", faulty)
            run.go()
        if next(calls) <= n:
            break
        assert run.failures or fault == "cancel"
        assert (drafted.status().running, drafted.status().waiting, ears.status().running) == (0, 0, 0)
        for session, prompt, got, wanted in zip(run.sessions, PROMPTS, run.tokens, clean.tokens, strict=False):
            assert got == wanted[: len(got)] and session.held <= 16
            if session.tokens:
                assert session.tokens == prompt + got
            rest = session.generate([] if session.tokens else prompt, 10 - len(got), draft="dflash", **OPTIONS)
            assert got + rest.tokens == wanted, n
        assert drafted.generate(PROMPTS[0], 10, **OPTIONS).tokens == clean.tokens[0]
        assert [voice.finish().tokens for voice in run.voices] == [heard, heard], n
    assert n > 40

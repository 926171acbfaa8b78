"""Fails or cancels the Nth graph call, for every N, in a run that mixes batching, drafting, eviction and speech."""

import itertools

import pytest

import everlite
from support.backends import watched
from support.tiny_speech import sound

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::everlite.ContextWarning")]

SOUND = sound(1.2)
PROMPTS = [[1, 2, 3] * 4, [9, 8] * 9, list(range(30))]
OPTIONS = {"temperature": 0, "seed": 0, "ignore_stop_tokens": True}
DRAFTS = ["dflash", "ngram", "off"]


class Run:
    def __init__(self, model, ears):
        self.ears = ears
        self.sessions = [model.session() for _ in PROMPTS]
        self.voices = [ears.stream(), ears.stream()]
        self.streams = [
            session.stream(prompt, 10, draft=draft, **OPTIONS)
            for session, prompt, draft in zip(self.sessions, PROMPTS, DRAFTS, strict=True)
        ]
        self.streams.append(model.stream(PROMPTS[0], 10, **OPTIONS))  # it leaves a prefix behind
        self.tokens = [[] for _ in self.streams]
        self.failures = 0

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
def test_every_graph_call(drafted, tapped, fault):
    drafted, backend = watched(drafted)
    ears = tapped
    clean = Run(drafted, ears).go()
    heard = clean.voices[0].finish().tokens
    assert heard and all(s.evictions for s in clean.sessions) and [len(t) for t in clean.tokens] == [10] * 4
    for n in itertools.count():
        run = Run(drafted, ears)
        calls = itertools.count()

        def faulty(steps=None, n=n, run=run, calls=calls):
            if next(calls) == n:
                if fault != "cancel":
                    raise fault("LiteRT failed")  # a new one: a traceback keeps its run's sessions alive
                run.streams[n % 4].close()  # as a signal handler would

        backend.after_call = ears.backend.after_call = faulty
        run.go()
        backend.after_call = ears.backend.after_call = lambda steps=None: None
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

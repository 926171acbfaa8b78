"""What the int8 cache adds to the KL divergence of a float32 model, before any eviction and after a thousand."""

import sys

import numpy as np
from absl import app, flags

import everlite
import everlite_export
from common import MODEL, THREADS

TEXT = flags.DEFINE_string("text", None, "The text to score: H. G. Wells, The Time Machine.", required=True)

_MOST_KL = 0.001


def report(sessions: list[everlite.Session], ids: list[int]) -> None:
    evictions = sessions[0].evictions
    logits = (session.logits(ids).astype(np.float64) for session in sessions)
    exact, small = (rows - np.logaddexp.reduce(rows, axis=1, keepdims=True) for rows in logits)
    kl = (np.exp(exact) * (exact - small)).sum(axis=1).mean()
    print(f"KL after {evictions:,} evictions: {kl:.5f}")
    if not 0 < kl < _MOST_KL:
        sys.exit(f"that is not between 0 and {_MOST_KL}")


def main(_: list[str]) -> None:
    bundles = (everlite_export.export(MODEL.value, weights="float32", cache=cache) for cache in ("float32", "int8"))
    models = [everlite.load(bundle, 256, 4, 4, threads=THREADS.value) for bundle in bundles]
    ids = models[0].tokenizer.encode(everlite.read_text(str(TEXT.value)))[: 256 + 4000 + 512]
    sessions = [model.session() for model in models]
    report(sessions, ids[:256])
    for session in sessions:
        session.feed(ids[256:-512])
    report(sessions, ids[-512:])


if __name__ == "__main__":
    app.run(main)

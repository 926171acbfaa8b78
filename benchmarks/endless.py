"""Streams a text again and again through a small context, and watches the loss, the step time and the memory."""

import sys
import time

import numpy as np
from absl import app, flags

import everlite
from common import THREADS, exported, print_machine, print_table, resident_megabytes

TEXT = flags.DEFINE_string("text", None, "The text: H. G. Wells, The Time Machine.", required=True)
TOKENS = flags.DEFINE_integer("tokens", 1_000_000, "Length of the stream.")
CONTEXT = flags.DEFINE_integer("context", 128, "The context.")

_DROP = 64  # tokens
_WARM = 1024  # tokens that are read before the passage
_SCORED = 1024  # tokens in the passage


def score(session: everlite.Session, ids: list[int]) -> tuple[float, float]:
    """Reads all but the last token. Returns the summed loss of those after the first, and the seconds."""
    start = time.perf_counter()
    logits = session.logits(ids[:-1])
    seconds = time.perf_counter() - start
    logits -= logits.max(axis=1, keepdims=True)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[1:]]
    return float(losses.sum()), seconds


def main(_: list[str]) -> None:
    model = everlite.load(exported(), CONTEXT.value, drop=_DROP, threads=THREADS.value)
    ids = model.tokenizer.encode(everlite.read_text(str(TEXT.value)))
    ids = ids[: len(ids) // _DROP * _DROP]  # so that evictions fall on the same words in every pass
    old = model.session()
    read = 0
    rows = []
    while read < TOKENS.value:
        # A new session reads the same passage in turn with the old one, so the machine's drift falls on both.
        young = model.session()
        for session in (old, young):
            session.feed(ids[:_WARM])
        pieces = [ids[at : at + _DROP + 1] for at in range(_WARM, _WARM + _SCORED, _DROP)]
        scores = np.array([[score(session, piece) for session in (old, young)] for piece in pieces])
        loss = scores[:, 0, 0].sum() / _SCORED
        seconds = np.median(scores[..., 1], axis=0)
        old.feed(ids[_WARM + _SCORED :])
        place = read + _WARM + _SCORED
        read += len(ids)
        rows.append([f"{place:,}", f"{loss:.3f}", f"{seconds[0] / seconds[1]:.2f}x", f"{resident_megabytes():.0f}"])
        print(*rows[-1], file=sys.stderr)
    print_table(["Tokens read", "Loss on one passage", "Step time, against a new session", "Resident MB"], rows)
    print(f"\n{read:,} tokens and {old.evictions:,} evictions in all.")
    print_machine()


if __name__ == "__main__":
    app.run(main)

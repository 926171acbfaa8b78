"""A sound, its speakers, and a way to stream it."""

import numpy as np

from support.tiny_speech import sound

SOUND = sound(7, 1)
RTTM = [("ann", 0.0, 1.6), ("bo", 1.2, 1.2), ("ann", 4.8, 2.24), ("cy", 5.2, 0.8)]


def streamed(model, samples, size, **options):
    stream = model.stream(**options)
    text = "".join(stream.push(samples[at : at + size]) for at in range(0, len(samples), size)) + stream.flush()
    assert text == stream.transcript.text or options
    return stream.finish()


def activity(turns=RTTM, frames=88):
    names = ["ann", "bo", "cy"]
    result = np.zeros((frames, len(names)))
    for name, start, length in turns:
        result[round(start / 0.08) : round((start + length) / 0.08), names.index(name)] = 0.9
    return result

"""What test_emulated.py runs on the host and on each emulated processor. As a script, it prints the results as JSON."""

import json
import platform
import sys
from pathlib import Path

import numpy as np

import everlite


def results(folder):
    few = {"logit_bias": {1: 30, 2: 30, 3: 30}}  # so that some drafts are right
    found = {"machine": platform.machine(), "kernels": []}
    for name in ("float32", "int8", "int4"):
        with everlite.load(folder / name, 32, 4, 4, threads=2) as model:
            found["kernels"].append(model.kernels)
            session = model.session()
            found[name] = session.logits([7 * i % 250 for i in range(60)])[::4].tolist()
            tokens = session.generate([1], 24, temperature=0, ignore_stop_tokens=True).tokens
            found[f"{name} answer"] = tokens, session.evictions
    with everlite.load(folder / "drafted", 32, 4, 8, threads=1) as model:
        found["kernels"].append(model.kernels)
        for draft in ("ngram", "dflash"):
            result = model.generate([1, 2, 3] * 5, 30, temperature=0, seed=0, draft=draft, **few)
            found[draft] = result.tokens, result.stats.drafted, result.stats.accepted
    for name in ("speech", "speech-int8"):
        with everlite.load(folder / name, threads=1) as model:
            stream = model.stream()
            stream.push(np.load(folder / "sound.npy"))
            found[name] = stream.finish().tokens
    return json.loads(json.dumps(found))


if __name__ == "__main__":
    print(json.dumps(results(Path(sys.argv[1]))))

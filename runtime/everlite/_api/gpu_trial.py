"""Checks the GPU's results against the CPU's. It runs as a process of its own, so a crash in a driver harms no one.

WebGPU only logs an error, and the run still succeeds. So nothing but a known result shows that a graph works.
"""

import itertools
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

from everlite._api.engine import Engine, Limits
from everlite._api.model import Model
from everlite._backends.backend import Backend
from everlite._backends.gpu_opening import Setup, open_gpu
from everlite._backends.opening import open_backend
from everlite._native import chatter
from everlite._native.gpu import Settings
from everlite._state.eviction import Rule
from everlite.common import children
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.bundle import Bundle, open_bundle
from everlite.format.manifest import Manifest

_PATIENCE_SECONDS = 1800
_TEXT = "The sun had set, and the lamps were lit one by one along the river. Nobody in the town had seen the ship."
_REFUSED = 2  # the child's status, when it has printed why
_TOKENS = 24
_MOST_ERROR = 0.2  # of the logits, against their spread. The CPU rounds activations to 8 bits, and the GPU does not
_MOST_KL = {"float16": 0.03, "float32": 0.25}  # float16 can give way to float32, so it is held to more


def try_in_child(bundle: Bundle[Manifest], rule: Rule, threads: int, settings: Settings) -> bytes:
    """Returns the compiled shaders, or raises Error."""
    with tempfile.TemporaryDirectory() as folder:
        programs = Path(folder, "programs")
        paths = [str(path) for path in (bundle.folder, settings.library, programs)]
        arguments = paths, [rule.context, rule.keep, rule.drop], threads, settings.precision, settings.shares_weights
        child = children.run_function(_try, arguments, _PATIENCE_SECONDS)
        chatter.log.debug("%s", child.log)
        if chatter.has_errors(child.log):
            raise Error(chatter.gpu_fault(child.log))
        if child.status == _REFUSED:
            raise Error(child.output.strip().splitlines()[-1])
        if child.status:
            raise Error("the accelerator crashed on it, as it may when the GPU has too little memory")
        return programs.read_bytes()


def _logits(bundle: Bundle[Manifest], backend: Backend, rule: Rule, threads: int) -> Array:
    """Through every signature: a chunk, a few rows, one row, and the transfers of a fork and a save."""
    with Model(Engine(bundle, backend, rule, Limits(threads, sys.maxsize, 1, 1))) as model:
        count = min(_TOKENS, bundle.manifest.max_context)
        ids = list(itertools.islice(itertools.cycle(model.tokenizer.encode(_TEXT)), count))
        session = model.session()
        session.feed(ids[:-6])
        logits = [session.logits(ids[-6:-2])]
        twin = session.fork()
        logits.append(twin.logits(ids[-2:-1]))
        with tempfile.TemporaryDirectory() as folder:
            twin.save(Path(folder, "session"))
            logits.append(model.restore(Path(folder, "session")).logits(ids[-1:]))
    return np.concatenate(logits).astype(np.float64)


def _log_softmax(logits: Array) -> Array:
    result: Array = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return result


def _compare(expected: Array, found: Array, precision: str) -> None:
    error = ((found - expected).std(axis=1) / expected.std(axis=1)).max()
    expected = _log_softmax(expected)
    kl = (np.exp(expected) * (expected - _log_softmax(found))).sum(axis=1).mean()
    if not (error <= _MOST_ERROR and kl <= _MOST_KL[precision]):
        raise Error(f"its results in {precision} are not the CPU's (their KL divergence is {kl:.2g})")


def _try(paths: list[str], eviction: tuple[int, int, int], threads: int, precision: str, shares_weights: bool) -> None:
    """In the child."""
    chatter.log.setLevel(logging.DEBUG)
    folder, library, file = map(Path, paths)
    try:
        found = open_bundle(folder)
        assert isinstance(found.manifest, Manifest)
        bundle = Bundle(found.folder, found.manifest)
        rule = Rule(*eviction)
        with file.open("w+b") as programs:
            backend = open_gpu(bundle, rule, threads, Setup(Settings(library, precision, shares_weights), programs))
            logits = _logits(bundle, backend, rule, threads)
        _compare(_logits(bundle, open_backend(bundle, rule, threads), rule, threads), logits, precision)
    except Error as error:
        print(error)
        sys.exit(_REFUSED)

"""One tiny model of every family, with its incremental reference."""

import numpy as np

import everlite
from support import tiny, tiny_hybrids
from support.incremental import Incremental
from support.reference import Reference

ATTENTION_ONLY = ["llama3", "mistral", "granite", "ministral3", "qwen2", "qwen3", "gemma3", "phi3", "smollm3"]
NAMES = [*ATTENTION_ONLY, *tiny_hybrids.FAMILIES]
RULE = 50, 3, 7  # context, keep and drop
IDS = tiny.tokens(170)
GREEDY = {"temperature": 0, "ignore_stop_tokens": True, "repetition_penalty": 3.0}  # the penalty keeps it varied


class Family:
    def __init__(self, make, name):
        self.name = name
        self.options = tiny.ALL_FAMILIES[name]
        self.made = make(**self.options)
        self.model = everlite.load(self.made.bundle, *RULE, threads=1)
        self.expected = self.reference(self.made.checkpoint).logits(IDS)

    def reference(self, checkpoint):
        if self.name in ATTENTION_ONLY:
            return Reference(checkpoint, self.made.bundle, *RULE)
        return Incremental(checkpoint, *RULE)

    def assert_continues(self, session, count=6):
        """It has some of IDS, and must predict as the reference does after the next."""
        start = len(session.tokens)
        logits = session.logits(IDS[start : start + count])
        np.testing.assert_allclose(logits, self.expected[start : start + count], atol=1e-3, rtol=0)

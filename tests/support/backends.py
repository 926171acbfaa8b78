"""Watches steps and injects faults, through the backend interface."""

import everlite
from everlite._api.engine import Engine
from everlite._backends.backend import Backend


class Watched(Backend):
    """Passes everything to another backend. `after_call` runs after each graph call, before anything is committed."""

    def __init__(self, inner):
        self.capabilities = inner.capabilities
        self.steps = []  # of each run
        self.after_call = lambda steps: None
        self._inner = inner

    def new_state(self, rule):
        return self._inner.new_state(rule)

    def make_room(self, sequence):
        return self._inner.make_room(sequence)

    def most_rows(self, sequence, wanted, limit):
        return self._inner.most_rows(sequence, wanted, limit)

    def run(self, steps):
        self.steps.append(steps)
        outcomes = self._inner.run(steps)
        self.after_call(steps)
        return outcomes

    def draft(self, steps):
        outputs = self._inner.draft(steps)
        self.after_call(steps)
        return outputs

    def close(self):
        self._inner.close()

    def fail_at(self, nth, fault):
        """Calls `fault` after the nth graph call from now, counting from 1. Returns a list that then has an item."""
        calls = []
        reached = []

        def count(steps):
            calls.append(steps)
            if len(calls) == nth:
                reached.append(nth)
                fault()

        self.after_call = count
        return reached


def raising(kind):
    """Each call raises a new error, since a traceback keeps its run's sessions alive."""

    def fault():
        raise kind("injected")

    return fault


def on_backend(model, backend):
    engine = model._engine
    return everlite.Model(Engine(engine.bundle, backend, engine.rule, engine.limits))


def watched(model):
    """A model with the same weights and settings, and its backend."""
    backend = Watched(model._engine.backend)
    return on_backend(model, backend), backend


def starting_at(model, position):
    """A model whose sequences begin at that rotary position."""
    engine = model._engine
    return on_backend(model, type(engine.backend)(engine.backend.model, engine.manifest, model.context, position))

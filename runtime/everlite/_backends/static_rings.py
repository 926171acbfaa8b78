"""Stands between a session's slots and a graph whose sliding layers have ring buffers.

A ring forgets what a rewind or an eviction brings back into the window. So a session keeps those layers' rows in
slots, as it does the others', and the graph is lent rings that are filled from them.
"""

import weakref

import numpy as np

from everlite._backends.static_inputs import port_tensor
from everlite._backends.static_state import Slots
from everlite.format.static import Rings, StaticGraph


class RingBuffers:
    """All sessions share them. The graph reads one set and writes another, so no layer sees a row overwritten early."""

    def __init__(self, graph: StaticGraph, rings: Rings) -> None:
        ports = [port for port in graph.keys + graph.values if port.name in rings.caches]
        self.inputs = [port_tensor(port) for port in ports]
        self.outputs = [port_tensor(port) for port in ports]
        self._size = rings.size
        # By name, views with the tokens on the first axis.
        self._read = {}
        self._written = {}
        for port, read, written in zip(ports, self.inputs, self.outputs, strict=True):
            self._read[port.name] = np.moveaxis(read.stack[0], graph.token_axis(port), 0)
            self._written[port.name] = np.moveaxis(written.stack[0], graph.token_axis(port), 0)
        self._holding: tuple[weakref.ref[Slots], int] | None = None  # the inputs have the rows before this slot

    def _copy_in(self, slots: Slots, start: int, stop: int) -> None:
        places = np.arange(start, stop) % self._size
        for name, ring in self._read.items():
            ring[places] = slots.rows[name][start:stop]

    def before_step(self, slots: Slots, slot: int) -> None:
        """A step that goes on from the last one finds the rings as it needs them."""
        holding = self._holding
        self._holding = None
        if holding != (weakref.ref(slots), slot):
            self._copy_in(slots, max(0, slot - self._size), slot)

    def after_step(self, slots: Slots, start: int, stop: int) -> None:
        places = np.arange(start, stop) % self._size
        for name, ring in self._written.items():
            slots.rows[name][start:stop] = ring[places]
        self._copy_in(slots, start, stop)
        self._holding = (weakref.ref(slots), stop)

"""Seeded damage to bytes and to JSON. EVERLITE_FUZZ multiplies the number of cases."""

import copy
import os
import random

ODD = [None, True, -1, 0, 1, 3, 65, 2**31, 2**64, -(10**400), 0.5, 1e308, float("nan"), "", "x", "../x", "\ud800", "\0"]
ODD += [[], {}, [[]], [None], [-1], ["x"], {"": None}, {"type": "x"}, "9" * 5000]


def cases(count):
    return (random.Random(seed) for seed in range(count * int(os.environ.get("EVERLITE_FUZZ", 1))))


def damaged_bytes(data, chance, reach=None):
    """`reach` keeps the damage within that many bytes of either end, where headers and directories are."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(min(reach or len(data), len(data)) or 1)
        at = chance.choice([at, max(0, len(data) - 1 - at)])
        new = chance.choice([chance.randbytes(1), chance.randbytes(4), b"\xff" * 4, b"\0" * 4, b"-", b"e9", b"\n"])
        data[at : chance.choice([at + len(new)] * 6 + [at, len(data)])] = new
    return bytes(data)


def _places(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def damaged_json(value, chance):
    value = copy.deepcopy(value)
    parent, key = chance.choice(list(_places(value)))
    kind = chance.random()
    if kind < 0.15:
        del parent[key]
    elif kind < 0.5 and type(parent[key]) is int:
        parent[key] += chance.choice([-1, 1, parent[key], -parent[key] // 2])
    else:
        parent[key] = chance.choice(ODD)
    return value

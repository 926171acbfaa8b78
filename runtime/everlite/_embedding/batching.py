"""Groups texts so that each group fills its rows."""

import bisect
from collections.abc import Sequence


def batches_by_length(lengths: Sequence[int], rows: int) -> list[list[int]]:
    """Indices. Each batch takes the longest text that is left, and then the longest that fit beside it in `rows`."""
    by_length: dict[int, list[int]] = {}
    for index, length in enumerate(lengths):
        by_length.setdefault(length, []).append(index)
    left = sorted(by_length)
    batches = []
    while left:
        batch = []
        room = max(rows, left[-1])
        while left and left[0] <= room:
            length = left[bisect.bisect(left, room) - 1]
            batch.append(by_length[length].pop())
            room -= length
            if not by_length[length]:
                left.remove(length)
        batches.append(batch)
    return batches

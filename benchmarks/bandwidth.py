"""How fast decoding could be, if it did nothing but read its weights and its cache once."""

import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def sweeps_per_second(size: int, threads: int, repeats: int = 32) -> float:
    """Of `size` bytes in huge pages. NumPy's maximum is vectorised, and releases the GIL."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    values = np.frombuffer(memory, np.uint32, size // 4)
    values[...] = 1
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(lambda part: [part.max() for _ in range(repeats)], np.array_split(values, threads)))
        return repeats / (time.perf_counter() - start)

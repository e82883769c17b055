"""Keyed permutations of any length, computed on demand in constant memory."""

from typing import Any

import numpy as np

from raywake.seeds import mix

ROUNDS = 8
MIN_HALF_BITS = 3  # a network over fewer bits favours some permutations


def permute(positions: np.ndarray, sizes: Any, keys: Any) -> np.ndarray:
    """Where each position goes under the permutation of `range(size)` that its key picks.

    `sizes` and `keys` are single values, or one for each position. This is a Feistel network over the
    next even power of two; a value that lands beyond the size goes through it again.
    """
    values = positions.astype(np.uint64)
    sizes, keys = (np.broadcast_to(np.asarray(item, np.uint64), values.shape) for item in (sizes, keys))
    bits = np.frexp(sizes.astype(np.float64))[1]
    halves = np.maximum((bits + 1) // 2, MIN_HALF_BITS).astype(np.uint64)
    todo = np.arange(len(values))
    while len(todo):
        half, key = halves[todo], keys[todo]
        mask = (np.uint64(1) << half) - 1
        left, right = values[todo] >> half, values[todo] & mask
        for number in range(ROUNDS):
            # Adding, since a network of XORs makes even permutations only.
            left, right = right, (left + mix(key + (right << 8 | number))) & mask
        values[todo] = left << half | right
        todo = todo[values[todo] >= sizes[todo]]
    return values.astype(np.int64)

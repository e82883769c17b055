"""Every random stream is derived from the run's seed and from counters, so none needs to be saved."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

_MASK = 2**64 - 1


class SeedDomain(IntEnum):
    """What a seed is for, so that each use gets a stream of its own. Stored runs depend on these numbers."""

    SHARDS = 1
    WINDOW = 2
    SAMPLE = 3
    MODEL = 4
    TRAIN = 5
    EVAL = 6
    TASK = 7
    MIXTURE = 8
    AFTER_STEP = 9
    AFTER_VALIDATION = 10
    SAMPLER = 11
    STREAM = 12
    OPTIMIZER = 13


def mix(x: Any) -> Any:
    """SplitMix64's finaliser, on an int or a uint64 array: each input bit reaches every output bit."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def derive(*parts: Any) -> Any:
    """A 64-bit hash of ints or uint64 arrays. Adding them would make seed 1 replay seed 0 an epoch later."""
    state = 0
    for part in parts:
        state = mix((state + 0x9E3779B97F4A7C15 & _MASK) ^ (part & _MASK))
    return state


def seed_host(seed: int) -> None:
    """Seed the global generators of torch (on the CPU), numpy and Python."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 32)  # torch uses the lower half
    random.seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def host_generators_kept() -> Iterator[None]:
    """Restore the global generators of torch (on the CPU), numpy and Python after the block."""
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)

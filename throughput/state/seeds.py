"""NumPy's and Python's global random generators, which unseeded models draw from."""

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_SEEDS = 2**32


def seed_of_global_state() -> int:
    """Return a seed that follows from `np.random.seed`, without drawing from that generator."""
    return zlib.crc32(pickle.dumps(np.random.get_state(legacy=False)))


def move_on_from(seed: int) -> None:
    """Draw once if nothing has since `seed` was taken, so that the next search has another."""
    if seed_of_global_state() == seed:
        np.random.random()


def seed_for(base: int, number: int) -> int:
    """Return the seed of one fold, group or trial."""
    return (base + number) % _SEEDS


def seed_globally(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)


def global_state() -> tuple[Any, Any]:
    return np.random.get_state(legacy=False), random.getstate()


def set_global_state(state: tuple[Any, Any]) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])


@contextmanager
def global_state_kept() -> Iterator[None]:
    state = global_state()
    try:
        yield
    finally:
        set_global_state(state)

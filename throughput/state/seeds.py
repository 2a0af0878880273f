"""NumPy's and Python's global random generators, which unseeded models draw from."""

import copy
import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

_SEEDS = 2**32
# NumPy documents these two, and leaves them out of its type stubs.
_get_bit_generator = vars(np.random)["get_bit_generator"]
_set_bit_generator = vars(np.random)["set_bit_generator"]


class Seeds(NamedTuple):
    """A seed for each generator. A program may have seeded either alone."""

    numpy: int = 0
    python: int = 0

    @classmethod
    def of_global_state(cls) -> "Seeds":
        """Return seeds that follow from the generators' states, without drawing from them."""
        return cls(*(zlib.crc32(pickle.dumps(state)) for state in global_state()))

    def plus(self, number: int) -> "Seeds":
        """Return the seeds of one fold, group or trial."""
        return Seeds((self.numpy + number) % _SEEDS, (self.python + number) % _SEEDS)

    def set_globally(self) -> None:
        np.random.seed(self.numpy)
        random.seed(self.python)

    def move_on(self, with_pythons: bool) -> None:
        """Draw from each generator that has not moved, so that the next search has other seeds."""
        now = self.of_global_state()
        if now.numpy == self.numpy:
            np.random.random()
        if with_pythons and now.python == self.python:
            random.random()


def is_numpy_seeded() -> bool:
    """Whether `np.random.seed` has been called, which drops the sequence that it began with."""
    return _get_bit_generator().seed_seq is None


def global_state() -> tuple[Any, Any]:
    return np.random.get_state(legacy=False), random.getstate()


def set_global_state(state: tuple[Any, Any]) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])


@contextmanager
def global_state_kept() -> Iterator[None]:
    """NumPy's generator is replaced by a copy, so that `is_numpy_seeded` does not change either."""
    state = global_state()
    generator = _get_bit_generator()
    _set_bit_generator(copy.copy(generator))
    try:
        yield
    finally:
        _set_bit_generator(generator)
        set_global_state(state)

"""NumPy's and Python's global random generators, which unseeded models draw from.

Each fold, group or Optuna trial gets seeds that follow from the state of the user's process. So a
seeded program gives the same results whichever worker runs each fit.
"""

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
        checksums = [zlib.crc32(pickle.dumps(state)) for state in global_state()]
        return cls(*checksums)

    def plus(self, number: int) -> "Seeds":
        """Return the seeds of the fold, group or trial that has this number."""
        return Seeds((self.numpy + number) % _SEEDS, (self.python + number) % _SEEDS)

    def set_globally(self) -> None:
        np.random.seed(self.numpy)
        random.seed(self.python)

    def advance_global_generators(self, include_python: bool) -> None:
        """Draw from each global generator that still gives these seeds, so the next search differs.

        Draws in workers don't move this process's generators. Python's is left alone unless
        `include_python` says that the fits may have used it.
        """
        now = self.of_global_state()
        if now.numpy == self.numpy:
            np.random.random()
        if include_python and now.python == self.python:
            random.random()


def is_numpy_seeded() -> bool:
    """Whether the program has called `np.random.seed`, which drops the generator's `seed_seq`."""
    return _get_bit_generator().seed_seq is None


def global_state() -> tuple[Any, Any]:
    """Return the states of NumPy's and of Python's global generators."""
    return np.random.get_state(legacy=False), random.getstate()


def set_global_state(state: tuple[Any, Any]) -> None:
    """Put both global generators in the states that `global_state` returned."""
    numpy_state, python_state = state
    np.random.set_state(numpy_state)
    random.setstate(python_state)


@contextmanager
def preserving_global_state() -> Iterator[None]:
    """Put both global generators back as they were, when the block ends.

    Meanwhile NumPy's is replaced by a copy, so that seeding it does not change `is_numpy_seeded`.
    """
    state = global_state()
    generator = _get_bit_generator()
    _set_bit_generator(copy.copy(generator))
    try:
        yield
    finally:
        _set_bit_generator(generator)
        set_global_state(state)

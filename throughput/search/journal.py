"""A worker's record of its latest results, so that its death repeats no model that had ended.

A task's results come back only when all of its units are done, and a moment after that.
"""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

from throughput.search.work import FitResult, Unit

# The last task's results may still be on their way, so two files are used in turn.
_FILES = (0, 1)
_turns = cycle(_FILES)


@contextmanager
def journal(folder: Path) -> Iterator[Callable[[Unit, list[FitResult]], None]]:
    """Yield a function that records a unit of this task."""
    with _path(folder, os.getpid(), next(_turns)).open("wb", buffering=0) as file:
        yield lambda unit, results: pickle.dump((unit, results), file)


def read_journal(folder: Path, pid: int) -> dict[Unit, list[FitResult]]:
    finished = {}
    for turn in _FILES:
        ends = suppress(OSError, EOFError, pickle.UnpicklingError)  # The last may be cut off.
        with ends, _path(folder, pid, turn).open("rb") as file:
            while True:
                unit, results = pickle.load(file)
                finished[unit] = results
    return finished


def _path(folder: Path, pid: int, turn: int) -> Path:
    return folder / f"journal-{pid}-{turn}"

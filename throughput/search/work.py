"""What a sweep is made of, and how it reaches a worker."""

import pickle
import signal
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from throughput.records.sweep import Fitted


class Unit(NamedTuple):
    """The least that is sent to a worker: one fold of the candidates that are trained as one.

    `cost` is a guess, in any unit. Units with the same `matrix` and fold can share a matrix.
    """

    candidates: tuple[int, ...]
    fold: int = 0
    cost: float = 1
    matrix: int | None = None


class Trainer(ABC):
    """Lives in each worker for the whole sweep. `arrays` are mapped there, not copied."""

    arrays: Any = None
    threads = 1
    device = "cpu"
    # After this long on one unit, SIGALRM ends the worker, even if the model holds the GIL.
    timeout_seconds = 0.0

    @abstractmethod
    def train(self, unit: Unit) -> list[Fitted]:
        """Return a record for each of the unit's candidates. A model's error is a record too."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "arrays"}


def save(trainer: Trainer, path: Path) -> None:
    """Code goes by value, which reaches what a notebook defined; arrays are mappable."""
    import cloudpickle
    import joblib

    path.write_bytes(cloudpickle.dumps(trainer))
    if trainer.arrays is not None:
        joblib.dump(trainer.arrays, path.with_suffix(".arrays"))


@lru_cache(maxsize=1)
def _open(path: Path) -> Trainer:
    trainer: Trainer = pickle.loads(path.read_bytes())
    if (arrays := path.with_suffix(".arrays")).exists():
        import joblib

        # Copy-on-write: the pages are shared, and a library that insists on writing still works.
        trainer.arrays = joblib.load(arrays, mmap_mode="c")
    return trainer


def train(path: Path, units: Sequence[Unit]) -> tuple[list[Fitted], float]:
    """The Dask task. It returns the records, and the seconds that the units took."""
    trainer, fitted, start = _open(path), [], perf_counter()
    try:
        for unit in units:
            signal.setitimer(signal.ITIMER_REAL, trainer.timeout_seconds)
            fitted += trainer.train(unit)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return fitted, perf_counter() - start

"""This package's own workers as a sweep's crew. They map the trainer from a shared folder."""

import pickle
import signal
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from time import perf_counter

from throughput.execution.executor import writing_scratch
from throughput.execution.pool import Pool
from throughput.remote.guest import Guest
from throughput.search.work import Batch, Seat, Trainer, Unit


class OwnCrew:
    def __init__(self, pool: Pool, trainer: Trainer) -> None:
        """Code goes by value, which reaches what a notebook defined; arrays are mappable."""
        import cloudpickle
        import joblib

        self._pool, self._guest, self._path = pool, Guest(pool.client), pool.scratch / "trainer"
        self._seats: dict[str, Seat] = {}
        self._names: dict[str, str] = {}
        with writing_scratch():
            self._path.write_bytes(cloudpickle.dumps(trainer))
            if trainer.arrays is not None:
                joblib.dump(trainer.arrays, self._path.with_suffix(".arrays"))

    def seats(self) -> dict[str, Seat]:
        present, client = self._guest.threads(), self._pool.client
        if present.keys() - self._seats.keys():
            for address, facts in client.scheduler_info(n_workers=-1)["workers"].items():
                executor = client.get_executor(pure=False, workers=[address])
                self._seats[address] = Seat(partial(executor.submit, train, self._path))
                self._names[address] = facts["name"]
        return {address: self._seats[address] for address in present if address in self._seats}

    def drop(self, worker: str) -> None:
        self._guest.call_roll()
        self._seats.pop(worker, None)

    def fate(self, worker: str) -> str:
        return self._pool.fate(self._names[worker])

    def stuck(self, worker: str) -> list[Unit]:
        return []


def train(path: Path, units: Sequence[Unit]) -> Batch:
    """The Dask task. At the timeout SIGALRM ends the worker, even if the model holds the GIL."""
    trainer, fitted, start = _open(path), [], perf_counter()
    try:
        for unit in units:
            signal.setitimer(signal.ITIMER_REAL, trainer.timeout_seconds)
            fitted += trainer.train(unit)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return fitted, perf_counter() - start


@lru_cache(maxsize=1)
def _open(path: Path) -> Trainer:
    trainer: Trainer = pickle.loads(path.read_bytes())
    if (arrays := path.with_suffix(".arrays")).exists():
        import joblib

        # Copy-on-write: the pages are shared, and a library that insists on writing still works.
        trainer.arrays = joblib.load(arrays, mmap_mode="c")
    return trainer

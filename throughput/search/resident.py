"""A sweep inside a worker of the user's cluster: unpacked once, then used by each of its tasks."""

import copy
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

from throughput.machine.environment import worker_variables
from throughput.remote.worker_state import get_state, hold_state, variables_without_nannys
from throughput.search.thread_counts import ThreadCounts
from throughput.search.work import Batch, Trainer, Unit
from throughput.workloads.code_bundle import CodeBundle
from throughput.workloads.supervision import Supervision, supervision

# Only a library that is loaded can be given threads, so these are not left to the first model.
_THREADED = ("lightgbm", "numpy", "scipy", "sklearn", "xgboost")


@dataclass(frozen=True)
class Parcel:
    """All that a worker needs. Dask sends the buffers without copying them, or looking inside."""

    code: CodeBundle | None
    pickled: bytes
    buffers: list[Any]

    @classmethod
    def of(cls, trainer: Trainer) -> "Parcel":
        import cloudpickle
        import numpy as np

        buffers: list[pickle.PickleBuffer] = []
        pickled = cloudpickle.dumps((trainer, trainer.arrays), 5, buffers.append)
        raw = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        return cls(CodeBundle.of(trainer.loader) if trainer.loader else None, pickled, raw)

    def __sizeof__(self) -> int:
        """Dask decides by this what to spill, and how many transfers to run at once."""
        return len(self.pickled) + sum(buffer.nbytes for buffer in self.buffers)


def unpack_sweep(parcel: Parcel, lease: str, room_bytes: int, card: str | None) -> str:
    """The first Dask task on each worker. Its own key is the lease."""
    from distributed import get_worker

    env = worker_variables(variables_without_nannys(worker := get_worker()))
    env |= {"CUDA_VISIBLE_DEVICES": card} if card else {}
    hold_state(worker, lease, partial(_resident, parcel, room_bytes, env)).result()
    return lease


def train_models(lease: str, units: Sequence[Unit]) -> Batch:
    """Every other Dask task."""
    batch: Batch = get_state(lease).train(
        units
    )  # Unnamed, or a traceback would keep the data alive.
    get_state(lease)  # If it has been put away meanwhile, that may have failed a model.
    return batch


def overdue(lease: str) -> list[Unit]:
    resident: _Resident = get_state(lease)
    # A command is stopped at its timeout, so it is given a moment to end.
    now = perf_counter() - 1
    return [unit for unit, deadline in resident.running.copy().items() if deadline < now]


@contextmanager
def _resident(
    parcel: Parcel, room_bytes: int, env: dict[str, str], folder: Path
) -> Iterator["_Resident"]:
    with ExitStack() as stack:
        loader = None
        if parcel.code:
            loader = stack.enter_context(parcel.code.unpacked(folder))
            loader.load()
            for name in parcel.code.imports.keys() & _THREADED:
                with suppress(ImportError):
                    import_module(name)
        # The worker's threads share the arrays, so none may write to them.
        buffers = [memoryview(buffer).toreadonly() for buffer in parcel.buffers]
        trainer, trainer.arrays = pickle.loads(parcel.pickled, buffers=buffers)
        trainer.loader, trainer.room_bytes = loader, room_bytes
        resident = _Resident(trainer, env)
        stack.callback(resident.commands.abandon)
        yield resident


class _Resident:
    def __init__(self, trainer: Trainer, env: dict[str, str]) -> None:
        self._pattern, self._idle = trainer, list[Trainer]()
        self._threads = ThreadCounts(trainer.threads)
        self.commands = Supervision(env, trainer.threads, trainer.timeout_seconds)
        # Each unit in progress, with the time at which it is overdue.
        self.running: dict[Unit, float] = {}

    def train(self, units: Sequence[Unit]) -> Batch:
        """A trainer keeps state, so each task in progress has one to itself."""
        try:
            trainer = self._idle.pop()
        except IndexError:
            trainer = copy.copy(self._pattern)
            trainer.arrays = self._pattern.arrays
        fitted, start = [], perf_counter()
        token = supervision.set(self.commands)
        try:
            with self._threads.in_force():
                for unit in units:
                    self.running[unit] = perf_counter() + trainer.seconds_allowed(unit)
                    fitted += trainer.train(unit)
                    del self.running[unit]
        finally:
            supervision.reset(token)
        self._idle.append(trainer)
        return fitted, perf_counter() - start

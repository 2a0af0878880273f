"""What runs in a worker of a user's cluster. It unpacks the search once, for all its batches."""

import math
import pickle
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import groupby
from pathlib import Path
from time import perf_counter
from typing import Any

from threadpoolctl import ThreadpoolController

from throughput.machine.environment import ESTIMATOR_LIBRARIES, worker_variables
from throughput.records.experiment import CommandSpec
from throughput.remote.worker_state import get_state, hold_state, variables_without_nannys
from throughput.search.backends import Batch, train_unless_cancelled
from throughput.search.backends.command_process import CommandProcess
from throughput.search.tasks import FitTask, Trainer
from throughput.workloads.code_bundle import CodeBundle


@dataclass(frozen=True)
class Payload:
    """All that a worker needs. Dask sends the buffers without copying them, or looking inside."""

    code: CodeBundle | None
    pickled: bytes
    buffers: list[Any]

    @classmethod
    def of(cls, trainer: Trainer) -> "Payload":
        import numpy as np

        pickled, buffers = trainer.pickled()
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        return cls(CodeBundle.of(trainer.loader) if trainer.loader else None, pickled, arrays)

    def __sizeof__(self) -> int:
        """Dask decides by this what to spill, and how many transfers to run at once."""
        return len(self.pickled) + sum(buffer.nbytes for buffer in self.buffers)


def unpack(payload: Payload, lease: str, room_bytes: int, card: str | None) -> str:
    """The first Dask task on each worker. Its own key is the lease."""
    from distributed import get_worker

    env = worker_variables(variables_without_nannys(worker := get_worker()))
    env |= {"CUDA_VISIBLE_DEVICES": card} if card else {}
    hold_state(worker, lease, partial(_unpacked, payload, room_bytes, env)).result()
    return lease


def train_models(lease: str, pickled_tasks: bytes) -> Batch:
    """Every other Dask task."""
    # The state gets no name here, or a traceback would keep the data alive.
    batch: Batch = get_state(lease).train(pickle.loads(pickled_tasks))
    get_state(lease)  # This raises if it was released meanwhile, which stops the models.
    return batch


def cancel(lease: str, task_id: int) -> None:
    get_state(lease).cancelled.add(task_id)


def timed_out(lease: str) -> list[int]:
    deadlines: dict[int, float] = get_state(lease).deadlines.copy()
    return [task_id for task_id, deadline in deadlines.items() if deadline < perf_counter()]


@contextmanager
def _unpacked(
    payload: Payload, room_bytes: int, env: dict[str, str], folder: Path
) -> Iterator["_SearchState"]:
    with ExitStack() as stack:
        loader = None
        if payload.code:
            loader = stack.enter_context(payload.code.unpacked(folder))
            loader.load()
            # Only a library that is loaded can be given threads, so none is left to a model.
            for name in payload.code.imports.keys() & {"numpy", "scipy", *ESTIMATOR_LIBRARIES}:
                with suppress(ImportError):
                    import_module(name)
        # The worker's threads share the arrays, so none may write to them.
        buffers = [memoryview(buffer).toreadonly() for buffer in payload.buffers]
        trainer = pickle.loads(payload.pickled, buffers=buffers)
        trainer.loader, trainer.room_bytes = loader, room_bytes
        if loader and isinstance(loader.spec, CommandSpec):
            trainer = stack.enter_context(closing(CommandProcess(trainer, env, folder)))
        yield stack.enter_context(closing(_SearchState(trainer)))


class _SearchState:
    def __init__(self, trainer: Trainer) -> None:
        self._original, self._idle_copies = trainer, list[Trainer]()
        self._thread_limits, self._is_closed = _ThreadLimits(), False
        self.cancelled: set[int] = set()
        # When each task in progress times out, by its id.
        self.deadlines: dict[int, float] = {}

    def train(self, tasks: Sequence[FitTask]) -> Batch:
        """A trainer keeps state, so each batch in progress has one to itself."""
        try:
            trainer = self._idle_copies.pop()
        except IndexError:
            trainer = self._original.copy()
        results, start = [], perf_counter()
        for threads, same_threads in groupby(tasks, key=lambda task: task.threads):
            with self._thread_limits.in_force(threads):
                for task in same_threads:
                    seconds = trainer.seconds_allowed(task) or math.inf
                    self.deadlines[task.id] = perf_counter() + seconds
                    is_cancelled = partial(self._is_cancelled, task)
                    results.append(train_unless_cancelled(trainer, task, is_cancelled))
                    del self.deadlines[task.id]
        self._idle_copies.append(trainer)
        return Batch(results, perf_counter() - start)

    def close(self) -> None:
        self._is_closed = True

    def _is_cancelled(self, task: FitTask) -> bool:
        return self._is_closed or task.id in self.cancelled


class _ThreadLimits:
    """Overrules the thread counts that a worker started with, such as a Nanny's OMP_NUM_THREADS=1.

    OpenMP's count belongs to a thread, so each task sets its own. OpenBLAS's belongs to the
    process: it is that of the latest task, and holds until the last one in progress ends. A single
    thread of ours sets it and puts it back, because threadpoolctl ignores a second.
    """

    def __init__(self) -> None:
        self._users, self._undo = 0, ExitStack()
        self._own_thread = ThreadPoolExecutor(1, "throughput")
        self._modules_seen = 0
        self._pools: Any = None

    @contextmanager
    def in_force(self, count: int | None) -> Iterator[None]:
        pools = self._own_thread.submit(self._enter, count).result()
        try:
            with pools.limit(limits=count):
                yield
        finally:
            self._own_thread.submit(self._leave).result()

    def _enter(self, count: int | None) -> Any:
        # Finding the libraries takes milliseconds, so it is done only after an import.
        if imported := (self._modules_seen != len(sys.modules)):
            self._modules_seen, self._pools = len(sys.modules), ThreadpoolController()
        if imported or not self._users:
            self._undo.enter_context(self._pools.limit(limits=count))
        self._users += 1
        return self._pools

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._undo.close()

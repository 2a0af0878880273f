"""This package's own workers as a sweep's crew. They map the trainer from a shared folder."""

import ctypes
import mmap
import os
import pickle
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any

from throughput.errors import InputError, describe
from throughput.local.supervisor import Supervisor, writing_scratch
from throughput.remote.client import ClusterClient
from throughput.search.backlog import Backlog
from throughput.search.journal import journal, read_journal
from throughput.search.memory import MemoryLimit
from throughput.search.work import Batch, FitResult, Seat, Trainer, Unit

_ALIGNMENT = 64


class OwnCrew:
    """With a `limit`, only as many workers get tasks as the memory has room for."""

    def __init__(
        self,
        pool: Supervisor,
        client: Any,
        trainer: Trainer,
        backlog: Backlog,
        limit: MemoryLimit | None = None,
    ) -> None:
        self._pool, self._cluster, self._path = (
            pool,
            ClusterClient(client),
            pool.scratch / "trainer",
        )
        self._backlog, self._done_before, self._limit = backlog, backlog.done_count, limit
        self._seats: dict[str, Seat] = {}
        self._names: dict[str, str] = {}
        self._pids: dict[str, int] = {}
        self._present: set[str] = set()
        with writing_scratch():
            _save(trainer, self._path)

    def seats(self) -> dict[str, Seat]:
        self._present, client = set(self._cluster.threads()), self._cluster.client
        if self._present - self._seats.keys():
            for address, facts in client.scheduler_info(n_workers=-1)["workers"].items():
                executor = client.get_executor(pure=False, workers=[address])
                self._seats.setdefault(address, Seat(partial(executor.submit, train, self._path)))
                self._names[address] = facts["name"]
            if new := list(self._present & self._seats.keys() - self._pids.keys()):
                self._pids |= client.run(os.getpid, workers=new, on_error="ignore")
        ready = [address for address in self._seats if address in self._present]
        allowed = len(ready)
        if self._limit:
            pids = [self._pids[address] for address in ready if address in self._pids]
            self._limit.update(pids, self._backlog.done_count - self._done_before)
            allowed = self._limit.workers
        return {
            address: self._seats[address]._replace(models=int(number < allowed))
            for number, address in enumerate(ready)
        }

    def drop(self, worker: str) -> None:
        self._cluster.refresh_threads()
        self._seats.pop(worker, None)
        self._present.discard(worker)

    def fate(self, worker: str) -> str:
        return self._pool.exit_reason(self._names[worker]).reason

    def finished(self, worker: str) -> dict[Unit, list[FitResult]]:
        return read_journal(self._pool.scratch, self._pids[worker]) if worker in self._pids else {}

    def stuck(self, worker: str) -> list[Unit]:
        """A worker ends itself at the timeout, and has left a note of what it was training."""
        if worker not in self._present and worker in self._pids:
            with suppress(OSError, EOFError):
                unit, deadline = pickle.loads(_note_of(self._path, self._pids[worker]).read_bytes())
                return [unit] if monotonic() >= deadline else []
        return []


def train(path: Path, units: Sequence[Unit]) -> Batch:
    """The Dask task."""
    trainer, results, start = _open(path), [], perf_counter()
    printed = _log_size()
    with journal(path.parent) as record:
        for unit in units:
            with _deadline(path, unit, trainer.seconds_allowed(unit)):
                first, *others = trainer.train(unit)
            if (size := _log_size()) > printed:
                first = first._replace(output=first.output + os.pread(1, size - printed, printed))
                printed = size
            record(unit, [first, *others])
            results += [first, *others]
    return results, perf_counter() - start


@contextmanager
def _deadline(path: Path, unit: Unit, seconds: float) -> Iterator[None]:
    """After these seconds, if any, SIGALRM ends the worker, even if the model holds the GIL."""
    if not seconds:
        yield
        return
    note = _note_of(path, os.getpid())
    note.write_bytes(pickle.dumps((unit, monotonic() + seconds)))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        note.unlink()


def _note_of(path: Path, pid: int) -> Path:
    return path.with_name(f"running-{pid}")


def _log_size() -> int:
    """A worker's output goes to its log. Flush what Python and C hold of it."""
    sys.stdout.flush()
    _c_library().fflush(None)
    return os.fstat(1).st_size


@lru_cache(maxsize=1)
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _save(trainer: Trainer, path: Path) -> None:
    """Code goes by value, which reaches what a notebook defined. Arrays go in a file to map."""
    import cloudpickle

    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = cloudpickle.dumps((trainer, trainer.arrays), 5, buffers.append)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"the search can't be sent to workers: {describe(error)}") from error
    spans = []
    with path.with_suffix(".arrays").open("wb") as file:
        for buffer in buffers:
            spans.append((file.tell(), file.write(buffer.raw())))
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.write(b"\0")  # An empty file can't be mapped.
    path.write_bytes(pickle.dumps((pickled, spans)))


@lru_cache(maxsize=1)
def _open(path: Path) -> Trainer:
    pickled, spans = pickle.loads(path.read_bytes())
    with path.with_suffix(".arrays").open("rb") as file:
        # The pages are shared, and no model can change what the next one sees.
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    buffers = [mapped[start : start + length] for start, length in spans]
    loaded: tuple[Trainer, Any] = pickle.loads(pickled, buffers=buffers)
    trainer, arrays = loaded
    trainer.arrays, trainer.owns_process = arrays, True
    return trainer

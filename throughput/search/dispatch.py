"""Feeds units to a pool: in the order given, to whichever worker is free, tiny ones in batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from time import monotonic, sleep
from typing import Any

from throughput.errors import MeasurementError, describe
from throughput.execution.pool import Pool
from throughput.records.sweep import Fitted
from throughput.search.work import Unit, train

# A task costs the scheduler and this process a few milliseconds, so shorter units are batched.
BATCH_SECONDS, MOST_IN_BATCH = 0.1, 2000
# Below this, a second task waits at each worker, so that none idles during a round trip.
PREFETCH_SECONDS = 2.0


@dataclass
class Backlog:
    """The work that is left, and a forecast of it. It outlasts a change of pool."""

    units: Iterator[Unit]
    count: int
    cost: float
    started: float = field(default_factory=monotonic)
    # For the whole sweep, as it looked when a tenth of it was done.
    first_forecast_seconds: float | None = None
    seconds_left: float | None = None
    done_cost: float = 0
    done_count: int = 0

    @classmethod
    def of(cls, units: Iterable[Unit]) -> "Backlog":
        """Start the longest first, so that the end is not one worker on a long unit."""
        ordered = sorted(units, key=lambda unit: -unit.cost)
        return cls(iter(ordered), len(ordered), sum(unit.cost for unit in ordered))


class Dispatcher:
    def __init__(self, pool: Pool, trainer: Path, workers: int, backlog: Backlog) -> None:
        self._pool, self._trainer, self._workers, self._backlog = pool, trainer, workers, backlog
        self._executor = pool.client.get_executor(pure=False)
        self._finished: SimpleQueue[Future[Any]] = SimpleQueue()
        self._running: dict[Future[Any], list[Unit]] = {}
        self._unsent = backlog.count - backlog.done_count
        self._suspects: deque[Unit] = deque()
        # What this pool's workers have done, and the seconds that it took them.
        self._cost, self._count, self._seconds = 0.0, 0, 0.0
        self._begun = monotonic()

    def run(self, keep: Callable[[list[Fitted]], None], stop: Callable[[], bool]) -> None:
        """Train until the backlog is empty, or `stop` holds and those in flight have ended."""
        from distributed import KilledWorker

        stopping = False
        self._top_up()
        while self._running:
            future = self._finished.get()
            units = self._running.pop(future)
            try:
                fitted, seconds = self._result(future)
            except KilledWorker:
                self._suspects += units
                fitted, seconds, units = [], 0, []
            self._note(units, seconds)
            if not (stopping := stopping or stop()):
                self._top_up()
            keep(fitted)
        while self._suspects:
            self._retry(keep)

    def _top_up(self) -> None:
        unit_seconds = self._seconds / self._count if self._count else None
        while self._unsent:
            # Near the end nothing is queued ahead, and batches shrink, so that all finish together.
            share = self._unsent // (2 * self._workers)
            prefetch = unit_seconds is not None and unit_seconds < PREFETCH_SECONDS and share > 1
            if len(self._running) >= self._workers * (2 if prefetch else 1):
                return
            size = int(BATCH_SECONDS / unit_seconds) if unit_seconds else 1
            # The mean of the first few is a poor guide, so a batch is at most what has been seen.
            size = max(1, min(size, share, self._count, MOST_IN_BATCH))
            units = list(islice(self._backlog.units, size))
            self._unsent -= len(units)
            future = self._executor.submit(train, self._trainer, units)
            self._running[future] = units
            future.add_done_callback(self._finished.put)

    def _retry(self, keep: Callable[[list[Fitted]], None]) -> None:
        """Give each suspect a worker to itself. Dask blames a death on queued tasks too."""
        from distributed import KilledWorker

        client = self._pool.client
        while not (addresses := list(client.nthreads())):
            sleep(0.1)
        futures = {}
        for address in addresses[: len(self._suspects)]:
            executor = client.get_executor(pure=False, workers=[address], allow_other_workers=True)
            unit = self._suspects.popleft()
            futures[executor.submit(train, self._trainer, [unit])] = unit
        for future, unit in futures.items():
            try:
                fitted, seconds = self._result(future)
            except KilledWorker:
                sleep(0.5)  # For the host to see how.
                error = f"it was tried twice, and its worker {self._pool.last_death()}"
                fitted, seconds = (
                    [Fitted(at, unit.fold, 0, error=error) for at in unit.candidates],
                    0,
                )
            self._note([unit], seconds)
            keep(fitted)

    @staticmethod
    def _result(future: Future[Any]) -> tuple[list[Fitted], float]:
        from distributed import KilledWorker

        try:
            result: tuple[list[Fitted], float] = future.result()
        except KilledWorker:
            raise
        except CancelledError:
            raise MeasurementError("the scheduler was lost") from None
        except Exception as error:
            raise MeasurementError(
                f"a worker could not start its work: {describe(error)}"
            ) from error
        return result

    def _note(self, units: list[Unit], seconds: float) -> None:
        backlog, cost = self._backlog, sum(unit.cost for unit in units)
        backlog.done_cost, backlog.done_count = (
            backlog.done_cost + cost,
            backlog.done_count + len(units),
        )
        self._cost, self._count = self._cost + cost, self._count + len(units)
        self._seconds += seconds
        if not self._cost:
            return
        # Units in flight are partly done, so the forecast is of the whole, less the time spent.
        whole = (backlog.cost - backlog.done_cost + self._cost) * self._seconds / self._cost
        spent = monotonic() - self._begun
        backlog.seconds_left = max(
            whole / self._workers - spent, (whole - self._seconds) / self._workers / 2
        )
        if backlog.first_forecast_seconds is None and backlog.done_cost >= backlog.cost / 10:
            backlog.first_forecast_seconds = monotonic() - backlog.started + backlog.seconds_left

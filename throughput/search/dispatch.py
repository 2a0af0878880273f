"""Feeds units to a crew: in the order given, to whichever worker is free, tiny ones in batches.

Each task is tied to one worker. So Dask never moves the data for it, and never runs a model that
crashed one worker on the next. A unit is in one place at a time, and is recorded once.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

from throughput.errors import MeasurementError, describe
from throughput.records.sweep import Fitted
from throughput.remote.guest import SchedulerLost
from throughput.search.backlog import Backlog, Pace
from throughput.search.work import Batch, Crew, Seat, Unit

# A task costs the scheduler and this process a few milliseconds, so shorter units are batched.
BATCH_SECONDS, MOST_IN_BATCH = 0.1, 2000
# Below this, a second task waits at each worker, so that none idles during a round trip.
PREFETCH_SECONDS = 2.0
_LOOK_SECONDS = 0.1


class _Task(NamedTuple):
    units: list[Unit]
    is_retry: bool


class Dispatcher:
    def __init__(self, crew: Crew, backlog: Backlog, keep: Callable[[list[Fitted]], None]) -> None:
        self._crew, self._backlog, self._keep, self._pace = crew, backlog, keep, Pace(backlog)
        self._seats: Mapping[str, Seat] = {}
        self._places = 0
        self._gone: set[str] = set()
        self._tasks: dict[str, dict[Future[Batch], _Task]] = defaultdict(dict)
        self._finished: SimpleQueue[tuple[str, Future[Batch]]] = SimpleQueue()
        self._unsent = backlog.count - backlog.done_count
        # The units that were on a worker when it went. Any of them may have been the cause.
        self._suspects: deque[Unit] = deque()
        self._stopping = False

    def run(self, stop: Callable[[], bool] = lambda: False) -> None:
        """Train until the backlog is empty, or `stop` holds and those in flight have ended."""
        backlog, next_look = self._backlog, 0.0
        try:
            while backlog.done_count < backlog.count - self._stopping * self._unsent:
                if monotonic() >= next_look:
                    self._look()
                    next_look = monotonic() + _LOOK_SECONDS
                else:
                    self._collect(stop)
        finally:
            for tasks in self._tasks.values():
                for future in tasks:
                    future.cancel()

    def _look(self) -> None:
        """Follow the workers as they come and go."""
        before, seats = self._seats, self._crew.seats()
        self._gone &= seats.keys()  # Another worker may get the same address later.
        self._seats = {worker: seat for worker, seat in seats.items() if worker not in self._gone}
        self._places = sum(seat.models for seat in self._seats.values())
        self._pace.set_places(self._places)
        for worker in before.keys() - self._seats.keys():
            self._lose(worker)
        for worker in self._seats:
            if self._tasks[worker] and (stuck := self._crew.stuck(worker)):
                self._give_up(worker, set(stuck))
        # A task for each in turn, so that a few units spread over all the workers.
        hungry = list(self._seats)
        while hungry := [worker for worker in hungry if self._feed(worker)]:
            pass

    def _collect(self, stop: Callable[[], bool]) -> None:
        """Record every task that has ended, in one write, once its worker has its next."""
        from distributed import KilledWorker

        ended, fitted = [], []
        with suppress(Empty):
            ended.append(self._finished.get(timeout=_LOOK_SECONDS))
            while True:
                ended.append(self._finished.get_nowait())
        try:
            for worker, future in ended:
                if future not in self._tasks[worker]:
                    continue
                try:
                    records, seconds = future.result()
                except KilledWorker:
                    self._gone.add(worker)
                    continue
                except CancelledError:
                    raise SchedulerLost from None
                except Exception as error:
                    reason = f"a worker could not start its work: {describe(error)}"
                    raise MeasurementError(reason) from error
                fitted += records
                self._pace.note(self._tasks[worker].pop(future).units, seconds)
                self._stopping = self._stopping or stop()
                while self._feed(worker):
                    pass
        finally:
            if fitted:
                self._keep(fitted)

    def _feed(self, worker: str) -> bool:
        """Send one more task, if the worker has room and there is work."""
        seat, tasks = self._seats.get(worker), self._tasks[worker]
        if not seat or not seat.models or worker in self._gone:
            return False
        if self._stopping or not self._unsent:
            if tasks or not self._suspects:  # A suspect gets a worker to itself.
                return False
            task = _Task([self._suspects.popleft()], is_retry=True)
        else:
            # Near the end nothing is queued ahead, and batches shrink, so that all finish together.
            share, seconds = self._unsent // (2 * self._places), self._pace.unit_seconds
            prefetch = seconds is not None and seconds < PREFETCH_SECONDS and share > 1
            if len(tasks) >= seat.models * (2 if prefetch and seat.may_queue else 1):
                return False
            size = int(BATCH_SECONDS / seconds) if seconds else 1
            # The mean of the first few is a poor guide, so a batch is at most what has been seen.
            size = max(1, min(size, share, self._pace.count, MOST_IN_BATCH))
            task = _Task(list(islice(self._backlog.units, size)), is_retry=False)
            self._unsent -= len(task.units)
        tasks[future := seat.submit(task.units)] = task
        future.add_done_callback(lambda done: self._finished.put((worker, done)))
        return True

    def _lose(self, worker: str) -> None:
        for future, task in list(self._tasks[worker].items()):
            if future.done() and not future.cancelled() and not future.exception():
                continue  # Its result came in time, and is yet to be collected.
            self._withdraw(worker, future)
            if task.is_retry:
                self._fail(
                    task.units, f"it was tried twice, and its worker {self._crew.fate(worker)}"
                )
            else:
                self._suspects += task.units

    def _give_up(self, worker: str, stuck: set[Unit]) -> None:
        for future, task in list(self._tasks[worker].items()):
            if hung := [unit for unit in task.units if unit in stuck]:
                self._withdraw(worker, future)
                self._suspects += [unit for unit in task.units if unit not in stuck]
                self._fail(hung, f"it ran past its timeout, and still holds a thread of {worker}")

    def _withdraw(self, worker: str, future: Future[Batch]) -> None:
        del self._tasks[worker][future]
        future.cancel()

    def _fail(self, units: list[Unit], error: str) -> None:
        self._pace.note(units, 0)
        self._keep([record for unit in units for record in unit.failed(error)])

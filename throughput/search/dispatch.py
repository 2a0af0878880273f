"""Feeds units to a crew: in the order given, to whichever worker is free, tiny ones in batches.

Each task is tied to one worker. So Dask never moves the data for it, and never runs a model that
crashed one worker on the next. A unit is in one place at a time, and is recorded once.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Thread
from time import monotonic

from throughput.errors import MeasurementError, describe
from throughput.remote.worker_state import StateReleased
from throughput.search.backlog import Backlog, Pace
from throughput.search.work import Batch, Crew, FitResult, Seat, Unit

# A task costs the scheduler and this process a few milliseconds, which is 1% of a batch this long.
BATCH_SECONDS, MAX_IN_BATCH = 0.25, 2000
# Below this, a second task waits at each worker, so that none idles during a round trip.
PREFETCH_SECONDS = 2.0
_LOOK_SECONDS = 0.1


class Dispatcher:
    def __init__(
        self, crew: Crew, backlog: Backlog, keep: Callable[[list[FitResult]], None]
    ) -> None:
        self._crew, self._backlog, self._keep, self._pace = crew, backlog, keep, Pace(backlog)
        self._seats: dict[str, Seat] = {}
        self._places = 0
        self._tasks: dict[str, dict[Future[Batch], list[Unit]]] = defaultdict(dict)
        self._finished: SimpleQueue[tuple[str, Future[Batch]]] = SimpleQueue()
        self._unsent = backlog.count - backlog.done_count
        # The units that were on a worker when it went. Any of them may have been the cause.
        self._suspects: deque[Unit] = deque()
        self._losses: Counter[Unit] = Counter()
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
            _cancel([future for tasks in self._tasks.values() for future in tasks])

    def _look(self) -> None:
        """Follow the workers as they come and go."""
        before, self._seats = self._seats, dict(self._crew.seats())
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
                except Exception as error:
                    if not _means_worker_went(error):
                        reason = f"a worker could not start its work: {describe(error)}"
                        raise MeasurementError(reason) from error
                    self._seats.pop(worker, None)
                    self._crew.drop(worker)
                    self._lose(worker)
                    continue
                fitted += records
                self._pace.note(self._tasks[worker].pop(future), seconds)
                self._stopping = self._stopping or stop()
                while self._feed(worker):
                    pass
        finally:
            if fitted:
                self._keep(fitted)

    def _feed(self, worker: str) -> bool:
        """Send one more task, if the worker has room and there is work."""
        seat, tasks = self._seats.get(worker), self._tasks[worker]
        if not seat or not seat.models:
            return False
        retrying = self._stopping or not self._unsent
        if units := self._next_suspect(seat, worker) if retrying else self._next(seat, len(tasks)):
            tasks[future := seat.submit(units)] = units
            future.add_done_callback(lambda done: self._finished.put((worker, done)))
        return bool(units)

    def _next(self, seat: Seat, held: int) -> list[Unit]:
        # Near the end nothing is queued ahead, and batches shrink, so that all finish together.
        share, seconds = self._unsent // (2 * self._places), self._pace.unit_seconds
        prefetch = seconds is not None and seconds < PREFETCH_SECONDS and share > 1
        if held >= seat.models * (2 if prefetch and seat.may_queue else 1):
            return []
        size = int(BATCH_SECONDS / seconds) if seconds else 1
        # The mean of the first few is a poor guide, so a batch is at most what has been seen.
        size = max(1, min(size, share, self._pace.count, MAX_IN_BATCH))
        self._unsent -= size
        return list(islice(self._backlog.units, size))

    def _next_suspect(self, seat: Seat, worker: str) -> list[Unit]:
        """A unit that was lost twice gets a worker to itself, to show whether it is the cause."""
        tasks = self._tasks[worker]
        if not self._suspects or len(tasks) >= seat.models:
            return []
        together = [self._suspects[0], *(units[0] for units in tasks.values())]
        if tasks and any(self._losses[unit] > 1 for unit in together):
            return []
        return [self._suspects.popleft()]

    def _lose(self, worker: str) -> None:
        lost = []
        for future, units in list(self._tasks[worker].items()):
            # A result that came in time is yet to be collected.
            if not future.done() or future.cancelled() or future.exception():
                self._withdraw(worker, future)
                lost += units
        finished = self._crew.finished(worker)
        if saved := [unit for unit in lost if unit in finished]:
            results = [result for unit in saved for result in finished[unit]]
            self._pace.note(saved, sum(result.record.seconds for result in results))
            self._keep(results)
            lost = [unit for unit in lost if unit not in finished]
        if late := [unit for unit in self._crew.stuck(worker) if unit in lost]:
            self._fail(late, "it ran past its timeout")
            self._suspects += [unit for unit in lost if unit not in late]
            return
        self._losses.update(lost)
        if len(lost) == 1 and (tries := self._losses[lost[0]]) > 1:
            times = "twice" if tries == 2 else f"{tries} times"
            self._fail(
                lost,
                f"it was tried {times}, and its worker {self._crew.fate(worker)}",
                "its worker died",
            )
        else:
            # Candidates that were trained as one are parted, so that only the cause fails.
            parts = [part for unit in lost for part in unit.parts()]
            self._backlog.count += len(parts) - len(lost)
            self._suspects += parts

    def _give_up(self, worker: str, stuck: set[Unit]) -> None:
        for future, units in list(self._tasks[worker].items()):
            if hung := [unit for unit in units if unit in stuck]:
                self._withdraw(worker, future)
                self._suspects += [unit for unit in units if unit not in stuck]
                self._fail(hung, f"it ran past its timeout, and still holds a thread of {worker}")

    def _withdraw(self, worker: str, future: Future[Batch]) -> None:
        del self._tasks[worker][future]
        _cancel([future])

    def _fail(self, units: list[Unit], error: str, cause: str | None = None) -> None:
        self._pace.note(units, 0)
        self._keep([record for unit in units for record in unit.failed(error, cause)])


def _means_worker_went(error: Exception) -> bool:
    from distributed import KilledWorker  # A search on threads never needs Dask.

    # A task is cancelled if its data went with the worker.
    return isinstance(error, KilledWorker | StateReleased | CancelledError)


def _cancel(futures: list[Future[Batch]]) -> None:
    """Dask waits for the scheduler to agree, which one that is frozen never does."""
    thread = Thread(target=lambda: [future.cancel() for future in futures], daemon=True)
    thread.start()
    thread.join(2)

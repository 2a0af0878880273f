"""Feeds a source's tasks to a backend's workers, and hands their results back.

Tasks go in the order given, to whichever worker is free, and short ones in batches. Each batch is
tied to one worker, so Dask neither moves its data nor retries it. The engine itself retries the
tasks of a worker that dies, after the new ones. Each task's results are stored once.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from threading import Thread
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from throughput.errors import Failure, MeasurementError, NeedsCaller, describe
from throughput.search.engine.backends import Backend, Batch, WorkerHandle
from throughput.search.engine.progress import Progress
from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.tasks import TIMED_OUT, FitResult, FitTask

# A batch costs the scheduler and this process a few milliseconds, which is 1% of one this long.
BATCH_SECONDS = 0.25
# For tasks shorter than this, a second batch waits at each worker to fill the round trip.
PREFETCH_SECONDS = 2.0
_POLL_SECONDS = 0.1

Store = Callable[[list[FitResult]], None]


class _Trained(NamedTuple):
    tasks: list[FitTask]
    batch: Batch


class Dispatcher:
    """`store` is given the results that have come in since its last call, and may raise."""

    def __init__(self, source: TaskSource, store: Store, progress: Progress) -> None:
        self._source = source
        self._store = store
        self._progress = progress
        self._workers: dict[str, WorkerHandle] = {}
        self._capacity = 0
        self._batches: dict[str, dict[Future[Batch], list[FitTask]]] = defaultdict(dict)
        self._ended: list[tuple[str, Future[Batch]]] = []
        self._unstored: list[FitResult] = []
        # The tasks that are neither finished nor cancelled, by id, with the worker that has each.
        self._open: dict[int, str | None] = {}
        self._open_cost = 0.0
        # These go first: one that showed that the source had any, and those of an earlier backend.
        self._held: deque[FitTask] = deque()
        # The tasks that were on a worker when it died. Any of them may have been the cause.
        self._retries: deque[FitTask] = deque()
        self._losses: Counter[int] = Counter()
        self._parts: dict[int, list[FitTask]] = {}
        # The workers that each open task keeps idle once it is sent, by its id, if it keeps any.
        self._borrowed: dict[int, int] = {}
        self._last_sent: dict[str, FitTask] = {}

    def run(self, backend: Backend) -> None:
        """Train until the source has no more tasks, or until the backend asks to hand over.

        The backend is started only if there is a task for it, and is closed at the end. After a
        hand-over or `NeedsCaller`, this may be called again with another backend.
        """
        self._backend = backend
        with closing(backend):
            self._progress.begin_backend(backend.layout)
            self._source.workers = backend.models_at_once
            self._source.threads = backend.layout.threads
            self._source.is_in_caller = backend.is_caller
            if self.has_work():
                backend.start()
                try:
                    self._run()
                    if self._progress.wants_peak_memory:
                        self._progress.peak_memory = backend.peak_memory()
                finally:
                    self._take_back_tasks()

    def has_work(self) -> bool:
        if not self._open:
            self._held = deque(self._ask(1, None))
        return bool(self._open)

    def _run(self) -> None:
        began = next_poll = monotonic()
        while self.has_work() and not self._backend.should_hand_over(self._progress):
            try:
                if monotonic() >= next_poll:
                    self._poll()
                    # At first it is more often, since workers may be ready in a moment.
                    pause = min(max(0.005, (monotonic() - began) / 10), _POLL_SECONDS)
                    next_poll = monotonic() + pause
                have_workers_changed = self._backend.wait(max(0, next_poll - monotonic()))
                self._collect()
                if have_workers_changed:
                    next_poll = 0
            finally:
                self._flush()

    def _take_back_tasks(self) -> None:
        """Keep the unfinished tasks for another backend, in the order in which they were made."""
        batches = [batch for own in self._batches.values() for batch in own.items()]
        _cancel_futures([future for future, _ in batches])
        tasks = [*self._held, *self._retries, *(task for _, own in batches for task in own)]
        unfinished = (task for task in tasks if task.id in self._open)
        self._held = deque(sorted(unfinished, key=lambda task: task.id))
        self._open = dict.fromkeys(self._open)
        self._retries.clear()
        self._batches.clear()
        self._workers = {}

    def _poll(self) -> None:
        """Follow the workers as they come and go."""
        before, self._workers = self._workers, dict(self._backend.workers())
        self._capacity = sum(handle.capacity for handle in self._workers.values())
        self._progress.set_capacity(self._capacity)
        for worker in before.keys() - self._workers.keys():
            self._lose(worker)
        for worker in self._workers:
            if self._batches[worker] and (late := self._backend.timed_out(worker)):
                self._fail_timed_out(worker, late)
        self._apply_cancellations()
        self._feed(self._workers)
        waiting = self._source.remaining().tasks + len(self._retries) + len(self._held)
        self._backend.show_demand(waiting, self._progress.seconds_per_task)
        self._progress.report()

    def _collect(self) -> None:
        """Take in every batch that has ended, and give those workers their next."""
        workers = [worker for worker, _ in self._ended]
        # No future is kept here, or a traceback from the source would keep its key on a cluster.
        outcomes = [self._outcome(*self._ended.pop(0)) for _ in workers]
        refusal = None
        for worker, outcome in zip(workers, outcomes, strict=True):
            if isinstance(outcome, _Trained):
                self._finish(outcome.tasks, *outcome.batch)
            elif isinstance(outcome, NeedsCaller):
                refusal = str(outcome)
            elif outcome:
                self._take_error(worker, outcome)
        if refusal := refusal or self._source.needs_caller():
            raise NeedsCaller(refusal)
        if workers:
            # A result may have let the source give out tasks for the idle workers too.
            idle = (worker for worker in self._workers if not self._batches[worker])
            self._feed(dict.fromkeys([*workers, *idle]))

    def _outcome(self, worker: str, future: Future[Batch]) -> _Trained | Exception | None:
        """Return None for a batch that has been withdrawn."""
        if future not in self._batches[worker]:
            return None
        try:
            batch = future.result()
        except Exception as error:
            return error
        return _Trained(self._batches[worker].pop(future), batch)

    def _take_error(self, worker: str, error: Exception) -> None:
        if not self._batches[worker]:
            return  # Another of its batches has already shown that it is lost.
        if not self._backend.is_worker_loss(worker, error):
            reason = f"a worker could not start its work: {describe(error)}"
            raise MeasurementError(reason) from error
        self._workers.pop(worker, None)
        self._lose(worker)

    def _flush(self) -> None:
        """Store results only now, so that no worker waits for a write to the disk."""
        if results := self._unstored:
            self._unstored = []
            self._store(results)
            self._progress.report()

    def _feed(self, workers: Iterable[str]) -> None:
        """Send a batch to each worker in turn, so that a few tasks spread over all of them."""
        with_room = list(workers)
        while with_room:
            with_room = [worker for worker in with_room if self._send_batch(worker)]

    def _send_batch(self, worker: str) -> bool:
        handle, batches = self._workers.get(worker), self._batches[worker]
        # A task that was lost twice has a worker to itself, to show whether it is the cause.
        if not handle or any(self._losses[tasks[0].id] > 1 for tasks in batches.values()):
            return False
        if not batches and self._idle_workers_are_lent():
            return False
        new = self._new_batch(handle, len(batches), self._last_sent.get(worker))
        if tasks := new or self._retry(handle, len(batches)):
            self._last_sent[worker] = tasks[-1]
            self._open |= dict.fromkeys((task.id for task in tasks), worker)
            self._submit(worker, handle, tasks)
        return bool(tasks)

    def _submit(self, worker: str, handle: WorkerHandle, tasks: list[FitTask]) -> None:
        # With so few tasks left, other workers are about to fall idle.
        is_near_end = self._source.remaining().tasks < self._backend.layout.models_at_once
        placed = [
            replace(
                task,
                threads=handle.threads and handle.threads * (1 + task.borrowed_workers),
                device=handle.device,
                spare_threads=handle.spare_threads if is_near_end else 0,
            )
            for task in self._source.with_data(tasks)
        ]
        backend = self._backend
        future = backend.submit(worker, placed)
        self._batches[worker][future] = tasks
        note_end = self._ended.append
        future.add_done_callback(lambda done: backend.call_soon(partial(note_end, (worker, done))))

    def _idle_workers_are_lent(self) -> bool:
        lent = sum(count for task_id, count in self._borrowed.items() if self._open[task_id])
        return bool(lent) and lent + sum(map(bool, self._batches.values())) >= self._capacity

    def _new_batch(
        self, handle: WorkerHandle, batches_held: int, after: FitTask | None
    ) -> list[FitTask]:
        if not handle.capacity:
            return []
        # Near the end nothing is queued ahead, and batches shrink, so that all finish together.
        fair_size = self._source.remaining().tasks // (2 * self._capacity)
        fair_size = min(fair_size, self._source.max_batch_tasks)
        seconds = self._progress.seconds_per_task
        is_short = seconds is not None and seconds < PREFETCH_SECONDS
        depth = 2 if is_short and handle.may_queue and fair_size > 1 else 1
        if batches_held >= depth * handle.capacity:
            return []
        while self._held:
            if (task := self._held.popleft()).id in self._open:
                return [task]
        size = int(BATCH_SECONDS / seconds) if seconds else 1
        # The mean of the first few is a poor guide, so a batch has no more than have been timed.
        count = max(1, min(size, fair_size, self._progress.timed_tasks))
        return self._ask(count, after)

    def _ask(self, count: int, after: FitTask | None) -> list[FitTask]:
        """A task that costs as much as two batches ends its own, so that such tasks spread."""
        tasks: list[FitTask] = []
        max_cost = 2 * count * (self._progress.cost_per_task or math.inf)
        while len(tasks) < count and (after := self._source.ask(after)):
            self._add(after)
            tasks.append(after)
            if after.cost > max_cost:
                break
        return tasks

    def _retry(self, handle: WorkerHandle, batches_held: int) -> list[FitTask]:
        while self._retries and self._retries[0].id not in self._open:
            self._retries.popleft()
        if not self._retries:
            return []
        room = min(1, handle.capacity) if self._losses[self._retries[0].id] > 1 else handle.capacity
        return [self._retries.popleft()] if batches_held < room else []

    def _add(self, task: FitTask) -> None:
        self._open[task.id] = None
        self._open_cost += task.cost
        if task.borrowed_workers:
            self._borrowed[task.id] = task.borrowed_workers

    def _remove(self, task: FitTask) -> str | None:
        """Return the worker that had the task."""
        self._open_cost -= task.cost
        self._borrowed.pop(task.id, None)
        return self._open.pop(task.id)

    def _finish(
        self, tasks: Sequence[FitTask], results: Sequence[list[FitResult]], seconds: float
    ) -> None:
        """Tell the source of each task's results, unless it has cancelled that task by now."""
        finished = []
        for task, own_results in zip(tasks, results, strict=True):
            if task.id in self._open:
                self._remove(task)
                finished.append(task)
                for result in own_results:
                    self._unstored += self._source.take(result)
                self._apply_cancellations()
        if finished:
            unsent = self._source.remaining()
            left = WorkLeft(unsent.tasks + len(self._open), unsent.cost + self._open_cost)
            self._progress.record(finished, seconds, left)

    def _fail(self, tasks: Sequence[FitTask], failure: Failure) -> None:
        self._finish(tasks, [task.failed(failure) for task in tasks], seconds=0)

    def _apply_cancellations(self) -> None:
        for cancelled in self._source.cancelled():
            for task in self._parts.pop(cancelled.id, [cancelled]):
                if task.id in self._open and (worker := self._remove(task)):
                    self._backend.cancel(worker, task)

    def _lose(self, worker: str) -> None:
        """Deal with the tasks of a worker that has died or left."""
        lost = []
        for future in list(self._batches[worker]):
            # A batch that ended in time is yet to be collected.
            if not future.done() or future.cancelled() or future.exception():
                lost += self._withdraw(worker, future)
        results = self._backend.saved_results(worker)
        saved = [task for task in lost if task.id in results]
        seconds = sum(result.record.seconds for task in saved for result in results[task.id])
        self._finish(saved, [results[task.id] for task in saved], seconds)

        late = self._backend.timed_out(worker)
        lost = [task for task in lost if task.id not in results]
        # A worker may be killed on purpose, to stop a task that is late or has been cancelled.
        is_explained = any(task.id in late or task.id not in self._open for task in lost)
        self._fail([task for task in lost if task.id in late], TIMED_OUT)
        lost = [task for task in lost if task.id in self._open]
        if is_explained or self._backend.was_renewed(worker):
            self._retries += lost
        else:
            self._retry_or_fail(worker, lost)

    def _retry_or_fail(self, worker: str, lost: list[FitTask]) -> None:
        """Fail a task that was alone on a worker when it died, unless that was its first time."""
        if once_only := [task for task in lost if not task.is_repeatable]:
            self._fail(once_only, self._backend.exit_reason(worker).after("its worker"))
        lost = [task for task in lost if task.is_repeatable]
        self._losses.update(task.id for task in lost)
        if len(lost) == 1 and (tries := self._losses[lost[0].id]) > 1:
            times = "twice" if tries == 2 else f"{tries} times"
            ending = self._backend.exit_reason(worker)
            self._fail(lost, ending.after(f"it was tried {times}, and its worker"))
            return
        for task in lost:
            if len(task.candidates) == 1:
                self._retries.append(task)
                continue
            # Candidates that were trained as one are parted, so that only the cause fails.
            self._remove(task)
            self._parts[task.id] = task.split()
            for part in self._parts[task.id]:
                self._add(part)
                self._retries.append(part)

    def _fail_timed_out(self, worker: str, late: Iterable[int]) -> None:
        """Fail tasks that are past their timeout on a worker that can't stop them."""
        late = set(late)
        for future, tasks in list(self._batches[worker].items()):
            if hung := [task for task in tasks if task.id in late]:
                self._withdraw(worker, future)
                reason = f"{TIMED_OUT.reason}, and still holds a thread of {worker}"
                self._fail(hung, Failure.plain(reason))
                self._retries += (task for task in tasks if task.id in self._open)

    def _withdraw(self, worker: str, future: Future[Batch]) -> list[FitTask]:
        _cancel_futures([future])
        tasks = self._batches[worker].pop(future)
        self._open |= dict.fromkeys(task.id for task in tasks if task.id in self._open)
        return tasks


def _cancel_futures(futures: list[Future[Batch]]) -> None:
    """Cancel on another thread, since Dask waits for a scheduler's answer even if it is frozen."""
    if futures:
        thread = Thread(target=lambda: [future.cancel() for future in futures], daemon=True)
        thread.start()
        thread.join(2)

"""Feeds a source's tasks to a backend's workers, and hands their results back.

Tasks go in the order given, to whichever worker is free, and short ones in batches. Each batch is
tied to one worker, so Dask neither moves its data nor retries it. The engine itself retries the
tasks of a worker that dies, after the new ones. Each task's results are stored once.

A task is one fold of one or more candidates, and its `cost` is a guess at its time, in any unit. A
source decides which tasks come next. `NeedsCaller` means that the work must move to the calling
process, as workers would give another result.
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
# The longest and the shortest pause between two looks at the backend's workers.
_POLL_SECONDS = 0.1
_MIN_POLL_SECONDS = 0.005
# How long to wait for futures to be cancelled.
_CANCEL_SECONDS = 2

# Takes the results that have come in since its last call. It may raise, which ends the search.
StoreResults = Callable[[list[FitResult]], None]


class _Trained(NamedTuple):
    """Tasks that were sent together, and the batch of their results."""

    tasks: list[FitTask]
    batch: Batch


class Dispatcher:
    """Sends the tasks of a `source` to a backend's workers, and passes their results to `store`.

    A task is "open" from when the source gives it out until it is finished or cancelled. A worker
    is "lost" when it dies or leaves.
    """

    def __init__(self, source: TaskSource, store: StoreResults, progress: Progress) -> None:
        self._source = source
        self._store = store
        self._progress = progress

        # The workers that are ready, by name, and how many models they can train at once in all.
        self._workers: dict[str, WorkerHandle] = {}
        self._capacity = 0
        # For each worker: the tasks of each batch that it holds, and the last task sent to it.
        self._batches: dict[str, dict[Future[Batch], list[FitTask]]] = defaultdict(dict)
        self._last_sent: dict[str, FitTask] = {}
        # The batches that have ended and are yet to be collected, each with its worker.
        self._ended_batches: list[tuple[str, Future[Batch]]] = []
        self._unstored_results: list[FitResult] = []

        # The ids of the open tasks, each with the worker that has the task, or None if none has.
        self._open_tasks: dict[int, str | None] = {}
        self._open_cost = 0.0
        # Tasks to send before any new ones: those that an earlier backend left unfinished, or the
        # one that was taken to see whether the source had any.
        self._held_tasks: deque[FitTask] = deque()
        # The tasks that were on a worker when it died. Any of them may have been the cause.
        self._retries: deque[FitTask] = deque()

        # By task id: how often the task was on a worker that died, the tasks into which it was
        # then split, and how many workers it keeps idle once it is sent, if any.
        self._times_lost: Counter[int] = Counter()
        self._split_tasks: dict[int, list[FitTask]] = {}
        self._borrowed_workers: dict[int, int] = {}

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
            if not self.has_work():
                return

            backend.start()
            try:
                self._run_event_loop()
                if self._progress.wants_peak_memory:
                    self._progress.peak_memory = backend.peak_memory()
            finally:
                self._take_back_tasks()

    def has_work(self) -> bool:
        """Whether any task is unfinished. If none is open, take one from the source to find out."""
        if not self._open_tasks:
            self._held_tasks = deque(self._take_from_source(count=1, last_task=None))
        return bool(self._open_tasks)

    def _run_event_loop(self) -> None:
        """Feed the workers and store their results, until the work ends or is handed over."""
        started = monotonic()
        next_poll = started
        while self.has_work() and not self._backend.should_hand_over(self._progress):
            try:
                if monotonic() >= next_poll:
                    self._poll_workers()
                    # At first the pauses are shorter, since workers may be ready in a moment.
                    elapsed = monotonic() - started
                    pause = min(max(_MIN_POLL_SECONDS, elapsed / 10), _POLL_SECONDS)
                    next_poll = monotonic() + pause

                have_workers_changed = self._backend.wait(max(0, next_poll - monotonic()))
                self._collect_batches()
                if have_workers_changed:
                    next_poll = 0
            finally:
                self._store_results()

    def _take_back_tasks(self) -> None:
        """Hold the unfinished tasks for another backend, in the order in which they were made."""
        futures: list[Future[Batch]] = []
        tasks = [*self._held_tasks, *self._retries]
        for batches in self._batches.values():
            for future, batch_tasks in batches.items():
                futures.append(future)
                tasks += batch_tasks
        _cancel_futures(futures)

        unfinished = (task for task in tasks if task.id in self._open_tasks)
        self._held_tasks = deque(sorted(unfinished, key=lambda task: task.id))
        self._open_tasks = dict.fromkeys(self._open_tasks)  # No worker has any of them now.
        self._retries.clear()
        self._batches.clear()
        self._workers = {}

    def _poll_workers(self) -> None:
        """Notice workers that have come or gone and tasks that are late, and feed every worker."""
        earlier_workers = self._workers
        self._workers = dict(self._backend.workers())
        self._capacity = sum(handle.capacity for handle in self._workers.values())
        self._progress.set_capacity(self._capacity)

        for worker in earlier_workers.keys() - self._workers.keys():
            self._handle_lost_worker(worker)
        for worker in self._workers:
            if not self._batches[worker]:
                continue
            late_ids = self._backend.timed_out(worker)
            if late_ids:
                self._fail_timed_out(worker, late_ids)

        self._apply_cancellations()
        self._feed_workers(self._workers)

        waiting = self._source.remaining().tasks + len(self._retries) + len(self._held_tasks)
        self._backend.note_demand(waiting, self._progress.seconds_per_task)
        self._progress.report()

    def _collect_batches(self) -> None:
        """Take in every batch that has ended, and give those workers their next.

        Raise `NeedsCaller` if a worker or the source says that the work can't stay on workers.
        """
        workers = [worker for worker, _ in self._ended_batches]
        # No future is kept here, or a traceback from the source would keep its key on a cluster.
        outcomes = [self._read_outcome(*self._ended_batches.pop(0)) for _ in workers]

        refusal = None
        for worker, outcome in zip(workers, outcomes, strict=True):
            if isinstance(outcome, _Trained):
                self._finish_tasks(outcome.tasks, outcome.batch.results, outcome.batch.seconds)
            elif isinstance(outcome, NeedsCaller):
                refusal = str(outcome)
            elif outcome:
                self._handle_batch_error(worker, outcome)

        refusal = refusal or self._source.needs_caller()
        if refusal:
            raise NeedsCaller(refusal)

        if workers:
            # A result may have let the source give out tasks for the idle workers too.
            idle_workers = [worker for worker in self._workers if not self._batches[worker]]
            distinct_workers = dict.fromkeys(workers + idle_workers)
            self._feed_workers(distinct_workers)

    def _read_outcome(self, worker: str, future: Future[Batch]) -> _Trained | Exception | None:
        """Return an ended batch's tasks and results, or its error, or None if it was withdrawn.

        After an error the batch stays listed under its worker, so that its tasks can be retried.
        """
        if future not in self._batches[worker]:
            return None
        try:
            batch = future.result()
        except Exception as error:
            return error
        tasks = self._batches[worker].pop(future)
        return _Trained(tasks, batch)

    def _handle_batch_error(self, worker: str, error: Exception) -> None:
        """Drop a worker if its batch's error shows that it is lost, and otherwise end the search.

        A model's own error never comes here, because it is returned as a result.
        """
        if not self._batches[worker]:
            return  # Another of its batches has already shown that it is lost.
        if not self._backend.is_worker_loss(worker, error):
            reason = f"a worker could not start its work: {describe(error)}"
            raise MeasurementError(reason) from error

        self._workers.pop(worker, None)
        self._handle_lost_worker(worker)

    def _store_results(self) -> None:
        """Store the results that have come in.

        This comes after the workers are fed, so that none waits for a write to the disk.
        """
        results = self._unstored_results
        if results:
            self._unstored_results = []
            self._store(results)
            self._progress.report()

    def _feed_workers(self, workers: Iterable[str]) -> None:
        """Send batches until no worker takes more. They go in turn, so that a few tasks spread."""
        workers_with_room = list(workers)
        while workers_with_room:
            workers_with_room = [worker for worker in workers_with_room if self._send_batch(worker)]

    def _send_batch(self, worker: str) -> bool:
        """Send a worker a batch of new tasks, or else a retry. Return whether anything was sent."""
        handle = self._workers.get(worker)
        batches = self._batches[worker]
        if not handle:
            return False
        if any(self._must_run_alone(tasks[0]) for tasks in batches.values()):
            return False
        if not batches and self._idle_workers_are_lent():
            return False

        tasks = self._new_batch(handle, len(batches), self._last_sent.get(worker))
        if not tasks:
            tasks = self._retry_batch(handle, len(batches))
        if not tasks:
            return False

        self._last_sent[worker] = tasks[-1]
        for task in tasks:
            self._open_tasks[task.id] = worker
        self._submit(worker, handle, tasks)
        return True

    def _must_run_alone(self, task: FitTask) -> bool:
        """Whether a task was lost twice, and so gets a worker to itself to see if it kills it."""
        return self._times_lost[task.id] > 1

    def _submit(self, worker: str, handle: WorkerHandle, tasks: list[FitTask]) -> None:
        """Give tasks their data and their worker's threads and device, and send them as a batch."""
        # With so few tasks left, other workers are about to fall idle.
        is_near_end = self._source.remaining().tasks < self._backend.layout.models_at_once
        spare_threads = handle.spare_threads if is_near_end else 0

        placed_tasks = []
        for task in self._source.with_data(tasks):
            threads = handle.threads
            # A task that borrows idle workers gets their threads too.
            if threads:
                threads *= 1 + task.borrowed_workers
            placed_tasks.append(
                replace(task, threads=threads, device=handle.device, spare_threads=spare_threads)
            )

        backend = self._backend
        future = backend.submit(worker, placed_tasks)
        self._batches[worker][future] = tasks

        # A future may end on any thread, so the backend notes its end on the dispatcher's thread.
        note_end = self._ended_batches.append
        future.add_done_callback(lambda done: backend.call_soon(partial(note_end, (worker, done))))

    def _idle_workers_are_lent(self) -> bool:
        """Whether every idle worker must stay idle, because running tasks have its CPUs."""
        lent_workers = sum(
            count for task_id, count in self._borrowed_workers.items() if self._open_tasks[task_id]
        )
        if not lent_workers:
            return False
        busy_workers = sum(1 for batches in self._batches.values() if batches)
        return lent_workers + busy_workers >= self._capacity

    def _new_batch(
        self, handle: WorkerHandle, batches_held: int, last_task: FitTask | None
    ) -> list[FitTask]:
        """Return the next tasks for a worker, or none if it is full or the source has none.

        The worker has `batches_held` already, and was last sent `last_task`. A held task goes
        first, by itself. Otherwise the batch is sized to take about `BATCH_SECONDS`.
        """
        if not handle.capacity:
            return []

        # Near the end nothing is queued ahead, and batches shrink, so that all finish together.
        fair_size = self._source.remaining().tasks // (2 * self._capacity)
        fair_size = min(fair_size, self._source.max_batch_tasks)
        task_seconds = self._progress.seconds_per_task
        are_tasks_short = task_seconds is not None and task_seconds < PREFETCH_SECONDS
        queue_depth = 2 if are_tasks_short and handle.may_queue and fair_size > 1 else 1
        if batches_held >= queue_depth * handle.capacity:
            return []

        while self._held_tasks:
            task = self._held_tasks.popleft()
            if task.id in self._open_tasks:
                return [task]

        ideal_size = int(BATCH_SECONDS / task_seconds) if task_seconds else 1
        # The mean of the first few is a poor guide, so a batch has no more than have been timed.
        count = max(1, min(ideal_size, fair_size, self._progress.timed_tasks))
        return self._take_from_source(count, last_task)

    def _take_from_source(self, count: int, last_task: FitTask | None) -> list[FitTask]:
        """Take and open up to `count` tasks, for a worker that was last sent `last_task`.

        A task that costs more than two usual batches ends this batch, so that such tasks spread
        over the workers.
        """
        tasks: list[FitTask] = []
        max_cost = 2 * count * (self._progress.cost_per_task or math.inf)
        while len(tasks) < count:
            task = self._source.ask(last_task)
            if not task:
                break
            self._open_task(task)
            tasks.append(task)
            if task.cost > max_cost:
                break
            last_task = task
        return tasks

    def _retry_batch(self, handle: WorkerHandle, batches_held: int) -> list[FitTask]:
        """Return the next task to retry, by itself, if a worker with `batches_held` has room."""
        while self._retries and self._retries[0].id not in self._open_tasks:
            self._retries.popleft()
        if not self._retries:
            return []

        max_batches = handle.capacity
        if self._must_run_alone(self._retries[0]):
            max_batches = min(1, max_batches)
        if batches_held >= max_batches:
            return []
        return [self._retries.popleft()]

    def _open_task(self, task: FitTask) -> None:
        """Count a task as unfinished and on no worker yet, and note any workers that it borrows."""
        self._open_tasks[task.id] = None
        self._open_cost += task.cost
        if task.borrowed_workers:
            self._borrowed_workers[task.id] = task.borrowed_workers

    def _close_task(self, task: FitTask) -> str | None:
        """Stop counting a task as unfinished, and return the worker that had it, if any did."""
        self._open_cost -= task.cost
        self._borrowed_workers.pop(task.id, None)
        return self._open_tasks.pop(task.id)

    def _finish_tasks(
        self, tasks: Sequence[FitTask], results: Sequence[list[FitResult]], seconds: float
    ) -> None:
        """Give the source each task's results, unless it has cancelled that task by now.

        `results` has a list for each task, and `seconds` is the time of all of the tasks.
        """
        finished = []
        for task, task_results in zip(tasks, results, strict=True):
            if task.id not in self._open_tasks:
                continue
            self._close_task(task)
            finished.append(task)
            for result in task_results:
                self._unstored_results += self._source.take(result)
            self._apply_cancellations()

        if finished:
            unsent = self._source.remaining()
            left = WorkLeft(unsent.tasks + len(self._open_tasks), unsent.cost + self._open_cost)
            self._progress.record(finished, seconds, left)

    def _fail_tasks(self, tasks: Sequence[FitTask], failure: Failure) -> None:
        """Finish tasks with a failed result for each of their candidates."""
        results = [task.failed(failure) for task in tasks]
        self._finish_tasks(tasks, results, seconds=0)

    def _apply_cancellations(self) -> None:
        """Close the tasks that the source no longer wants, and have their workers stop them."""
        for cancelled in self._source.cancelled():
            # The source does not know if its task has been split since.
            for task in self._split_tasks.pop(cancelled.id, [cancelled]):
                if task.id not in self._open_tasks:
                    continue
                worker = self._close_task(task)
                if worker:
                    self._backend.cancel(worker, task)

    def _handle_lost_worker(self, worker: str) -> None:
        """Finish, fail or retry each task of a worker that has died or left."""
        lost = []
        for future in list(self._batches[worker]):
            # A batch that ended in time stays, to be collected as usual.
            has_results = future.done() and not future.cancelled() and not future.exception()
            if not has_results:
                lost += self._withdraw_batch(worker, future)

        # The worker may have saved the results of some tasks before it died.
        results_by_id = self._backend.saved_results(worker)
        saved_tasks = [task for task in lost if task.id in results_by_id]
        saved_results = [results_by_id[task.id] for task in saved_tasks]
        seconds = sum(result.record.seconds for results in saved_results for result in results)
        self._finish_tasks(saved_tasks, saved_results, seconds)
        lost = [task for task in lost if task.id not in results_by_id]

        # A worker may be killed on purpose, to stop a task that is late or has been cancelled.
        late_ids = self._backend.timed_out(worker)
        late_tasks = [task for task in lost if task.id in late_ids]
        had_cancelled_task = any(task.id not in self._open_tasks for task in lost)
        self._fail_tasks(late_tasks, TIMED_OUT)

        lost = [task for task in lost if task.id in self._open_tasks]
        if late_tasks or had_cancelled_task or self._backend.was_renewed(worker):
            self._retries += lost  # None of these was the cause.
        else:
            self._retry_or_fail(worker, lost)

    def _retry_or_fail(self, worker: str, lost: list[FitTask]) -> None:
        """Retry the tasks that were on a worker when it died for no known reason.

        A task fails instead if it may not be repeated, or if it was alone on the worker and has
        been lost before.
        """
        unrepeatable = [task for task in lost if not task.is_repeatable]
        if unrepeatable:
            self._fail_tasks(unrepeatable, self._backend.exit_reason(worker).prefixed("its worker"))

        lost = [task for task in lost if task.is_repeatable]
        self._times_lost.update(task.id for task in lost)
        if len(lost) == 1 and self._must_run_alone(lost[0]):
            tries = self._times_lost[lost[0].id]
            times = "twice" if tries == 2 else f"{tries} times"
            exit_reason = self._backend.exit_reason(worker)
            self._fail_tasks(lost, exit_reason.prefixed(f"it was tried {times}, and its worker"))
            return

        for task in lost:
            if len(task.candidates) == 1:
                self._retries.append(task)
            else:
                self._retry_each_candidate(task)

    def _retry_each_candidate(self, task: FitTask) -> None:
        """Replace a lost task with one for each candidate, so that only the cause will fail."""
        self._close_task(task)
        parts = task.split()
        self._split_tasks[task.id] = parts
        for part in parts:
            self._open_task(part)
            self._retries.append(part)

    def _fail_timed_out(self, worker: str, late_ids: Iterable[int]) -> None:
        """Fail tasks that are past their timeout on a worker that can't stop them.

        The other tasks of their batches are tried again.
        """
        late_ids = set(late_ids)
        for future, tasks in list(self._batches[worker].items()):
            hung_tasks = [task for task in tasks if task.id in late_ids]
            if not hung_tasks:
                continue
            self._withdraw_batch(worker, future)
            reason = f"{TIMED_OUT.reason}, and still holds a thread of {worker}"
            self._fail_tasks(hung_tasks, Failure.plain(reason))
            self._retries.extend(task for task in tasks if task.id in self._open_tasks)

    def _withdraw_batch(self, worker: str, future: Future[Batch]) -> list[FitTask]:
        """Cancel a worker's batch, and return its tasks, which are now on no worker."""
        _cancel_futures([future])
        tasks = self._batches[worker].pop(future)
        for task in tasks:
            if task.id in self._open_tasks:
                self._open_tasks[task.id] = None
        return tasks


def _cancel_futures(futures: list[Future[Batch]]) -> None:
    """Cancel futures on another thread, since Dask would wait for ever on a frozen scheduler."""
    if not futures:
        return

    def cancel_all() -> None:
        for future in futures:
            future.cancel()

    thread = Thread(target=cancel_all, daemon=True)
    thread.start()
    thread.join(_CANCEL_SECONDS)

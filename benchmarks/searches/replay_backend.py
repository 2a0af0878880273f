"""A backend with a simulated clock, on which the real dispatcher and sources make a schedule.

Each task is trained once, here and on one thread, for its real scores and its seconds. A simulated
worker pays for a fold's steps and bins only the first time that it needs them.
"""

import heapq
import time
from concurrent.futures import Future
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from throughput.records.run import Fitted
from throughput.search.engine.backends import Backend, Batch, WorkerHandle, thread_limits
from throughput.search.engine.tasks import FitResult
from throughput.search.training.refit import REFIT

# On 16 real cores, 16 threads made an xgboost model 3.7 times as quick. By Amdahl's law, this share
# of it is serial. The same is assumed of every model that takes threads.
SERIAL_SHARE = 0.22
TAKE_THREADS = {"xgboost", "lightgbm", "histogram boosting", "forests", "neighbours"}
TAKE_SPARE_THREADS = {"forests", "neighbours"}


def on_threads(seconds, threads):
    """Return what a model takes on some threads, given its seconds on one."""
    return seconds * (SERIAL_SHARE + (1 - SERIAL_SHARE) / threads)


class Start(NamedTuple):
    """The seconds that the caller spends on each new worker, and that the worker then needs.

    With `caller_trains`, the first worker is ready at once.
    """

    in_caller: float
    in_worker: float
    caller_trains: bool = False


class Recording:
    """The results and the seconds of one search's tasks."""

    def __init__(self, refit_seconds):
        self._refit_seconds = refit_seconds
        self._tasks = {}
        self._set_up_seconds = {}
        self._trainers = {}

    def look_up(self, trainer, task):
        """Return a task's results, its own seconds, and those of the set-up that a worker keeps."""
        if task.fold == REFIT:
            record = Fitted(*task.candidates, REFIT, self._refit_seconds)
            return [FitResult(record, returned=b"a model")], self._refit_seconds, 0

        name = tuple(task.candidates), task.fold
        key = kept_work(task)
        if name not in self._tasks:
            self._tasks[name] = self._record(trainer, task, key)
        results, seconds = self._tasks[name]
        set_up_seconds = self._set_up_seconds.get(key[1:], 0) if key else 0
        return results, seconds, set_up_seconds

    def _record(self, trainer, task, key):
        """Train a task on one thread. Return its results, and its seconds without the set-up."""
        task = replace(task, threads=1, spare_threads=0)
        is_first_of_key = key not in self._trainers
        if is_first_of_key:
            self._trainers[key] = trainer.copy()
        results, seconds = _train_timed(self._trainers[key], task)
        if not (is_first_of_key and key):
            return results, seconds

        # The set-up is what training again saves. One fold's stands for every fold's.
        key_without_fold = key[1:]
        if key_without_fold not in self._set_up_seconds:
            _, warm_seconds = _train_timed(self._trainers[key], task)
            self._set_up_seconds[key_without_fold] = max(0, seconds - warm_seconds)
        return results, max(0, seconds - self._set_up_seconds[key_without_fold])


def kept_work(task):
    """Return the key of the steps and bins that a worker keeps after a task, or None."""
    sharing = task.sharing
    if sharing and (sharing.stages or sharing.data_key is not None):
        return task.fold, sharing.stages, sharing.data_key
    return None


def _train_timed(trainer, task):
    """Return a task's results and its seconds."""
    with thread_limits(1):
        start = time.perf_counter()
        return trainer.train(task, lambda: False), time.perf_counter() - start


class Replay(Backend):
    """A backend whose tasks take their recorded seconds on a simulated clock, `now`.

    The dispatcher's own real time is added to that clock.
    """

    def __init__(self, choice, work, recording, start, cpus):
        self.layout = choice.layout
        self.now = 0.0
        self._handle = WorkerHandle(1, False, self.layout.threads, "cpu", choice.spare_threads)
        self._work = work
        self._recording = recording
        self._start = start
        self._cpus = cpus
        self._ready = []
        self._kept = {}
        self._started = 0
        # Each is a time, a number that keeps the order, and a worker's name with any batch of its.
        self._events = []
        self._order = count()
        self._left_at = time.perf_counter()

    def workers(self):
        return dict.fromkeys(self._ready, self._handle)

    def submit(self, worker, tasks):
        self._count_real_time()
        results = []
        seconds = 0
        for task in tasks:
            task_results, task_seconds, set_up = self._recording.look_up(self._work.trainer, task)
            seconds += on_threads(task_seconds, self._threads_of(task, task_seconds))
            if kept_work(task) not in self._kept[worker]:
                self._kept[worker].add(kept_work(task))
                seconds += set_up
            results.append(task_results)
        future = Future()
        self._add_event(seconds, worker, (future, Batch(results, seconds)))
        self._left_at = time.perf_counter()
        return future

    def _threads_of(self, task, task_seconds):
        """Return the threads that a task can use. A share of the spare ones may be a fraction."""
        strategy = task.sharing and task.sharing.strategy
        threads = task.threads if strategy in TAKE_THREADS else 1
        if strategy not in TAKE_SPARE_THREADS:
            return threads

        # It shares the CPUs with the tasks that will be running when it is half done.
        busy = sum(end > self.now + task_seconds / 2 for end, *_ in self._events)
        at_once = min(self._cpus, 1 + busy + self._work.source.remaining().tasks)
        return max(threads, min(threads + task.spare_threads, self._cpus / at_once))

    def cancel(self, worker, task):
        events = [event for event in self._events if event[2] == worker]
        if events:
            (event,) = events
            self._events.remove(event)
            heapq.heapify(self._events)
            self._add_event(0, *event[2:])

    def wait(self, seconds):
        self._count_real_time()
        if self._started < self.layout.workers:
            is_caller = self._start.caller_trains and not self._started
            self.now += self._start.in_caller
            self._add_event(0 if is_caller else self._start.in_worker, str(self._started), None)
            self._started += 1
        elif self._events:
            self.now = max(self.now, self._events[0][0])
        while self._events and self._events[0][0] <= self.now:
            _, _, worker, batch = heapq.heappop(self._events)
            if batch:
                future, outcome = batch
                future.set_result(outcome)
            else:
                self._ready.append(worker)
                self._kept[worker] = set()
        super().wait(0)
        return True

    def _add_event(self, seconds, worker, batch):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), worker, batch))

    def _count_real_time(self):
        self.now += time.perf_counter() - self._left_at
        self._left_at = time.perf_counter()

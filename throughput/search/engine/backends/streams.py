"""Trains several tasks at once on one GPU, each on a thread of its own.

The library gives each thread a CUDA stream, and keeps temporary arrays on the card for it. So the
threads last for the whole search, and one that runs out of memory frees its own by ending.

Here a stream is one such thread. A trainer holds a search's model and data, and trains its tasks.
Streams that take turns run one at a time, except for the library's work on the card.
"""

import copy
import gc
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import Context, copy_context
from threading import Condition, Thread, current_thread
from time import monotonic, sleep
from typing import NamedTuple

from throughput.errors import NeedsCaller
from throughput.machine.thread_pools import openmp_threads
from throughput.search.engine.card import Card, CardIsFull, may_retry_with_fewer_streams, this_card
from throughput.search.engine.tasks import Cancelled, FitResult, FitTask, Trainer
from throughput.system.threads import raise_in
from throughput.workloads.gpu_threads import prepare_stream

# When the search ends, a task has this long to stop by itself before it is interrupted.
_CANCEL_SECONDS = 0.5
# A thread frees its arrays on the card just after Python has seen it end.
_FREEING_SECONDS = 0.1


class _Job(NamedTuple):
    """A task that waits for a stream, with its sender's context and a future for its results."""

    task: FitTask
    is_cancelled: Callable[[], bool]
    context: Context
    results: Future[list[FitResult]]


class Streams:
    """Runs a trainer's tasks on one GPU, up to `trainer.gpu.streams` at once, each on a thread.

    With one stream, it starts no thread, and a task runs on the thread that brings it.
    """

    def __init__(self, trainer: Trainer) -> None:
        assert trainer.gpu
        self._trainer = trainer
        self._gpu_use = trainer.gpu
        self._card = Card(trainer.gpu)

        # This guards the next four, and wakes the streams when there is a job or the search ends.
        self._changed = Condition()
        self._jobs: deque[_Job] = deque()
        self._awaited_results: set[Future[list[FitResult]]] = set()
        self._threads: set[Thread] = set()
        self._is_closed = False

        # Streams that run side by side can't each have a seeded global generator. If the user has
        # seeded it, its state is noted, to see whether any task draws from it.
        self._first_fingerprint = None
        if self._gpu_use.streams > 1 and not self._gpu_use.takes_turns:
            trainer.owns_process = False
            if trainer.settings.is_seeded:
                self._first_fingerprint = _numpy_fingerprint()
        self._start_threads()

    @property
    def count(self) -> int:
        """The number of streams left, after any have ended for lack of the card's memory."""
        return max(1, len(self._threads))

    def run(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Train a task on the next free stream, and return its results, or none if cancelled.

        Any thread may call this, and waits until the task has ended. Raise `NeedsCaller`, which has
        the calling process train one task at a time instead, if streams would make seeded draws
        depend on timing.
        """
        job = _Job(task, is_cancelled, copy_context(), Future())
        if self._gpu_use.streams == 1:
            return self._attempt(self._trainer, job, gives_way=False)

        with self._changed:
            if self._is_closed:
                return []
            self._jobs.append(job)
            self._awaited_results.add(job.results)
            self._changed.notify()
        try:
            results = job.results.result()
        finally:
            with self._changed:
                self._awaited_results.remove(job.results)

        if self._first_fingerprint is not None and self._first_fingerprint != _numpy_fingerprint():
            raise NeedsCaller("it draws from NumPy's seeded generator, which streams would share")
        return results

    def close(self) -> None:
        """Stop every task. A fit that does not stop by itself is interrupted, as by Ctrl-C."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            threads = list(self._threads)
            self._jobs.clear()
            for results in self._awaited_results:
                with suppress(InvalidStateError):  # It has just ended.
                    results.set_result([])

        deadline = monotonic() + _CANCEL_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - monotonic()))
        while running := [thread for thread in threads if thread.is_alive()]:
            for thread in running:
                raise_in(thread, Cancelled)
            running[0].join(_CANCEL_SECONDS)

    def _start_threads(self) -> None:
        """Start threads until there is one for each stream. A single stream needs none."""
        streams = self._gpu_use.streams
        with self._changed:
            while streams > 1 and not self._is_closed and len(self._threads) < streams:
                thread = Thread(target=self._serve, name="stream", daemon=True)
                self._threads.add(thread)
                thread.start()

    def _serve(self) -> None:
        """Be one stream: train jobs until the search ends, or the card has no room for this one."""
        trainer = copy.copy(self._trainer)  # The copies share their caches.
        with suppress(Cancelled, InvalidStateError):  # Either means that the search has ended.
            while job := self._next_job():
                try:
                    results = self._train(trainer, job)
                except BaseException as error:
                    job.results.set_exception(error)
                    continue
                if results is None:
                    return
                job.results.set_result(results)

    def _next_job(self) -> _Job | None:
        """Wait for a job and take it, or return None once the search has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            return None if self._is_closed else self._jobs.popleft()

    def _train(self, trainer: Trainer, job: _Job) -> list[FitResult] | None:
        """Train a job on this stream, and return its results.

        If the card runs out of memory, leave the job to the other streams and return None, so that
        this one ends. The last stream tries again alone instead.
        """
        # This has the library use CUDA's memory pool, whose frees don't wait for the whole card.
        prepare_stream()
        with openmp_threads(job.task.threads or 1):
            with suppress(CardIsFull):
                return self._attempt(trainer, job, gives_way=job.task.is_repeatable)
            gc.collect()  # The error's traceback holds a booster.
            if self._hand_back(job):
                return None
            sleep(_FREEING_SECONDS)
            results = self._attempt(trainer, job, gives_way=False)
        if any(result.has_failed for result in results):
            self._start_threads()  # It fails alone too, so the streams were not too many.
        return results

    def _attempt(self, trainer: Trainer, job: _Job, gives_way: bool) -> list[FitResult]:
        """Run a job's task once, in its sender's context.

        With `gives_way`, a lack of GPU memory raises `CardIsFull`. Otherwise the model fails.
        """

        def run() -> list[FitResult]:
            this_card.set(self._card)
            may_retry_with_fewer_streams.set(gives_way)
            with self._card.turn():
                return trainer.run(job.task, lambda: self._is_closed or job.is_cancelled())

        return job.context.run(run)

    def _hand_back(self, job: _Job) -> bool:
        """Put a job first in line, and retire this stream. Return False if it is the last one."""
        with self._changed:
            if len(self._threads) == 1:
                return False
            self._threads.remove(current_thread())
            self._jobs.appendleft(job)
            self._changed.notify()
        message = "The GPU ran out of memory, so it now has %d streams."
        logging.getLogger("throughput").info(message, self.count)
        return True


def _numpy_fingerprint() -> int:
    """Return a number that changes whenever NumPy's global generator is drawn from."""
    from throughput.state.seeds import Seeds  # A command's worker has no need of NumPy.

    return Seeds.of_global_state().numpy

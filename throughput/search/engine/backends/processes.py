"""What the backends of worker processes on this machine have in common.

A layout divides a machine into workers, and gives each worker's models some threads. Its `streams`
are the models that one worker trains at once, which is 1 except on a GPU. A layout is a guess if
the user did not give it.
"""

import os
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic

import psutil
from msgspec.structs import replace

from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.engine.backends import Backend, Batch, WorkerHandle
from throughput.search.engine.backends.memory import MemoryBudget, guessed_worker_bytes
from throughput.search.engine.backends.worker_loop import Journal
from throughput.search.engine.tasks import FitResult, FitTask, Trainer
from throughput.system import SYSTEM

# A cancelled task has this long to stop by itself, which spares its worker's caches.
CANCEL_SECONDS = 1.0


class ProcessBackend(Backend):
    """A backend of worker processes on this machine, which keep journals and can be killed.

    A journal is a worker's notes of its latest tasks, which outlast its death. If the layout
    `is_guess`, only as many workers get tasks as the memory has room for, and `layout` then shows
    that many.
    """

    def __init__(self, machine: Machine, layout: Layout, trainer: Trainer, is_guess: bool) -> None:
        self._machine = machine
        self._planned = layout
        self.layout = layout
        self._trainer = trainer
        trainer.memory_limit_bytes = machine.available_bytes // layout.workers

        self._budget = None
        if is_guess:
            self._budget = MemoryBudget(
                machine.available_bytes - trainer.data_bytes,
                guessed_worker_bytes(trainer.data_bytes),
                layout.workers,
            )

        # By each worker's name. Those of dead workers are kept, to ask what became of them.
        self._pids: dict[str, int] = {}
        self._alive: set[str] = set()
        # For each cancelled task that may still be running: its worker, and when to kill that.
        self._stopping: dict[int, tuple[str, float]] = {}
        self._batches_ended = 0

    @abstractmethod
    def _journal(self, worker: str) -> Journal:
        """Read what a worker, alive or dead, has noted of its latest tasks."""

    @abstractmethod
    def _ask_to_stop(self, worker: str, task: FitTask) -> None:
        """Tell a worker that a task is cancelled, without waiting for it to stop."""

    def cancel(self, worker: str, task: FitTask) -> None:
        """Ask a task to stop, and plan to kill its worker if it has not done so in a moment."""
        self._ask_to_stop(worker, task)
        if self._planned.streams == 1:  # Otherwise a kill would cost the other streams' work.
            self._stopping[task.id] = worker, monotonic() + CANCEL_SECONDS

    def peak_memory(self) -> int | None:
        uses = [SYSTEM.memory_use(self._pids[name]) for name in self._alive]
        uses.append(SYSTEM.memory_use(os.getpid()))
        if not all(uses):
            return None
        return sum(use.share_bytes for use in uses if use)

    def was_renewed(self, worker: str) -> bool:
        return self._journal(worker).was_renewed

    def saved_results(self, worker: str) -> dict[int, list[FitResult]]:
        return self._journal(worker).finished

    def timed_out(self, worker: str) -> list[int]:
        """Return the ids of the tasks that were past their timeout on a worker that has died.

        A worker ends itself at a timeout, so a living one has none.
        """
        if worker in self._alive:
            return []
        deadlines = self._journal(worker).running
        return [task_id for task_id, deadline in deadlines.items() if monotonic() >= deadline]

    @property
    def _workers_allowed(self) -> int:
        """How many workers may train: the layout's, or fewer if memory is short."""
        return self._budget.workers if self._budget else self._planned.workers

    def _handles(self, ready: Sequence[str], template: WorkerHandle) -> dict[str, WorkerHandle]:
        """Return a handle like `template` for each `ready` worker, and do the periodic checks.

        Those kill workers that cling to cancelled tasks, and sample the memory. A worker that the
        memory has no room for gets a capacity of 0.
        """
        self._alive = set(ready)
        self._kill_for_cancelled_tasks()

        allowed = len(ready)
        if self._budget:
            self._budget.update([self._pids[name] for name in ready], self._batches_ended)
            allowed = self._workers_allowed
            if self._batches_ended:
                self.layout = replace(self._planned, workers=self._budget.workers)

        handle = template._replace(threads=self._planned.threads, device=self._trainer.device)
        return {
            name: handle._replace(capacity=self._planned.streams if number < allowed else 0)
            for number, name in enumerate(ready)
        }

    def _count_when_done(self, future: Future[Batch]) -> Future[Batch]:
        """Have a batch counted for the memory budget when it ends, and return the same future."""

        def count(_: Future[Batch]) -> None:
            self._batches_ended += 1

        future.add_done_callback(count)
        return future

    def _kill_for_cancelled_tasks(self) -> None:
        """Kill each worker that still runs a cancelled task after its time to stop."""
        for task_id, (worker, deadline) in list(self._stopping.items()):
            if monotonic() >= deadline:
                del self._stopping[task_id]
                if worker in self._alive and task_id in self._journal(worker).running:
                    with suppress(psutil.NoSuchProcess):
                        psutil.Process(self._pids[worker]).kill()

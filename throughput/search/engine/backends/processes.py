"""What the backends of worker processes on this machine have in common."""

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
    """Workers that keep journals, and can be killed.

    If the layout `is_guess`, only as many workers get tasks as the memory has room for, and
    `layout` then shows that many.
    """

    def __init__(self, machine: Machine, layout: Layout, trainer: Trainer, is_guess: bool) -> None:
        self._machine = machine
        self._planned = self.layout = layout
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
    def _journal(self, worker: str) -> Journal: ...

    @abstractmethod
    def _ask_to_stop(self, worker: str, task: FitTask) -> None: ...

    def cancel(self, worker: str, task: FitTask) -> None:
        self._ask_to_stop(worker, task)
        if self._planned.streams == 1:  # Otherwise a kill would cost the other streams' work.
            self._stopping[task.id] = worker, monotonic() + CANCEL_SECONDS

    def peak_memory(self) -> int | None:
        uses = [SYSTEM.memory_use(self._pids[name]) for name in self._alive]
        uses.append(SYSTEM.memory_use(os.getpid()))
        return sum(use.share_bytes for use in uses if use) if all(uses) else None

    def was_renewed(self, worker: str) -> bool:
        return self._journal(worker).was_renewed

    def saved_results(self, worker: str) -> dict[int, list[FitResult]]:
        return self._journal(worker).finished

    def timed_out(self, worker: str) -> list[int]:
        """A worker ends itself at the timeout, so only a dead one can have been late."""
        if worker in self._alive:
            return []
        deadlines = self._journal(worker).running
        return [task_id for task_id, deadline in deadlines.items() if monotonic() >= deadline]

    @property
    def _workers_allowed(self) -> int:
        return self._budget.workers if self._budget else self._planned.workers

    def _handles(self, ready: Sequence[str], like: WorkerHandle) -> dict[str, WorkerHandle]:
        """Note which workers are ready, and give tasks to the first that the memory allows."""
        self._alive = set(ready)
        self._kill_for_cancelled_tasks()
        if self._budget:
            self._budget.update([self._pids[name] for name in ready], self._batches_ended)
            if self._batches_ended:
                self.layout = replace(self._planned, workers=self._budget.workers)
        handle = like._replace(threads=self._planned.threads, device=self._trainer.device)
        allowed = self._workers_allowed if self._budget else len(ready)
        return {
            name: handle._replace(capacity=self._planned.streams if number < allowed else 0)
            for number, name in enumerate(ready)
        }

    def _counted(self, future: Future[Batch]) -> Future[Batch]:
        def count(_: Future[Batch]) -> None:
            self._batches_ended += 1

        future.add_done_callback(count)
        return future

    def _kill_for_cancelled_tasks(self) -> None:
        for task_id, (worker, deadline) in list(self._stopping.items()):
            if monotonic() >= deadline:
                del self._stopping[task_id]
                if worker in self._alive and task_id in self._journal(worker).running:
                    with suppress(psutil.NoSuchProcess):
                        psutil.Process(self._pids[worker]).kill()

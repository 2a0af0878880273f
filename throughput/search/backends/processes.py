"""What the backends of worker processes on this machine have in common, and their layout."""

import os
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from time import monotonic, thread_time

import psutil
from msgspec.structs import replace

from throughput.local.scratch import writing_scratch
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.backends import Backend, Batch, WorkerHandle, local_worker
from throughput.search.tasks import FitResult, FitTask, Trainer
from throughput.system import SYSTEM

# A cancelled task has this long to stop by itself, which spares its worker's caches.
CANCEL_SECONDS = 1.0
USABLE_MEMORY_SHARE = 0.8
# What a worker is taken to hold until it has been measured: its libraries, and copies of a fold.
_WORKER_BYTES, _DATA_COPIES = 100_000_000, 5
# Until the first models have ended, each is taken to need this, or twice the most seen so far.
UNMEASURED_BYTES = 1_000_000_000
_MIN_INTERVAL_SECONDS, _MAX_CPU_SHARE = 0.2, 0.005


def guess_layout(machine: Machine, tasks: int, data_bytes: int) -> Layout:
    """Take a worker for each CPU. With few tasks or little memory, the spare CPUs are threads."""
    cpus = machine.whole_cpus
    workers = max(1, min(cpus, tasks, machine.available_bytes // _guessed_bytes(data_bytes)))
    # Threads on sibling CPUs gain little, and lose much when they spin.
    return Layout(workers, max(1, int(machine.usable_cores) // workers))


def worker_for_each_card(machine: Machine, cpus: int, tasks: int) -> Layout | None:
    """Return None if only one card would be used, which needs no worker."""
    cards = min(len(machine.gpus.cards), cpus, tasks)
    return Layout(cards, cpus // cards, cards, pin=False) if cards > 1 else None


def _guessed_bytes(data_bytes: int) -> int:
    return _WORKER_BYTES + _DATA_COPIES * data_bytes


class MemoryBudget:
    """How many workers may train at once, judging by the largest peak of memory of any."""

    def __init__(self, available_bytes: int, guessed_bytes: int, max_workers: int) -> None:
        self._usable_bytes, self._max_workers = USABLE_MEMORY_SHARE * available_bytes, max_workers
        self._guessed_bytes, self.peak_bytes = guessed_bytes, 0
        self.workers = self._first_workers = self._fitting(max(guessed_bytes, UNMEASURED_BYTES))
        self._is_measured, self._next_sample = False, 0.0

    def update(self, pids: Collection[int], finished: int) -> None:
        """Sample the workers and their children if that is due. `finished` counts batches."""
        is_measured = finished >= self._first_workers
        if monotonic() >= self._next_sample or is_measured != self._is_measured:
            start, peaks = thread_time(), []
            for tree in SYSTEM.process_trees(os.getpid(), pids).values() if pids else ():
                uses = filter(None, map(SYSTEM.memory_use, tree))
                peaks.append(sum(use.private_bytes for use in uses))
            self.note(max(peaks, default=0), is_measured)
            pause = max(_MIN_INTERVAL_SECONDS, (thread_time() - start) / _MAX_CPU_SHARE)
            self._next_sample = monotonic() + pause

    def note(self, peak_bytes: int, is_measured: bool) -> None:
        self.peak_bytes, self._is_measured = max(self.peak_bytes, peak_bytes), is_measured
        if is_measured:  # Where memory can't be read, the guess must do.
            self.workers = self._fitting(self.peak_bytes or self._guessed_bytes)
        else:
            self.workers = min(self._first_workers, self._fitting(2 * self.peak_bytes))

    def _fitting(self, worker_bytes: int) -> int:
        return max(1, min(self._max_workers, int(self._usable_bytes // max(1, worker_bytes))))


class ProcessBackend(Backend):
    """Workers that map the trainer's data from the folder `scratch`, and keep journals there.

    If the layout `is_guess`, only as many workers get tasks as the memory has room for.
    """

    scratch: Path

    def __init__(self, machine: Machine, layout: Layout, trainer: Trainer, is_guess: bool) -> None:
        self._machine, self._layout, self._trainer = machine, layout, trainer
        trainer.memory_limit_bytes = machine.available_bytes // layout.workers
        self._limit = None
        if is_guess:
            memory_limit_bytes = machine.available_bytes - trainer.data_bytes
            self._limit = MemoryBudget(
                memory_limit_bytes, _guessed_bytes(trainer.data_bytes), layout.workers
            )
        # By each worker's name. Those of dead workers are kept, to ask what became of them.
        self._pids: dict[str, int] = {}
        self._alive: set[str] = set()
        # For each cancelled task that may still be running: its worker, and when to kill that.
        self._stopping: dict[int, tuple[str, float]] = {}
        self._batches_ended = 0

    @property
    def layout(self) -> Layout:
        """The layout in use, which has fewer workers than was guessed if memory is short."""
        if self._limit and self._batches_ended:
            return replace(self._layout, workers=self._limit.workers)
        return self._layout

    def cancel(self, worker: str, task: FitTask) -> None:
        with writing_scratch():
            local_worker.cancellation_file(self.scratch, task.id).touch()
        self._stopping[task.id] = worker, monotonic() + CANCEL_SECONDS

    def was_renewed(self, worker: str) -> bool:
        return local_worker.renewal_file(self.scratch, self._pids[worker]).exists()

    def saved_results(self, worker: str) -> dict[int, list[FitResult]]:
        return local_worker.read_journal(self.scratch, self._pids[worker]).finished

    def timed_out(self, worker: str) -> list[int]:
        """A worker ends itself at the timeout, so only a dead one can have been late."""
        if worker in self._alive:
            return []
        deadlines = local_worker.read_journal(self.scratch, self._pids[worker]).running
        return [task_id for task_id, deadline in deadlines.items() if monotonic() >= deadline]

    def _handles(self, ready: Sequence[str]) -> dict[str, WorkerHandle]:
        """Note which workers are ready, and give tasks to the first that the memory allows."""
        self._alive, allowed = set(ready), len(ready)
        self._kill_for_cancelled_tasks()
        if self._limit:
            pids = [self._pids[name] for name in ready if name in self._pids]
            self._limit.update(pids, self._batches_ended)
            allowed = self._limit.workers
        return {
            name: WorkerHandle(capacity=1 if number < allowed else 0)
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
                journal = local_worker.read_journal(self.scratch, pid := self._pids[worker])
                if worker in self._alive and task_id in journal.running:
                    with suppress(psutil.NoSuchProcess):
                        psutil.Process(pid).kill()

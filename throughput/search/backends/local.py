"""Worker processes on this machine as a backend, and the layout for them if none is given."""

import os
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from time import monotonic, thread_time

import psutil
from msgspec.structs import replace

from throughput.errors import Failure
from throughput.local.dashboard import Dashboard
from throughput.local.supervisor import PoolPlan, Supervisor, writing_scratch
from throughput.machine.resources import process_trees
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.remote.client import ClusterClient
from throughput.search.backends import Batch, DaskBackend, WorkerHandle, local_worker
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


def _guessed_bytes(data_bytes: int) -> int:
    return _WORKER_BYTES + _DATA_COPIES * data_bytes


class LocalBackend(DaskBackend):
    """Placed workers, which map the trainer's data from a shared folder. One that dies is replaced.

    If the layout `is_guess`, only as many workers get tasks as the memory has room for.
    `supervisor` is one that was started early, to do its imports while the caller did its own.
    """

    def __init__(
        self,
        machine: Machine,
        layout: Layout,
        trainer: Trainer,
        is_guess: bool = False,
        dashboard: Dashboard | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        self._machine, self._layout, self._trainer = machine, layout, trainer
        self._dashboard, self._early_supervisor, self._stack = dashboard, supervisor, ExitStack()
        if supervisor:
            self._stack.callback(supervisor.close)
        self._limit = None
        if is_guess:
            memory_limit_bytes = machine.available_bytes - trainer.data_bytes
            self._limit = MemoryBudget(
                memory_limit_bytes, _guessed_bytes(trainer.data_bytes), layout.workers
            )
        # By each worker's address. Those of dead workers are kept, to ask what became of them.
        self._pids: dict[str, int] = {}
        self._alive: set[str] = set()
        # For each cancelled task that may still be running: its worker, and when to kill that.
        self._stopping: dict[int, tuple[str, float]] = {}
        self._batches_ended = 0

    @property
    def layout(self) -> Layout:
        """The layout in use, which has fewer workers than was guessed if memory is short."""
        if self._limit and self._pids:
            return replace(self._layout, workers=self._limit.workers)
        return self._layout

    def start(self) -> None:
        plan = PoolPlan(self._trainer.preload(), self._layout)
        supervisor = self._early_supervisor or self._stack.enter_context(
            closing(Supervisor(self._machine, self._dashboard, plan))
        )
        self._supervisor, self.scratch = supervisor, supervisor.scratch
        self._trainer.memory_limit_bytes = self._machine.available_bytes // self._layout.workers
        with writing_scratch():
            local_worker.save_trainer(self.scratch, self._trainer, self._layout, self._machine)
        self._cluster = ClusterClient(supervisor.start_pool(self._layout))

    def close(self) -> None:
        self._stack.close()

    def workers(self) -> dict[str, WorkerHandle]:
        present, client = self._cluster.threads().keys(), self._cluster.client
        if new := list(present - self._pids.keys()):
            self._pids |= client.run(os.getpid, workers=new, on_error="ignore")
        ready = [address for address in self._pids if address in present]
        self._alive, allowed = set(ready), len(ready)
        self._kill_for_cancelled_tasks()
        if self._limit:
            self._limit.update([self._pids[address] for address in ready], self._batches_ended)
            allowed = self._limit.workers
        return {
            address: WorkerHandle(capacity=1 if number < allowed else 0)
            for number, address in enumerate(ready)
        }

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        future = self._send(worker, local_worker.train, self.scratch, tasks)
        future.add_done_callback(self._count_batch)
        return future

    def cancel(self, worker: str, task: FitTask) -> None:
        with writing_scratch():
            local_worker.cancellation_file(self.scratch, task.id).touch()
        self._stopping[task.id] = worker, monotonic() + CANCEL_SECONDS

    def exit_reason(self, worker: str) -> Failure:
        return self._supervisor.exit_reason(self._pids[worker])

    def saved_results(self, worker: str) -> dict[int, list[FitResult]]:
        return local_worker.read_journal(self.scratch, self._pids[worker]).finished

    def timed_out(self, worker: str) -> list[int]:
        """A worker ends itself at the timeout, so only a dead one can have been late."""
        if worker in self._alive:
            return []
        deadlines = local_worker.read_journal(self.scratch, self._pids[worker]).running
        return [task_id for task_id, deadline in deadlines.items() if monotonic() >= deadline]

    def _forget(self, worker: str) -> None:
        self._alive.discard(worker)

    def _count_batch(self, future: Future[Batch]) -> None:
        self._batches_ended += 1

    def _kill_for_cancelled_tasks(self) -> None:
        for task_id, (worker, deadline) in list(self._stopping.items()):
            if monotonic() >= deadline:
                del self._stopping[task_id]
                journal = local_worker.read_journal(self.scratch, pid := self._pids[worker])
                if worker in self._alive and task_id in journal.running:
                    with suppress(psutil.NoSuchProcess):
                        psutil.Process(pid).kill()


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
            for tree in process_trees(os.getpid(), pids).values():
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

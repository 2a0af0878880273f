"""Worker processes of the caller's own: forked from it where that is safe, and otherwise fresh.

It starts no thread, since a thread could make the next fork unsafe. The dispatcher calls `wait`,
which starts the workers and reads their messages.

A trainer holds a search's model and data, and trains its tasks. A forked worker inherits it, and
any other is sent a pickled snapshot. A stream is a thread that trains one model at a time on a GPU,
beside other streams. A worker on CPUs has just one. A journal is a worker's notes of its latest
tasks, which outlast its death.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property
from itertools import count
from multiprocessing.connection import wait
from tempfile import TemporaryFile
from typing import IO

from throughput.errors import Failure, NeedsCaller, ProcessError
from throughput.local.forking import fork_hazard
from throughput.machine.environment import layout_variables, with_callers_gpus
from throughput.placement import place
from throughput.records.machine import Machine
from throughput.search.engine.backends import Batch, WorkerHandle, thread_limits, worker_process
from throughput.search.engine.backends.pool_worker import Assignment
from throughput.search.engine.backends.processes import ProcessBackend
from throughput.search.engine.backends.worker_loop import Journal
from throughput.search.engine.backends.worker_process import WorkerProcess
from throughput.search.engine.choice import Choice
from throughput.search.engine.tasks import FitTask, Trainer
from throughput.state import pickling
from throughput.state.snapshot import Snapshot

# About what it costs to fork a worker and to end it.
_FORK_SECONDS = 0.02


class PoolBackend(ProcessBackend):
    """Trains on child processes of the caller, which are started as the work needs them.

    A warm worker is one that an earlier search left waiting. `NeedsCaller` means that the caller
    must do the work itself. It is raised if no worker can be had, or if a worker refuses the work,
    as when the user's code writes to a global variable.
    """

    def __init__(self, machine: Machine, choice: Choice, trainer: Trainer) -> None:
        assert choice.layout
        super().__init__(machine, choice.layout, trainer, choice.is_guess)
        self._choice = choice
        self._references = trainer.references
        self._names = (f"worker-{number}" for number in count())

        # Every worker so far, by its name.
        self._processes: dict[str, WorkerProcess] = {}
        # The slot of each living worker, which is its index in `_assignments`.
        self._slots: dict[str, int] = {}
        # Each worker's unfinished batches, by the number of the stream that trains them.
        self._batches: dict[str, dict[int, Future[Batch]]] = defaultdict(dict)
        self._exit_reasons: dict[str, Failure] = {}
        # The workers that were warm when they were taken.
        self._reused: set[str] = set()

        self._seconds_of_work_left: float | None = None
        self._can_start_more = True
        self._stack = ExitStack()
        # Linux signals a fresh process when the thread that started it ends.
        is_main = threading.current_thread() is threading.main_thread()
        self._keeps_warm = trainer.references.is_stateless and is_main and not choice.layout.gpus

    def start(self) -> None:
        """Start all the fresh workers, or only the first forked one. `wait` forks the others."""
        self._trainer.before_workers()
        if self._choice.backend == "forked":
            # A forked worker that set its own limit would first start all of OpenBLAS's threads.
            self._stack.enter_context(thread_limits(self._planned.threads))
            # Tokens let pickles name the user's functions and classes, so forks must inherit them.
            pickling.give_tokens(self._references.definitions.values())
            self._add_worker()
            return

        while self._wants_a_worker():
            self._add_worker()
        if self._keeps_warm:
            worker_process.close_warm()  # Those that are left did not suit this search.

    def close(self) -> None:
        """End the workers, except for idle ones that may be kept warm for a later search."""
        with self._stack:
            to_end = []
            for name in self._slots:
                worker = self._processes[name]
                is_idle = worker.is_ready and not self._batches[name]
                may_stay = self._choice.keeps_forks or not worker.is_forked
                if self._keeps_warm and is_idle and may_stay:
                    worker.keep_warm()
                else:
                    to_end.append(worker)

            self._slots = {}
            worker_process.close_all(to_end)
            self._processes.clear()

    def workers(self) -> dict[str, WorkerHandle]:
        dead = [name for name in self._slots if self._processes[name].has_ended]
        for name in dead:
            self._receive(name)  # This takes its last message, or else handles its death.

        ready = [name for name in self._slots if self._processes[name].is_ready]
        # A queued batch could fill a worker's connection just as it sends its results.
        template = WorkerHandle(may_queue=False, spare_threads=self._choice.spare_threads)
        return self._handles(ready, template)

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        """Send a batch to the first of a worker's streams that has none."""
        batches = self._batches[worker]
        free_stream = next(number for number in count() if number not in batches)
        future = Future[Batch]()
        batches[free_stream] = future
        future.set_running_or_notify_cancel()

        self._processes[worker].send("train", (free_stream, pickling.dumps(tasks)))
        return self._count_when_done(future)

    def wait(self, seconds: float) -> bool:
        """Handle the workers' messages, and return whether the workers have changed.

        Each call adds at most one worker, so that the first ones train while others are forked.
        """
        have_workers_changed = self._wants_a_worker()
        if have_workers_changed:
            self._add_worker()

        names = {self._processes[name].connection: name for name in self._slots}
        timeout = 0 if have_workers_changed else seconds
        for connection in wait(names, timeout):
            have_workers_changed |= self._receive(names[connection])  # type: ignore[index]

        super().wait(0)  # This makes the calls that `call_soon` has queued.
        return have_workers_changed

    def note_demand(self, tasks: int, seconds_each: float | None) -> None:
        """Estimate the work left, by which `_wants_a_worker` judges if another is worth it."""
        if seconds_each is not None:
            running = sum(len(batches) for batches in self._batches.values())
            self._seconds_of_work_left = (tasks + running) * seconds_each

    def is_worker_loss(self, worker: str, error: Exception) -> bool:
        return isinstance(error, ProcessError)

    def exit_reason(self, worker: str) -> Failure:
        return self._exit_reasons[worker]

    def _journal(self, worker: str) -> Journal:
        return self._processes[worker].journal()

    def _ask_to_stop(self, worker: str, task: FitTask) -> None:
        self._processes[worker].send("cancel", task.id)

    def _wants_a_worker(self) -> bool:
        """Whether to start a worker: there is none, or another is allowed and worth its cost."""
        worker_count = len(self._slots)
        if not worker_count:
            return True
        if not self._can_start_more or worker_count >= self._workers_allowed:
            return False

        seconds = self._seconds_of_work_left
        is_work_trivial = seconds is not None and seconds < _FORK_SECONDS * worker_count
        return not (is_work_trivial and self._choice.is_guess and self._references.is_library_code)

    def _add_worker(self) -> None:
        """Start a worker in the first free slot. If the system refuses, make do with the others."""
        free_slots = set(range(self._planned.workers)) - set(self._slots.values())
        slot = min(free_slots)
        name = next(self._names)
        try:
            worker = self._new_worker(name, self._assignments[slot])
        except OSError as error:
            if not self._slots:
                raise NeedsCaller(f"no worker could be started ({error})") from None
            self._can_start_more = False
            return

        self._processes[name] = worker
        self._slots[name] = slot
        self._pids[name] = worker.pid

    def _new_worker(self, name: str, assignment: Assignment) -> WorkerProcess:
        """Return a warm worker if one suits, or a forked one if that is safe, or a fresh one."""
        prefers_fork = self._choice.backend == "forked"
        takes_warm = self._keeps_warm and (self._choice.keeps_forks or not prefers_fork)
        worker = worker_process.take_warm(assignment) if takes_warm else None
        if worker:
            self._reused.add(name)
        elif prefers_fork and not fork_hazard(self._references):
            return WorkerProcess(assignment, self._trainer)
        else:
            worker = WorkerProcess(assignment)

        # A fork has the caller's libraries. A fresh process may import newer ones from the disk.
        worker.begin(self._trainer.preload().modules, checks_versions=not worker.is_forked)
        return worker

    def _receive(self, name: str) -> bool:
        """Act on a worker's next message. Return whether it has become ready or has died.

        "trained" brings a batch's results. A "question" is a call that only the caller can answer,
        such as an Optuna trial's `suggest_int`. "imported" means that a fresh or a warm worker has
        its libraries, and waits for the trainer and its data.
        """
        worker = self._processes[name]
        try:
            word, content = worker.receive()
        except ProcessError as error:
            self._handle_death(name, error)
            return True
        except NeedsCaller as error:
            if not self._batches[name]:
                raise
            self._fail_batches(name, error)
            return False

        if word == "trained":
            stream, batch = content
            self._batches[name].pop(stream).set_result(batch)
        elif word == "question":
            worker.send("answer", self._trainer.answer(content))
        elif word == "imported":
            worker.send_snapshot(self._snapshot_file)
        return word == "ready"

    def _handle_death(self, name: str, error: ProcessError) -> None:
        """Free a dead worker's slot, and fail its batches.

        If a new worker died as it started, the work goes to the caller. A warm worker is excused,
        since it may have ended just then for being idle too long.
        """
        del self._slots[name]
        self._alive.discard(name)
        self._exit_reasons[name] = error.failure
        if self._batches[name]:
            self._fail_batches(name, error)
        elif not self._processes[name].is_ready and name not in self._reused:
            raise NeedsCaller(f"a worker could not start: it {error}")

    def _fail_batches(self, name: str, error: Exception) -> None:
        for future in self._batches.pop(name).values():
            future.set_exception(error)

    @cached_property
    def _snapshot_file(self) -> IO[bytes]:
        """A temporary file with the trainer and the caller's state, for fresh and warm workers."""
        snapshot = Snapshot.of(self._trainer, self._references)
        try:
            file = self._stack.enter_context(TemporaryFile(buffering=0))  # noqa: SIM115
            with open(file.fileno(), "wb", closefd=False) as buffered:
                snapshot.write(buffered)
        except OSError as error:
            reason = f"the data can't be saved for workers ({error}); point TMPDIR at another disk"
            raise NeedsCaller(reason) from None
        return file

    @cached_property
    def _assignments(self) -> list[Assignment]:
        """The environment, CPUs and threads of the worker in each of the layout's slots."""
        layout = self._planned
        assignments = []
        for slot in place(self._machine, layout):
            env = layout_variables(layout, slot)
            if self._choice.sees_callers_gpus:
                env = with_callers_gpus(env)
            all_cpus = self._machine.cpu_ids
            assignments.append(Assignment(env, slot.cpus, layout.threads, all_cpus, layout.streams))
        return assignments

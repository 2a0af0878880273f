"""The backend of the search classes: warm worker processes, and the caller while they start.

A new worker takes a second or two to import its libraries. The caller has them already, so it
trains in place of one worker from the first moment.
"""

import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from time import monotonic
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from throughput.errors import Failure, InputError, MeasurementError, ProcessError
from throughput.local import warm_workers
from throughput.local.scratch import scratch_folder, writing_scratch
from throughput.local.warm_workers import SerialExecutor, WarmWorker, WorkerSpec
from throughput.machine.environment import layout_variables
from throughput.placement import place
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.backends import (
    Batch,
    WorkerHandle,
    local_worker,
    thread_limits,
    train_unless_cancelled,
)
from throughput.search.backends.processes import ProcessBackend
from throughput.search.caught_warnings import LAYOUT_WARNING
from throughput.search.module_state import ModuleState
from throughput.search.tasks import Cancelled, FitTask, Trainer, pickled_for_workers

CALLER = "the caller"
# A worker takes the caller's place once its start costs only 2% of the CPU time so far. A fit that
# holds the GIL could otherwise keep the caller from feeding the other workers.
CALLERS_CPU_SECONDS = 60.0
_WORKER_MODULE = "throughput.search.backends.pool_worker"
# How long the threads that feed workers may wait for the GIL. Python's own is ten times as long.
_SWITCH_SECONDS = 0.0005


class _Member(NamedTuple):
    """A worker of this search, with the answers that it must give before it is ready."""

    worker: WarmWorker
    slot: int
    is_up_to_date: Future[bool]
    loaded: Future[None] | None = None


class PoolBackend(ProcessBackend):
    """With a `callers_trainer`, the thread that calls `run` trains too.

    It then trains everything if no worker can be had, as scikit-learn would have. A worker is
    refused if its modules are not as `callers_state` describes them.
    """

    def __init__(
        self,
        machine: Machine,
        layout: Layout,
        trainer: Trainer,
        is_guess: bool = False,
        callers_trainer: Trainer | None = None,
        callers_state: ModuleState | None = None,
    ) -> None:
        super().__init__(machine, layout, trainer, is_guess)
        self._is_guess, self._callers_state = is_guess, callers_state or {}
        self._threads = 1 if is_guess else layout.threads
        self._modules = trainer.preload().modules
        self._callers_trainer, self._caller = callers_trainer, SerialExecutor()
        self._members: dict[str, _Member] = {}
        self._names, self._stack = (f"worker-{number}" for number in count()), ExitStack()
        self._batches: dict[str, set[Future[Batch]]] = {}
        self._endings: dict[str, Failure] = {}
        self._cancelled: set[int] = set()
        self._is_ending = self._is_alone = self._has_successor = False

    def run(self, search: Callable[[], None]) -> None:
        """Call `search`, which runs the engine on this backend, on another thread.

        This thread stays free to train, and to end the search at Ctrl-C.
        """
        engine = SerialExecutor(catching=BaseException)
        outcome = engine.submit(search)
        outcome.add_done_callback(lambda _: self._caller.stop())
        engine.stop()
        try:
            threading.Thread(target=engine.serve, name="throughput-search", daemon=True).start()
            with self._like_a_worker():
                self._caller.serve()
        finally:
            self._is_ending = True
            if not outcome.cancel():
                outcome.exception()  # The engine closes this backend as it ends.
            self._callers_trainer = None  # This frees its cache before a refit.
        outcome.result()

    def in_caller(self, call: Callable[[], object]) -> None:
        """Have the caller's thread make a call, as soon as it is between fits."""
        self._caller.submit(call)

    def start(self) -> None:
        self._began = monotonic()
        if self._callers_trainer and self._layout.workers == 1:
            self._is_alone = True
            return
        try:
            with writing_scratch():
                self._specs = _specs(self._machine, self._layout, self._is_guess)
                self.scratch = self._stack.enter_context(scratch_folder())
            # The caller has the last slot.
            idle = warm_workers.take_idle(
                self._specs[:-1] if self._callers_trainer else self._specs
            )
            for slot, worker in enumerate(idle):
                self._add(slot, worker)
            with writing_scratch():
                local_worker.save_trainer(self.scratch, self._trainer, self._threads, self._machine)
        except (InputError, MeasurementError) as error:
            self._go_on_alone(error)

    def close(self) -> None:
        self._is_ending = True
        self._release()
        self._stack.close()

    @property
    def layout(self) -> Layout:
        return replace(self._layout, workers=1) if self._is_alone else super().layout

    def workers(self) -> dict[str, WorkerHandle]:
        if self._is_ending:
            raise Cancelled
        for name, member in list(self._members.items()):
            if name in self._members and name not in self._pids:
                self._prepare(name, member)
        ready = [name for name in self._members if name in self._pids]
        return self._handles_with_caller(ready) if self._callers_trainer else self._handles(ready)

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        if worker == CALLER:
            future = self._caller.submit(partial(self._train_here, tasks))
        else:
            member = self._members[worker]
            pickled, answer = pickled_for_workers(tasks), self._trainer.answer
            future = member.worker.call("train", self.scratch, pickled, answer=answer)
        (batches := self._batches.setdefault(worker, set())).add(future)
        future.add_done_callback(batches.discard)
        return self._counted(future)

    def cancel(self, worker: str, task: FitTask) -> None:
        if worker == CALLER:
            self._cancelled.add(task.id)
        else:
            super().cancel(worker, task)

    def is_worker_loss(self, worker: str, error: Exception) -> bool:
        if not isinstance(error, ProcessError) or worker == CALLER:
            return False
        self._endings[worker] = error.failure
        self._alive.discard(worker)
        self._replace(worker)
        return True

    def exit_reason(self, worker: str) -> Failure:
        return self._endings[worker]

    def timed_out(self, worker: str) -> list[int]:
        return [] if worker == CALLER else super().timed_out(worker)

    def _handles_with_caller(self, ready: list[str]) -> dict[str, WorkerHandle]:
        """The worker of the last slot is the caller's successor, and waits for its last batch."""
        last, no_tasks = self._layout.workers - 1, WorkerHandle(capacity=0)
        is_due = (monotonic() - self._began) * self._layout.workers > CALLERS_CPU_SECONDS
        if is_due and not self._has_successor and not self._is_alone:
            self._has_successor = True
            self._add(last, *warm_workers.take_idle(self._specs[last:]))
        successor = next((name for name in ready if self._members[name].slot == last), None)
        if not successor:
            return self._handles([CALLER, *ready])
        waiting = [CALLER, successor] if self._is_training(CALLER) else [CALLER]
        return self._handles(ready) | dict.fromkeys(waiting, no_tasks)

    def _is_training(self, name: str) -> bool:
        return not all(future.done() for future in list(self._batches.get(name, ())))

    @contextmanager
    def _like_a_worker(self) -> Iterator[None]:
        """Give the caller a worker's threads and seeds, and then put back its own."""
        if not (trainer := self._callers_trainer):
            yield
            return
        trainer.memory_limit_bytes, trainer.owns_process = self._trainer.memory_limit_bytes, True
        with ExitStack() as stack:
            stack.callback(np.random.set_state, np.random.get_state(legacy=False))
            stack.callback(random.setstate, random.getstate())
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_SECONDS)
            stack.enter_context(thread_limits(self._layout.threads))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", LAYOUT_WARNING)
            yield

    def _train_here(self, tasks: Sequence[FitTask]) -> Batch:
        trainer = self._callers_trainer
        assert trainer

        def is_cancelled(task: FitTask) -> bool:
            return self._is_ending or task.id in self._cancelled

        return Batch.of(
            train_unless_cancelled(trainer, task, partial(is_cancelled, task)) for task in tasks
        )

    def _add(self, slot: int, warm: WarmWorker | None) -> None:
        name = next(self._names)
        worker = warm or WarmWorker(self._specs[slot], self.scratch / f"{name}.errors")
        worker.call("preload", self._modules)
        self._members[name] = _Member(worker, slot, worker.call("is_up_to_date"))

    def _prepare(self, name: str, member: _Member) -> None:
        """Take a worker one step nearer to ready, if it has answered."""
        if not (answer := member.loaded or member.is_up_to_date).done():
            return
        error = answer.exception()
        if not member.worker.is_new and (error or not member.is_up_to_date.result()):
            self._replace(name)
        elif error:
            self._go_on_alone(MeasurementError(f"a worker could not start: {error}"))
        elif member.loaded:
            self._pids[name] = member.worker.pid
        else:
            logs = [self.scratch / f"{name}.{kind}" for kind in ("output", "errors")]
            loaded = member.worker.call(
                "load", self.scratch, *logs, self._callers_state, log=logs[1]
            )
            self._members[name] = member._replace(loaded=loaded)

    def _replace(self, name: str) -> None:
        worker, slot, *_ = self._members.pop(name)
        worker.close()
        if not self._is_alone:
            self._add(slot, None)

    def _go_on_alone(self, error: Exception) -> None:
        if not self._callers_trainer or self._pids:
            raise error
        logging.getLogger("throughput").warning("This process trains alone, as %s.", error)
        self._is_alone = True
        self._release()

    def _release(self) -> None:
        """End the workers that are still training or hold a card, and keep the others warm."""
        members, self._members = self._members, {}
        ended = {name for name in members if self._is_training(name) or self._layout.gpus}
        kept = [member.worker for name, member in members.items() if name not in ended]
        for worker in kept:
            worker.call("unload")
        warm_workers.keep(kept)
        warm_workers.close_all(members[name].worker for name in ended)


def _specs(machine: Machine, layout: Layout, is_guess: bool) -> list[WorkerSpec]:
    """Unless a layout was given, every search's workers are alike, and see the caller's cards."""
    specs = []
    for slot in place(machine, layout):
        env = layout_variables(replace(layout, threads=1) if is_guess else layout, slot)
        if is_guess:
            del env["CUDA_VISIBLE_DEVICES"]
            env |= {name: os.environ[name] for name in os.environ.keys() & {"CUDA_VISIBLE_DEVICES"}}
        specs.append(WorkerSpec.here(_WORKER_MODULE, env, slot.cpus))
    return specs

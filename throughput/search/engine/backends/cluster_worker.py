"""What runs in a worker of a user's cluster. It unpacks the search once, for all its batches.

The caller is the user's process, which sends batches of tasks. A trainer holds a search's model and
data, and trains its tasks. Its `loader`, if it has one, loads an experiment's workload, which may
be a command to run. A lease is the Dask key under which a worker keeps a search. A question is a
task's call that only the caller can make, such as an Optuna trial's `suggest_int`.
"""

import asyncio
import math
import os
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from itertools import count, groupby
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX, Lock, Timer
from time import perf_counter
from typing import Any, Self

from msgspec import Struct
from threadpoolctl import ThreadpoolController

from throughput.errors import Failure, ProcessError
from throughput.local.children import Child, serve
from throughput.machine.environment import (
    ESTIMATOR_LIBRARIES,
    thread_variables,
    with_callers_gpus,
    worker_variables,
)
from throughput.records.experiment import CommandSpec
from throughput.remote.worker_state import (
    StateReleased,
    get_state,
    hold_state,
    variables_before_nanny,
)
from throughput.search.engine.backends import Batch
from throughput.search.engine.backends.cluster_children import Children
from throughput.search.engine.backends.streams import Streams
from throughput.search.engine.tasks import Cancelled, FitResult, FitTask, Trainer
from throughput.state.references import References
from throughput.state.snapshot import Snapshot
from throughput.system import PROCESSES
from throughput.units import duration
from throughput.workloads.code_bundle import CodeBundle

_POLL_SECONDS = 0.1


class Payload(Struct, frozen=True):
    """The code and data that a worker needs for a search.

    `pickled` and `buffers` are a snapshot of the trainer. Dask sends the buffers without copying
    them, or looking inside. With `in_children`, only the worker's child processes load the trainer.
    """

    code: CodeBundle | None
    pickled: bytes
    buffers: list[Any]
    in_children: bool

    @classmethod
    def of(cls, trainer: Trainer) -> "Payload":
        """Pack a trainer with its data, and with the code and values that it refers to."""
        import numpy as np

        loader = trainer.loader
        # A workload's files are sent whole, and may be in another place on the worker.
        references = References({}) if _is_from_files(trainer) else trainer.references
        snapshot = Snapshot.of(trainer, references)
        arrays = [np.frombuffer(buffer, np.uint8) for buffer in snapshot.buffers]
        code = CodeBundle.of(loader) if loader else None
        return cls(code, snapshot.pickled, arrays, runs_in_children(trainer))

    def __sizeof__(self) -> int:
        """Return the data's size, by which Dask decides what to spill and to transfer at once."""
        return len(self.pickled) + sum(buffer.nbytes for buffer in self.buffers)


def runs_in_children(trainer: Trainer) -> bool:
    """Whether each of a trainer's batches needs a child process, not a Dask worker's thread.

    The user's own code gets a child, so that it can't change the worker's modules or working
    folder. But only batches on threads load a workload's files, and have their timeouts watched.
    """
    if _is_from_files(trainer) or trainer.timeout_seconds:
        return False
    return trainer.needs_own_process or not trainer.references.is_library_code


def _is_from_files(trainer: Trainer) -> bool:
    """Whether the trainer's workload is loaded from the user's files, and not from a pickle."""
    return bool(trainer.loader and not trainer.loader.pickled)


def unpack(payload: Payload, lease: str, memory_limit_bytes: int, card: str | None) -> str:
    """Load a search on this worker, and return `lease`. This is each worker's first Dask task.

    `lease` is the task's own key. The worker keeps the search for as long as that key lasts, and
    later calls find it by that key. `card` is the worker's first GPU, if the layout uses GPUs.
    Child processes see only that card, and the worker's own threads use it by default.
    """
    from distributed import get_worker

    worker = get_worker()
    # This is for child processes. It has no thread limits, no Nanny's variables and no GPU.
    env = worker_variables(variables_before_nanny(worker))
    if card:
        env["CUDA_VISIBLE_DEVICES"] = card
    elif payload.in_children:  # The user's own code may use any card that this process sees.
        env = with_callers_gpus(env)

    open_search = partial(_unpacked, payload, memory_limit_bytes, env)
    hold_state(worker, lease, open_search).result()
    return lease


def train_models(lease: str, pickled_tasks: bytes) -> Batch:
    """Train one batch, as a Dask task, with the search that this worker keeps under `lease`."""
    # The state gets no name here, or a traceback would keep the data alive.
    batch: Batch | None = get_state(lease).train(pickled_tasks)
    get_state(lease)  # This raises if it was released meanwhile, which stops the models.
    if batch is None:
        raise StateReleased
    return batch


def cancel(lease: str, task_id: int) -> None:
    """Ask a task of the search that is kept under `lease` to stop, or not to start."""
    get_state(lease).cancelled.add(task_id)


async def next_question(lease: str) -> tuple[int, bytes] | None:
    """Wait a second for a task's question to the caller. Return (number, question), or None."""
    with suppress(Empty):
        questions: SimpleQueue[tuple[int, bytes]] = get_state(lease).questions
        return await asyncio.to_thread(questions.get, timeout=1)
    return None


def give_answer(lease: str, number: int, answer: bytes) -> None:
    """Hand the caller's answer to the task that waits on the question with this `number`."""
    get_state(lease).answers.pop(number).set_result(answer)


def timed_out(lease: str) -> list[int]:
    """Return the ids of the running tasks that are past their timeout, and note them as told.

    A batch ends at a task that the caller has been told of, since the caller resends the rest.
    """
    state = get_state(lease)
    deadlines = state.deadlines.copy()  # Other threads change them.
    late_ids = [task_id for task_id, deadline in deadlines.items() if deadline < perf_counter()]
    state.reported_late.update(late_ids)
    return late_ids


@contextmanager
def _unpacked(
    payload: Payload, memory_limit_bytes: int, env: dict[str, str], folder: Path
) -> Iterator["_SearchState"]:
    """Load a payload, and yield the state that trains its batches, in children or on threads.

    `env` is the environment of any child process, and `folder` is for the search's files.
    """
    # The worker's threads share the arrays, so none may write to them.
    buffers = [memoryview(buffer).toreadonly() for buffer in payload.buffers]
    snapshot = Snapshot(payload.pickled, buffers)
    with ExitStack() as stack:
        if payload.in_children:
            children = stack.enter_context(closing(Children(snapshot, env, str(folder))))
            yield stack.enter_context(closing(_InChildren(children)))
            return

        loader = None
        if payload.code:
            loader = stack.enter_context(payload.code.unpacked(folder))
            loader.load()
            # Only a loaded library's threads can be limited, so no import is left to a model.
            for name in payload.code.imports.keys() & {"numpy", "scipy", *ESTIMATOR_LIBRARIES}:
                with suppress(ImportError):
                    import_module(name)

        trainer = snapshot.restore()
        trainer.loader = loader
        trainer.memory_limit_bytes = memory_limit_bytes
        trainer.in_worker = True
        if loader and isinstance(loader.spec, CommandSpec):
            trainer = stack.enter_context(closing(CommandProcess(trainer, env, folder)))
        yield stack.enter_context(closing(_OnThreads(trainer)))


class _SearchState(ABC):
    """What a worker's threads share of one search."""

    def __init__(self) -> None:
        # The ids of the tasks that the caller has cancelled, and of those that it knows are late.
        self.cancelled: set[int] = set()
        self.reported_late: set[int] = set()
        # When each task in progress times out, by its id.
        self.deadlines: dict[int, float] = {}
        # What tasks ask of the caller, and the answers that they wait for. Both are numbered.
        self.questions: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self.answers: dict[int, Future[bytes]] = {}
        self._question_numbers = count()
        self._is_closed = False

    @abstractmethod
    def train(self, pickled_tasks: bytes) -> Batch | None:
        """Train a batch. Return None if the caller must take it to be lost."""

    def close(self) -> None:
        self._is_closed = True


class _InChildren(_SearchState):
    """A search whose batches are each trained in a child process of the Dask worker."""

    def __init__(self, children: Children) -> None:
        super().__init__()
        self._children = children

    def train(self, pickled_tasks: bytes) -> Batch | None:
        with suppress(ProcessError, OSError, Cancelled):
            return self._children.train(pickled_tasks, self.cancelled, self._ask_caller)
        return None

    def _ask_caller(self, question: bytes) -> bytes:
        """Queue a question for the caller to fetch, and wait for the answer or the search's end."""
        number = next(self._question_numbers)
        answer = Future[bytes]()
        self.answers[number] = answer
        self.questions.put((number, question))
        while not self._is_closed:
            with suppress(TimeoutError):
                return answer.result(_POLL_SECONDS)
        raise Cancelled


class _OnThreads(_SearchState):
    """A search whose batches are trained on the Dask worker's own threads.

    A trainer keeps state, so each batch in progress has a copy to itself.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._original = trainer
        self._idle_copies: list[Trainer] = []
        self._thread_limits = _ThreadLimits()
        # On a GPU, `Streams` trains several models at once, each on a lasting thread of its own.
        self._streams = Streams(trainer) if trainer.streams > 1 else None

    def close(self) -> None:
        super().close()
        if self._streams:
            self._streams.close()

    def train(self, pickled_tasks: bytes) -> Batch | None:
        try:
            trainer = self._idle_copies.pop()
        except IndexError:
            trainer = self._original.copy()
        tasks: list[FitTask] = pickle.loads(pickled_tasks)
        run = self._streams.run if self._streams else trainer.run

        results = []
        start = perf_counter()
        for threads, same_threads in groupby(tasks, key=lambda task: task.threads):
            with self._thread_limits.in_force(threads):
                for task in same_threads:
                    seconds = trainer.seconds_allowed(task) or math.inf
                    self.deadlines[task.id] = perf_counter() + seconds
                    results.append(run(task, partial(self._is_cancelled, task)))
                    del self.deadlines[task.id]
                    if task.id in self.reported_late:
                        return None  # The caller has sent the rest of the batch elsewhere.

        self._idle_copies.append(trainer)
        return Batch(results, perf_counter() - start)

    def _is_cancelled(self, task: FitTask) -> bool:
        return self._is_closed or task.id in self.cancelled


class _ThreadLimits:
    """Overrules the thread counts that a worker started with, such as a Nanny's OMP_NUM_THREADS=1.

    OpenMP's count belongs to a thread, so each task sets its own. OpenBLAS's belongs to the
    process: it is that of the latest task, and holds until the last one in progress ends. A single
    thread of ours sets it and puts it back, because threadpoolctl ignores a second.
    """

    def __init__(self) -> None:
        self._tasks_in_progress = 0
        self._undo = ExitStack()
        self._own_thread = ThreadPoolExecutor(1, "throughput")
        self._modules_seen = 0
        self._pools: Any = None

    @contextmanager
    def in_force(self, count: int | None) -> Iterator[None]:
        """Hold OpenMP and BLAS to `count` threads during a task. None leaves them as they are."""
        pools = self._own_thread.submit(self._enter, count).result()
        try:
            with pools.limit(limits=count):
                yield
        finally:
            self._own_thread.submit(self._leave).result()

    def _enter(self, count: int | None) -> Any:
        """Count a task as begun, set the process's limits if needed, and return its pools."""
        # Finding the libraries takes milliseconds, so it is done only after an import.
        has_new_modules = self._modules_seen != len(sys.modules)
        if has_new_modules:
            module_count = len(sys.modules)
            self._pools = ThreadpoolController()
            self._modules_seen = module_count

        if has_new_modules or not self._tasks_in_progress:
            self._undo.enter_context(self._pools.limit(limits=count))
        self._tasks_in_progress += 1
        return self._pools

    def _leave(self) -> None:
        """Count a task as ended, and put the process's limits back after the last."""
        self._tasks_in_progress -= 1
        if not self._tasks_in_progress:
            self._undo.close()


class CommandProcess(Trainer):
    """Passes each task to `trainer` in a child process. Each copy has a process of its own.

    A user's worker has no fork server to end a sweep's commands. Under this child they get their
    variables with no change to the worker's, and end with their timeout, their task or the worker.
    """

    def __init__(self, trainer: Trainer, env: Mapping[str, str], folder: Path) -> None:
        self._trainer = trainer
        self._env = env
        self._folder = folder
        self._child: Child | None = None
        self._lock = Lock()
        self._copies: list[CommandProcess] = []

    def copy(self) -> Self:
        copy = type(self)(self._trainer, self._env, self._folder)
        self._copies.append(copy)
        return copy

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        with self._lock:
            try:
                return self._train_in_child(task, is_cancelled)
            except ProcessError as error:
                self._end_child()
                return task.failed(error.failure.prefixed("the command's parent process"))

    def close(self) -> None:
        """End this trainer's child and its copies' children. Cancel their tasks first."""
        for process in (self, *self._copies):
            with process._lock:
                process._end_child()

    def _train_in_child(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Send a task to the child, which is started if need be, and wait for its results."""
        if not self._child:
            self._child = Child(__name__, self._env, self._folder / "commands.log")
            self._child.send(self._trainer)
        self._child.send(("train", (task,)))
        while not self._child.has_answered(_POLL_SECONDS):
            if is_cancelled():
                self._end_child()
                raise Cancelled
        results: list[FitResult] = self._child.receive()
        return results

    def _end_child(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


def main(connection: Connection) -> None:
    """Run a `CommandProcess`'s child, which is sent a trainer and then one task at a time."""
    serve(connection, _CommandRunner(connection.recv()))


class _CommandRunner:
    """Runs a sweep's commands, one at a time, in the child process of a `CommandProcess`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def train(self, task: FitTask) -> list[FitResult]:
        """Run a task's command, and kill all that it has started at its end or its timeout."""
        if task.threads:
            os.environ |= thread_variables(task.threads)

        timeout = self._trainer.timeout_seconds
        start = perf_counter()
        timer = Timer(timeout or TIMEOUT_MAX, PROCESSES.kill_descendants)
        timer.start()
        try:
            results = self._trainer.train(task, lambda: False)
        finally:
            timer.cancel()
            timer.join()
            PROCESSES.kill_descendants()
        if not timeout or perf_counter() - start < timeout:
            return results

        # The timeout is given as the cause, with whatever the command printed until then.
        failures = task.failed(Failure.plain(f"it ran past its timeout of {duration(timeout)}"))
        return [
            failure._replace(output=result.output)
            for failure, result in zip(failures, results, strict=True)
        ]

"""The source of an Optuna study. `study.optimize` itself runs in the caller, and fills it."""

import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Condition
from typing import Any

from msgspec.structs import replace

from throughput.errors import MeasurementError
from throughput.search import caught_warnings
from throughput.search.objective import Request
from throughput.search.sources import TaskSource, WorkLeft
from throughput.search.tasks import FitResult, FitTask

_Message = tuple[Request, Future[bytes]] | FitResult | BaseException


class WorkerDied(RuntimeError):
    """A trial's worker died, which fails that trial alone."""


class Trials(TaskSource):
    """Optuna's threads call `run`, a backend's call `take_request`, and the engine's the rest."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._waiting: deque[FitTask] = deque()
        self._running: dict[int, FitTask] = {}
        self._inboxes: dict[int, SimpleQueue[_Message]] = {}
        self._wake: Callable[[], None] = lambda: None
        self._ending: BaseException | None = None

    def run(self, trial: Any) -> Any:
        """The objective as Optuna sees it. The trial's own thread makes the calls on it."""
        with self._changed:
            inbox = self._inboxes[trial.number] = SimpleQueue[_Message]()
            if self._ending:
                inbox.put(self._ending)
            else:
                self._waiting.append(FitTask({trial.number: {}}, is_repeatable=False))
            self._changed.notify()
        self._wake()
        while not isinstance(message := inbox.get(), FitResult | BaseException):
            request, answer = message
            answer.set_result(request.answered_by(trial))
        del self._inboxes[trial.number]
        if isinstance(message, BaseException):
            trial.study.stop()  # Optuna may have been told to catch every error.
            raise message
        return _outcome(message)

    def take_request(self, request: Request) -> bytes:
        answer = Future[bytes]()
        self._inboxes[request.trial].put((request, answer))
        while not self._ending:
            with suppress(TimeoutError):
                return answer.result(0.25)
        raise MeasurementError("the study has ended")

    def end(self, error: BaseException | None = None) -> None:
        """Give out no more tasks, and fail the trials that are still waiting for theirs."""
        with self._changed:
            self._ending = self._ending or error or MeasurementError("the study has ended")
            self._waiting.clear()
            for inbox in list(self._inboxes.values()):
                inbox.put(self._ending)
            self._changed.notify()

    def wake_with(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def ask(self, after: FitTask | None) -> FitTask | None:
        with self._changed:
            # With nothing running, the engine would take None for the end of the study.
            while not (self._waiting or self._running or self._ending):
                self._changed.wait(0.25)  # On Windows, Ctrl-C does not end a wait.
            if not self._waiting:
                return None
            task = replace(self._waiting.popleft(), threads=self.threads, device=self.device)
            self._running[next(iter(task.candidates))] = task
            return task

    def tell(self, result: FitResult) -> None:
        del self._running[result.record.candidate]
        self._inboxes[result.record.candidate].put(result)

    def remaining(self) -> WorkLeft:
        """Trials are never batched, since each waits for the sampler. So none is counted."""
        return WorkLeft(0, 0)


def _outcome(result: FitResult) -> Any:
    result.print_output()
    caught_warnings.show(result.warnings)
    if isinstance(result.exception, bytes):
        raise pickle.loads(result.exception)
    if result.returned is None:
        raise WorkerDied(result.record.error)
    return pickle.loads(result.returned)

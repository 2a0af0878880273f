"""Runs an Optuna objective in a worker, while its trial and its study stay in the caller.

The objective is given a proxy, which has the caller make each call on the real trial. So samplers,
pruners and storages see just what they would in `study.optimize`.
"""

import pickle
import sys
import threading
from collections.abc import Callable
from functools import partial, reduce
from time import perf_counter
from typing import Any, NamedTuple

from throughput.errors import Failure
from throughput.local.preload import Preload
from throughput.machine.environment import ESTIMATOR_LIBRARIES
from throughput.records.run import Fitted
from throughput.search.caught_warnings import CallersFilters
from throughput.search.tasks import (
    FitResult,
    FitTask,
    Trainer,
    ask_caller,
    pickled_error,
    pickled_for_workers,
)


class Request(NamedTuple):
    """Asks for an attribute of a trial, by its path. With `call`, that is called with these."""

    trial: int
    path: tuple[str, ...]
    call: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    def answered_by(self, trial: Any) -> bytes:
        """Return the value, or the error that came in its place, for `_Proxy` to load."""
        try:
            value = reduce(getattr, self.path, trial)
            value = value(*self.call[0], **self.call[1]) if self.call else value
            return pickled_for_workers((value, None))
        except Exception as error:
            return pickle.dumps((None, pickled_error(error)))


class Objective(Trainer):
    """A task's candidate is a trial's number. `take_request` answers a request in the caller."""

    asks_caller = True

    def __init__(
        self, function: Callable[[Any], Any], take_request: Callable[[Request], bytes]
    ) -> None:
        self._function, self._take_request = function, take_request
        self._filters = CallersFilters()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_take_request": None}

    def preload(self) -> Preload:
        in_use = (name for name in ESTIMATOR_LIBRARIES if name in sys.modules)
        return Preload(modules=(__name__, "optuna", *in_use))

    def answer(self, question: bytes) -> bytes:
        return self._take_request(pickle.loads(question))

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        from optuna import Trial

        (number,), start = task.candidates, perf_counter()
        trial = _Proxy(Trial, partial(_ask, ask_caller.get(), threading.Lock(), number), ())
        with self._filters.in_force() as caught:
            try:
                returned = pickled_for_workers(self._function(trial))
                result = FitResult(Fitted(number, 0, perf_counter() - start), returned=returned)
            except BaseException as error:  # Its `sys.exit` too.
                result = FitResult.failed(number, 0, Failure.of(error), perf_counter() - start)
                result = result._replace(exception=pickled_error(error))
        return [result._replace(warnings=tuple(caught))]


def _ask(ask: Callable[[bytes], bytes], lock: Any, trial: int, *request: Any) -> Any:
    with lock:  # The objective may use its trial on several threads.
        value, error = pickle.loads(ask(pickled_for_workers(Request(trial, *request))))
    if error:
        raise pickle.loads(error)
    return value


class _Proxy:
    """Stands for the trial or its study, and passes for one in `isinstance`."""

    def __init__(self, kind: type, ask: Callable[..., Any], path: tuple[str, ...]) -> None:
        self._kind, self._ask, self._path = kind, ask, path

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a trial can't be sent on from its worker to another process")

    def __deepcopy__(self, memo: Any) -> "_Proxy":
        """scikit-learn's `clone` copies a pruning callback, which must still reach the trial."""
        return self

    def __getattr__(self, name: str) -> Any:
        from optuna import Study

        path = (*self._path, name)
        if name.startswith("__"):
            raise AttributeError(name)
        if path == ("study",):
            return _Proxy(Study, self._ask, path)
        if callable(getattr(self._kind, name, None)):
            return lambda *arguments, **options: self._ask(path, (arguments, options))
        return self._ask(path)

"""Runs an Optuna objective in a worker, while its trial and its study stay in the caller.

The objective is given a proxy, which has the caller make each call on the real trial. So samplers,
pruners and storages see just what they would in `study.optimize`.
"""

import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial, reduce
from time import perf_counter
from typing import Any, NamedTuple

import optuna

from throughput.local.preload import Preload
from throughput.machine.environment import ESTIMATOR_LIBRARIES
from throughput.records.run import Fitted
from throughput.search.engine.tasks import FitResult, FitTask, Trainer, ask_caller
from throughput.state import pickling, seeds
from throughput.state.seeds import Seeds

# What is written to a copy of one of these would be lost, so a worker gets a proxy of it.
_KEPT_IN_CALLER = (
    optuna.Study,
    optuna.pruners.BasePruner,
    optuna.samplers.BaseSampler,
    optuna.storages.BaseStorage,
)
# In a worker, whether a message to the caller is being pickled. In the caller, whose is loaded.
_is_sending = ContextVar("is_sending", default=False)
_loading_for: ContextVar[Any] = ContextVar("loading_for")

Path = tuple[str, ...]


class Seeding(NamedTuple):
    """A trial's work: a seed for the global generators or, with one worker, their very state."""

    seed: Seeds
    state: tuple[Any, Any] | None

    def apply(self) -> None:
        if self.state:
            seeds.set_global_state(self.state)
        else:
            self.seed.set_globally()


class Objective(Trainer):
    """A task's candidate is the key of a trial in the caller, which `using_trial` yields."""

    asks_caller = True
    needs_own_process = True
    seeds_each_task = False
    watches_variables = True
    watched_roots = ("the objective",)

    def __init__(
        self,
        function: Callable[[Any], Any],
        using_trial: Callable[[int], AbstractContextManager[Any]],
    ) -> None:
        self._function = function
        self._using_trial = using_trial

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_using_trial": None}

    def copy(self) -> "Objective":
        return Objective(self._function, self._using_trial)

    def roots(self) -> dict[str, Any]:
        return {"the objective": self._function}

    def preload(self) -> Preload:
        in_use = (name for name in ESTIMATOR_LIBRARIES if name in sys.modules)
        return Preload(modules=(__name__, *in_use))

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        (key,) = task.candidates
        start = perf_counter()
        result = FitResult(Fitted(key, 0, 0))
        if task.work and self.streams == 1:  # Streams share the global generators.
            task.work.apply()
        try:
            if self.in_worker:
                result = result._replace(returned=self._call_in_worker(key))
            else:
                with self._using_trial(key) as trial:
                    result = result._replace(details=(self._function(trial),))
        except BaseException as error:
            result = self.failure(key, 0, error, perf_counter() - start)._replace(exception=error)
        if self.in_worker and task.work.state:
            result = result._replace(details=seeds.global_state())
        return [result]

    def answer(self, question: bytes) -> bytes:
        """Return an attribute of a trial, or what calling it gives, or the error in its place."""
        key, request = pickle.loads(question)
        try:
            with self._using_trial(key) as trial:
                path, call = loads_for(trial, request)
                value = _at(trial, path)
                if call:
                    value = value(*call[0], **call[1])
                elif isinstance(value, _KEPT_IN_CALLER):
                    return pickle.dumps(("proxy", type(value)))
            return pickling.dumps(("value", value))
        except Exception as error:
            return pickle.dumps(("error", pickling.dumps_error(error)))

    def _call_in_worker(self, key: int) -> bytes:
        trial = _Proxy(optuna.Trial, partial(_ask, ask_caller.get(), key), ())
        return _dumps_with_proxies(self._function(trial))


def loads_for(trial: Any, pickled: bytes) -> Any:
    """Load what a worker sent, with the real trial and its parts in the place of their proxies."""
    token = _loading_for.set(trial)
    try:
        return pickle.loads(pickled)
    finally:
        _loading_for.reset(token)


def _dumps_with_proxies(value: Any) -> bytes:
    token = _is_sending.set(True)
    try:
        return pickling.dumps(value)
    finally:
        _is_sending.reset(token)


def _at(trial: Any, path: Path) -> Any:
    return reduce(getattr, path, trial)


def _real(path: Path) -> Any:
    return _at(_loading_for.get(), path)


def _ask(ask: Callable[[bytes], bytes], key: int, path: Path, call: Any = None) -> Any:
    question = pickle.dumps((key, _dumps_with_proxies((path, call))))
    word, content = pickle.loads(ask(question))
    if word == "error":
        raise pickle.loads(content)
    return _Proxy(content, partial(_ask, ask, key), path) if word == "proxy" else content


class _Proxy:
    """Stands for the trial or for a part of it, and passes for that in `isinstance`."""

    _proxy_kind: type
    _proxy_ask: Callable[..., Any]
    _proxy_path: Path

    def __init__(self, kind: type, ask: Callable[..., Any], path: Path) -> None:
        vars(self).update(_proxy_kind=kind, _proxy_ask=ask, _proxy_path=path)

    def __setattr__(self, name: str, value: Any) -> None:
        self._proxy_ask((*self._proxy_path, "__setattr__"), ((name, value), {}))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._proxy_kind

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not _is_sending.get():
            raise TypeError("a trial can't be sent on from its worker to another process")
        return _real, (self._proxy_path,)

    def __deepcopy__(self, memo: Any) -> "_Proxy":
        """scikit-learn's `clone` copies a pruning callback, which must still reach the trial."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        path = (*self._proxy_path, name)
        if callable(getattr(self._proxy_kind, name, None)):
            return lambda *arguments, **options: self._proxy_ask(path, (arguments, options))
        return self._proxy_ask(path)

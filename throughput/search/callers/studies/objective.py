"""Runs an Optuna objective in a worker, while its trial and its study stay in the caller.

The objective is given a proxy, which has the caller make each call on the real trial. So samplers,
pruners and storages see just what they would in `study.optimize`.

The caller is the process that called `optimize`. A worker's question to it is one pickled use of
the proxy. `ask_caller` holds the function that sends a question, and `Objective.answer` replies.
"""

import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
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
# In a worker: whether a message to the caller is being pickled.
_is_sending = ContextVar("is_sending", default=False)
# In the caller: the trial whose worker's message is being unpickled.
_loading_for: ContextVar[Any] = ContextVar("loading_for")

# The attributes that lead from a trial to a part of it, such as ("study", "sampler").
AttributePath = tuple[str, ...]


class Seeding(NamedTuple):
    """How a worker sets NumPy's and Python's global generators before a trial.

    With one worker, `state` is the caller's own state of them, so that the draws are those of
    `study.optimize`. Otherwise it is None, and they are seeded with `seed`.
    """

    seed: Seeds
    state: tuple[Any, Any] | None

    def apply(self) -> None:
        """Set this process's global random generators."""
        if self.state:
            seeds.set_global_state(self.state)
        else:
            self.seed.set_globally()


class Objective(Trainer):
    """The trainer that calls the user's objective `function`, once for each task.

    A task's only candidate number is the key of a trial in the calling process. There,
    `using_trial(key)` is a context that yields the real trial.
    """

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
        """Leave out the way to the real trials, which stay in the calling process."""
        return super().__getstate__() | {"_using_trial": None}

    def copy(self) -> "Objective":
        """Return a trainer of the same objective, for another thread."""
        return Objective(self._function, self._using_trial)

    def roots(self) -> dict[str, Any]:
        """Return the user's objects whose code a task depends on, by their names in messages."""
        return {"the objective": self._function}

    def preload(self) -> Preload:
        """Name this module, and the libraries of estimators that the caller has imported."""
        libraries = (name for name in ESTIMATOR_LIBRARIES if name in sys.modules)
        return Preload(modules=(__name__, *libraries))

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Call the objective on the task's trial, and return one result with its value or error.

        From a worker, the value is pickled in `returned`. If the worker was given the state of the
        global generators, `details` takes their new state back. In the calling process, `details`
        is a tuple that holds just the value.
        """
        (key,) = task.candidates
        seeding = task.work
        start = perf_counter()
        result = FitResult(Fitted(candidate=key, fold=0, seconds=0))
        if seeding and self.streams == 1:  # A GPU process's threads share the global generators.
            seeding.apply()

        try:
            if self.in_worker:
                result = result._replace(returned=self._call_in_worker(key))
            else:
                with self._using_trial(key) as trial:
                    value = self._function(trial)
                    result = result._replace(details=(value,))
        except BaseException as error:
            result = self.failed_result(key, 0, error, perf_counter() - start)
            result = result._replace(exception=error)

        if self.in_worker and seeding.state:
            result = result._replace(details=seeds.global_state())
        return [result]

    def answer(self, question: bytes) -> bytes:
        """Read or call an attribute of the real trial, as a worker's proxy has asked.

        The answer is a pickled pair: ("value", the value), ("error", the pickled error), or
        ("proxy", the value's class) for a value that must stay in this process.
        """
        key, request = pickle.loads(question)
        try:
            with self._using_trial(key) as trial:
                path, call = loads_for(trial, request)
                value = _follow_path(trial, path)
                if call:
                    arguments, options = call
                    value = value(*arguments, **options)
                elif isinstance(value, _KEPT_IN_CALLER):
                    return pickle.dumps(("proxy", type(value)))
            return pickling.dumps(("value", value))
        except Exception as error:
            return pickle.dumps(("error", pickling.dumps_error(error)))

    def _call_in_worker(self, key: int) -> bytes:
        """Call the objective on a proxy of the trial `key`, and pickle what it returns."""
        ask = partial(_ask_about_trial, ask_caller.get(), key)
        trial = _Proxy(optuna.Trial, ask, path=())
        return _dumps_with_proxies(self._function(trial))


def loads_for(trial: Any, pickled: bytes) -> Any:
    """Unpickle what a worker sent, with the real `trial` and its parts in place of proxies."""
    token = _loading_for.set(trial)
    try:
        return pickle.loads(pickled)
    finally:
        _loading_for.reset(token)


def _dumps_with_proxies(value: Any) -> bytes:
    """Pickle a message for the calling process, which is the only place that proxies may go."""
    token = _is_sending.set(True)
    try:
        return pickling.dumps(value)
    finally:
        _is_sending.reset(token)


def _follow_path(trial: Any, path: AttributePath) -> Any:
    """Return the part of a trial that a chain of attribute names leads to."""
    value = trial
    for name in path:
        value = getattr(value, name)
    return value


def _resolve_proxy(path: AttributePath) -> Any:
    """Return the real object that a proxy stood for. Unpickling a proxy calls this."""
    return _follow_path(_loading_for.get(), path)


def _ask_about_trial(
    send: Callable[[bytes], bytes], key: int, path: AttributePath, call: Any = None
) -> Any:
    """From a worker, have the caller read the attribute at `path` of the trial `key`.

    With a `call`, which is a pair of positional and keyword arguments, the caller calls that
    attribute. `send` takes the question to the caller, and returns its answer.
    """
    request = _dumps_with_proxies((path, call))
    answer = send(pickle.dumps((key, request)))
    kind, content = pickle.loads(answer)
    if kind == "error":
        raise pickle.loads(content)
    if kind == "proxy":
        return _Proxy(content, partial(_ask_about_trial, send, key), path)
    return content


class _Proxy:
    """Stands in a worker for the trial, or for the part of it at `path`, such as its study.

    Every use of an attribute goes through `ask` to the real object, whose class is `kind`.
    """

    _proxy_kind: type
    _proxy_ask: Callable[..., Any]
    _proxy_path: AttributePath

    def __init__(self, kind: type, ask: Callable[..., Any], path: AttributePath) -> None:
        # Plain assignments would be sent to the real object.
        vars(self).update(_proxy_kind=kind, _proxy_ask=ask, _proxy_path=path)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set the attribute on the real object."""
        path = (*self._proxy_path, "__setattr__")
        arguments = (name, value)
        self._proxy_ask(path, (arguments, {}))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The real object's class, so that the proxy passes for it in `isinstance`."""
        return self._proxy_kind

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as a reference to the real object, which only the calling process can resolve."""
        if not _is_sending.get():
            raise TypeError("a trial can't be sent on from its worker to another process")
        return _resolve_proxy, (self._proxy_path,)

    def __deepcopy__(self, memo: Any) -> "_Proxy":
        """Return this same proxy.

        scikit-learn's `clone` copies a pruning callback, which must still reach the trial.
        """
        return self

    def __getattr__(self, name: str) -> Any:
        """Fetch an attribute of the real object. For a method, return a function that calls it."""
        if name.startswith("__"):
            raise AttributeError(name)
        path = (*self._proxy_path, name)
        if callable(getattr(self._proxy_kind, name, None)):
            return lambda *arguments, **options: self._proxy_ask(path, (arguments, options))
        return self._proxy_ask(path)

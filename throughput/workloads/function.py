"""The `function` workload: the user's own `fit(job)`, with an optional `setup(job)`."""

import ast
import copy
import inspect
import pickle
import textwrap
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from throughput.errors import InputError, located
from throughput.records.experiment import FunctionSpec
from throughput.workloads.base import Fit, Job, Outcome, Workload
from throughput.workloads.user_code import find

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset


class Function(Workload):
    def __init__(self, spec: FunctionSpec, folder: Path, pickled: bytes | None) -> None:
        with located("fit"):
            self._fit = _checked(pickle.loads(pickled) if pickled else find(spec.fit, folder))
        with located("setup"):
            self._setup = _checked(find(spec.setup, folder)) if spec.setup else None
        self._params_read = _params_read_by(self._setup) if self._setup else None
        self._last_set_up: tuple[str, Job] | None = None
        if pickled:
            from throughput.workloads.hashing import fingerprint_of_object

            self.fingerprint = fingerprint_of_object(self._fit)

    def prepare(self, job: Job, data: "Dataset | None") -> Fit:
        job = self.set_up(replace(job, X=data.X, y=data.y) if data else job)
        return lambda index: self.call(job, index=index, X=_view(job.X))

    def set_up(self, job: Job) -> Job:
        """Give a job its state. `setup` runs again only when a parameter that it reads changes."""
        if not self._setup:
            return job
        read = job.params if self._params_read is None else self._params_read
        key = repr(([(name, job.params.get(name)) for name in read], job.threads, job.device))
        if not self._last_set_up or self._last_set_up[0] != key:
            self._last_set_up = None  # The old state is freed first.
            self._last_set_up = key, replace(job, state=self._setup(job))
        last = self._last_set_up[1]
        # A `setup` that has all the parameters may have changed them for `fit`.
        return last if self._params_read is None else replace(job, state=last.state)

    def call(self, job: Job, **fields: Any) -> Outcome:
        # A copy, so that a `pop` in one model can't change the next.
        result, outcome = (
            self._fit(replace(job, params=copy.deepcopy(job.params), **fields)),
            Outcome(),
        )
        if isinstance(result, Real) or getattr(result, "shape", None) == ():
            outcome.keep_score(float(result))
        else:
            outcome.returned = result
        return outcome


def _params_read_by(setup: Callable[[Job], Any]) -> list[str] | None:
    """Return the names in its `job.params["name"]` and `job.params.get("name")`.

    Return None if it might reach the parameters in any other way, as by passing the job on.
    """
    if not inspect.isfunction(setup) or hasattr(setup, "__wrapped__"):
        return None
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(setup))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef) or not setup.__code__.co_argcount:
        return None
    job, names, unexplained = setup.__code__.co_varnames[0], [], 0
    for node in ast.walk(definition):
        match node:
            case ast.Name(id=name) if name in (job, "locals", "vars", "eval", "exec"):
                unexplained += 1
            case ast.Attribute(ast.Name(id=name), field) if name == job:
                unexplained -= field in ("index", "threads", "device", "X", "y")
            case ast.Subscript(
                ast.Attribute(ast.Name(name), "params"), ast.Constant(key), ast.Load()
            ) | ast.Call(
                ast.Attribute(ast.Attribute(ast.Name(name), "params"), "get"),
                [ast.Constant(key), *_],
            ) if name == job:
                names.append(str(key))
                unexplained -= 1
    return None if unexplained else names


def _checked(function: Any) -> Callable[[Job], Any]:
    try:
        inspect.signature(function).bind("job")
    except (TypeError, ValueError):
        raise InputError("this must be a function that takes one argument, the job") from None
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InputError("calling this does no work; use a plain function, with no async or yield")
    checked: Callable[[Job], Any] = function
    return checked


def _view(X: Any) -> Any:
    """Return another object for the same read-only values, so that a new column is one model's."""
    if hasattr(X, "iloc"):
        return X.copy(deep=False)
    return X.view() if hasattr(X, "view") else copy.copy(X)

"""The `function` workload: the user's own `fit(job)`, with an optional `setup(job)`.

A `Job` has the model's index, its parameters, threads and device, and any data. `setup` is not
timed, and what it returns reaches `fit` as `job.state`. An `Outcome` has what `fit` returned.
"""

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
from throughput.workloads.user_code import import_object

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset


class Function(Workload):
    """The workload whose model is one call of the user's `fit`: named in `spec`, or `pickled`."""

    def __init__(self, spec: FunctionSpec, folder: Path, pickled: bytes | None) -> None:
        with located("fit"):
            fit = pickle.loads(pickled) if pickled else import_object(spec.fit, folder)
            self._fit = _require_job_function(fit)
        with located("setup"):
            self._setup = (
                _require_job_function(import_object(spec.setup, folder)) if spec.setup else None
            )
        # The names of the parameters that `setup` reads, or None if it may read any.
        self._params_read = _params_read_by(self._setup) if self._setup else None
        # What the last call of `setup` depended on, and the job with the state that it returned.
        self._last_set_up: tuple[str, Job] | None = None
        if pickled:
            from throughput.workloads.hashing import fingerprint_of_object

            # It has no file to hash, and a resumed run must notice a different function.
            self.fingerprint = fingerprint_of_object(self._fit)

    def prepare(self, job: Job, data: "Dataset | None") -> Fit:
        """Run any `setup`, and return the function to time, which calls `fit` for an index."""
        if data:
            job = replace(job, X=data.X, y=data.y)
        job = self.set_up(job)
        return lambda index: self.call(job, index=index, X=_shallow_copy(job.X))

    def set_up(self, job: Job) -> Job:
        """Return the job with the `state` that the user's `setup` gives it, if there is a `setup`.

        That runs again only when the threads, the device or a parameter that it reads changes.
        """
        if not self._setup:
            return job

        names = job.params if self._params_read is None else self._params_read
        values_read = [(name, job.params.get(name)) for name in names]
        inputs = repr((values_read, job.threads, job.device))
        if not self._last_set_up or self._last_set_up[0] != inputs:
            self._last_set_up = None  # The old state is freed first.
            state = self._setup(job)
            self._last_set_up = (inputs, replace(job, state=state))

        _, set_up_job = self._last_set_up
        if self._params_read is None:
            # A `setup` that has all the parameters may have changed them for `fit`.
            return set_up_job
        return replace(job, state=set_up_job.state)

    def call(self, job: Job, **fields: Any) -> Outcome:
        """Call the user's `fit` on the job, with some of its `fields` replaced.

        A number that it returns is the model's score, and anything else is kept as it is.
        """
        # A copy, so that a `pop` in one model can't change the next.
        job = replace(job, params=copy.deepcopy(job.params), **fields)
        result = self._fit(job)

        outcome = Outcome()
        if isinstance(result, Real) or getattr(result, "shape", None) == ():
            outcome.keep_score(float(result))
        else:
            outcome.returned = result
        return outcome


def _params_read_by(setup: Callable[[Job], Any]) -> list[str] | None:
    """Return the names of the parameters that a user's `setup` reads, from its source code.

    Those are the names in its `job.params["name"]` and `job.params.get("name")`. Return None if it
    might reach the parameters in any other way, as by passing the job on. A slow `setup` then need
    not run again when only other parameters change.
    """
    if not inspect.isfunction(setup) or hasattr(setup, "__wrapped__"):
        return None
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(setup))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef) or not setup.__code__.co_argcount:
        return None

    job = setup.__code__.co_varnames[0]
    names = []
    # Each mention of the job adds one, and each use that is understood takes one away.
    unexplained = 0
    for node in ast.walk(definition):
        match node:
            case ast.Name(id=name) if name in (job, "locals", "vars", "eval", "exec"):
                unexplained += 1
            case ast.Attribute(ast.Name(id=name), field) if name == job:
                if field in ("index", "threads", "device", "X", "y"):
                    unexplained -= 1
            case ast.Subscript(
                ast.Attribute(ast.Name(name), "params"), ast.Constant(key), ast.Load()
            ) | ast.Call(
                ast.Attribute(ast.Attribute(ast.Name(name), "params"), "get"),
                [ast.Constant(key), *_],
            ) if name == job:
                names.append(str(key))
                unexplained -= 1
    return None if unexplained else names


def _require_job_function(function: Any) -> Callable[[Job], Any]:
    """Return a user's function, or raise unless a plain call of it with a job would do its work."""
    try:
        inspect.signature(function).bind("job")
    except (TypeError, ValueError):
        raise InputError("this must be a function that takes one argument, the job") from None
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InputError("calling this does no work; use a plain function, with no async or yield")
    checked: Callable[[Job], Any] = function
    return checked


def _shallow_copy(X: Any) -> Any:
    """Return another object on the same read-only data, so that a new column is one model's."""
    if hasattr(X, "iloc"):
        return X.copy(deep=False)
    return X.view() if hasattr(X, "view") else copy.copy(X)

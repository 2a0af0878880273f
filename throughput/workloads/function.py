"""The `function` workload: the user's own `fit(job)`, with an optional `setup(job)`."""

import copy
import inspect
import pickle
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
        if pickled:
            from throughput.workloads.hashing import fingerprint_of_object

            self.fingerprint = fingerprint_of_object(self._fit)

    def prepare(self, job: Job, data: "Dataset | None") -> Fit:
        if data:
            job = replace(job, X=data.X, y=data.y)
        if self._setup:
            job = replace(job, state=self._setup(job))

        def fit(index: int) -> Outcome:
            outcome = Outcome()
            # Copies, so that a `pop` or a new column in one model can't change the next.
            own = replace(job, index=index, params=copy.deepcopy(job.params), X=_view(job.X))
            result = self._fit(own)
            if isinstance(result, Real) or getattr(result, "shape", None) == ():
                outcome.keep_score(float(result))
            else:
                outcome.returned = result
            return outcome

        return fit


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
    """Return another object for the same read-only values."""
    if hasattr(X, "iloc"):
        return X.copy(deep=False)
    return X.view() if hasattr(X, "view") else copy.copy(X)

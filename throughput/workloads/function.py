"""The `function` workload: the user's own `fit(job)`, with an optional `setup(job)`."""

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
from throughput.workloads.user_code import find, fingerprint_of

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset


class Function(Workload):
    def __init__(self, spec: FunctionSpec, folder: Path, pickled: bytes | None) -> None:
        with located("fit"):
            self._fit = _checked(pickle.loads(pickled) if pickled else find(spec.fit, folder))
        with located("setup"):
            self._setup = _checked(find(spec.setup, folder)) if spec.setup else None
        if pickled and (outline := _outline(self._fit)):
            self.fingerprint = fingerprint_of([outline.encode()])

    def prepare(self, job: Job, data: "Dataset | None") -> Fit:
        if data:
            job = replace(job, X=data.X, y=data.y)
        if self._setup:
            job = replace(job, state=self._setup(job))

        def fit(index: int) -> Outcome:
            outcome = Outcome()
            # A copy of the params, so that a `pop` in one model can't change the next.
            result = self._fit(replace(job, index=index, params=dict(job.params)))
            if isinstance(result, Real):
                outcome.keep_score(float(result))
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


def _outline(function: Any) -> str | None:
    """Describe a function's code without its file name, which a notebook changes on every run."""
    code = getattr(function, "__code__", None)
    constants = [each for each in code.co_consts if not inspect.iscode(each)] if code else None
    return repr((code.co_code, code.co_names, constants)) if code else None

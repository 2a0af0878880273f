"""Tries a sweep's candidates on a few rows, to refuse what can't work and to choose an encoding.

Estimators' tags are unreliable for Pipelines and other libraries, so real fits are tried.
"""

import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from sklearn.base import clone

from throughput.data.dataset import Dataset, rows_with_gaps
from throughput.errors import InputError, ParameterError, describe
from throughput.models.encoder import Encoder
from throughput.records.experiment import Task
from throughput.records.run import DataSummary
from throughput.workloads.base import EstimatorWorkload, Job
from throughput.workloads.layout_params import own_name, thread_settings

_SAMPLE_ROWS, _CHECKED_CANDIDATES = 300, 8
# A small fit needs to show only whether the estimator takes the data, so these are cut to 2.
_LENGTHS = ("n_estimators", "max_iter", "iterations")


class SmallFits(Struct, frozen=True):
    """A sample of a sweep's rows, and what to try on it. It can be sent to another process.

    `given` has the same rows as the user's own DataFrame has them, if there is one.
    """

    estimator: Any
    wrapper: Callable[[Any], Any] | None
    candidates: Sequence[dict[str, Any]]
    job: Job
    task: Task
    X: Any
    given: Any
    y: np.ndarray
    fit_params: dict[str, Any]

    def choose_encoder(self, encoders: Sequence[Encoder], workload: EstimatorWorkload) -> int:
        """Return the number of the first encoder whose output most candidates can be fitted on."""
        if workload.takes_every_form:
            sample = _timing_sample(clone(encoders[0]).fit_transform(self.X), self.y, self.task)
            check_candidates(
                self.candidates, lambda params: workload.check([job_with(self.job, params)], sample)
            )
            return 0
        # Candidates differ in whether they take gaps or a sparse matrix, and otherwise one will do.
        is_one_enough = not any(encoder.fill or encoder.template.sparse for encoder in encoders)
        tried = some_candidates(self.candidates)
        errors: dict[int, list[Exception]] = {}
        for number, encoder in enumerate(encoders):
            part = self.X if encoder.like is None else self.given
            features, errors[number] = clone(encoder).fit_transform(part), []
            for params in tried:
                if error := self._try_fit(workload.estimator_params(params), features):
                    errors[number].append(error)
                elif is_one_enough:
                    errors[number] = []
                    break
            if not errors[number]:
                break
        chosen = min(errors, key=lambda number: len(errors[number]))
        if len(errors[chosen]) == len(tried):
            # The sample may be to blame, so the real fits get the plainest form to fail on.
            one_hot = (n for n in errors if encoders[n].template.categorical == "one-hot")
            chosen = max(one_hot, default=0)
            # scikit-learn's InvalidParameterError is a TypeError, as is an unknown sample_weight.
            if all(isinstance(error, TypeError) for error in errors[chosen]):
                problem = describe(errors[chosen][0])
                key = "data.weight" if "sample_weight" in problem else "workload.params"
                raise InputError(f"{key}: {problem}")
        return chosen

    def _try_fit(self, params: dict[str, Any], X: Any) -> Exception | None:
        try:
            model = clone(self.estimator).set_params(**params)
            settings = model.get_params().items()
            long = [k for k, v in settings if own_name(k) in _LENGTHS and type(v) is int and v > 2]
            model.set_params(**dict.fromkeys(long, 2), **thread_settings(model, 1))
            wrapped = self.wrapper(model) if self.wrapper else model
            with warnings.catch_warnings(action="ignore"):
                wrapped.fit(X.copy(), self.y, **self.fit_params)
        except Exception as error:
            return error
        return None


def some_candidates(candidates: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    count = min(len(candidates), _CHECKED_CANDIDATES)
    return [candidates[n] for n in random.Random(0).sample(range(len(candidates)), count)]


def check_candidates(
    candidates: Sequence[dict[str, Any]], check: Callable[[dict[str, Any]], object]
) -> None:
    """Refuse a sweep only if a fair sample of it can't work: one bad value fails one candidate."""
    refusals = []
    for params in some_candidates(candidates):
        try:
            check(params)
        except InputError as error:
            refusals.append(error)
        else:
            return
    refusal = refusals[0]
    is_swept = isinstance(refusal, ParameterError) and refusal.name in candidates[0]
    raise InputError(f"{'sweep' if is_swept else 'workload'}.{refusal}")


def job_with(job: Job, params: dict[str, Any]) -> Job:
    return Job(0, job.threads, job.device, job.params | params)


def sample_rows(X: Any, y: np.ndarray, has_classes: bool) -> np.ndarray:
    """Take a few rows, with one of each class and one with a gap in each column that has any."""
    parts = [np.random.default_rng(0).permutation(len(y))[:_SAMPLE_ROWS]]
    if has_classes:
        parts.append(np.unique(y, return_index=True)[1])
    parts.append(rows_with_gaps(X)[:_SAMPLE_ROWS])
    return np.unique(np.concatenate(parts))


def _timing_sample(X: Any, y: np.ndarray, task: Task) -> Dataset:
    """Return rows in the form in which a workload checks its parameters."""
    classes, numbers = np.unique(y, return_inverse=True)
    count = None if task == "regression" else len(classes)
    summary = DataSummary(X.shape[0], X.shape[1], task, count, "", 0)
    return Dataset(X, y if task == "regression" else numbers, summary)

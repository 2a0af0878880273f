"""Tries a sweep's candidates on a few rows, to refuse what can't work and to choose an encoding.

Estimators' tags are unreliable for Pipelines and other libraries, so real fits are tried.

A candidate is one combination of parameters. An encoder turns the table into one form of features,
such as one-hot columns, and may fill its gaps (missing values). The workload builds the estimator,
and a `Job` has its fixed parameters, threads and device.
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

_SAMPLE_ROWS = 300
_CHECKED_CANDIDATES = 8
# A small fit needs to show only whether the estimator takes the data, so these are cut short.
_LENGTH_PARAMS = ("n_estimators", "max_iter", "iterations")
_SHORT_LENGTH = 2


class SmallFits(Struct, frozen=True):
    """A sample of a sweep's rows, and what to try on it. It can be sent to another process.

    `given_frame` has the same rows as `X`, as the user's own DataFrame has them, or is None.
    `wrapper`, if any, goes round each model to change its target, as by numbering the classes.
    """

    estimator: Any
    wrapper: Callable[[Any], Any] | None
    candidates: Sequence[dict[str, Any]]
    job: Job
    task: Task
    X: Any
    given_frame: Any
    y: np.ndarray
    fit_params: dict[str, Any]

    def choose_encoder(self, encoders: Sequence[Encoder], workload: EstimatorWorkload) -> int:
        """Return the number of the first encoder whose output most candidates can be fitted on."""
        # Then the first encoder will do, and only the candidates' parameters need a check.
        if workload.takes_every_form:
            features = clone(encoders[0]).fit_transform(self.X)
            sample = _timing_sample(features, self.y, self.task)
            check_candidates(
                self.candidates, lambda params: workload.check([job_with(self.job, params)], sample)
            )
            return 0

        # Candidates differ in whether they take gaps or a sparse matrix, and otherwise one will do.
        is_one_enough = not any(encoder.fill or encoder.template.sparse for encoder in encoders)
        tried = some_candidates(self.candidates)
        errors: dict[int, list[Exception]] = {}
        for number, encoder in enumerate(encoders):
            # An encoder with `like` takes the user's own DataFrame.
            rows = self.X if encoder.like is None else self.given_frame
            features = clone(encoder).fit_transform(rows)
            errors[number] = []
            for params in tried:
                error = self._try_fit(workload.estimator_params(params), features)
                if error:
                    errors[number].append(error)
                elif is_one_enough:
                    errors[number] = []
                    break
            if not errors[number]:
                break

        chosen = min(errors, key=lambda number: len(errors[number]))
        if len(errors[chosen]) == len(tried):
            # The sample may be to blame, so the real fits get the plainest form to fail on.
            one_hot = (
                number for number in errors if encoders[number].template.categorical == "one-hot"
            )
            chosen = max(one_hot, default=0)
            # scikit-learn's InvalidParameterError is a TypeError, as is an unknown sample_weight.
            if all(isinstance(error, TypeError) for error in errors[chosen]):
                problem = describe(errors[chosen][0])
                key = "data.weight" if "sample_weight" in problem else "workload.params"
                raise InputError(f"{key}: {problem}")
        return chosen

    def _try_fit(self, params: dict[str, Any], X: Any) -> Exception | None:
        """Fit a shortened candidate on one thread, and return its error, or None if it works."""
        try:
            model = clone(self.estimator).set_params(**params)
            shortened = {
                name: _SHORT_LENGTH
                for name, value in model.get_params().items()
                if own_name(name) in _LENGTH_PARAMS and type(value) is int and value > _SHORT_LENGTH
            }
            model.set_params(**shortened, **thread_settings(model, 1))
            wrapped = self.wrapper(model) if self.wrapper else model
            with warnings.catch_warnings(action="ignore"):
                wrapped.fit(X.copy(), self.y, **self.fit_params)
        except Exception as error:
            return error
        return None


def some_candidates(candidates: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a few candidates, drawn at random but the same each time."""
    count = min(len(candidates), _CHECKED_CANDIDATES)
    numbers = random.Random(0).sample(range(len(candidates)), count)
    return [candidates[number] for number in numbers]


def check_candidates(
    candidates: Sequence[dict[str, Any]], check: Callable[[dict[str, Any]], object]
) -> None:
    """Refuse a sweep if `check` raises InputError for every one of a sample of its candidates.

    One that passes is enough, since one bad value should fail only its own candidate.
    """
    refusals = []
    for params in some_candidates(candidates):
        try:
            check(params)
        except InputError as error:
            refusals.append(error)
        else:
            return

    # The message is led by the table of the experiment in which the bad parameter is set.
    refusal = refusals[0]
    is_swept = isinstance(refusal, ParameterError) and refusal.name in candidates[0]
    section = "sweep" if is_swept else "workload"
    raise InputError(f"{section}.{refusal}")


def job_with(job: Job, params: dict[str, Any]) -> Job:
    """Return a job with a candidate's parameters over its fixed ones. Its index, 0, is unused."""
    return Job(0, job.threads, job.device, job.params | params)


def sample_rows(X: Any, y: np.ndarray, has_classes: bool) -> np.ndarray:
    """Choose a few rows, with one of each class and one with a gap in each column that has any."""
    parts = [np.random.default_rng(0).permutation(len(y))[:_SAMPLE_ROWS]]
    if has_classes:
        _, first_of_each_class = np.unique(y, return_index=True)
        parts.append(first_of_each_class)
    parts.append(rows_with_gaps(X)[:_SAMPLE_ROWS])
    return np.unique(np.concatenate(parts))


def _timing_sample(X: Any, y: np.ndarray, task: Task) -> Dataset:
    """Return rows as the `Dataset` that `workload.check` takes, with the classes numbered from 0.

    That is the form in which a measurement times models. The check needs no fingerprint or size.
    """
    classes, class_numbers = np.unique(y, return_inverse=True)
    class_count = None if task == "regression" else len(classes)
    summary = DataSummary(X.shape[0], X.shape[1], task, class_count, "", 0)
    return Dataset(X, y if task == "regression" else class_numbers, summary)

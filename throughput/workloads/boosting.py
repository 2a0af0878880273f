"""The `xgboost` workload: build the matrix, train, predict the hold-out, score."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost
from scipy import sparse
from sklearn.metrics import r2_score, roc_auc_score

from throughput.data.arrays import Form, reshape
from throughput.data.dataset import Dataset
from throughput.errors import InputError, ParameterError, describe, suggest
from throughput.records.experiment import XgboostSpec
from throughput.workloads.base import (
    EstimatorWorkload,
    Fit,
    GpuProblems,
    Job,
    Outcome,
    one_for_each_variant,
    report_progress,
)
from throughput.workloads.gpu_threads import require_gpu
from throughput.workloads.layout_params import THREAD_PARAMS, refuse_contradictions

_OBJECTIVES = {
    "binary": "binary:logistic",
    "multiclass": "multi:softprob",
    "regression": "reg:squarederror",
}
# xgboost's own names, and those that its estimators have for the same parameters.
ALIASES = {
    "alpha": "reg_alpha",
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "min_split_loss": "gamma",
    "seed": "random_state",
}
_ROUNDS_ALIASES = ("n_estimators", "nrounds", "num_boost_round", "num_round")
_MAX_CHECKED_VARIANTS = 50
# xgboost splits rows much faster on a column that it stores densely, which by default is one that
# is 20% full. For a matrix that is used many times, the memory is worth it down to 2%. The trees
# are the same. Only a plain DMatrix takes this, and it gets the same quantiles.
_FOR_SPARSE_DATA = {"sparse_threshold": 0.02}


class Boosting(EstimatorWorkload):
    uses_all_threads = takes_every_form = True
    task_params = ("objective",)

    def __init__(self, spec: XgboostSpec) -> None:
        self._rounds, self._params = spec.rounds, spec.params

    def gpu_problems(self) -> GpuProblems:
        has_cuda = xgboost.build_info().get("USE_CUDA")
        return GpuProblems(None if has_cuda else "this xgboost was built without CUDA")

    def needs_classes(self, params: dict[str, Any]) -> bool | None:
        objective = params.get("objective")
        if str(objective).startswith("rank:"):
            raise InputError(f"params.objective: a sweep has no queries to give {objective}")
        return None if objective is None else str(objective).startswith(("binary:", "multi:"))

    def estimator(self, first_candidate: dict[str, Any], classes: int) -> Any:
        given = {"rounds": self._rounds, "enable_categorical": True} | self._params
        if classes == 2 and str(given.get("objective")).startswith("multi:"):
            given.setdefault("num_class", 2)  # It works that out only for more classes.
        kind = xgboost.sklearn.XGBClassifier if classes else xgboost.sklearn.XGBRegressor
        return kind(**self.estimator_params(given))

    def estimator_params(self, params: dict[str, Any]) -> dict[str, Any]:
        aliases = ALIASES | {"rounds": "n_estimators"}
        return {aliases.get(name, name): value for name, value in params.items()}

    def check(self, jobs: Sequence[Job], sample: Dataset | None) -> list[Form]:
        for job in jobs:
            refuse_contradictions(job.params, job)
            if alias := next((key for key in _ROUNDS_ALIASES if key in job.params), None):
                raise ParameterError(alias, "xgboost would ignore this; call it rounds")
            for name, other in ALIASES.items():
                if name in job.params and other in job.params:
                    raise ParameterError(other, f"this is another name for {name}; keep one")
            rounds = job.params.get("rounds", self._rounds)
            if type(rounds) is not int or rounds < 1:
                raise ParameterError("rounds", f"{rounds!r} is not a whole number above zero")

        forms: list[Form] = []
        objectives = {str(job.params.get("objective")) for job in jobs}
        is_regression = all(name.startswith(("reg:", "count:", "survival:")) for name in objectives)
        if sample and is_regression and sample.class_values:
            forms, sample = ["quantities"], reshape(sample, "quantities", available_bytes=0)
        for job in one_for_each_variant(jobs)[:_MAX_CHECKED_VARIANTS]:
            self._try_one_round(job, sample)
        return forms

    def prepare(self, job: Job, data: Dataset | None) -> Fit:
        assert data and data.summary.task
        train, test = data.split()
        task = data.summary.task
        params = {key: value for key, value in job.params.items() if key not in THREAD_PARAMS}
        params = {"objective": _OBJECTIVES[task]} | params
        params |= {"nthread": job.threads, "device": job.device}
        if str(params["objective"]).startswith("multi:"):
            params.setdefault("num_class", data.summary.classes)
        rounds = params.pop("rounds", self._rounds)
        first_seed = params.pop("random_state", params.get("seed", 0))
        options: dict[str, Any] = {"nthread": job.threads, "enable_categorical": True}

        def fit(index: int) -> Outcome:
            outcome = Outcome()
            with outcome.phase("matrix"):
                matrix, for_matrix = training_matrix(train.X, train.y, params, **options)
            with outcome.phase("train"):
                report = report_progress.get()
                seeded = for_matrix | params | {"seed": first_seed + index}
                callbacks = [_RoundCounter(report, rounds)] if report else None
                booster = xgboost.train(seeded, matrix, rounds, callbacks=callbacks)
            if job.device == "cuda":
                require_gpu(booster)
            with outcome.phase("predict"):
                predicted = booster.predict(xgboost.DMatrix(test.X, **options))
            with outcome.phase("score"):
                outcome.keep_score(_score(task, test.y, predicted))
            return outcome

        return fit

    def _try_one_round(self, job: Job, sample: Dataset | None) -> None:
        """xgboost only warns of a misspelt parameter, and would then time a different model."""
        params = job.params | {"rounds": 1, "validate_parameters": True, "verbosity": 1}
        with (
            xgboost.config_context(verbosity=1),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            try:
                self.prepare(replace(job, threads=1, device="cpu", params=params), sample)(0)
            except (ValueError, TypeError) as error:
                raise InputError(f"params: xgboost refuses them: {describe(error)}") from None
        for warning in caught or ():
            if unused := re.search(r'Parameters: \{ "(.*?)"', str(warning.message)):
                known = {"eta", "rounds", *xgboost.sklearn.XGBRegressor().get_xgb_params()}
                hint = "remove it" if unused[1] in known else suggest(unused[1], sorted(known))
                raise ParameterError(unused[1], f"xgboost does not use this here; {hint}")


class _RoundCounter(xgboost.callback.TrainingCallback):
    def __init__(self, report: Callable[[float], None], rounds: int) -> None:
        self._report, self._rounds = report, rounds

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self._report(epoch / self._rounds)
        return False


def training_matrix(
    X: Any, y: Any, params: Mapping[str, Any], **options: Any
) -> tuple[xgboost.DMatrix, dict[str, float]]:
    """Return the matrix for a booster's `params`, and any further parameters that go with it.

    It gives the model that xgboost's estimators would train. So rows in the host's memory are
    binned there even for a GPU, which would choose other bins.
    """
    is_hist = params.get("tree_method") in (None, "auto", "hist")
    if not is_hist or params.get("booster") == "gblinear":
        return xgboost.DMatrix(X, y, **options), {}
    if sparse.issparse(X) and params.get("device") in (None, "cpu"):
        return xgboost.DMatrix(X, y, **options), _FOR_SPARSE_DATA
    return xgboost.QuantileDMatrix(X, y, max_bin=params.get("max_bin"), **options), {}


def _score(task: str, truth: np.ndarray, predicted: np.ndarray) -> float:
    """AUC, accuracy or R², by task."""
    if task == "multiclass":
        return float(np.mean(truth == (predicted.argmax(1) if predicted.ndim > 1 else predicted)))
    predicted = predicted[:, -1] if predicted.ndim > 1 else predicted
    if truth.min() == truth.max() or not np.isfinite(predicted).all():
        return np.nan
    return float((roc_auc_score if task == "binary" else r2_score)(truth, predicted))

"""The `xgboost` workload: build the matrix, train, predict the hold-out, score.

A workload gives each worker process a function to time. A `Job` has the parameters, threads and
device for it, and a `Form` names a conversion of the data. A sweep trains real models instead,
through xgboost's scikit-learn estimators.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost
from scipy import sparse
from sklearn.metrics import r2_score, roc_auc_score

from throughput.data.arrays import Form, convert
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
    """The workload whose model is an xgboost booster, trained through the native interface."""

    uses_all_threads = True
    takes_every_form = True
    task_params = ("objective",)

    def __init__(self, spec: XgboostSpec) -> None:
        self._rounds = spec.rounds
        self._params = spec.params

    def gpu_problems(self) -> GpuProblems:
        """Return why this xgboost can't train on a GPU, if it can't."""
        has_cuda = xgboost.build_info().get("USE_CUDA")
        return GpuProblems(None if has_cuda else "this xgboost was built without CUDA")

    def needs_classes(self, params: dict[str, Any]) -> bool | None:
        """Whether the objective is for classes, or None if there is none. Ranking is refused."""
        objective = params.get("objective")
        if objective is None:
            return None
        if str(objective).startswith("rank:"):
            raise InputError(f"params.objective: a sweep has no queries to give {objective}")
        return str(objective).startswith(("binary:", "multi:"))

    def estimator(self, first_candidate: dict[str, Any], classes: int) -> Any:
        """Return an `XGBClassifier` or, for 0 classes, an `XGBRegressor`, with the parameters.

        A sweep starts from it. `first_candidate`, the first parameters that the sweep will try, is
        unused, since these constructors require none.
        """
        params = {"rounds": self._rounds, "enable_categorical": True} | self._params
        if classes == 2 and str(params.get("objective")).startswith("multi:"):
            params.setdefault("num_class", 2)  # xgboost works that out only for more classes.
        estimator_class = xgboost.sklearn.XGBClassifier if classes else xgboost.sklearn.XGBRegressor
        return estimator_class(**self.estimator_params(params))

    def estimator_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Rename native parameters, and `rounds`, to the names that the estimators have."""
        aliases = ALIASES | {"rounds": "n_estimators"}
        return {aliases.get(name, name): value for name, value in params.items()}

    def check(self, jobs: Sequence[Job], sample: Dataset | None) -> list[Form]:
        """Refuse bad parameters, trying them on the sample, and return the data's conversions.

        The only conversion is for a regression on a target that was taken for classes.
        """
        for job in jobs:
            # No parameter may ask for other threads or another device than the job has.
            refuse_contradictions(job.params, job)
            self._check_aliases_and_rounds(job.params)

        forms: list[Form] = []
        objectives = {str(job.params.get("objective")) for job in jobs}
        is_regression = all(name.startswith(("reg:", "count:", "survival:")) for name in objectives)
        if sample and is_regression and sample.class_values:
            forms.append("quantities")
            # Only a conversion to a dense matrix looks at `available_bytes`.
            sample = convert(sample, "quantities", available_bytes=0)

        for job in one_for_each_variant(jobs)[:_MAX_CHECKED_VARIANTS]:
            self._try_one_round(job, sample)
        return forms

    def prepare(self, job: Job, data: Dataset | None) -> Fit:
        """Return a function that trains and scores one booster, seeded by the model's index."""
        assert data and data.summary.task
        train, test = data.split()
        task = data.summary.task

        users_params = {key: value for key, value in job.params.items() if key not in THREAD_PARAMS}
        params: dict[str, Any] = {"objective": _OBJECTIVES[task]} | users_params
        params |= {"nthread": job.threads, "device": job.device}
        if str(params["objective"]).startswith("multi:"):
            params.setdefault("num_class", data.summary.classes)
        rounds = params.pop("rounds", self._rounds)
        first_seed = params.pop("random_state", params.get("seed", 0))
        matrix_options: dict[str, Any] = {"nthread": job.threads, "enable_categorical": True}

        def fit(index: int) -> Outcome:
            outcome = Outcome()
            with outcome.phase("matrix"):
                matrix, matrix_params = training_matrix(train.X, train.y, params, **matrix_options)
            with outcome.phase("train"):
                # This is set only while models are timed, to count the part of one that is done.
                report = report_progress.get()
                seeded_params = matrix_params | params | {"seed": first_seed + index}
                callbacks = [_RoundCounter(report, rounds)] if report else None
                booster = xgboost.train(seeded_params, matrix, rounds, callbacks=callbacks)
            if job.device == "cuda":
                # xgboost falls back to the CPU with only a warning.
                require_gpu(booster)
            with outcome.phase("predict"):
                predicted = booster.predict(xgboost.DMatrix(test.X, **matrix_options))
            with outcome.phase("score"):
                outcome.keep_score(_score(task, test.y, predicted))
            return outcome

        return fit

    def _check_aliases_and_rounds(self, params: dict[str, Any]) -> None:
        """Refuse a parameter that is given under two names, and rounds that are misnamed or bad."""
        for alias in _ROUNDS_ALIASES:
            if alias in params:
                raise ParameterError(alias, "xgboost would ignore this; call it rounds")
        for name, alias in ALIASES.items():
            if name in params and alias in params:
                raise ParameterError(alias, f"this is another name for {name}; keep one")
        rounds = params.get("rounds", self._rounds)
        if type(rounds) is not int or rounds < 1:
            raise ParameterError("rounds", f"{rounds!r} is not a whole number above zero")

    def _try_one_round(self, job: Job, sample: Dataset | None) -> None:
        """Train one round on a sample, and refuse any parameter that xgboost rejects or ignores.

        xgboost only warns of a misspelt parameter, and would then time a different model.
        """
        params = job.params | {"rounds": 1, "validate_parameters": True, "verbosity": 1}
        small_job = replace(job, threads=1, device="cpu", params=params)
        with (
            xgboost.config_context(verbosity=1),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            try:
                fit = self.prepare(small_job, sample)
                fit(0)
            except (ValueError, TypeError) as error:
                raise InputError(f"params: xgboost refuses them: {describe(error)}") from None

        for warning in caught or ():
            complaint = re.search(r'Parameters: \{ "(.*?)"', str(warning.message))
            if complaint:
                unused = complaint[1]
                valid_names = {"eta", "rounds", *xgboost.sklearn.XGBRegressor().get_xgb_params()}
                hint = (
                    "remove it" if unused in valid_names else suggest(unused, sorted(valid_names))
                )
                raise ParameterError(unused, f"xgboost does not use this here; {hint}")


class _RoundCounter(xgboost.callback.TrainingCallback):
    """An xgboost callback that, before each round, calls `report` with the share of rounds done."""

    def __init__(self, report: Callable[[float], None], rounds: int) -> None:
        self._report = report
        self._rounds = rounds

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self._report(epoch / self._rounds)
        return False  # Training goes on.


def training_matrix(
    X: Any, y: Any, params: Mapping[str, Any], **options: Any
) -> tuple[xgboost.DMatrix, dict[str, float]]:
    """Return the matrix to train a booster with `params` on, and any further parameters it needs.

    `options` go to the matrix's constructor. The matrix gives the model that xgboost's estimators
    would train. So rows in the host's memory are binned there even for a GPU, which would choose
    other bins.
    """
    is_hist = params.get("tree_method") in (None, "auto", "hist")
    if not is_hist or params.get("booster") == "gblinear":
        return xgboost.DMatrix(X, y, **options), {}
    if sparse.issparse(X) and params.get("device") in (None, "cpu"):
        return xgboost.DMatrix(X, y, **options), _FOR_SPARSE_DATA
    return xgboost.QuantileDMatrix(X, y, max_bin=params.get("max_bin"), **options), {}


def _score(task: str, truth: np.ndarray, predicted: np.ndarray) -> float:
    """Score predictions: by AUC for two classes, by accuracy for more, and by R² for a quantity.

    AUC and R² are NaN if the truth has one value, or if a prediction is not finite.
    """
    has_class_columns = predicted.ndim > 1
    if task == "multiclass":
        classes = predicted.argmax(1) if has_class_columns else predicted
        return float(np.mean(truth == classes))

    if has_class_columns:
        predicted = predicted[:, -1]
    if truth.min() == truth.max() or not np.isfinite(predicted).all():
        return np.nan
    metric = roc_auc_score if task == "binary" else r2_score
    return float(metric(truth, predicted))

"""An experiment's xgboost or scikit-learn workload, as an estimator to search over and to save."""

import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.model_selection import check_cv

from throughput.data.dataset import Dataset
from throughput.data.forms import Form
from throughput.errors import InputError, describe, suggest
from throughput.records.experiment import SweepSection, WorkloadSpec, XgboostSpec
from throughput.records.layout import Layout
from throughput.search.folds import Arrays
from throughput.workloads.base import Job, Workload
from throughput.workloads.estimator import Estimator
from throughput.workloads.layout_params import own_name

_CHECKED_CANDIDATES = 8


def check_candidates(
    workload: Workload,
    spec: WorkloadSpec,
    candidates: Sequence[dict[str, Any]],
    layout: Layout,
    sample: Dataset,
) -> list[Form]:
    """Refuse a sweep only if a fair sample of it can't work: one bad value fails one candidate."""
    device, refusals = "cuda" if layout.gpus else "cpu", []
    count = min(len(candidates), _CHECKED_CANDIDATES)
    for at in random.Random(0).sample(range(len(candidates)), count):
        try:
            return workload.check(
                [Job(0, layout.threads, device, spec.params | candidates[at])], sample
            )
        except InputError as error:
            refusals.append(error)
    key = str(refusals[0]).partition(":")[0].removeprefix("params.")
    raise InputError(f"{'sweep' if key in candidates[0] else 'workload'}.{refusals[0]}")


def estimator_of(workload: Workload, spec: WorkloadSpec, data: Dataset) -> BaseEstimator:
    if isinstance(workload, Estimator):
        model = workload.build(spec.params)
        # Unseeded, the same sweep would rank its candidates differently each time.
        settings = model.get_params().items()
        unseeded = [
            key for key, value in settings if own_name(key) == "random_state" and value is None
        ]
        return model.set_params(**dict.fromkeys(unseeded, 0))
    from xgboost.sklearn import XGBClassifier, XGBRegressor

    assert isinstance(spec, XgboostSpec)
    kind = XGBRegressor if data.summary.task == "regression" else XGBClassifier
    return kind(
        **as_params(spec, {"rounds": spec.rounds, "enable_categorical": True} | spec.params)
    )


def as_params(spec: WorkloadSpec, params: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(spec, XgboostSpec):
        return params
    from throughput.workloads.boosting import ALIASES

    aliases = ALIASES | {"rounds": "n_estimators"}
    return {aliases.get(name, name): value for name, value in params.items()}


def arrays_of(section: SweepSection, estimator: BaseEstimator, data: Dataset) -> Arrays:
    """Split as `GridSearchCV(cv=folds)` does: in the file's order, and stratified for classes."""
    if section.scoring:
        _check_scoring(section.scoring, estimator, data)
    splitter = check_cv(section.folds, data.y, classifier=is_classifier(estimator))
    try:
        return Arrays(data.X, data.y, list(splitter.split(data.X, data.y)), {})
    except ValueError as error:
        raise InputError(f"sweep.folds: {describe(error)}") from None


def _check_scoring(name: str, estimator: BaseEstimator, data: Dataset) -> None:
    """Try the scorer on a model that only guesses, before any real one is trained for it."""
    if name not in get_scorer_names():
        raise InputError(
            f'sweep.scoring: "{name}" is not known; {suggest(name, get_scorer_names())}'
        )
    if is_classifier(estimator) or is_regressor(estimator):
        guess = DummyClassifier() if is_classifier(estimator) else DummyRegressor()
        try:
            with warnings.catch_warnings(action="ignore"):
                get_scorer(name)(guess.fit(data.X, data.y), data.X, data.y)
        except (ValueError, AttributeError) as error:
            usual = "accuracy, roc_auc_ovr or f1_macro" if is_classifier(estimator) else "r2"
            raise InputError(
                f'sweep.scoring: "{name}" does not suit this {data.summary.task} task ({error}); '
                f"try {usual}"
            ) from None


def save_model(model: Any, folder: Path) -> str:
    """Save in the library's own format, and return the file's name."""
    library = type(model).__module__.partition(".")[0]
    if library == "xgboost":
        model.save_model(folder / (name := "best_model.json"))
    elif library == "lightgbm":
        model.booster_.save_model(folder / (name := "best_model.txt"))
    else:
        import joblib

        joblib.dump(model, folder / (name := "best_model.joblib"))
    return name

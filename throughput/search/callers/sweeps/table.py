"""A sweep's search over the user's table: the task, the folds, the encoding and the final model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import joblib
import numpy as np
import pandas as pd
from msgspec import Struct
from sklearn.base import ClassifierMixin, RegressorMixin, clone
from sklearn.metrics import check_scoring
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing  # Public and documented, despite its name.

from throughput.analysis.candidates import Candidates
from throughput.data.columns import Values, unique_names
from throughput.data.dataset import fingerprint, require_memory
from throughput.data.encode import read_target, summarise_columns
from throughput.data.remedies import Setting
from throughput.data.table import Table
from throughput.data.text import SAMPLE_REMEDY
from throughput.errors import InputError, located
from throughput.models.libraries import encoded_bytes, encoders_for, last_step, wrapper_for
from throughput.models.targets import NumberedClasses
from throughput.records.experiment import DataSpec, SweepSection, Task
from throughput.records.run import DataSummary
from throughput.search.callers.sweeps import evaluation
from throughput.search.callers.sweeps.small_fits import (
    SmallFits,
    check_candidates,
    job_with,
    sample_rows,
    some_candidates,
)
from throughput.search.engine.backends.memory import sweep_bytes
from throughput.search.engine.tasks import Fold
from throughput.search.training.cross_validation import CrossValidation, Scoring
from throughput.search.training.early_stopping import (
    EarlyStopping,
    params_for_rounds,
    require_stoppable,
)
from throughput.search.training.refit import refitting
from throughput.search.training.sharing.planner import build
from throughput.units import listing
from throughput.workloads.base import EstimatorWorkload, Job

# Calls a function with the workload, in this process or in one that has loaded it too.
RunCheck = Callable[[Callable[[EstimatorWorkload], Any]], Any]


class TableFolds(Struct):
    """Each fold gets an encoding that has seen only its training rows."""

    X: Any
    y: np.ndarray
    weights: np.ndarray | None
    weights_key: str
    splits: Sequence[evaluation.Rows]
    encoder: Any
    size_bytes: int
    # Whether every fold would get the same encoding, so that `X` has been through the `encoder`.
    is_encoded: bool = False

    def encode_once(self) -> None:
        """Encode all rows now, if no fold would learn anything of its own."""
        template = self.encoder.template
        if all(column.type != "categorical" for column in template.columns):
            encoder = clone(self.encoder).fit(self.X)
            if not encoder.learns_from_rows():
                self.X = encoder.transform(self.X)
                self.encoder = encoder
                self.is_encoded = True

    def fold(self, number: int) -> Fold:
        train, test = self.splits[number]
        if self.is_encoded:
            return Fold(self.X, self.y, train, test, self.fit_params, self.score_params)
        rows = np.concatenate([train, test])
        encoder = clone(self.encoder).fit(_safe_indexing(self.X, train))
        weights = None if self.weights is None else self.weights[rows]
        return Fold(
            X=encoder.transform(_safe_indexing(self.X, rows)),
            y=self.y[rows],
            train=np.arange(len(train)),
            test=np.arange(len(train), len(rows)),
            fit_params={} if weights is None else {self.weights_key: weights},
            score_params={} if weights is None else {"sample_weight": weights},
        )

    @property
    def fit_params(self) -> dict[str, Any]:
        return {} if self.weights is None else {self.weights_key: self.weights}

    @property
    def score_params(self) -> dict[str, Any]:
        return {} if self.weights is None else {"sample_weight": self.weights}


class TableSearch:
    """Making one checks all that can be checked before a real model is trained."""

    def __init__(
        self,
        workload: EstimatorWorkload,
        table: Table,
        data: DataSpec,
        section: SweepSection,
        job: Job,
        available_bytes: int,
        arrays: tuple[Any, Any] | None,
        run_check: RunCheck,
    ) -> None:
        """`job` has the fixed parameters, and the layout's threads and device.

        `arrays` are X and y, if they were given in Python. `run_check` runs the small fits.
        """
        self._workload, candidates = workload, Candidates(section)
        _refuse_ids(table)
        check_candidates(candidates, lambda params: workload.check_params([job_with(job, params)]))
        task = _task(workload, job.params, candidates, table.target, data, section)
        has_classes = task != "regression"
        self.labels = evaluation.own_labels(table.target) if has_classes else table.target.array
        classes = np.unique(self.labels).tolist() if has_classes else []
        self.estimator = workload.estimator(candidates[0], len(classes))
        prefix, final = last_step(self.estimator)
        self.wrapper = wrapper_for(final, self.labels, has_classes)
        # scikit-learn refuses fractions and dates as classes, so only the saved model sees them.
        needs_numbers = has_classes and self.labels.dtype.kind in "fM"
        self.saved_wrapper = NumberedClasses if needs_numbers else self.wrapper
        # Scoring text labels takes several times as long, and this estimator never sees them.
        coded = needs_numbers or (self.wrapper is NumberedClasses and self.labels.dtype.kind == "U")
        y = self.labels
        if coded:  # Narrow integers are quicker again.
            y = NumberedClasses.as_learned(y, y).astype(np.min_scalar_type(-len(classes)))

        scorer = None
        if section.scoring or data.positive is not None:
            scorer = evaluation.make_scorer(
                section.scoring or "accuracy", classes, data.positive, coded
            )
        if section.scoring:
            evaluation.check_scorer(section.scoring, scorer, y, task)
        # With `by`, each group has its own folds.
        splits = (
            [] if table.keys else evaluation.make_splits(section, y, has_classes, table.split_by)
        )
        if has_classes:
            evaluation.check_classes(scorer, y, classes, splits)

        X = _typed_frame(table.features) if table.matrix is None else table.matrix
        given, first = _given_frame(table, arrays), workload.estimator_params(candidates[0])
        encoders = encoders_for(table, data, self.estimator, first, given, available_bytes)
        if len(classes) == 2:
            evaluation.check_weighted_class(final.get_params() | first, classes, data.positive)
        self.folds = folds = TableFolds(
            X, y, _weights(table), f"{prefix}sample_weight", splits, encoders[0], 0
        )
        rows = sample_rows(X, y, has_classes)
        small_fits = SmallFits(
            self.estimator,
            self.wrapper,
            candidates,
            job,
            task,
            X=_safe_indexing(X, rows),
            given=None if given is None else given.iloc[rows],
            y=y[rows],
            fit_params={key: weights[rows] for key, weights in folds.fit_params.items()},
        )
        folds.encoder = encoders[run_check(partial(small_fits.choose_encoder, encoders))]
        if folds.encoder.like is not None:
            folds.X = given
        folds.size_bytes = encoded_bytes(table, folds.encoder.template)
        _require_memory(table, folds.size_bytes, available_bytes)
        self.summary = _summary(table, folds, task, len(classes), self.labels)
        if not table.keys:
            folds.encode_once()
        if not section.scoring:
            with located("sweep.scoring"):
                scorer = _own_score(self.estimator)
        self.scorer = scorer
        self.own_metric = None if section.scoring else _name_of_own_score(final)
        self.trainer = CrossValidation(
            self.estimator,
            folds,
            Scoring(scorer, error_score="raise", needs_only_predictions=True),
            wrapper=self.wrapper,
        )
        if section.early_stopping_rounds:
            with located("sweep", "."):
                self._stop_early(section.early_stopping_rounds, section, table.split_by)

    def _stop_early(self, patience: int, section: SweepSection, split_by: Values | None) -> None:
        folds = self.folds
        sample = map(self._workload.estimator_params, some_candidates(Candidates(section)))
        require_stoppable((build(self.estimator, params) for params in sample), folds.fit_params)
        if not section.key_columns:  # With `by`, each group has its own folds.
            rule = evaluation.folds_rule(section, split_by.array if split_by else None)
            stopping = EarlyStopping.on_folds(patience, self.estimator, folds.y, folds.splits, rule)
            stopping.require_every_fold()
            self.trainer.early_stopping = stopping

    def refit(self, params: dict[str, Any], rounds: int | None, cpus: int) -> tuple[Pipeline, Any]:
        """Return a candidate's Pipeline, fitted on all rows, and the features that it was given."""
        model = clone(self.estimator).set_params(**self._workload.estimator_params(params))
        if rounds:
            model.set_params(**params_for_rounds(model, rounds, self.labels))
        wrapped = self.saved_wrapper(model) if self.saved_wrapper else model
        encoder = self.folds.encoder
        X = self.folds.X
        if self.folds.is_encoded:
            X = X.copy()  # It may be the user's own matrix, and an estimator may write on it.
        else:
            encoder = clone(encoder)
            X = encoder.fit_transform(X)
        # Another process might be unable to import the experiment's own classes.
        with refitting([model], cpus), joblib.parallel_config(backend="threading"):
            wrapped.fit(X, self.labels, **self.folds.fit_params)
        return Pipeline([("encoder", encoder), ("model", wrapped)]), X


def _require_memory(table: Table, encoded_bytes: int, available_bytes: int) -> None:
    """Refuse a sweep that has no room even for one worker."""
    needed_bytes = sweep_bytes(len(table.target.array), len(table.features), encoded_bytes)
    require_memory("data: a sweep of this", needed_bytes, available_bytes, SAMPLE_REMEDY)


def _refuse_ids(table: Table) -> None:
    if ids := table.ids:
        names = listing([f'"{name}"' for name in ids], 20)
        raise InputError(
            f"data: nearly every row has its own value of {names}, as with an id, and a model "
            f"could learn the rows' order from that; set {Setting('drop', ids)} or, to train on "
            f"it, {Setting('keep', ids)}"
        )


def _task(
    workload: EstimatorWorkload,
    fixed: dict[str, Any],
    candidates: Sequence[dict[str, Any]],
    target: Values,
    data: DataSpec,
    section: SweepSection,
) -> Task:
    """The estimator or the objective decides, then `task`, the scorer, and last the values."""
    swept = (name for name in workload.task_params if name in section.params)
    deciding = [{name: value} for name in swept for value in _listed(section, name)]
    with located("workload"):
        needs = {
            workload.needs_classes(fixed | params)
            for params in deciding or some_candidates(candidates)[:1]
        }
    if len(needs) > 1:
        names = " and ".join(workload.task_params)
        raise InputError(f"sweep.params.{names}: some are for classes and some are not; split them")
    task, (needs_classes,) = data.task, needs
    if needs_classes is None and not task and evaluation.is_for_regression(section.scoring):
        needs_classes = False
    if needs_classes is False:
        task = "regression"
    elif needs_classes and task != "binary":
        task = "binary" if len(np.unique(target.array)) == 2 else "multiclass"
    with located("data"):
        _, task, _ = read_target(target, task)
    return task


def _listed(section: SweepSection, name: str) -> list[Any]:
    if not isinstance(values := section.params[name], list):
        raise InputError(f"sweep.params.{name}: this is no number, so give a list of values")
    return values


def _own_score(estimator: Any) -> Any:
    if not hasattr(estimator, "score"):
        raise InputError(f"a {type(estimator).__name__} has no score of its own; name one")
    return check_scoring(estimator)


def _name_of_own_score(estimator: Any) -> str:
    method = getattr(type(estimator), "score", None)
    names = {ClassifierMixin.score: "accuracy", RegressorMixin.score: "r2"}
    return names.get(method, f"{type(estimator).__name__}.score")


def _weights(table: Table) -> np.ndarray | None:
    if not (column := table.weights):
        return None
    if column.type == "categorical" or column.type == "date":
        raise InputError(f'data.weight: "{column.name}" does not hold numbers')
    if bad := int((~(column.array >= 0)).sum()):
        raise InputError(f'data.weight: "{column.name}" is missing or negative in {bad:,} rows')
    if not column.array.any():
        raise InputError(f'data.weight: "{column.name}" is 0 in every row')
    return column.array


def _typed_frame(features: Sequence[Values]) -> Any:
    names = unique_names(column.name for column in features)
    columns = dict(zip(names, map(Values.with_zone, features), strict=True))
    return pd.DataFrame(columns, copy=False)


def _given_frame(table: Table, arrays: tuple[Any, Any] | None) -> Any:
    """Return the table's features as the user's own DataFrame has them, if there is one."""
    if not arrays or not isinstance(frame := arrays[0], pd.DataFrame):
        return None
    names = {column.name for column in table.features}
    features = frame.loc[:, [str(label) in names for label in frame]]
    if table.dropped_rows:
        y = frame.rename(columns=str)[table.target.name] if arrays[1] is None else arrays[1]
        features = features[np.ravel(pd.notna(y))]
    return features if features.shape == (len(table.target.array), len(table.features)) else None


def _summary(
    table: Table, folds: TableFolds, task: Task, classes: int, y: np.ndarray
) -> DataSummary:
    template = folds.encoder.template
    columns = summarise_columns(table, template.categorical == "one-hot")
    order = table.split_by.array if table.split_by else None
    notes = ["The estimator takes no missing values, so each became its column's mean."]
    return DataSummary(
        rows=len(y),
        features=sum(column.features for column in columns) or template.width,
        task=task,
        classes=classes or None,
        fingerprint=fingerprint(folds.X, y, folds.weights, order),
        size_bytes=folds.size_bytes,
        target=table.target.name or None,
        columns=columns,
        dropped_rows=table.dropped_rows,
        notes=(*table.notes, *(notes if folds.encoder.fill else ())),
    )

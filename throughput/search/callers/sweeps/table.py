"""A sweep's search over the user's table: the task, the folds, the encoding and the final model.

The workload builds the estimator for a candidate, which is one combination of parameters. `section`
and `data` are the experiment's `[sweep]` and `[data]`. An encoder turns the table's columns into
the estimator's features. Small fits, on a few rows, choose which encoder is used.
"""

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
from throughput.search.training.sharing.planner import build_candidate
from throughput.units import listing
from throughput.workloads.base import EstimatorWorkload, Job

# Calls a function with the workload, in this process or in one that has loaded it too.
RunCheck = Callable[[Callable[[EstimatorWorkload], Any]], Any]


class TableFolds(Struct):
    """A table's rows and folds. Each fold's encoding has seen only its training rows.

    `weights_key` is the argument of `fit` that takes the weights, and `size_bytes` is the size of
    the encoded features.
    """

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
        """Return one fold's encoded data, with the positions of its training and test rows."""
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
        """The arguments of `fit` for all the rows: their weights, if there are any."""
        return {} if self.weights is None else {self.weights_key: self.weights}

    @property
    def score_params(self) -> dict[str, Any]:
        return {} if self.weights is None else {"sample_weight": self.weights}


class TableSearch:
    """The estimator, scorer, folds and trainer of a search over a table.

    Making one checks all that can be checked before a real model is trained. `labels` is the target
    as the user wrote it. `wrapper` is the class, if any, that goes round each of the search's
    models to number its classes or shift its target. `saved_wrapper` is the final model's.
    `own_metric` names what the estimator's own `score` measures, if no scoring is set.
    """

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
        """Check the search and set it up.

        `job` has the fixed parameters, and the layout's threads and device. `arrays` are X and y,
        if they were given in Python. `run_check` runs the small fits.
        """
        self._workload = workload
        candidates = Candidates(section)
        _refuse_ids(table)
        check_candidates(candidates, lambda params: workload.check_params([job_with(job, params)]))

        task = _decide_task(workload, job.params, candidates, table.target, data, section)
        has_classes = task != "regression"
        self.labels = (
            evaluation.original_labels(table.target) if has_classes else table.target.array
        )
        classes = np.unique(self.labels).tolist() if has_classes else []
        self.estimator = workload.estimator(candidates[0], len(classes))
        prefix, final_step = last_step(self.estimator)

        self.wrapper = wrapper_for(final_step, self.labels, has_classes)
        # scikit-learn refuses fractions and dates as classes, so only the saved model sees them.
        needs_numbers = has_classes and self.labels.dtype.kind in "fM"
        self.saved_wrapper = NumberedClasses if needs_numbers else self.wrapper
        # Scoring text labels takes several times as long, and this estimator never sees them.
        has_numbered_text = self.wrapper is NumberedClasses and self.labels.dtype.kind == "U"
        coded = needs_numbers or has_numbered_text
        y = self.labels
        if coded:  # Narrow integers are quicker again.
            y = NumberedClasses.as_learned(y, y).astype(np.min_scalar_type(-len(classes)))

        scorer = _checked_scorer(section, data, classes, coded, y, task)
        splits: list[evaluation.Rows] = []
        if not table.keys:  # With `by`, each group has its own folds.
            splits = evaluation.make_splits(section, y, has_classes, table.split_by)
        if has_classes:
            evaluation.check_classes(scorer, y, classes, splits)

        X = _typed_frame(table.features) if table.matrix is None else table.matrix
        given_frame = _given_frame(table, arrays)
        first_params = workload.estimator_params(candidates[0])
        encoders = encoders_for(
            table, data, self.estimator, first_params, given_frame, available_bytes
        )
        if len(classes) == 2:
            evaluation.check_weighted_class(
                final_step.get_params() | first_params, classes, data.positive
            )
        folds = TableFolds(
            X,
            y,
            weights=_checked_weights(table),
            weights_key=f"{prefix}sample_weight",
            splits=splits,
            encoder=encoders[0],  # This and the size are settled below, by the small fits.
            size_bytes=0,
        )
        self.folds = folds

        rows = sample_rows(X, y, has_classes)
        small_fits = SmallFits(
            self.estimator,
            self.wrapper,
            candidates,
            job,
            task,
            X=_safe_indexing(X, rows),
            given_frame=None if given_frame is None else given_frame.iloc[rows],
            y=y[rows],
            fit_params={key: weights[rows] for key, weights in folds.fit_params.items()},
        )
        encoder_number = run_check(partial(small_fits.choose_encoder, encoders))
        folds.encoder = encoders[encoder_number]
        if folds.encoder.like is not None:  # It takes the user's own DataFrame.
            folds.X = given_frame
        folds.size_bytes = encoded_bytes(table, folds.encoder.template)
        _require_memory(table, folds.size_bytes, available_bytes)
        self.summary = _summary(table, folds, task, len(classes), self.labels)
        if not table.keys:
            folds.encode_once()

        if not section.scoring:
            with located("sweep.scoring"):
                scorer = _default_scorer(self.estimator)
        self.scorer = scorer
        self.own_metric = None if section.scoring else _name_of_own_score(final_step)
        self.trainer = CrossValidation(
            self.estimator,
            folds,
            Scoring(scorer, error_score="raise", needs_only_predictions=True),
            wrapper=self.wrapper,
        )
        if section.early_stopping_rounds:
            with located("sweep", "."):
                self._set_up_early_stopping(section.early_stopping_rounds, section, table.split_by)

    def _set_up_early_stopping(
        self, patience: int, section: SweepSection, split_by: Values | None
    ) -> None:
        """Check that the candidates can stop early, and have the trainer do so.

        `patience` is the number of rounds without a gain after which a fit stops.
        """
        folds = self.folds
        sample = map(self._workload.estimator_params, some_candidates(Candidates(section)))
        require_stoppable(
            (build_candidate(self.estimator, params) for params in sample), folds.fit_params
        )
        if not section.key_columns:  # With `by`, each group has its own folds.
            rule = evaluation.folds_rule(section, split_by.array if split_by else None)
            stopping = EarlyStopping.on_folds(patience, self.estimator, folds.y, folds.splits, rule)
            stopping.require_every_fold()
            self.trainer.early_stopping = stopping

    def refit(self, params: dict[str, Any], rounds: int | None, cpus: int) -> tuple[Pipeline, Any]:
        """Return a candidate's Pipeline, fitted on all rows, and the features that it was given.

        `rounds` is the number of rounds that early stopping chose, or None.
        """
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
        # `refitting` lends the fit `cpus` threads, if that can't change the model. joblib must use
        # threads too: another process might be unable to import the experiment's own classes.
        with refitting([model], cpus), joblib.parallel_config(backend="threading"):
            wrapped.fit(X, self.labels, **self.folds.fit_params)
        return Pipeline([("encoder", encoder), ("model", wrapped)]), X


def _require_memory(table: Table, encoded_bytes: int, available_bytes: int) -> None:
    """Refuse a sweep that has no room even for one worker."""
    needed_bytes = sweep_bytes(len(table.target.array), len(table.features), encoded_bytes)
    require_memory("data: a sweep of this", needed_bytes, available_bytes, SAMPLE_REMEDY)


def _refuse_ids(table: Table) -> None:
    """Refuse a table with columns that look like ids, until the user drops or keeps them."""
    ids = table.ids
    if ids:
        names = listing([f'"{name}"' for name in ids], 20)
        raise InputError(
            f"data: nearly every row has its own value of {names}, as with an id, and a model "
            f"could learn the rows' order from that; set {Setting('drop', ids)} or, to train on "
            f"it, {Setting('keep', ids)}"
        )


def _decide_task(
    workload: EstimatorWorkload,
    fixed: dict[str, Any],
    candidates: Sequence[dict[str, Any]],
    target: Values,
    data: DataSpec,
    section: SweepSection,
) -> Task:
    """Decide whether a search is regression, binary or multiclass.

    The estimator or its objective decides first, then `data.task`, then the scorer, and last the
    target's values. `fixed` are the parameters that are not swept.
    """
    # `task_params` are those that can decide it, such as `objective`. Each swept value must agree.
    swept = (name for name in workload.task_params if name in section.params)
    deciding = [{name: value} for name in swept for value in _swept_values(section, name)]
    with located("workload"):
        answers = {
            workload.needs_classes(fixed | params)
            for params in deciding or some_candidates(candidates)[:1]
        }
    if len(answers) > 1:
        names = " and ".join(workload.task_params)
        raise InputError(f"sweep.params.{names}: some are for classes and some are not; split them")

    (needs_classes,) = answers  # It is None if the estimator can do either.
    task = data.task
    if needs_classes is None and not task and evaluation.is_for_regression(section.scoring):
        needs_classes = False
    if needs_classes is False:
        task = "regression"
    elif needs_classes and task != "binary":
        task = "binary" if len(np.unique(target.array)) == 2 else "multiclass"
    with located("data"):
        _, task, _ = read_target(target, task)
    return task


def _swept_values(section: SweepSection, name: str) -> list[Any]:
    """Return the list of values that a parameter is swept over, and refuse a range."""
    values = section.params[name]
    if not isinstance(values, list):
        raise InputError(f"sweep.params.{name}: this is no number, so give a list of values")
    return values


def _checked_scorer(
    section: SweepSection,
    data: DataSpec,
    classes: Sequence[Any],
    coded: bool,
    y: np.ndarray,
    task: Task,
) -> Any:
    """Return the scorer that the section names, once it has been tried on the target `y`.

    If none is named, return None or, to have `data.positive` checked, a scorer of accuracy. With
    `coded`, `y` has the classes' numbers and not their labels.
    """
    if not section.scoring and data.positive is None:
        return None
    scorer = evaluation.make_scorer(section.scoring or "accuracy", classes, data.positive, coded)
    if section.scoring:
        evaluation.check_scorer(section.scoring, scorer, y, task)
    return scorer


def _default_scorer(estimator: Any) -> Any:
    """Return a scorer that calls the estimator's own `score`, which it must have."""
    if not hasattr(estimator, "score"):
        raise InputError(f"a {type(estimator).__name__} has no score of its own; name one")
    return check_scoring(estimator)


def _name_of_own_score(estimator: Any) -> str:
    """Name what an estimator's `score` measures: "accuracy", "r2", or else the method itself."""
    method = getattr(type(estimator), "score", None)
    names = {ClassifierMixin.score: "accuracy", RegressorMixin.score: "r2"}
    return names.get(method, f"{type(estimator).__name__}.score")


def _checked_weights(table: Table) -> np.ndarray | None:
    """Return the rows' weights, or None if there are none. Refuse any that can't be used."""
    column = table.weights
    if not column:
        return None
    if column.type == "categorical" or column.type == "date":
        raise InputError(f'data.weight: "{column.name}" does not hold numbers')
    is_usable = column.array >= 0  # It is false for NaN too.
    bad_rows = int((~is_usable).sum())
    if bad_rows:
        raise InputError(
            f'data.weight: "{column.name}" is missing or negative in {bad_rows:,} rows'
        )
    if not column.array.any():
        raise InputError(f'data.weight: "{column.name}" is 0 in every row')
    return column.array


def _typed_frame(features: Sequence[Values]) -> Any:
    """Return the features as a DataFrame with unique names, and dates in their time zones."""
    names = unique_names(column.name for column in features)
    columns = dict(zip(names, map(Values.with_zone, features), strict=True))
    return pd.DataFrame(columns, copy=False)


def _given_frame(table: Table, arrays: tuple[Any, Any] | None) -> Any:
    """Return the table's features as the user's own DataFrame has them.

    A Pipeline's steps may have been written for those columns' own types. `arrays` are the X and y
    that were given in Python. Return None if X was no DataFrame, or if its rows and columns can't
    be matched with the table's.
    """
    if not arrays:
        return None
    frame, y = arrays
    if not isinstance(frame, pd.DataFrame):
        return None

    names = {column.name for column in table.features}
    features = frame.loc[:, [str(label) in names for label in frame]]
    if table.dropped_rows:  # Those are the rows with no target.
        if y is None:
            y = frame.rename(columns=str)[table.target.name]
        features = features[np.ravel(pd.notna(y))]

    table_shape = (len(table.target.array), len(table.features))
    return features if features.shape == table_shape else None


def _summary(
    table: Table, folds: TableFolds, task: Task, classes: int, y: np.ndarray
) -> DataSummary:
    """Describe the data as the models will see it. `classes` is their number, or 0."""
    template = folds.encoder.template
    columns = summarise_columns(table, template.categorical == "one-hot")
    split_by = table.split_by.array if table.split_by else None
    notes = list(table.notes)
    if folds.encoder.fill:
        notes.append("The estimator takes no missing values, so each became its column's mean.")
    return DataSummary(
        rows=len(y),
        features=sum(column.features for column in columns) or template.width,
        task=task,
        classes=classes or None,
        fingerprint=fingerprint(folds.X, y, folds.weights, split_by),
        size_bytes=folds.size_bytes,
        target=table.target.name or None,
        columns=columns,
        dropped_rows=table.dropped_rows,
        notes=tuple(notes),
    )

"""`throughput.PerGroup`.

A group is the rows with the same values in the columns of `by`, and those values are its key. A
`Partition` divides rows into numbered groups. The model of all rows predicts for any group that has
no model. Its number is `ALL_ROWS`, and its key in `models_` is None.
"""

import os
import pickle
import warnings
from collections.abc import Hashable
from copy import deepcopy
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import sklearn
from scipy import sparse
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from throughput.api.estimators import ChoosesWorkers, cache_folder, checked_early_stopping_rounds
from throughput.api.workers import machine_and_layout
from throughput.data.columns import unique_names
from throughput.data.frames import FrameKind, as_pandas
from throughput.data.groups import (
    Partition,
    as_rows,
    is_for_each_row,
    split_params,
    with_known_keys,
)
from throughput.data.new_rows import TrainedColumns, as_trained, trained_columns
from throughput.errors import InputError, suggest
from throughput.machine.environment import restoring_environment
from throughput.migrations import PerGroupDefaults
from throughput.models.group_models import UNSEEN, GroupModels, key_text
from throughput.models.libraries import library_of
from throughput.models.model_file import StoredModels
from throughput.models.targets import estimator_has
from throughput.records.layout import Layout
from throughput.records.run import ALL_ROWS, GroupFitted
from throughput.units import listing, plural
from throughput.workloads.given_frames import may_need_its_frame
from throughput.workloads.layout_params import parts_of

if TYPE_CHECKING:
    from throughput.search.callers.groups.per_group import GroupFits


class PerGroup(ChoosesWorkers, PerGroupDefaults, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """Fit a copy of an estimator on each group of a DataFrame's rows, on every CPU.

    A row is predicted by its group's model. If its group was too small, failed or is new, it is
    predicted by one model of all rows.

    Parameters
    ----------
    estimator : estimator
        Any estimator or Pipeline with scikit-learn's interface. To choose each group's own
        parameters, give a search such as `GridSearchCV`.
    by : column name or list of them
        The columns whose values are a group's key. The models don't see them.
    min_rows : int, default 1
        A group with fewer rows gets no model of its own.
    fallback : bool, default True
        Whether to train the model of all rows. Without it, a row that needs it is an error.
    cache : str or path, optional
        A folder that keeps each model as it is finished, so that a later fit trains only the groups
        whose rows have changed or that are missing.
    layout : Layout or str, optional
        The workers, threads and GPUs to train on, as in "8x2". By default, a worker for each CPU.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to train on: a client, an address or a scheduler file.
    verbose : int, default 0
        1 shows a progress bar.
    early_stopping_rounds : int, optional
        Finds each boosted model's number of rounds: those after which the last 15% of its rows
        have not gained for so many more. The model is then trained on all of its rows.

    Attributes
    ----------
    models_ : mapping
        Each group's model, which is loaded when it is asked for. A key is a tuple if `by` is a
        list, and a missing value in it is None.
    results_ : DataFrame
        A row for each group: the columns of `by`, `rows`, `seconds`, `status` ("ok", "small" or
        "failed"), `error`, which has a failure's traceback, and `cached`. With a search it also has
        the `score` and the `params` of the best candidate, and with early stopping the `rounds`.
    fallback_model_ : estimator or None
        The model of all rows.
    classes_ : ndarray
        For a classifier, the classes of all rows. With several targets, it is a list of those.

    Examples
    --------
    >>> import pandas as pd
    >>> import throughput
    >>> from sklearn.linear_model import LinearRegression
    >>> X = pd.DataFrame({"store": ["a", "a", "b", "b"], "price": [1, 2, 1, 2]})
    >>> model = throughput.PerGroup(LinearRegression(), by="store").fit(X, [10, 8, 30, 20])
    >>> model.predict(pd.DataFrame({"store": ["b", "a"], "price": [3, 3]})).round().tolist()
    [10.0, 6.0]
    """

    def __init__(
        self,
        estimator: Any,
        by: Any,
        *,
        min_rows: int = 1,
        fallback: bool = True,
        cache: str | os.PathLike[str] | None = None,
        layout: Layout | str | None = None,
        scheduler: Any = None,
        verbose: int = 0,
        early_stopping_rounds: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.by = by
        self.min_rows = min_rows
        self.fallback = fallback
        self.cache = cache
        self.layout = layout
        self.scheduler = scheduler
        self.verbose = verbose
        self.early_stopping_rounds = early_stopping_rounds

    def __sklearn_tags__(self) -> Any:
        """Return the estimator's tags, but refuse sparse input, which has no columns of `by`."""
        tags = deepcopy(get_tags(self.estimator))
        tags.input_tags.sparse = False
        return tags

    def get_metadata_routing(self) -> Any:
        """Tell scikit-learn that `fit` passes on what the estimator has asked for."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        mapping = MethodMapping().add(caller="fit", callee="fit")
        return router.add(estimator=self.estimator, method_mapping=mapping)

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit a model for each group. One that fails is warned of, and the rest go on.

        Parameters
        ----------
        X : DataFrame
            The features, and the columns of `by`.
        y : array-like, optional
            The target.
        **params
            Passed to each model's `fit`. Of one with a value for each row, such as
            `sample_weight`, a model gets those of its own rows. An `eval_set` must have the
            columns of `by`, and is divided too.

        Returns
        -------
        self
            The fitted estimator.
        """
        # These are imported only here, so that a process which only predicts starts sooner.
        from throughput.search.callers.groups.estimators import FitOptions
        from throughput.search.callers.groups.per_group import GroupFits
        from throughput.search.engine.driver import Where

        if not isinstance(self.min_rows, Integral) or self.min_rows < 1:
            raise InputError(f"min_rows: {self.min_rows!r} is not a whole number above zero")
        # A polars or Arrow frame is divided as pandas. Its kind is noted, so that an estimator that
        # may depend on it gets each group's rows in that kind again.
        frame_kind = FrameKind.of(X) if may_need_its_frame(self.estimator) else None
        options = FitOptions(frame_kind, checked_early_stopping_rounds(self.early_stopping_rounds))

        X = as_pandas(X)
        partition = self._partition(X)
        features = X.drop(columns=self._columns)
        y = self._checked_target(y, len(X))
        params = self._checked_fit_params(params, len(X))
        _require_columns(X, list(features))  # This refuses two columns of one name.
        columns = trained_columns(features)

        def divide(rows: Any) -> tuple[Partition, Any]:
            """Return the groups and the features of other rows, such as an `eval_set`'s."""
            rows = as_pandas(rows)
            their_partition = self._partition_like(rows, partition.kinds)
            their_partition = with_known_keys(their_partition, partition.keys, self._columns)
            return their_partition, _features_as_trained(rows, columns)

        groups = self._groups_to_train(partition)
        with restoring_environment():  # Libraries may add to `os.environ` as they load.
            machine, layout = machine_and_layout(self.layout, self.scheduler)
            where = Where(machine, layout, self.scheduler)
            data = {"X": features} if y is None else {"X": features, "y": y}
            fits = GroupFits(clone(self.estimator), data, params, partition, divide, where, options)
            fits.train(groups, cache_folder(self.cache), self.verbose)

        failures = [fits.records[group] for group in groups if fits.records[group].error]
        if failures:
            message = _failure_message(failures, partition)
            if not fits.spans:  # No model was trained at all.
                raise InputError(message)
            warnings.warn(message, FitFailedWarning, stacklevel=2)

        self._set_fitted_attributes(X, partition, fits, self._classes_of(y))
        self._trained_columns = columns
        self._frame_kind = frame_kind
        return self

    @available_if(estimator_has("predict"))  # type: ignore[untyped-decorator]
    def predict(self, X: Any, **params: Any) -> Any:
        """Predict each row with its group's model.

        Parameters
        ----------
        X : DataFrame
            The columns that `fit` was given, in any order. They are converted to the types that
            they had then.
        **params
            Passed to each model's method, and divided if they have a value for each row. xgboost
            also takes those of its booster, such as `pred_contribs`.

        Returns
        -------
        ndarray
            A prediction for each row, in order.
        """
        return self._answers("predict", X, params)

    @available_if(estimator_has("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, **params: Any) -> Any:
        """As `predict`, for the chance of each of `classes_`. One that a group lacked has 0."""
        return self._answers("predict_proba", X, params)

    @available_if(estimator_has("predict_log_proba"))  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any, **params: Any) -> Any:
        """As `predict_proba`, for the logarithms."""
        return self._answers("predict_log_proba", X, params)

    @available_if(estimator_has("decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any, **params: Any) -> Any:
        """As `predict`, for decisions. A class that a group lacked has float32's least value."""
        return self._answers("decision_function", X, params)

    @available_if(estimator_has("score_samples"))  # type: ignore[untyped-decorator]
    def score_samples(self, X: Any, **params: Any) -> Any:
        """As `predict`, for each row's likelihood or its score as an outlier."""
        return self._answers("score_samples", X, params)

    @available_if(estimator_has("transform"))  # type: ignore[untyped-decorator]
    def transform(self, X: Any, **params: Any) -> Any:
        """As `predict`, for the transformed rows. Every group's must have the same columns."""
        return self._answers("transform", X, params)

    @available_if(estimator_has("transform"))  # type: ignore[untyped-decorator]
    def fit_transform(self, X: Any, y: Any = None, **params: Any) -> Any:
        """Call `fit`, and then `transform` on the same rows."""
        if any(isinstance(part, TargetEncoder) for part in parts_of(self.estimator).values()):
            raise InputError(
                "a TargetEncoder would give each row its own target; put it in one Pipeline with "
                "the model, and give that to PerGroup"
            )
        return self.fit(X, y, **params).transform(X)

    @available_if(estimator_has("set_output"))  # type: ignore[untyped-decorator]
    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose what `transform` returns after the next `fit`, as in scikit-learn."""
        self.estimator.set_output(transform=transform)
        return self

    def fallback_reasons(self, X: Any) -> np.ndarray:
        """Say which rows the model of all rows predicts, and why.

        Parameters
        ----------
        X : DataFrame
            Rows with the columns of `by`.

        Returns
        -------
        ndarray of shape (rows,)
            "small", "failed" or "unseen", or None for a row whose group has a model.
        """
        check_is_fitted(self)
        return self._groups.fallback_reasons(self._partition_as_trained(as_pandas(X)))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of a classifier, or else R², over all rows."""
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    @property
    def fallback_model_(self) -> Any:
        """The model of all rows, loaded afresh, or None if there is none."""
        return self.models_.load(None) if self.models_.has(None) else None

    @property
    def _columns(self) -> list[Hashable]:
        """The columns of `by`, always as a list."""
        return list(self.by) if isinstance(self.by, list | tuple) else [self.by]

    @property
    def _groups(self) -> GroupModels:
        """The fitted models as one object, which sends each new row to its group's model."""
        classes = getattr(self, "classes_", None)
        return GroupModels(self.models_, self._without_model, classes, self._frame_kind)

    def _partition(self, X: Any) -> Partition:
        """Check that X is a DataFrame with the columns of `by`, and divide its rows by those."""
        if not isinstance(X, pd.DataFrame):
            kind = "sparse matrix" if sparse.issparse(X) else type(X).__name__
            raise InputError(f"X is a {kind}; give a DataFrame, with the columns of by")
        if not self._columns or not all(isinstance(name, Hashable) for name in self._columns):
            raise InputError("by: give a column's name, or a list of names")
        _require_columns(X, self._columns)
        if not len(X):
            raise InputError("X has no rows")
        return Partition.by([X[name] for name in self._columns])

    def _checked_target(self, y: Any, rows: int) -> Any:
        """Return the target in a form that can be divided by rows, once it is seen to be usable."""
        if y is None:
            return None
        y = as_rows(y)
        if not is_for_each_row(y, rows):
            raise InputError(f"X has {rows:,} rows, but y has the shape {np.shape(y)}")
        if not is_classifier(self.estimator):
            return y

        if y.shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        if y.ndim != 1:
            return y

        gaps = int(pd.isna(y).sum())
        if gaps:
            raise InputError(f"y is missing in {plural(gaps, 'row')}; leave those out")
        # A group of one class never reaches the estimator's own check for fractional labels.
        # `library_of` limits this to scikit-learn, xgboost and LightGBM: CatBoost takes fractions.
        if np.asarray(y).dtype.kind == "f" and library_of(self.estimator):
            check_classification_targets(y)
        return y

    def _checked_fit_params(self, params: dict[str, Any], rows: int) -> dict[str, Any]:
        """Return what to pass to each model's `fit`: with routing, only what it has asked for."""
        weights = params.get("sample_weight")
        if weights is not None and np.size(weights) not in (1, rows):
            raise InputError(f"X has {rows:,} rows, but sample_weight has {np.size(weights):,}")
        if sklearn.get_config()["enable_metadata_routing"]:
            return dict(process_routing(self, "fit", **params)["estimator"]["fit"])
        return params

    def _groups_to_train(self, partition: Partition) -> list[int]:
        """Return the numbers of the groups that have enough rows, and `ALL_ROWS` for a fallback."""
        groups = [group for group, rows in enumerate(partition.sizes) if rows >= self.min_rows]
        if self.fallback:
            groups.append(ALL_ROWS)
        if not groups:
            raise InputError(f"min_rows: no group has {self.min_rows:,} rows")
        return groups

    def _classes_of(self, y: Any) -> Any:
        """Return a classifier's sorted classes (a list of arrays for several targets), or None."""
        if y is None or sparse.issparse(y) or not is_classifier(self.estimator):
            return None
        if y.ndim == 1:
            return np.unique(y)
        return [np.unique(target) for target in np.asarray(y).T]

    def _partition_as_trained(self, X: Any) -> Partition:
        """Divide new rows into groups, with each key spelled as it was in training.

        For example, a 32-bit float becomes the 64-bit key that training had.
        """
        partition = self._partition_like(X, self._key_kinds)
        return self._groups.with_trained_keys(partition, self._columns)

    def _partition_like(self, X: Any, kinds: list[set[str]]) -> Partition:
        """Divide new rows into groups. `kinds` has the kinds of value in each trained key column.

        A column with none of those kinds is refused, since its keys would all pass for new groups.
        """
        partition = self._partition(X)
        for name, trained, new in zip(self._columns, kinds, partition.kinds, strict=True):
            if trained and new and trained.isdisjoint(new):
                raise InputError(
                    f'column "{name}" held {listing(sorted(trained))} in training, but holds '
                    f"{listing(sorted(new))} here; convert it"
                )
        return partition

    def _set_fitted_attributes(
        self, X: Any, partition: Partition, fits: "GroupFits", classes: Any
    ) -> None:
        """Keep the models, the results and what is needed to route new rows to their groups.

        `fits` has a record of each group that was tried, and a span for each model: its place in
        `fits.file`. `classes` is None unless the estimator is a classifier.
        """
        self.models_ = StoredModels(has_plain_keys=not isinstance(self.by, list | tuple))
        for group, span in sorted(fits.spans.items()):
            key = None if group == ALL_ROWS else partition.keys[group]
            self.models_.add(key, fits.file, span)

        self._key_kinds = partition.kinds
        records = [fits.records.get(group) for group in range(len(partition.keys))]
        statuses = [_status_of(record) for record in records]
        pairs = zip(partition.keys, statuses, strict=True)
        self._without_model = {key: status for key, status in pairs if status != "ok"}

        errors = [(record.traceback or record.error) if record else None for record in records]
        results = {
            "rows": partition.sizes,
            "seconds": [record.seconds if record else 0.0 for record in records],
            "status": statuses,
            "error": pd.Series(errors, dtype=object),
            "cached": [group in fits.cached for group in range(len(records))],
            **_choice_columns(records),
        }
        self.results_ = self._with_key_columns(results, X, partition)

        self.feature_names_in_ = np.array(X.columns, object)
        self.n_features_in_ = X.shape[1]
        if classes is not None:
            self.classes_ = classes
        elif hasattr(self, "classes_"):  # It is left from an earlier fit.
            del self.classes_

    def _with_key_columns(self, results: dict[str, Any], X: Any, partition: Partition) -> Any:
        """Return a DataFrame with a row for each group: its key, and then the columns of `results`.

        A column of the key is renamed if a result has its name.
        """
        # `order` lists the rows group by group, and `bounds` has where each group starts in it.
        first_rows = partition.order[partition.bounds[:-1]]
        keys = X[self._columns].iloc[first_rows].reset_index(drop=True)
        if results.keys() & set(self._columns):
            all_names = unique_names([*results, *map(str, self._columns)])
            keys.columns = all_names[len(results) :]
        return keys.assign(**results)

    def _answers(self, method: str, X: Any, params: dict[str, Any]) -> Any:
        """Call a method of each row's model, such as "predict", and warn of rows in new groups."""
        if "models_" not in vars(self):  # The check alone would be a tenth of one row's time.
            check_is_fitted(self)

        X = as_pandas(X)
        partition = self._partition_as_trained(X)
        names = [name for name in self.feature_names_in_ if name not in self._columns]
        features = _columns_of(X, names)
        if self._trained_columns:  # A model that was pickled by 0.2.0 has no record of their types.
            features = as_trained(features, self._trained_columns)

        params_by_row, other_params = split_params(params, len(X))
        (answers,) = self._groups.answers(
            [method], features, partition, other_params, params_by_row
        )

        unseen_rows = int((self._groups.fallback_reasons(partition) == UNSEEN).sum())
        if unseen_rows:
            warnings.warn(
                f"The model of all rows predicted {plural(unseen_rows, 'row')} whose group "
                "training never saw. fallback_reasons(X) says which.",
                stacklevel=3,
            )
        return answers


def _status_of(record: GroupFitted | None) -> str:
    """Return a group's `status` in `results_`. A group that was too small has no record."""
    if record is None:
        return "small"
    return "failed" if record.error else "ok"


def _choice_columns(records: list[GroupFitted | None]) -> dict[str, Any]:
    """Return the columns of `results_` for what a search or early stopping chose, if either did.

    A record's `exact_params` is the pickle of the best parameters that its group's search found.
    """
    columns = {}
    pickled_params = [record.exact_params if record else None for record in records]
    if any(pickled_params):
        scores = [record.score if record else None for record in records]
        params = [pickle.loads(pickled) if pickled else None for pickled in pickled_params]
        columns["score"] = pd.Series(scores, dtype=float)
        columns["params"] = pd.Series(params, dtype=object)

    rounds = [record.rounds if record else None for record in records]
    if any(rounds):
        columns["rounds"] = pd.Series(rounds, dtype="Int64")
    return columns


def _require_columns(X: Any, names: list[Hashable]) -> None:
    """Refuse a DataFrame unless it has exactly one column with each of these names."""
    for name in names:
        if name not in X.columns:
            raise InputError(f'X has no column "{name}"; {suggest(str(name), map(str, X.columns))}')
        if not isinstance(X.columns.get_loc(name), Integral):
            raise InputError(f'X has several columns called "{name}"; rename them')


def _columns_of(X: Any, names: list[Hashable]) -> Any:
    """Return the named columns of a DataFrame, in that order."""
    _require_columns(X, names)
    # pandas takes columns by their positions in half the time that it needs for names.
    return X.take([X.columns.get_loc(name) for name in names], axis=1)


def _features_as_trained(X: Any, columns: TrainedColumns) -> Any:
    """Return the training columns of a DataFrame, converted to the types that they had then."""
    return as_trained(_columns_of(X, list(columns)), columns)


def _failure_message(failures: list[GroupFitted], partition: Partition) -> str:
    """Return a message that names the groups which failed, with the first one's traceback."""
    names = [
        "the model of all rows" if fit.group == ALL_ROWS else key_text(partition.keys[fit.group])
        for fit in failures
    ]
    return (
        f"{plural(len(failures), 'model')} failed: {listing(names, 10)}. The first failed with:\n"
        f"{failures[0].traceback or failures[0].error}"
    )

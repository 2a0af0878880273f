"""`throughput.PerGroup`."""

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

from throughput.api.estimators import ChoosesWorkers, cache_folder, checked_patience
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
from throughput.machine.environment import environment_kept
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
        frame_kind = FrameKind.of(X) if may_need_its_frame(self.estimator) else None
        options = FitOptions(frame_kind, checked_patience(self.early_stopping_rounds))
        X = as_pandas(X)
        partition = self._partition(X)
        features = X.drop(columns=self._columns)
        y = self._checked_target(y, len(X))
        weights = params.get("sample_weight")
        if weights is not None and np.size(weights) not in (1, len(X)):
            raise InputError(f"X has {len(X):,} rows, but sample_weight has {np.size(weights):,}")
        if sklearn.get_config()["enable_metadata_routing"]:
            params = dict(process_routing(self, "fit", **params)["estimator"]["fit"])
        _require_columns(X, list(features))
        columns = trained_columns(features)

        def divide(rows: Any) -> tuple[Partition, Any]:
            rows = as_pandas(rows)
            own = self._partition_like(rows, partition.kinds)
            return with_known_keys(own, partition.keys, self._columns), _features(rows, columns)

        groups = [n for n, rows in enumerate(partition.sizes) if rows >= self.min_rows]
        groups += [ALL_ROWS] if self.fallback else []
        if not groups:
            raise InputError(f"min_rows: no group has {self.min_rows:,} rows")
        with environment_kept():
            where = Where(*machine_and_layout(self.layout, self.scheduler), self.scheduler)
            data = {"X": features} if y is None else {"X": features, "y": y}
            fits = GroupFits(clone(self.estimator), data, params, partition, divide, where, options)
            fits.train(groups, cache_folder(self.cache), self.verbose)
        if failures := [fits.records[group] for group in groups if fits.records[group].error]:
            message = _failure_message(failures, partition)
            if not fits.spans:
                raise InputError(message)
            warnings.warn(message, FitFailedWarning, stacklevel=2)

        self._keep(X, partition, fits, self._classes_in(y))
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
        return self.models_.load(None) if self.models_.has(None) else None

    @property
    def _columns(self) -> list[Hashable]:
        return list(self.by) if isinstance(self.by, list | tuple) else [self.by]

    @property
    def _groups(self) -> GroupModels:
        classes = getattr(self, "classes_", None)
        return GroupModels(self.models_, self._without_model, classes, self._frame_kind)

    def _partition(self, X: Any) -> Partition:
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
        if y is None:
            return None
        y = as_rows(y)
        if not is_for_each_row(y, rows):
            raise InputError(f"X has {rows:,} rows, but y has the shape {np.shape(y)}")
        if not is_classifier(self.estimator):
            return y
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        if y.ndim == 1 and (gaps := int(pd.isna(y).sum())):
            raise InputError(f"y is missing in {plural(gaps, 'row')}; leave those out")
        # A group of one class never reaches the estimator's own check. CatBoost takes fractions.
        if y.ndim == 1 and np.asarray(y).dtype.kind == "f" and library_of(self.estimator):
            check_classification_targets(y)
        return y

    def _classes_in(self, y: Any) -> Any:
        if y is None or sparse.issparse(y) or not is_classifier(self.estimator):
            return None
        return np.unique(y) if y.ndim == 1 else list(map(np.unique, np.asarray(y).T))

    def _partition_as_trained(self, X: Any) -> Partition:
        partition = self._partition_like(X, self._key_kinds)
        return self._groups.with_trained_keys(partition, self._columns)

    def _partition_like(self, X: Any, kinds: list[set[str]]) -> Partition:
        """Keys of another type would all pass for new groups."""
        partition = self._partition(X)
        for name, before, now in zip(self._columns, kinds, partition.kinds, strict=True):
            if before and now and not before & now:
                raise InputError(
                    f'column "{name}" held {listing(sorted(before))} in training, but holds '
                    f"{listing(sorted(now))} here; convert it"
                )
        return partition

    def _keep(self, X: Any, partition: Partition, fits: "GroupFits", classes: Any) -> None:
        """Set the fitted attributes."""
        self.models_ = StoredModels(has_plain_keys=not isinstance(self.by, list | tuple))
        for group, span in sorted(fits.spans.items()):
            self.models_.add(None if group == ALL_ROWS else partition.keys[group], fits.file, span)
        self._key_kinds = partition.kinds
        records = [fits.records.get(group) for group in range(len(partition.keys))]
        statuses = ["small" if not own else "failed" if own.error else "ok" for own in records]
        pairs = zip(partition.keys, statuses, strict=True)
        self._without_model = {key: status for key, status in pairs if status != "ok"}

        results = {
            "rows": partition.sizes,
            "seconds": [own.seconds if own else 0.0 for own in records],
            "status": statuses,
            "error": pd.Series(
                [own and (own.traceback or own.error) for own in records], dtype=object
            ),
            "cached": [group in fits.cached for group in range(len(records))],
            **_choices(records),
        }
        keys = X[self._columns].iloc[partition.order[partition.bounds[:-1]]].reset_index(drop=True)
        if results.keys() & set(self._columns):
            keys.columns = unique_names([*results, *map(str, self._columns)])[len(results) :]
        self.results_ = keys.assign(**results)
        self.feature_names_in_, self.n_features_in_ = np.array(X.columns, object), X.shape[1]
        if classes is not None:
            self.classes_ = classes
        elif hasattr(self, "classes_"):
            del self.classes_

    def _answers(self, method: str, X: Any, params: dict[str, Any]) -> Any:
        if "models_" not in vars(self):  # The check alone would be a tenth of one row's time.
            check_is_fitted(self)
        X = as_pandas(X)
        partition = self._partition_as_trained(X)
        names = [name for name in self.feature_names_in_ if name not in self._columns]
        features = _columns_of(X, names)
        if self._trained_columns:
            features = as_trained(features, self._trained_columns)
        by_row, others = split_params(params, len(X))
        (answers,) = self._groups.answers([method], features, partition, others, by_row)
        if unseen := int((self._groups.fallback_reasons(partition) == UNSEEN).sum()):
            warnings.warn(
                f"The model of all rows predicted {plural(unseen, 'row')} whose group training "
                "never saw. fallback_reasons(X) says which.",
                stacklevel=3,
            )
        return answers


def _choices(records: list[GroupFitted | None]) -> dict[str, Any]:
    """Return the columns of `results_` for what a search or early stopping chose."""
    columns = {}
    chosen = [own and own.exact_params for own in records]
    if any(chosen):
        columns["score"] = pd.Series([own and own.score for own in records], dtype=float)
        columns["params"] = pd.Series([own and pickle.loads(own) for own in chosen], dtype=object)
    rounds = [own and own.rounds for own in records]
    if any(rounds):
        columns["rounds"] = pd.Series(rounds, dtype="Int64")
    return columns


def _require_columns(X: Any, names: list[Hashable]) -> None:
    for name in names:
        if name not in X.columns:
            raise InputError(f'X has no column "{name}"; {suggest(str(name), map(str, X.columns))}')
        if not isinstance(X.columns.get_loc(name), Integral):
            raise InputError(f'X has several columns called "{name}"; rename them')


def _columns_of(X: Any, names: list[Hashable]) -> Any:
    """pandas takes columns by their positions in half the time that it needs for names."""
    _require_columns(X, names)
    return X.take([X.columns.get_loc(name) for name in names], axis=1)


def _features(X: Any, columns: TrainedColumns) -> Any:
    return as_trained(_columns_of(X, list(columns)), columns)


def _failure_message(failures: list[GroupFitted], partition: Partition) -> str:
    names = [
        "the model of all rows" if own.group == ALL_ROWS else key_text(partition.keys[own.group])
        for own in failures
    ]
    return (
        f"{plural(len(failures), 'model')} failed: {listing(names, 10)}. The first failed with:\n"
        f"{failures[0].traceback or failures[0].error}"
    )

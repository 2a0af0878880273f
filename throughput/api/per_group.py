"""`throughput.PerGroup`."""

import os
import warnings
from collections.abc import Hashable
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from throughput.api.estimators import ChoosesWorkers
from throughput.api.workers import machine_and_layout
from throughput.data.columns import unique_names
from throughput.data.groups import Partition
from throughput.errors import InputError, suggest
from throughput.machine.environment import environment_kept
from throughput.models.group_models import UNSEEN, GroupModels, key_text
from throughput.models.model_file import StoredModels
from throughput.records.layout import Layout
from throughput.records.run import ALL_ROWS, GroupFitted
from throughput.units import listing, plural

if TYPE_CHECKING:
    from throughput.search.callers.groups.per_group import GroupFits

_RESULTS = ("rows", "seconds", "status", "error")


class PerGroup(ChoosesWorkers, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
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

    Attributes
    ----------
    models_ : mapping
        Each group's model, which is loaded when it is asked for. A key is a tuple if `by` is a
        list, and a missing value in it is None.
    results_ : DataFrame
        A row for each group: the columns of `by`, `rows`, `seconds`, `status` ("ok", "small" or
        "failed") and `error`, which has a failure's traceback.
    fallback_model_ : estimator or None
        The model of all rows.
    classes_ : ndarray
        For a classifier, the classes of all rows.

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
    ) -> None:
        self.estimator, self.by, self.min_rows, self.fallback = estimator, by, min_rows, fallback
        self.cache, self.layout, self.scheduler, self.verbose = cache, layout, scheduler, verbose

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)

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
            `sample_weight`, a model gets those of its own rows.

        Returns
        -------
        self
            The fitted estimator.
        """
        # Prediction needs neither of these.
        from throughput.search.callers.groups.per_group import GroupFits
        from throughput.search.engine.driver import Where

        if not isinstance(self.min_rows, Integral) or self.min_rows < 1:
            raise InputError(f"min_rows: {self.min_rows!r} is not a whole number above zero")
        partition, features = self._partition(X), X.drop(columns=self._columns)
        if y is not None and not _is_for_each_row(y, X):
            raise InputError(f"X has {len(X):,} rows, but y has the shape {np.shape(y)}")
        weights = params.get("sample_weight")
        if weights is not None and np.size(weights) not in (1, len(X)):
            raise InputError(f"X has {len(X):,} rows, but sample_weight has {np.size(weights):,}")
        if is_classifier(self.estimator) and np.shape(y)[1:] == (1,):
            y = np.ravel(y)
        by_row = {name: own for name, own in params.items() if _is_for_each_row(own, X)}
        others = {name: own for name, own in params.items() if name not in by_row}
        by_row |= {"X": features} | ({} if y is None else {"y": y})
        data = {k: own if hasattr(own, "iloc") else np.asarray(own) for k, own in by_row.items()}
        has_classes = is_classifier(self.estimator) and np.ndim(y) == 1
        if has_classes and (gaps := int(pd.isna(data["y"]).sum())):
            raise InputError(f"y is missing in {plural(gaps, 'row')}; leave those out")

        groups = [n for n, rows in enumerate(partition.sizes) if rows >= self.min_rows]
        groups += [ALL_ROWS] if self.fallback else []
        if not groups:
            raise InputError(f"min_rows: no group has {self.min_rows:,} rows")
        with environment_kept():
            where = Where(*machine_and_layout(self.layout, self.scheduler), self.scheduler)
            fits = GroupFits(clone(self.estimator), others, partition, data, where)
            fits.train(groups, self._cache_folder(), self.verbose)
        if failures := [fits.records[group] for group in groups if fits.records[group].error]:
            message = _failure_message(failures, partition)
            if not fits.places:
                raise InputError(message)
            warnings.warn(message, FitFailedWarning, stacklevel=2)

        self._keep(X, partition, fits, np.unique(y) if has_classes else None)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row with its group's model.

        Parameters
        ----------
        X : DataFrame
            The columns that `fit` was given, in any order.

        Returns
        -------
        ndarray
            A prediction for each row, in order.
        """
        return self._answers("predict", X)

    @available_if(lambda self: hasattr(self.estimator, "predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict each row's probability of each of `classes_`. One that its group lacked has 0.

        Parameters
        ----------
        X : DataFrame
            The columns that `fit` was given, in any order.

        Returns
        -------
        ndarray of shape (rows, classes)
            The probabilities.
        """
        return self._answers("predict_proba", X)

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
        return self._groups.fallback_reasons(self._partition_as_trained(X))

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
        return GroupModels(self.models_, self._without_model, getattr(self, "classes_", None))

    def _partition(self, X: Any) -> Partition:
        if not isinstance(X, pd.DataFrame):
            raise InputError(f"X is a {type(X).__name__}; give a pandas DataFrame")
        if not self._columns or not all(isinstance(name, Hashable) for name in self._columns):
            raise InputError("by: give a column's name, or a list of names")
        _require_columns(X, self._columns)
        if not len(X):
            raise InputError("X has no rows")
        return Partition.by([X[name] for name in self._columns])

    def _partition_as_trained(self, X: Any) -> Partition:
        """Keys of another type would all pass for new groups."""
        partition = self._partition(X)
        for name, before, now in zip(self._columns, self._key_kinds, partition.kinds, strict=True):
            if before and now and not before & now:
                raise InputError(
                    f'column "{name}" held {listing(sorted(before))} in training, but holds '
                    f"{listing(sorted(now))} here; convert it"
                )
        return partition

    def _keep(self, X: Any, partition: Partition, fits: "GroupFits", classes: Any) -> None:
        """Set the fitted attributes."""
        self.models_ = StoredModels(has_plain_keys=not isinstance(self.by, list | tuple))
        for group, place in sorted(fits.places.items()):
            self.models_.add(None if group == ALL_ROWS else partition.keys[group], *place)
        self._key_kinds = partition.kinds
        records = [fits.records.get(group) for group in range(len(partition.keys))]
        statuses = ["small" if not own else "failed" if own.error else "ok" for own in records]
        pairs = zip(partition.keys, statuses, strict=True)
        self._without_model = {key: status for key, status in pairs if status != "ok"}

        keys = X[self._columns].iloc[partition.order[partition.bounds[:-1]]].reset_index(drop=True)
        if set(_RESULTS) & set(self._columns):
            keys.columns = unique_names([*_RESULTS, *map(str, self._columns)])[len(_RESULTS) :]
        self.results_ = keys.assign(
            rows=partition.sizes,
            seconds=[own.seconds if own else 0.0 for own in records],
            status=statuses,
            error=pd.Series(
                [own and (own.traceback or own.error) for own in records], dtype=object
            ),
        )
        self.feature_names_in_, self.n_features_in_ = np.array(X.columns, object), X.shape[1]
        if classes is not None:
            self.classes_ = classes
        elif hasattr(self, "classes_"):
            del self.classes_

    def _answers(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        partition = self._partition_as_trained(X)
        names = [name for name in self.feature_names_in_ if name not in self._columns]
        _require_columns(X, names)
        (answers,) = self._groups.answers([method], X[names], partition)
        if unseen := int((self._groups.fallback_reasons(partition) == UNSEEN).sum()):
            warnings.warn(
                f"The model of all rows predicted {plural(unseen, 'row')} whose group training "
                "never saw. fallback_reasons(X) says which.",
                stacklevel=3,
            )
        return answers


def _require_columns(X: Any, names: list[Hashable]) -> None:
    for name in names:
        if name not in X.columns:
            raise InputError(f'X has no column "{name}"; {suggest(str(name), map(str, X.columns))}')
        if not isinstance(X.columns.get_loc(name), Integral):
            raise InputError(f'X has several columns called "{name}"; rename them')


def _is_for_each_row(value: Any, X: Any) -> bool:
    if isinstance(value, list | tuple):  # A list of pairs is an `eval_set`, and no column.
        return len(value) == len(X) and not isinstance(value[0], tuple)
    return bool(getattr(value, "shape", ())[:1] == (len(X),))


def _failure_message(failures: list[GroupFitted], partition: Partition) -> str:
    names = [
        "the model of all rows" if own.group == ALL_ROWS else key_text(partition.keys[own.group])
        for own in failures
    ]
    return (
        f"{plural(len(failures), 'model')} failed: {listing(names, 10)}. The first failed with:\n"
        f"{failures[0].traceback or failures[0].error}"
    )

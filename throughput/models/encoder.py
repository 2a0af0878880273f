"""The first step of a sweep's Pipeline, which turns raw columns into what the estimator takes."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin

from throughput.data.cells import MISSING
from throughput.data.columns import RawTable, Values, unique_names
from throughput.data.encode import dense_matrix, one_hot_matrix
from throughput.data.new_rows import TrainedColumns
from throughput.data.table import typed_column
from throughput.errors import InputError
from throughput.migrations import format_1_features, upgrade_encoder_state
from throughput.models.encoding import EncodedColumn, Encoding
from throughput.models.reading import frame_like, read_as_trained


class Encoder(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """One-hot encodes categories, turns dates into days, and can fill gaps with means.

    Parameters
    ----------
    template : Encoding
        The columns and the form of the result. `fit` adds what it learns from its rows.
    fill : bool, default False
        Whether a missing number becomes its column's mean.
    shift : bool, default False
        Whether the estimator rounds to 32 bits, so that large numbers need an offset.
    forbidden : str, default ""
        A pattern for the characters that the estimator refuses in a feature's name.
    like : mapping, optional
        With "plain" columns, the types of the user's own DataFrame, if there was one.
    """

    def __init__(
        self,
        template: Encoding,
        fill: bool = False,
        shift: bool = False,
        forbidden: str = "",
        like: TrainedColumns | None = None,
    ) -> None:
        self.template, self.fill, self.shift, self.forbidden = template, fill, shift, forbidden
        self.like = like

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_encoder_state(state))

    def fit(self, X: Any, y: Any = None) -> Self:
        encoding = self.template
        if self.like is not None:
            names = [column.name for column in encoding.columns]
            encoding = replace(encoding, features=names, width=len(names))
        elif encoding.columns:
            columns = [
                replace(
                    column,
                    levels=list(values.levels),
                    offset=offset_for(values.array) if self.shift and not values.levels else 0,
                )
                for column, values in zip(
                    encoding.columns, read_as_trained(X, encoding), strict=True
                )
            ]
            names = _feature_names(columns, encoding.categorical, self.forbidden)
            encoding = replace(encoding, columns=columns, features=names, width=len(names))
        if self.fill:
            exact = replace(
                encoding, dtype="float64", sparse=bool(encoding.columns) or encoding.sparse
            )
            encoding = replace(encoding, filled_with=_means(encode(X, exact)[0]).tolist())
        self.encoding_ = encoding
        return self

    def transform(self, X: Any) -> Any:
        return encode(X, self.encoding_, self.like)[0]

    def learns_from_rows(self) -> bool:
        """Once it is fitted on all rows: whether some of them might give another encoding."""
        columns = self.encoding_.columns
        has_learned = any(column.type == "categorical" or column.offset for column in columns)
        return has_learned or self.fill or self.like is not None

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        encoding = self.encoding_
        return np.array(encoding.features or [f"x{n}" for n in range(encoding.width)], object)


def encode(
    X: Any, encoding: Encoding, like: TrainedColumns | None = None
) -> tuple[Any, Counter[str]]:
    """Return the features, and for each column how many cells hold a level that is not known."""
    unseen = Counter[str]()
    if not encoding.columns:
        return _filled(_matrix(X, encoding), encoding), unseen
    if like is not None:
        return frame_like(like, X, encoding)
    columns = []
    for column, values in zip(encoding.columns, read_as_trained(X, encoding), strict=True):
        if column.type == "categorical":
            recoded, unseen[column.name] = _recoded(values, column.levels)
            values = values if encoding.categorical == "plain" else recoded
        elif column.offset:
            values = replace(values, array=values.array - column.offset)
        columns.append(values)
    if encoding.categorical == "plain":
        return _plain_frame(columns, encoding), +unseen
    if encoding.categorical == "native":
        return _frame(columns, encoding), +unseen
    if not encoding.sparse and all(column.type != "categorical" for column in columns):
        return _filled(dense_matrix(columns, encoding.dtype), encoding), +unseen
    matrix = _filled(one_hot_matrix(columns, encoding.dtype), encoding)
    return matrix if encoding.sparse else matrix.toarray(), +unseen


def offset_for(values: np.ndarray) -> float:
    """Return the least value if the values are far from 0, and 32-bit floats would merge some."""
    known = values[~np.isnan(values)]
    if not len(known) or np.abs(known).min() <= np.ptp(known):
        return 0
    distinct = np.unique(known)
    is_merged = len(np.unique(distinct.astype(np.float32))) < len(distinct)
    return float(distinct[0]) if is_merged else 0


def _recoded(values: Values, levels: Sequence[str]) -> tuple[Values, int]:
    """Use the levels of training. Any other counts as missing."""
    positions = {level: position for position, level in enumerate(levels)}
    codes = np.array([*(positions.get(level, -1) for level in values.levels), -1], np.int32)
    is_new = [level not in positions and level.lower() not in MISSING for level in values.levels]
    unseen = int(np.array([*is_new, False])[values.array].sum())
    return replace(values, array=codes[values.array], levels=levels), unseen


def _frame(columns: Sequence[Values], encoding: Encoding) -> Any:
    def series(column: Values) -> Any:
        if column.type != "categorical":
            return column.array.astype(encoding.dtype)
        return pd.Categorical.from_codes(column.array, column.levels)

    names = encoding.features
    if not names:
        names, columns = format_1_features(columns)
    frame = pd.DataFrame(dict(zip(names, map(series, columns), strict=True)))
    return frame.fillna(encoding.filled_with) if encoding.filled_with else frame


def _plain_frame(columns: Sequence[Values], encoding: Encoding) -> Any:
    """Return numbers, text and dates, as the steps of a user's own Pipeline expect them."""

    def series(values: Values, column: EncodedColumn) -> Any:
        if column.type == "categorical":
            return np.array([*values.levels, np.nan], object)[values.array]
        if column.words:
            return pd.Series(values.array).map(dict(enumerate(column.words))).to_numpy(object)
        return replace(values, type=column.type).for_pandas()

    pairs = zip(columns, encoding.columns, strict=True)
    return pd.DataFrame({column.name: series(values, column) for values, column in pairs})


def _matrix(X: Any, encoding: Encoding) -> Any:
    if isinstance(X, RawTable):
        kinds = zip(X.names, X.columns, strict=True)
        X = np.column_stack([typed_column(name, c, X.spec, "number").array for name, c in kinds])
    X = X if sparse.issparse(X) else np.asarray(X, encoding.dtype)
    if X.shape[1:] != (encoding.width,):
        raise InputError(f"the model takes {encoding.width:,} features, and these have {X.shape}")
    if encoding.sparse:
        return sparse.csr_matrix(X, dtype=encoding.dtype)
    return X.toarray().astype(encoding.dtype) if sparse.issparse(X) else X


def _filled(X: Any, encoding: Encoding) -> Any:
    if encoding.filled_with is None:
        return X
    means = np.array(encoding.filled_with, X.dtype)
    if not sparse.issparse(X):
        return np.where(np.isnan(X), means, X)
    data = np.where(np.isnan(X.data), means[X.indices], X.data)
    return sparse.csr_matrix((data, X.indices, X.indptr), X.shape)


def _means(X: Any) -> np.ndarray:
    """Return the mean of each column's known values, or 0 if it has none."""
    if sparse.issparse(X):
        totals = np.bincount(X.indices, np.nan_to_num(X.data), X.shape[1])
        gaps = np.bincount(X.indices, np.isnan(X.data), X.shape[1])
    else:
        totals, gaps = np.nansum(X, axis=0), np.isnan(X).sum(axis=0)
    return np.asarray(totals / np.maximum(X.shape[0] - gaps, 1))


def _feature_names(columns: Sequence[EncodedColumn], categorical: str, forbidden: str) -> list[str]:
    """Name one-hot features as `pandas.get_dummies` does."""
    names = []
    for column in columns:
        is_one_hot = column.type == "categorical" and categorical == "one-hot"
        names += (
            [f"{column.name}_{level}" for level in column.levels] if is_one_hot else [column.name]
        )
    return unique_names(re.sub(forbidden, "_", name) if forbidden else name for name in names)

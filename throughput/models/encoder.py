"""The first step of a sweep's Pipeline, which turns raw columns into what the estimator takes.

A sweep is a run that trains and saves real models. An `Encoding` describes the features, and has no
`columns` if the data came as a matrix. Categories are "one-hot", "native" (pandas categories) or
"plain" (unencoded, for the user's own steps). A `Values` is a typed column, whose `array` has
floats or, for a category, positions in its `levels`. A gap is a missing value.
"""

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
from throughput.models.encoding import EncodedColumn, Encoding  # Old pickles look for them here.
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
        self.template = template
        self.fill = fill
        self.shift = shift
        self.forbidden = forbidden
        self.like = like

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle an encoder, converting the attributes of one that an earlier release saved."""
        super().__setstate__(upgrade_encoder_state(state))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Complete the template as `encoding_`, with these rows' levels, offsets and means."""
        encoding = self.template
        if self.like is not None:
            names = [column.name for column in encoding.columns]
            encoding = replace(encoding, features=names, width=len(names))
        elif encoding.columns:
            pairs = zip(encoding.columns, read_as_trained(X, encoding), strict=True)
            columns = [self._fit_column(column, values) for column, values in pairs]
            names = _feature_names(columns, encoding.categorical, self.forbidden)
            encoding = replace(encoding, columns=columns, features=names, width=len(names))

        if self.fill:
            # The means are taken in 64 bits, and with no dense matrix of one-hot features.
            is_sparse = bool(encoding.columns) or encoding.sparse
            features, _ = encode(X, replace(encoding, dtype="float64", sparse=is_sparse))
            encoding = replace(encoding, filled_with=_column_means(features).tolist())

        self.encoding_ = encoding
        return self

    def _fit_column(self, column: EncodedColumn, values: Values) -> EncodedColumn:
        """Return a column with the levels of its training values, or with their offset."""
        offset = offset_for(values.array) if self.shift and not values.levels else 0
        return replace(column, levels=list(values.levels), offset=offset)

    def transform(self, X: Any) -> Any:
        features, _unseen = encode(X, self.encoding_, self.like)
        return features

    def learns_from_rows(self) -> bool:
        """Whether this encoder, fitted on all rows, might come out otherwise on a part of them.

        If not, a search can encode the rows once, and not again for each fold.
        """
        columns = self.encoding_.columns
        has_learned = any(column.type == "categorical" or column.offset for column in columns)
        return has_learned or self.fill or self.like is not None

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        names = self.encoding_.features or [f"x{number}" for number in range(self.encoding_.width)]
        return np.array(names, object)


def encode(
    X: Any, encoding: Encoding, like: TrainedColumns | None = None
) -> tuple[Any, Counter[str]]:
    """Return the features of raw rows, and by column, how many cells hold an unknown level.

    With `like`, the features are a frame with the types of the user's own training frame.
    """
    unseen = Counter[str]()
    if not encoding.columns:
        return _filled(_checked_matrix(X, encoding), encoding), unseen
    if like is not None:
        return frame_like(like, X, encoding)

    columns = []
    for column, values in zip(encoding.columns, read_as_trained(X, encoding), strict=True):
        if column.type == "categorical":
            recoded, unseen_cells = _recoded(values, column.levels)
            if unseen_cells:
                unseen[column.name] = unseen_cells
            if encoding.categorical != "plain":  # The user's own steps get new levels as they are.
                values = recoded
        elif column.offset:
            values = replace(values, array=values.array - column.offset)
        columns.append(values)
    return _features_of(columns, encoding), unseen


def _features_of(columns: Sequence[Values], encoding: Encoding) -> Any:
    """Put columns together as the frame or the matrix that the encoding calls for."""
    if encoding.categorical == "plain":
        return _plain_frame(columns, encoding)
    if encoding.categorical == "native":
        return _native_frame(columns, encoding)
    if not encoding.sparse and all(column.type != "categorical" for column in columns):
        return _filled(dense_matrix(columns, encoding.dtype), encoding)
    matrix = _filled(one_hot_matrix(columns, encoding.dtype), encoding)
    return matrix if encoding.sparse else matrix.toarray()


def offset_for(values: np.ndarray) -> float:
    """Return what to subtract from some values so that 32-bit floats keep them apart.

    That is the least value if they are far from 0 and such floats would merge some, and else 0.
    """
    present = values[~np.isnan(values)]
    if not len(present) or np.abs(present).min() <= np.ptp(present):
        return 0
    distinct = np.unique(present)
    is_merged = len(np.unique(distinct.astype(np.float32))) < len(distinct)
    return float(distinct[0]) if is_merged else 0


def _recoded(values: Values, levels: Sequence[str]) -> tuple[Values, int]:
    """Return a column coded by the `levels` of training, and how many cells hold another level.

    Those cells become missing. Text that only spells a gap, such as "NA", is not counted.
    """
    positions = {level: position for position, level in enumerate(levels)}
    codes = [positions.get(level, -1) for level in values.levels]
    is_new = [level not in positions and level.lower() not in MISSING for level in values.levels]

    # A missing cell has the code -1, which picks the item that is added at each end.
    unseen_cells = int(np.array([*is_new, False])[values.array].sum())
    recoded = np.array([*codes, -1], np.int32)[values.array]
    return replace(values, array=recoded, levels=levels), unseen_cells


def _native_frame(columns: Sequence[Values], encoding: Encoding) -> Any:
    """Return a frame of numbers and Categoricals, for a library that handles categories itself."""

    def series(column: Values) -> Any:
        if column.type != "categorical":
            return column.array.astype(encoding.dtype)
        return pd.Categorical.from_codes(column.array, column.levels)

    names = encoding.features
    if not names:
        # A model of release 0.1.0 knows its features as f0, f1, ... and its levels by number.
        names, columns = format_1_features(columns)
    pairs = zip(names, columns, strict=True)
    frame = pd.DataFrame({name: series(column) for name, column in pairs})
    return frame.fillna(encoding.filled_with) if encoding.filled_with else frame


def _plain_frame(columns: Sequence[Values], encoding: Encoding) -> Any:
    """Return numbers, text and dates, as the steps of a user's own Pipeline expect them."""

    def series(values: Values, column: EncodedColumn) -> Any:
        if column.type == "categorical":
            return np.array([*values.levels, np.nan], object)[values.array]  # The code -1 is a gap.
        # A boolean gets back the words that the training file had for it, such as N and Y.
        if column.words:
            word_of_number = dict(enumerate(column.words))
            return pd.Series(values.array).map(word_of_number).to_numpy(object)
        return replace(values, type=column.type).for_pandas()

    pairs = zip(columns, encoding.columns, strict=True)
    return pd.DataFrame({column.name: series(values, column) for values, column in pairs})


def _checked_matrix(X: Any, encoding: Encoding) -> Any:
    """Return rows for a model that was trained on a matrix, in that matrix's type and form."""
    # A file's columns, which are yet to be read as numbers.
    if isinstance(X, RawTable):
        pairs = zip(X.names, X.columns, strict=True)
        X = np.column_stack(
            [typed_column(name, cells, X.spec, "number").array for name, cells in pairs]
        )
    if not sparse.issparse(X):
        X = np.asarray(X, encoding.dtype)
    if X.shape[1:] != (encoding.width,):
        raise InputError(f"the model takes {encoding.width:,} features, and these have {X.shape}")

    if encoding.sparse:
        return sparse.csr_matrix(X, dtype=encoding.dtype)
    return X.toarray().astype(encoding.dtype) if sparse.issparse(X) else X


def _filled(X: Any, encoding: Encoding) -> Any:
    """Return a dense or CSR matrix with each NaN replaced by its column's mean, if any are kept."""
    if encoding.filled_with is None:
        return X
    means = np.array(encoding.filled_with, X.dtype)
    if not sparse.issparse(X):
        return np.where(np.isnan(X), means, X)
    data = np.where(np.isnan(X.data), means[X.indices], X.data)
    return sparse.csr_matrix((data, X.indices, X.indptr), X.shape)


def _column_means(X: Any) -> np.ndarray:
    """Return the mean of each column's known values, or 0 if it has none."""
    if sparse.issparse(X):
        totals = np.bincount(X.indices, np.nan_to_num(X.data), X.shape[1])
        gaps = np.bincount(X.indices, np.isnan(X.data), X.shape[1])
    else:
        totals = np.nansum(X, axis=0)
        gaps = np.isnan(X).sum(axis=0)
    return np.asarray(totals / np.maximum(X.shape[0] - gaps, 1))


def _feature_names(columns: Sequence[EncodedColumn], categorical: str, forbidden: str) -> list[str]:
    """Return a distinct name for each feature, with "_" for what matches the pattern `forbidden`.

    One-hot features are named as `pandas.get_dummies` names them.
    """
    names = []
    for column in columns:
        if column.type == "categorical" and categorical == "one-hot":
            names += [f"{column.name}_{level}" for level in column.levels]
        else:
            names.append(column.name)
    if forbidden:
        names = [re.sub(forbidden, "_", name) for name in names]
    return unique_names(names)

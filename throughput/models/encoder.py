"""The first step of a sweep's Pipeline, which turns raw columns into what the estimator takes."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin

from throughput.data.cells import MISSING, is_number
from throughput.data.columns import RawTable, Values, folded, unique_names
from throughput.data.encode import one_hot_matrix
from throughput.data.table import typed_column
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.records.run import ColumnType
from throughput.units import listing


class EncodedColumn(Struct, frozen=True):
    """`offset` is subtracted from a number or a date. The rest say how it was written."""

    name: str
    type: ColumnType
    levels: list[str] = []
    offset: float = 0
    decimal: str | None = None
    date_format: str | None = None
    # A boolean's own words for 0 and 1, unless those are false and true.
    words: list[str] = []


class Encoding(Struct, frozen=True):
    """The content of `encoding.json`, whose keys docs/reference/saved-models.md describes.

    Data that came as a matrix has no `columns`. The defaults are those of format 1.
    """

    categorical: Literal["one-hot", "native", "plain"] = "one-hot"
    columns: list[EncodedColumn] = []
    features: list[str] = []
    width: int = 0
    sparse: bool = False
    dtype: str = "float32"
    filled_with: list[float] | dict[str, float] | None = None
    one_hot_zero: Literal["missing"] | None = None
    zero: Literal["missing"] | None = None
    first_index: int | None = None
    missing: list[str] = []
    # For a file with no header: the number of its columns, and the target's among them.
    headerless: tuple[int, int] | None = None
    classes: list[Any] | None = None
    target_offset: float = 0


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
    like : DataFrame, optional
        With "plain" columns, the user's own DataFrame less its rows, if there was one.
    """

    def __init__(
        self,
        template: Encoding,
        fill: bool = False,
        shift: bool = False,
        forbidden: str = "",
        like: Any = None,
    ) -> None:
        self.template, self.fill, self.shift, self.forbidden = template, fill, shift, forbidden
        self.like = like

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

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        encoding = self.encoding_
        return np.array(encoding.features or [f"x{n}" for n in range(encoding.width)], object)


def encode(X: Any, encoding: Encoding, like: Any = None) -> tuple[Any, Counter[str]]:
    """Return the features, and for each column how many cells hold a level that is not known."""
    unseen = Counter[str]()
    if not encoding.columns:
        return _filled(_matrix(X, encoding), encoding), unseen
    if like is not None:
        return _frame_like(like, X, encoding), unseen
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


def read_as_trained(X: Any, encoding: Encoding) -> list[Values]:
    """Read each of the model's columns as the type that it had in training."""
    raw = _as_raw(X)
    spec = replace(raw.spec, missing=(*raw.spec.missing, *encoding.missing))
    found = zip(_find(raw, encoding), encoding.columns, strict=True)
    return [_read_column(cells, column, spec) for cells, column in found]


def _as_raw(X: Any) -> RawTable:
    if sparse.issparse(X):
        raise InputError("this model takes named columns, and not a sparse matrix or libsvm")
    return X if isinstance(X, RawTable) else RawTable.of_frame(pd.DataFrame(X), DataSpec())


def _find(raw: RawTable, encoding: Encoding) -> list[Any]:
    """Return the cells of each of the model's columns."""
    names = unique_names(name or str(n) for n, name in enumerate(_names(raw, encoding), start=1))
    positions = {folded(name): n for n, name in enumerate(names)}
    exact = {name: n for n, name in enumerate(names)}
    # A name that one column has exactly is not lent to another that differs only in case.
    taken = {exact[column.name] for column in encoding.columns if column.name in exact}
    loose = {name: n for name, n in positions.items() if n not in taken}
    found = [exact.get(column.name, loose.get(folded(column.name))) for column in encoding.columns]
    if absent := [f'"{c.name}"' for c, n in zip(encoding.columns, found, strict=True) if n is None]:
        raise InputError(f"the model needs the missing column {listing(absent, 20)}")
    return [raw.columns[number or 0] for number in found]


def _names(raw: RawTable, encoding: Encoding) -> list[str]:
    """Columns that only have numbers are told apart by how many there are."""
    count = len(raw.names)
    numberings = ([str(first + n) for n in range(count)] for first in (0, 1))
    if not encoding.headerless or raw.names not in numberings:
        return raw.names
    width, target = encoding.headerless
    whole = [str(number) for number in range(1, width + 1)]
    without_target = [name for name in whole if name != str(target)]
    for names in (whole, without_target, [column.name for column in encoding.columns]):
        if len(names) == count:
            return names
    raise InputError(
        f"there are {count} columns; give the {width} of training, or all but the target"
    )


def _read_column(cells: Any, column: EncodedColumn, spec: DataSpec) -> Values:
    kind = "O" if isinstance(cells, list) else cells.dtype.kind
    if kind == "m" and column.type == "number":  # As a duration is read from Parquet.
        cells = cells.dt.total_seconds()
    if kind in "iuf" and column.type == "categorical":
        cells = _as_levels(cells, column)
    elif column.type == "categorical" and pd.api.types.infer_dtype(cells) == "boolean":
        spelled = {level.lower(): level for level in column.levels}  # pandas reads true as True.
        cells = cells.astype(object).map(lambda truth: spelled.get(str(truth).lower(), truth))
    decimal = spec.decimal or column.decimal
    spec = replace(spec, decimal=decimal, date_format=spec.date_format or column.date_format)
    if column.type != "date":
        spec = replace(spec, date_format=None)
    values = typed_column(column.name, cells, spec, column.type)
    fits = values.type == column.type or {values.type, column.type} == {"number", "boolean"}
    if not fits and not values.missing.all():
        raise InputError(f'column "{column.name}" must be a {column.type}, as it was in training')
    return values


def _as_levels(numbers: Any, column: EncodedColumn) -> Any:
    """Undo pandas' reading of a code such as 007 as the number 7."""
    levels = [level for level in column.levels if is_number(level) and "," not in level]
    by_value = {float(level): level for level in levels if abs(float(level)) < 2**53}
    if len(by_value) < len(levels) and any(level.startswith("0") for level in levels):
        raise InputError(f'column "{column.name}" has codes such as 07 and 7; read it as text')
    return numbers.astype(object).map(lambda number: by_value.get(number, number), "ignore")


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
        # Format 1 named its features f0, f1 and so on, and numbered their levels.
        levels = column.levels if encoding.features else range(len(column.levels))
        return pd.Categorical.from_codes(column.array, levels)

    names = encoding.features or [f"f{number}" for number in range(len(columns))]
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


def _frame_like(like: Any, X: Any, encoding: Encoding) -> Any:
    """Pass a frame's columns on as they are. A file's get the categories of training."""
    if isinstance(X, RawTable):
        frame = _plain_frame(read_as_trained(X, encoding), encoding).set_axis(like.columns, axis=1)
    else:
        frame = pd.concat(_find(_as_raw(X), encoding), axis=1).set_axis(like.columns, axis=1)
    for label, dtype in like.dtypes.items():
        if dtype == "category" and frame[label].dtype != dtype:
            levels = {str(level): level for level in dtype.categories}
            frame[label] = frame[label].astype(str).map(levels).astype(dtype)
    return frame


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

"""Finds a saved model's columns among new rows, and reads each as it was read in training.

An `Encoding` has the model's columns, with the type of each and how it was written. New rows are a
frame, or a file's `RawTable`, whose columns are each a Series or a list of text parts. A `Values`
is a column that has been converted to its type. `spec` is the settings for reading a file. A level
is one of a category's values, and a gap is a missing value.
"""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy import sparse

from throughput.data.cells import MAX_EXACT, MISSING, tidy
from throughput.data.columns import RawTable, Values, folded, unique_names
from throughput.data.frames import as_pandas
from throughput.data.new_rows import (
    TrainedColumn,
    TrainedColumns,
    as_text,
    as_trained,
    refuse_zones,
)
from throughput.data.table import typed_column
from throughput.data.text_columns import Part, distinct_texts
from throughput.errors import InputError
from throughput.models.encoding import EncodedColumn, Encoding
from throughput.records.experiment import DataSpec
from throughput.units import listing

# What pandas calls the values that it may have made of text.
_READ_FROM_TEXT = ("boolean", "floating", "integer", "mixed-integer-float")


def read_as_trained(X: Any, encoding: Encoding) -> list[Values]:
    """Read each of the model's columns as the type that it had in training."""
    raw = _as_raw(X, encoding)
    pairs = zip(_find_columns(raw, encoding), encoding.columns, strict=True)
    return [_read_column(cells, column, raw.spec) for cells, column in pairs]


def frame_like(like: TrainedColumns, X: Any, encoding: Encoding) -> tuple[Any, Counter[str]]:
    """Return rows with the labels and types of the user's training frame, which `like` describes.

    Also return, by column, how many cells hold a level that training never saw.
    """
    raw = _as_raw(X, encoding)
    columns = _find_columns(raw, encoding)
    if isinstance(X, RawTable):
        described = zip(columns, encoding.columns, like.values(), strict=True)
        columns = [
            _series_from_file(cells, column, trained, raw.spec)
            for cells, column, trained in described
        ]
    unconverted = pd.concat(columns, axis=1).set_axis(list(like), axis=1)
    frame = as_trained(unconverted, like, keeps_unseen=False)

    unseen = Counter[str]()
    for position, (label, trained) in enumerate(like.items()):
        if trained.dtype == "category":
            is_unseen = frame.iloc[:, position].isna() & unconverted.iloc[:, position].notna()
            unseen[str(label)] = int(is_unseen.sum())
    return frame, +unseen  # The plus drops the counts of 0.


def _as_raw(X: Any, encoding: Encoding) -> RawTable:
    """Return new rows as a `RawTable` that also knows training's spellings of a missing value."""
    if sparse.issparse(X):
        raise InputError("this model takes named columns, and not a sparse matrix or libsvm")
    raw = X if isinstance(X, RawTable) else RawTable.of_frame(_as_frame(X), DataSpec())
    missing = (*raw.spec.missing, *encoding.missing)
    return raw._replace(spec=replace(raw.spec, missing=missing))


def _as_frame(X: Any) -> pd.DataFrame:
    """Return new rows as a pandas frame, and refuse a bare row."""
    is_dict_of_values = isinstance(X, dict) and all(map(pd.api.types.is_scalar, X.values()))
    # A Series that is one column has its name, whereas a row has its number or no name.
    is_series_of_fields = (
        isinstance(X, pd.Series)
        and X.index.inferred_type == "string"
        and not isinstance(X.name, str)
    )
    if is_dict_of_values or is_series_of_fields:
        raise InputError("give a table of rows; for one row, that is pd.DataFrame([row])")
    return pd.DataFrame(as_pandas(X))


def _find_columns(raw: RawTable, encoding: Encoding) -> list[Any]:
    """Return the cells of each of the model's columns, found by its exact name or else loosely.

    A loose match ignores case and spacing. A column with no name goes by its number.
    """
    numbered_names = enumerate(_column_names(raw, encoding), start=1)
    names = unique_names(name or str(number) for number, name in numbered_names)
    exact = {name: position for position, name in enumerate(names)}
    by_folded_name = {folded(name): position for position, name in enumerate(names)}

    # A name that one column has exactly is not lent to another that differs only in case.
    taken = {exact[column.name] for column in encoding.columns if column.name in exact}
    loose = {name: position for name, position in by_folded_name.items() if position not in taken}

    cells = []
    absent = []
    for column in encoding.columns:
        position = exact.get(column.name, loose.get(folded(column.name)))
        if position is None:
            absent.append(f'"{column.name}"')
        else:
            cells.append(raw.columns[position])
    if absent:
        raise InputError(f"the model needs the missing column {listing(absent, 20)}")
    return cells


def _column_names(raw: RawTable, encoding: Encoding) -> list[str]:
    """Return the names of new rows' columns.

    If neither they nor the training file had a header, the number of columns says which they are:
    all of that file's, all but its target, or only those that the model uses.
    """
    count = len(raw.names)
    numberings = ([str(first + offset) for offset in range(count)] for first in (0, 1))
    if not encoding.headerless or raw.names not in numberings:
        return raw.names

    width, target = encoding.headerless
    whole_file = [str(number) for number in range(1, width + 1)]
    without_target = [name for name in whole_file if name != str(target)]
    only_used = [column.name for column in encoding.columns]
    for names in (whole_file, without_target, only_used):
        if len(names) == count:
            return names
    raise InputError(
        f"there are {count} columns; give the {width} of training, or all but the target"
    )


def _read_column(cells: Any, column: EncodedColumn, spec: DataSpec) -> Values:
    """Read one column, a file's text or a Series, and refuse it if it is not of the trained type.

    A decimal mark or date format in `spec` overrules that of training.
    """
    if not isinstance(cells, list):
        cells = _in_trained_form(cells, column)
    date_format = (spec.date_format or column.date_format) if column.type == "date" else None
    spec = replace(spec, decimal=spec.decimal or column.decimal, date_format=date_format)
    values = typed_column(column.name, cells, spec, column.type)
    if values.missing.all():
        return values

    first_row_with_value = int(values.missing.argmin()) + 1
    if values.type != column.type and {values.type, column.type} != {"number", "boolean"}:
        where = f'column "{column.name}", data row {first_row_with_value}'
        raise InputError(f"{where}: this must be a {column.type}, as it was in training")
    if {values.has_zone, column.has_zone} == {False, True}:  # Both are known, and they differ.
        refuse_zones(column.name, first_row_with_value, had_zone=bool(column.has_zone))
    return values


def _in_trained_form(cells: Any, column: EncodedColumn) -> Any:
    """Undo what pandas or Parquet may have done to a column of the training file.

    A duration becomes seconds again, and levels that were read as numbers or booleans become text.
    """
    if cells.dtype.kind == "m" and column.type == "number":
        return cells.dt.total_seconds()
    values = cells.cat.categories if cells.dtype == "category" else cells
    if column.levels and pd.api.types.infer_dtype(values) in _READ_FROM_TEXT:
        return as_text(cells.reset_index(drop=True).rename(column.name), column.levels)
    return cells


def _series_from_file(
    cells: Any, column: EncodedColumn, trained: TrainedColumn, spec: DataSpec
) -> Any:
    """Return a file's column as a Series that `as_trained` can convert.

    `column` is how this package typed the column in training, and `trained` is what it was in the
    user's own frame. Its kind is "anything" if it had mixed types, or no values.
    """
    # Without a type from the user's frame, the column is read as this package typed it.
    kind = column.type if trained.kind == "anything" and trained.dtype == "O" else trained.kind
    if not isinstance(cells, list):  # The file has types of its own, as Parquet does.
        is_in_seconds = kind == "duration" and cells.dtype.kind in "iuf"
        return pd.to_timedelta(cells, unit="s") if is_in_seconds else cells
    if kind == "number" or kind == "boolean" or kind == "date":
        values = _read_column(cells, replace(column, type=kind), spec)
        # An integer that is too large for a float to hold is read from its text.
        is_exact = trained.value_dtype.kind == "f" or not (np.abs(values.array) > MAX_EXACT).any()
        if is_exact:
            return pd.Series(values.with_zone())
    return _texts_as_trained(cells, trained.texts, spec)


def _texts_as_trained(cells: list[Part], trained_texts: tuple[str, ...], spec: DataSpec) -> Any:
    """Return a file's text column as a Series of objects, with NaN for a gap.

    A cell that differs from a text of training only in spaces gets training's spelling. "NA" and
    the like are gaps, unless training had them as text or its texts were not kept.
    """
    spellings = {tidy(text): text for text in trained_texts}
    spellings |= {text: text for text in trained_texts}

    def spelled(cell: str) -> Any:
        text = tidy(cell)
        if not text or text in spec.missing:
            return np.nan
        if text in spellings:
            return spellings.get(cell, spellings[text])
        return np.nan if trained_texts and text.lower() in MISSING else cell

    codes, texts = distinct_texts(cells)
    distinct_values = np.array([spelled(text) for text in texts], object)
    return pd.Series(distinct_values[codes], dtype=object)

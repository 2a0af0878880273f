"""Finds a saved model's columns among new rows, and reads each as it was read in training."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy import sparse

from throughput.data.cells import MISSING, tidy
from throughput.data.columns import RawTable, Values, folded, unique_names
from throughput.data.frames import as_pandas
from throughput.data.new_rows import (
    MAX_EXACT,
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
    found = zip(_find(raw, encoding), encoding.columns, strict=True)
    return [_read_column(cells, column, raw.spec) for cells, column in found]


def frame_like(like: TrainedColumns, X: Any, encoding: Encoding) -> tuple[Any, Counter[str]]:
    """Return rows in the form of the user's own training frame, and the counts of unseen levels."""
    raw = _as_raw(X, encoding)
    columns = _find(raw, encoding)
    if isinstance(X, RawTable):
        described = zip(columns, encoding.columns, like.values(), strict=True)
        columns = [_from_file(*column, raw.spec) for column in described]
    given = pd.concat(columns, axis=1).set_axis(list(like), axis=1)
    frame = as_trained(given, like, keeps_unseen=False)
    unseen = Counter[str]()
    for place, (label, trained) in enumerate(like.items()):
        if trained.dtype == "category":
            is_unseen = frame.iloc[:, place].isna() & given.iloc[:, place].notna()
            unseen[str(label)] = int(is_unseen.sum())
    return frame, +unseen


def _as_raw(X: Any, encoding: Encoding) -> RawTable:
    if sparse.issparse(X):
        raise InputError("this model takes named columns, and not a sparse matrix or libsvm")
    is_file = isinstance(X, RawTable)
    raw: RawTable = X if is_file else RawTable.of_frame(pd.DataFrame(as_pandas(X)), DataSpec())
    return raw._replace(spec=replace(raw.spec, missing=(*raw.spec.missing, *encoding.missing)))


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
    if not isinstance(cells, list):
        cells = _in_trained_form(cells, column)
    date_format = (spec.date_format or column.date_format) if column.type == "date" else None
    spec = replace(spec, decimal=spec.decimal or column.decimal, date_format=date_format)
    values = typed_column(column.name, cells, spec, column.type)
    if values.missing.all():
        return values
    row = int(values.missing.argmin()) + 1
    if values.type != column.type and {values.type, column.type} != {"number", "boolean"}:
        where = f'column "{column.name}", data row {row}'
        raise InputError(f"{where}: this must be a {column.type}, as it was in training")
    if {values.has_zone, column.has_zone} == {False, True}:
        refuse_zones(column.name, row, had_zone=bool(column.has_zone))
    return values


def _in_trained_form(cells: Any, column: EncodedColumn) -> Any:
    """Undo what pandas or Parquet may have done to a column of the training file."""
    if cells.dtype.kind == "m" and column.type == "number":
        return cells.dt.total_seconds()
    values = cells.cat.categories if cells.dtype == "category" else cells
    if column.levels and pd.api.types.infer_dtype(values) in _READ_FROM_TEXT:
        return as_text(cells.reset_index(drop=True).rename(column.name), column.levels)
    return cells


def _from_file(cells: Any, column: EncodedColumn, trained: TrainedColumn, spec: DataSpec) -> Any:
    """Return a file's column as a Series that `as_trained` can convert."""
    # Without a type from the user's frame, the column is read as the sweep itself typed it.
    kind = column.type if trained.kind == "anything" and trained.dtype == "O" else trained.kind
    if not isinstance(cells, list):
        is_in_seconds = kind == "duration" and cells.dtype.kind in "iuf"
        return pd.to_timedelta(cells, unit="s") if is_in_seconds else cells
    if kind == "number" or kind == "boolean" or kind == "date":
        values = _read_column(cells, replace(column, type=kind), spec)
        is_exact = trained.value_dtype.kind == "f" or not (np.abs(values.array) > MAX_EXACT).any()
        if is_exact:
            return pd.Series(values.with_zone())
    return _texts(cells, trained.texts, spec)


def _texts(cells: list[Part], known: tuple[str, ...], spec: DataSpec) -> Any:
    """Spell each cell as in training, where only spaces differ. NA is a gap unless it was text."""
    spellings = {tidy(text): text for text in known} | {text: text for text in known}

    def spelled(cell: str) -> Any:
        text = tidy(cell)
        if text and text not in spec.missing and text in spellings:
            return spellings.get(cell, spellings[text])
        is_gap = not text or text in spec.missing or (known and text.lower() in MISSING)
        return np.nan if is_gap else cell

    codes, texts = distinct_texts(cells)
    return pd.Series(np.array(list(map(spelled, texts)), object)[codes], dtype=object)

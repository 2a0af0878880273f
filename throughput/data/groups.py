"""Divides rows into groups by the values of some columns, and reads such columns from a file."""

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from numbers import Number
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from throughput.data.cells import MISSING, read_column, type_of
from throughput.data.columns import Values
from throughput.data.new_rows import known_float, refuse_zones
from throughput.data.remedies import UnclearData
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.records.run import ALL_ROWS

# A group's value in each of the columns, with None for a missing one.
Key = tuple[Any, ...]
# Frames, arrays and sparse matrices that all have the same rows, by name.
Rows = Mapping[str, Any]

# These parameters may have as many values as there are rows, but only by chance.
_NEVER_BY_ROW = ("callbacks", "_feature", "_features", "feature_weights", "iteration_range")
# With a leading zero or more digits, it is a code that a float would change.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.(0|[0-9]{0,14}[1-9]))?")


class Partition(NamedTuple):
    """Group n has the rows `order[bounds[n]:bounds[n + 1]]`, which keep their own order."""

    keys: list[Key]
    order: np.ndarray
    bounds: np.ndarray

    @classmethod
    def by(cls, columns: Sequence[Any]) -> Self:
        """Group as pandas does with `dropna=False`: sorted by key, with missing values last."""
        factorized = list(map(_factorized, columns))
        if len(columns[0]) == 1:  # A server predicts one row at a time.
            key = tuple(values[codes[0]] for codes, values in factorized)
            return cls([key], np.arange(1), np.arange(2))
        numbers = np.zeros(len(columns[0]), np.int64)
        for codes, values in factorized:
            numbers = pd.factorize(numbers * len(values) + codes, sort=True)[0]
        order = np.argsort(numbers, kind="stable")
        bounds = np.concatenate([[0], np.bincount(numbers).cumsum()])
        first_rows = order[bounds[:-1]]
        parts = (
            [values[code] for code in codes[first_rows].tolist()] for codes, values in factorized
        )
        return cls(list(zip(*parts, strict=True)), order, bounds)

    @property
    def sizes(self) -> list[int]:
        return list(np.diff(self.bounds).tolist())

    @property
    def kinds(self) -> list[set[str]]:
        """For each column, the kinds of its keys. Keys of different kinds are never equal."""
        types = ({*map(type, column)} - {type(None)} for column in zip(*self.keys, strict=True))
        return [
            {"numbers" if issubclass(kind, Number) else f"{kind.__name__} values" for kind in own}
            for own in types
        ]

    def rows_of(self, group: int) -> np.ndarray:
        if group == ALL_ROWS:
            return np.arange(len(self.order))
        return self.order[self.bounds[group] : self.bounds[group + 1]]

    def group_of_each_row(self) -> np.ndarray:
        groups = np.empty(len(self.order), np.int32)
        groups[self.order] = np.repeat(np.arange(len(self.keys)), self.sizes)
        return groups


def _factorized(column: Any) -> tuple[np.ndarray, list[Any]]:
    """Return each row's position among the distinct values, of which the last is None."""
    try:
        codes, values = column.factorize(sort=True)
    except TypeError:
        try:  # Text and dates, say, have no order between them.
            codes, values = column.factorize()
        except TypeError as error:
            raise InputError(f'by: column "{column.name}" can\'t be a key ({error})') from None
    return np.where(codes < 0, len(values), codes), [*values.tolist(), None]


def with_known_keys(
    partition: Partition, known: Sequence[Key], names: Sequence[Hashable]
) -> Partition:
    """Spell each key as the `known` one that it stands for. `names` are those of its columns."""
    columns = []
    for place, name in enumerate(names):
        values = {key[place] for key in known}
        zones = {value.tzinfo is not None for value in values if isinstance(value, datetime)}
        own = [key[place] for key in partition.keys]
        for group, value in enumerate(own):
            if isinstance(value, datetime) and zones == {value.tzinfo is None}:
                refuse_zones(name, partition.rows_of(group)[0] + 1, value.tzinfo is None)
        columns.append([known_float(value, values) for value in own])
    return partition._replace(keys=list(zip(*columns, strict=True)))


def is_for_each_row(value: Any, rows: int) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == rows
    return bool(getattr(value, "shape", ())[:1] == (rows,))


def as_rows(value: Any) -> Any:
    """Return something with a value for each row in a form that `take` can divide."""
    if sparse.issparse(value):
        return value.tocsr()
    return value if value is None or hasattr(value, "iloc") else np.asarray(value)


def split_params(params: Mapping[str, Any], rows: int) -> tuple[Rows, dict[str, Any]]:
    """Separate the parameters that have a value for each row, such as weights, from the rest."""
    by_row = {}
    for name, value in params.items():
        if is_for_each_row(value, rows) and not name.endswith(_NEVER_BY_ROW):
            by_row[name] = as_rows(value)
    return by_row, {name: value for name, value in params.items() if name not in by_row}


def take(value: Any, rows: np.ndarray | slice) -> Any:
    """Copy some rows, so that a model which writes on its data harms no other."""
    part = value.iloc[rows] if hasattr(value, "iloc") else value[rows]
    return part.copy() if isinstance(rows, slice) else part


def take_all(data: Rows, rows: np.ndarray | slice) -> Rows:
    return {name: take(value, rows) for name, value in data.items()}


def key_column(name: str, cells: Any, spec: DataSpec) -> Values:
    """Type a column of keys. Unlike a feature it is never refused: in doubt, it is text."""
    if not isinstance(cells, list) and cells.dtype != "category":
        is_text = type_of(cells) == "categorical"
        column = None if is_text else read_column(name, cells, spec, None)
        if column and not (np.abs(column.array) > 2**53).any():
            return column
        return read_column(name, cells, spec, "categorical")
    text = read_column(name, cells, spec, "categorical")
    words = [level for level in text.levels if level.lower() not in MISSING]
    with suppress(UnclearData):
        typed = read_column(name, cells, spec, None)
        are_plain = typed.type == "number" and all(
            _PLAIN_NUMBER.fullmatch(word.replace(typed.decimal or ".", ".")) for word in words
        )
        distinct = len(np.unique(typed.array[~typed.missing]))
        if words and (are_plain or typed.type == "date") and distinct == len(words):
            return typed
    return text


def as_series(column: Values) -> Any:
    """Return a column as a user's code expects it: text, whole numbers, floats, truths or dates."""
    values: Any = column.for_pandas()
    if column.type == "categorical":
        values = np.array([*column.levels, np.nan], object)[column.array]
    elif column.spellings and not {*map(str.lower, column.spellings.values())} <= {"false", "true"}:
        values = pd.Series(values).map(column.spellings)
    elif column.type == "boolean":
        values = pd.Series(values).map({0: False, 1: True})
    elif column.type == "number" and (values % 1 == 0).all() and (np.abs(values) <= 2**53).all():
        values = values.astype(np.int64)
    return pd.Series(values, name=column.name)


def as_stored(key: Key) -> list[Any]:
    """Return a key as JSON can hold it."""

    def stored(value: Any) -> Any:
        if isinstance(value, pd.Timestamp):
            return value.isoformat(" ").removesuffix(" 00:00:00")
        if isinstance(value, float) and value.is_integer():
            return int(value)
        is_plain = isinstance(value, int | float | None) and value not in (np.inf, -np.inf)
        return value if is_plain else str(value).encode(errors="backslashreplace").decode()

    return list(map(stored, key))

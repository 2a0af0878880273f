"""Divides rows into groups by the values of some columns, and reads such columns from a file.

A sweep with `by` trains a model for each group, and one on all rows as a fallback, whose group
number is `ALL_ROWS`. A raw column is a Series, or a list of a file's text. A typed one is a
`Values`, whose `array` has floats or, for a category, positions in its `levels`.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from numbers import Number
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from throughput.data.cells import MAX_EXACT, MISSING, read_column, type_of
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
    """A division of rows into groups, each with its key.

    Group n has the key `keys[n]` and the rows `order[bounds[n]:bounds[n + 1]]`, in their own order.
    """

    keys: list[Key]
    order: np.ndarray
    bounds: np.ndarray

    @classmethod
    def by(cls, columns: Sequence[Any]) -> Self:
        """Group rows by their values in some Series.

        The groups are those of pandas with `dropna=False`: sorted by key, with missing values last.
        """
        factorized = list(map(_factorized, columns))
        if len(columns[0]) == 1:  # A short cut, since a server predicts one row at a time.
            key = tuple(values[codes[0]] for codes, values in factorized)
            return cls([key], np.arange(1), np.arange(2))

        # Each column splits the groups so far. Numbering them anew avoids an overflow.
        group_of_row = np.zeros(len(columns[0]), np.int64)
        for codes, values in factorized:
            group_of_row = pd.factorize(group_of_row * len(values) + codes, sort=True)[0]
        order = np.argsort(group_of_row, kind="stable")
        bounds = np.concatenate([[0], np.bincount(group_of_row).cumsum()])

        first_rows = order[bounds[:-1]]
        key_columns = []
        for codes, values in factorized:
            key_columns.append([values[code] for code in codes[first_rows].tolist()])
        return cls(list(zip(*key_columns, strict=True)), order, bounds)

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each group."""
        return list(np.diff(self.bounds).tolist())

    @property
    def kinds(self) -> list[set[str]]:
        """For each key column, the kinds of values in it, such as "numbers" or "str values".

        Keys of different kinds are never equal.
        """
        kinds = []
        for column in zip(*self.keys, strict=True):
            types = set(map(type, column)) - {type(None)}
            kinds.append(set(map(_kind_name, types)))
        return kinds

    def rows_of(self, group: int) -> np.ndarray:
        """Return the row numbers of a group, or every row number for `ALL_ROWS`."""
        if group == ALL_ROWS:
            return np.arange(len(self.order))
        return self.order[self.bounds[group] : self.bounds[group + 1]]

    def group_of_each_row(self) -> np.ndarray:
        groups = np.empty(len(self.order), np.int32)
        groups[self.order] = np.repeat(np.arange(len(self.keys)), self.sizes)
        return groups


def _kind_name(value_type: type) -> str:
    """Name a type of key for a message. All numbers are one kind, since 1 equals 1.0."""
    return "numbers" if issubclass(value_type, Number) else f"{value_type.__name__} values"


def _factorized(column: Any) -> tuple[np.ndarray, list[Any]]:
    """Return each row's position among a Series's distinct values, and those values.

    The values are sorted if they can be. The last is None, which stands for any missing value.
    """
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
    """Return a partition of new rows, with its keys made to match the `known` keys of training.

    A float that differs from a known one only by having 32 or 64 bits becomes that one. A time is
    refused if it has a zone and no known one has, or the reverse. `names` are the key columns'.
    """
    key_columns = []
    for position, name in enumerate(names):
        known_values = {key[position] for key in known}
        had_zones = {
            value.tzinfo is not None for value in known_values if isinstance(value, datetime)
        }
        new_values = [key[position] for key in partition.keys]
        for group, value in enumerate(new_values):
            if not isinstance(value, datetime):
                continue
            lacks_zone = value.tzinfo is None
            if had_zones == {lacks_zone}:  # Every known time is the opposite of this one.
                refuse_zones(name, partition.rows_of(group)[0] + 1, had_zone=lacks_zone)
        key_columns.append([known_float(value, known_values) for value in new_values])
    return partition._replace(keys=list(zip(*key_columns, strict=True)))


def is_for_each_row(value: Any, rows: int) -> bool:
    """Whether a value is a list, a tuple, an array or a frame whose length is `rows`."""
    if isinstance(value, list | tuple):
        return len(value) == rows
    return bool(getattr(value, "shape", ())[:1] == (rows,))


def as_rows(value: Any) -> Any:
    """Return something with a value for each row in a form whose rows `take` can select."""
    if sparse.issparse(value):
        return value.tocsr()
    if value is None or hasattr(value, "iloc"):
        return value
    return np.asarray(value)


def split_params(params: Mapping[str, Any], rows: int) -> tuple[Rows, dict[str, Any]]:
    """Separate the parameters that have a value for each row, such as weights, from the rest.

    `params` are those of a call such as `fit`, on data of so many `rows`. The first kind must be
    divided among the groups, and the rest go to every group whole.
    """
    by_row = {}
    for name, value in params.items():
        if is_for_each_row(value, rows) and not name.endswith(_NEVER_BY_ROW):
            by_row[name] = as_rows(value)
    others = {name: value for name, value in params.items() if name not in by_row}
    return by_row, others


def take(value: Any, rows: np.ndarray | slice) -> Any:
    """Copy some rows, so that a model which writes on its data harms no other."""
    part = value.iloc[rows] if hasattr(value, "iloc") else value[rows]
    # Indexing by an array has made a copy already.
    return part.copy() if isinstance(rows, slice) else part


def take_all(data: Rows, rows: np.ndarray | slice) -> Rows:
    """Copy the same rows of each frame, array or matrix in `data`."""
    return {name: take(value, rows) for name, value in data.items()}


def key_column(name: str, cells: Any, spec: DataSpec) -> Values:
    """Type a raw column whose values are the keys of groups.

    Unlike a feature it is never refused: in doubt, it is text. It becomes numbers or dates only if
    that merges no two keys and changes no code, such as 007.
    """
    has_own_type = not isinstance(cells, list) and cells.dtype != "category"
    # A Series keeps its type, unless it has integers that a float would change.
    if has_own_type:
        if type_of(cells) != "categorical":
            typed = read_column(name, cells, spec, None)
            if not (np.abs(typed.array) > MAX_EXACT).any():
                return typed
        return read_column(name, cells, spec, "categorical")

    as_text = read_column(name, cells, spec, "categorical")
    words = [level for level in as_text.levels if level.lower() not in MISSING]
    with suppress(UnclearData):
        typed = read_column(name, cells, spec, None)
        are_plain_numbers = typed.type == "number" and all(
            _PLAIN_NUMBER.fullmatch(word.replace(typed.decimal or ".", ".")) for word in words
        )
        stay_distinct = len(np.unique(typed.array[~typed.missing])) == len(words)
        if words and (are_plain_numbers or typed.type == "date") and stay_distinct:
            return typed
    return as_text


def as_series(column: Values) -> Any:
    """Return a typed column as the Series that a user's code expects.

    That is text, whole numbers, floats, booleans or dates. Values such as "Y" and "007" stay text.
    """
    values: Any = column.for_pandas()
    # `spellings` has the file's own text for each value, as "Y" for 1.
    spellings = {text.lower() for text in column.spellings.values()}
    if column.type == "categorical":
        values = np.array([*column.levels, np.nan], object)[column.array]  # -1 selects the NaN.
    elif spellings - {"false", "true"}:
        values = pd.Series(values).map(column.spellings)
    elif column.type == "boolean":
        values = pd.Series(values).map({0: False, 1: True})
    elif column.type == "number" and _are_exact_integers(values):
        values = values.astype(np.int64)
    return pd.Series(values, name=column.name)


def _are_exact_integers(floats: np.ndarray) -> bool:
    """Whether all values are whole, none is missing, and none is too large to be exact."""
    return bool((floats % 1 == 0).all() and (np.abs(floats) <= MAX_EXACT).all())


def as_stored(key: Key) -> list[Any]:
    """Return a group's key as a list that JSON can hold."""
    return [_as_json_value(value) for value in key]


def _as_json_value(value: Any) -> Any:
    """Return None or a finite number as it is, with 1.0 as 1, and anything else as text."""
    if isinstance(value, pd.Timestamp):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int | float | None) and value not in (np.inf, -np.inf):
        return value
    return str(value).encode(errors="backslashreplace").decode()  # UTF-8 has no lone surrogates.

"""Columns before and after they are typed, and the matching of the names that users type.

To type a column is to decide whether it holds numbers, booleans, dates or categories, and to
convert it. A `DataSpec` is the user's settings for reading the data.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from throughput.data.text_columns import count_cells
from throughput.errors import InputError, suggest
from throughput.records.experiment import DataSpec
from throughput.records.run import ColumnType

_MICROSECONDS_PER_DAY = 86_400e6


class RawTable(NamedTuple):
    """Columns that are yet to be typed. `spec` has what the reader found out, such as `decimal`.

    A column is a pandas Series, or a list of parts, each with the text of some of a file's rows.
    `empty_rows` counts a file's rows of nothing but separators, where those were kept.
    """

    names: list[str]
    columns: list[Any]
    spec: DataSpec
    empty_rows: int = 0

    @classmethod
    def of_frame(cls, frame: Any, spec: DataSpec) -> Self:
        """Wrap a DataFrame's columns, with their labels as text."""
        return cls(list(map(str, frame)), [column for _, column in frame.items()], spec)

    @property
    def rows(self) -> int:
        first = self.columns[0]
        return count_cells(first) if isinstance(first, list) else len(first)


class Values(Struct, frozen=True):
    """A typed column, whose `array` has a float for each row, with NaN where it is missing.

    If the column is categorical, `array` has positions in the sorted `levels`, with -1 for missing.
    A date is in days since 1970, and in UTC if it `has_zone`.

    `spellings` has the user's own text for values such as "Y" and "007". `decimal` and
    `date_format` are how the column was written, where its cells showed that.
    """

    name: str
    type: ColumnType
    array: np.ndarray
    levels: Sequence[str] = ()
    spellings: Mapping[float, str] = {}
    decimal: str | None = None
    date_format: str | None = None
    has_zone: bool | None = None

    def cells(self) -> list[Any]:
        """Return each row's number or text, with "" where it is missing."""
        cells = []
        for value, is_missing in zip(self.array.tolist(), self.missing, strict=True):
            if is_missing:
                cells.append("")
            else:
                cells.append(self.levels[value] if self.levels else value)
        return cells

    @property
    def missing(self) -> np.ndarray:
        """A mask of the rows that have no value."""
        return self.array < 0 if self.type == "categorical" else np.isnan(self.array)

    def for_pandas(self) -> Any:
        """Return the values as a Categorical, as datetimes, or as floats."""
        if self.type == "categorical":
            return pd.Categorical.from_codes(self.array, self.levels)
        if self.type == "date":
            return np.round(self.array * _MICROSECONDS_PER_DAY).astype("datetime64[us]")
        return self.array

    def with_zone(self) -> Any:
        """Return the values for pandas, with dates marked as UTC if they came with a time zone."""
        values = self.for_pandas()
        return pd.DatetimeIndex(values, tz="UTC").array if self.has_zone else values

    def take_rows(self, kept_rows: np.ndarray) -> Self:
        """Return the column with only some of its rows, and only the levels that occur in them."""
        if self.type != "categorical":
            return replace(self, array=self.array[kept_rows])
        categorical = self.for_pandas()[kept_rows].remove_unused_categories()
        return replace(
            self, array=categorical.codes.astype(np.int32), levels=list(categorical.categories)
        )


def folded(name: str) -> str:
    """Reduce a name to what people mean by it: any case, spacing or Unicode composition."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_column(names: Sequence[str], wanted: str | int, key: str) -> int:
    """Return the position, from 0, of a column that a user gave by name or by its number from 1.

    An exact name wins over one that differs in case or spacing, and either over a number that is
    written as text. `key` is the setting that asked for the column, which an error names.
    """
    text = str(wanted).strip()
    matches = [index for index, name in enumerate(names) if name == text]
    if not matches:
        matches = [index for index, name in enumerate(names) if folded(name) == folded(text)]

    if isinstance(wanted, int) or (not matches and re.fullmatch(r"[0-9]{1,9}", text)):
        if not 1 <= int(text) <= len(names):
            raise InputError(f"{key}: there is no column {text}; they run from 1 to {len(names)}")
        return int(text) - 1
    if not matches:
        raise InputError(f'{key}: there is no column "{text}"; {suggest(text, names)}')
    if len(matches) > 1:
        numbers = " and ".join(str(index + 1) for index in matches)
        raise InputError(f'{key}: columns {numbers} are all called "{text}"; give its number')
    return matches[0]


def unique_names(names: Iterable[str]) -> list[str]:
    """Number the names that recur, as pandas does: a, a.1, a.2."""
    unique: dict[str, None] = {}
    for name in names:
        numbered = name
        number = 0
        while numbered in unique:
            number += 1
            numbered = f"{name}.{number}"
        unique[numbered] = None
    return list(unique)

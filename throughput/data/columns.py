"""Columns before and after they are typed, and the matching of the names that users type."""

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


class RawTable(NamedTuple):
    """Columns that are yet to be typed. `spec` has what the reader found out, such as `decimal`.

    A column is a pandas Series, or a list of parts as in `text_columns`. `empty_rows` counts a
    file's rows of nothing but separators, where those were kept.
    """

    names: list[str]
    columns: list[Any]
    spec: DataSpec
    empty_rows: int = 0

    @classmethod
    def of_frame(cls, frame: Any, spec: DataSpec) -> Self:
        return cls(list(map(str, frame)), [column for _, column in frame.items()], spec)

    @property
    def rows(self) -> int:
        first = self.columns[0]
        return count_cells(first) if isinstance(first, list) else len(first)


class Values(Struct, frozen=True):
    """Floats with NaN for missing or, if categorical, codes into sorted `levels` with -1.

    `spellings` has the user's own text for values such as "Y" and "007". `decimal` and
    `date_format` are how the column was written, where its cells showed that. A date is in days
    since 1970, and in UTC if it `has_zone`.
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
        pairs = zip(self.array.tolist(), self.missing, strict=True)
        return ["" if gap else self.levels[cell] if self.levels else cell for cell, gap in pairs]

    @property
    def missing(self) -> np.ndarray:
        return self.array < 0 if self.type == "categorical" else np.isnan(self.array)

    def for_pandas(self) -> Any:
        """Return the values as a Categorical, as datetimes, or as floats."""
        if self.type == "categorical":
            return pd.Categorical.from_codes(self.array, self.levels)
        if self.type == "date":
            return np.round(self.array * 86_400e6).astype("datetime64[us]")
        return self.array

    def with_zone(self) -> Any:
        """As `for_pandas`, but dates that came with a time zone have one."""
        values = self.for_pandas()
        return pd.DatetimeIndex(values, tz="UTC").array if self.has_zone else values

    def where(self, kept_rows: np.ndarray) -> Self:
        """Keep some rows, and only the levels that occur in them."""
        if self.type != "categorical":
            return replace(self, array=self.array[kept_rows])
        kept = self.for_pandas()[kept_rows].remove_unused_categories()
        return replace(self, array=kept.codes.astype(np.int32), levels=list(kept.categories))


def folded(name: str) -> str:
    """Reduce a name to what people mean by it: any case, spacing or Unicode composition."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_column(names: Sequence[str], wanted: str | int, key: str) -> int:
    """Return the position of a column given by name, or by its number from 1."""
    text = str(wanted).strip()
    matches = [index for index, name in enumerate(names) if name == text] or [
        index for index, name in enumerate(names) if folded(name) == folded(text)
    ]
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
        numbered, number = name, 0
        while numbered in unique:
            numbered = f"{name}.{(number := number + 1)}"
        unique[numbered] = None
    return list(unique)

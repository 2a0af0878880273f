"""Converts a DataFrame's new rows to the types that a model's training rows had.

A type is easily lost on the way. One gap turns integers into floats, a file has no categories, and
pandas reads the code 007 as 7. A model would take such a column for other values, in silence.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from throughput.data.cells import MISSING, has_zone, is_number, text_of
from throughput.errors import InputError

# A column of "anything" had values of several types, or none at all, and is never converted.
Kind = Literal["number", "boolean", "date", "duration", "text", "other", "anything"]

_KINDS: dict[str, Kind] = {"b": "boolean", "M": "date", "m": "duration"}
_KINDS |= dict.fromkeys("iuf", "number")
# By what pandas infers of a column of Python objects.
_KINDS_OF_OBJECTS: dict[str, Kind] = {"string": "text", "boolean": "boolean", "date": "date"}
_KINDS_OF_OBJECTS |= dict.fromkeys(("floating", "integer", "mixed-integer-float"), "number")
_KINDS_OF_OBJECTS |= dict.fromkeys(("mixed", "mixed-integer"), "anything")
_TRUTHS = {"true": 1.0, "false": 0.0}
# With more distinct texts than this, a column holds documents or ids, and they are not kept.
_MAX_TEXTS = 10_000
# Larger integers are not all distinct as floats.
MAX_EXACT = 2**53


class TrainedColumn(NamedTuple):
    """A column of the training rows. `kind` is that of its values, or of a category's levels.

    `texts` are its distinct values, if they were text and not too many. In a column of objects,
    `gap` is what stood for a missing value: an encoder tells None from NaN.
    """

    dtype: Any
    kind: Kind
    texts: tuple[str, ...] = ()
    gap: Any = np.nan

    @classmethod
    def of(cls, column: Any) -> "TrainedColumn":
        is_category = column.dtype == "category"
        values = column.cat.categories if is_category else column
        is_missing = column.isna()
        if len(column) and is_missing.all():
            return cls(column.dtype, "anything")
        kind = _kind_of(values)
        texts = values.dropna().unique() if kind == "text" else ()
        gaps = column[is_missing].tolist() if column.dtype == object else []
        kept_texts = tuple(texts) if len(texts) <= _MAX_TEXTS else ()
        return cls(column.dtype, kind, kept_texts, gaps[0] if gaps else np.nan)

    @property
    def value_dtype(self) -> Any:
        return self.dtype.categories.dtype if self.dtype == "category" else self.dtype


TrainedColumns = Mapping[Hashable, TrainedColumn]


def trained_columns(frame: Any) -> TrainedColumns:
    return {label: TrainedColumn.of(column) for label, column in frame.items()}


def as_trained(frame: Any, columns: TrainedColumns, keeps_unseen: bool = True) -> Any:
    """Convert a frame that has these columns, in their order. An error names a column and a row.

    A category that training never saw comes after the others or, unless `keeps_unseen`, is missing.
    """
    converted = frame
    for place, (dtype, trained) in enumerate(zip(frame.dtypes, columns.values(), strict=True)):
        if trained.kind == "anything" or _is_same(dtype, trained.dtype):
            continue
        column = frame.iloc[:, place].reset_index(drop=True)
        if column.dtype == "category":
            column = column.astype(object).infer_objects()
        if trained.dtype == "category":
            column = _as_category(column, trained, keeps_unseen)
        else:
            column = _converted(column, trained)
        if trained.dtype == object:
            column = column.astype(object).where(column.notna(), trained.gap)
        if converted is frame:
            converted = frame.copy(deep=False)
        converted.isetitem(place, column.set_axis(frame.index))
    return converted


def known_float(value: Any, known: Collection[Any]) -> Any:
    """Return a fraction as it is among the `known` values, which may have 32 or 64 bits."""
    if not isinstance(value, float) or value in known or not math.isfinite(value) or value % 1 == 0:
        return value
    narrow = np.float32(value)
    forms = float(narrow), float(str(narrow))
    return next((form for form in forms if value in forms and form in known), value)


def as_text(column: Any, texts: Collection[str]) -> Any:
    """Undo the reading of some `texts` as numbers or truths. The index counts the rows from 0."""
    if pd.api.types.infer_dtype(column) == "string":
        return column
    values = column.astype(object)
    by_number = defaultdict(list)
    for text in texts:
        if is_number(text) and "," not in text:
            by_number[int(text) if text.isdigit() else float(text)].append(text)
    by_lower = {text.lower(): text for text in texts}

    def spelled(value: Any) -> str | None:
        if isinstance(value, str):
            return value
        if isinstance(value, bool | np.bool_):
            return by_lower.get(str(value).lower(), str(value))
        # A float beyond 2**53 has lost digits.
        is_float = isinstance(value, float | np.floating)
        is_exact = abs(value) <= MAX_EXACT if is_float else isinstance(value, int | np.integer)
        if not is_exact or not texts:
            return None
        matches = by_number.get(known_float(value, by_number), [text_of(value)])
        # The number 1.1 may have been a new 1.1 just as well as the known 1.10.
        is_unsure = len(matches) > 1 or (value % 1 != 0 and matches[0].endswith("0"))
        return None if is_unsure else matches[0]

    spellings = {value: spelled(value) for value in values.dropna().unique()}
    found = values.map(spellings).astype(object)
    _require(found.notna() | values.isna(), column, "was text in training; read the column as text")
    return found


def refuse_zones(name: Hashable, row: int, had_zone: bool) -> NoReturn:
    """A time with no zone could be in any, so it is never compared with one that has a zone."""
    now, before = ("no", "one") if had_zone else ("a", "none")
    raise InputError(
        f'column "{name}", data row {row}: this time has {now} time zone, and those of training '
        f"had {before}; {'add' if had_zone else 'remove'} it, as with pandas' tz_localize"
    )


def _kind_of(values: Any) -> Kind:
    kind = _KINDS.get(values.dtype.kind)
    return kind or _KINDS_OF_OBJECTS.get(pd.api.types.infer_dtype(values), "other")


def _is_same(dtype: Any, trained: Any) -> bool:
    if dtype == "category" and trained == "category":  # pandas disregards their order.
        return bool(dtype == trained and dtype.categories.equals(trained.categories))
    return bool(dtype == trained and dtype != np.dtype(object))  # Objects may be of any type.


def _converted(column: Any, trained: TrainedColumn) -> Any:
    dtype = trained.value_dtype
    holds_objects = dtype == np.dtype(object)
    if holds_objects and column.dtype == dtype and _kind_of(column) == trained.kind:
        return column
    if trained.kind == "text":
        text = as_text(column, trained.texts)
        return text.astype(dtype).where(text.notna())
    if trained.kind == "boolean":
        return _as_numbers(column, pd.BooleanDtype() if holds_objects else dtype)
    if trained.kind == "number":
        return _as_numbers(column, pd.Int64Dtype() if holds_objects else dtype)
    if trained.kind == "date" and holds_objects:
        return _as_times(column, np.dtype("M8[s]")).dt.date
    if trained.kind in ("date", "duration"):
        return _as_times(column, dtype)
    return column if trained.dtype == "category" else _as_other(column, dtype)


def _as_other(column: Any, dtype: Any) -> Any:
    """Convert to a type that only pandas may know how to make, such as a period."""
    values = column.astype(object)
    if dtype != np.dtype(object):
        with suppress(TypeError, ValueError):
            return values.astype(dtype)
    is_plain = values.map(lambda value: isinstance(value, str | int | float)).astype(bool)
    is_good = values.isna() | (~is_plain & (dtype == np.dtype(object)))
    _require(is_good, column, "can't be converted to the type that the column had in training")
    return values


def _as_category(column: Any, trained: TrainedColumn, keeps_unseen: bool) -> Any:
    levels = trained.dtype.categories
    values = _converted(column.dropna(), trained).dropna()
    positions, distinct = pd.factorize(values)
    codes = {level: code for code, level in enumerate(levels)}
    # A file has an interval, say, as its text.
    by_text = {str(level): level for level in levels}
    distinct = [known_float(value, codes) for value in distinct]
    distinct = [value if value in codes else by_text.get(value, value) for value in distinct]
    unseen = [value for value in distinct if value not in codes]
    if unseen and keeps_unseen:
        is_known = ~values.isin(unseen)
        _require(is_known | (not trained.dtype.ordered), column, "has no place in the order")
        codes |= {value: code for code, value in enumerate(unseen, len(levels))}
        levels = levels.append(pd.Index(unseen))
    row_codes = np.full(len(column), -1)
    row_codes[values.index] = np.array([codes.get(value, -1) for value in distinct], int)[positions]
    return pd.Series(pd.Categorical.from_codes(row_codes, levels, trained.dtype.ordered))


def _as_numbers(column: Any, dtype: Any) -> Any:
    """Integers and truths stay floats if they have gaps or fractions that their type can't hold."""
    numbers = column
    if column.dtype.kind not in "biuf":
        values = _without_blanks(column)
        if dtype.kind == "b":
            values = values.map(lambda value: _TRUTHS.get(str(value).lower(), value))
        numbers = pd.to_numeric(values, errors="coerce")
        is_read = values.isna() | (numbers.notna() & (column.dtype.kind not in "mM"))
        _require(is_read, column, "is not a number, as the column's values were in training")
    if dtype.kind == "b":
        is_truth = numbers.isna() | numbers.astype(float).isin((0, 1))
        _require(is_truth, column, "is neither true nor false")
    if dtype.kind == "f":
        return numbers.astype(dtype)
    with suppress(TypeError, ValueError), np.errstate(invalid="ignore"):
        exact = numbers.astype(dtype)
        if exact.astype(float).equals(numbers.astype(float)):
            return exact
    if column.dtype.kind != "f":
        is_exact = numbers.isna() | (numbers.astype(float).abs() <= MAX_EXACT)
        _require(is_exact, column, "would lose digits as a float, which a gap in its column needs")
    return numbers.astype(float)


def _as_times(column: Any, dtype: Any) -> Any:
    zone = getattr(pd.Series([], dtype=dtype).dt, "tz", None)
    times = column if column.dtype.kind == dtype.kind else _parsed_times(column, dtype, zone)
    if times.isna().all():
        return pd.Series(pd.NaT, column.index, dtype)
    is_zoned = getattr(times.dt, "tz", None) is not None
    if is_zoned != (zone is not None):
        refuse_zones(column.name, times.first_valid_index() + 1, had_zone=zone is not None)
    return (times.dt.tz_convert(zone) if is_zoned else times).astype(dtype)


def _parsed_times(column: Any, dtype: Any, zone: Any) -> Any:
    values = _without_blanks(column)
    texts = values.map(str, na_action="ignore").astype(object)
    if dtype.kind == "m":
        times = pd.to_timedelta(texts, errors="coerce")
    else:
        times = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    # A number could count days or seconds, from any start.
    is_read = values.isna() | (times.notna() & pd.to_numeric(texts, errors="coerce").isna())
    example = "1 days 06:00:00" if dtype.kind == "m" else "2024-01-31 18:00"
    _require(is_read, column, f"is not written as in {example}; convert the column with pandas")
    if dtype.kind == "m":
        return times
    differs = [row for row, text in texts.dropna().items() if has_zone(text) != (zone is not None)]
    if differs:
        refuse_zones(column.name, differs[0] + 1, had_zone=zone is not None)
    return times if zone is not None else times.dt.tz_localize(None)


def _without_blanks(column: Any) -> Any:
    values = column.astype(object)
    is_blank = values.map(lambda value: isinstance(value, str) and value.strip().lower() in MISSING)
    return values.where(~is_blank.astype(bool) & values.notna(), np.nan)


def _require(is_good: Any, column: Any, problem: str) -> None:
    if not is_good.all():
        row = is_good.index[~is_good.to_numpy(bool)][0]
        value = str(column[row])[:200]
        raise InputError(f'column "{column.name}", data row {row + 1}: "{value}" {problem}')

"""Converts a DataFrame's new rows to the types that a model's training rows had.

A type is easily lost on the way. One gap turns integers into floats, a file has no categories, and
pandas reads the code 007 as 7. A model would take such a column for other values, in silence. A gap
is a missing value, and a level is one of a category's values. `MAX_EXACT` is 2**53, above which
floats skip integers.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from throughput.data.cells import MAX_EXACT, MISSING, has_zone, is_number, text_of
from throughput.errors import InputError

# A column of "anything" had values of several types, or none at all, and is never converted.
Kind = Literal["number", "boolean", "date", "duration", "text", "other", "anything"]

# By NumPy's letter for a kind of dtype.
_KINDS: dict[str, Kind] = {
    "b": "boolean",
    "i": "number",
    "u": "number",
    "f": "number",
    "M": "date",
    "m": "duration",
}
# By what pandas infers of a column of Python objects.
_KINDS_OF_OBJECTS: dict[str, Kind] = {
    "string": "text",
    "boolean": "boolean",
    "date": "date",
    "floating": "number",
    "integer": "number",
    "mixed-integer-float": "number",
    "mixed": "anything",
    "mixed-integer": "anything",
}
_TRUTHS = {"true": 1.0, "false": 0.0}
# With more distinct texts than this, a column holds documents or ids, and they are not kept.
_MAX_TEXTS = 10_000


class TrainedColumn(NamedTuple):
    """What a column was like in training, so that new rows can be converted to match it.

    `kind` is that of its values, or of a category's levels. `texts` are its distinct values, if
    they were text and not too many. In a column of objects, `gap` is what stood for a missing
    value: an encoder tells None from NaN.
    """

    dtype: Any
    kind: Kind
    texts: tuple[str, ...] = ()
    gap: Any = np.nan

    @classmethod
    def of(cls, column: Any) -> "TrainedColumn":
        """Describe a Series of the training rows."""
        is_missing = column.isna()
        if len(column) and is_missing.all():
            return cls(column.dtype, "anything")

        values = column.cat.categories if column.dtype == "category" else column
        kind = _kind_of(values)
        texts = values.dropna().unique() if kind == "text" else ()
        if len(texts) > _MAX_TEXTS:
            texts = ()
        gaps = column[is_missing].tolist() if column.dtype == object else []
        return cls(column.dtype, kind, tuple(texts), gap=gaps[0] if gaps else np.nan)

    @property
    def value_dtype(self) -> Any:
        """The dtype of the column or, if it is a category, of its levels."""
        return self.dtype.categories.dtype if self.dtype == "category" else self.dtype


TrainedColumns = Mapping[Hashable, TrainedColumn]


def trained_columns(frame: Any) -> TrainedColumns:
    """Describe each column of the training rows, by its label."""
    return {label: TrainedColumn.of(column) for label, column in frame.items()}


def as_trained(frame: Any, columns: TrainedColumns, keeps_unseen: bool = True) -> Any:
    """Return a DataFrame with its columns converted to the types that they had in training.

    `frame` has the `columns` in their order, and is not changed. An error names a column and a row.
    A category that training never saw comes after the others or, unless `keeps_unseen`, is missing.
    """
    converted = frame
    for position, (dtype, trained) in enumerate(zip(frame.dtypes, columns.values(), strict=True)):
        if trained.kind == "anything" or _needs_no_conversion(dtype, trained.dtype):
            continue

        column = frame.iloc[:, position].reset_index(drop=True)
        if column.dtype == "category":
            column = column.astype(object).infer_objects()
        if trained.dtype == "category":
            column = _as_category(column, trained, keeps_unseen)
        else:
            column = _as_trained_values(column, trained)
        if trained.dtype == object:
            column = column.astype(object).where(column.notna(), trained.gap)

        if converted is frame:  # The frame is copied only if some column changes.
            converted = frame.copy(deep=False)
        converted.isetitem(position, column.set_axis(frame.index))
    return converted


def known_float(value: Any, known: Collection[Any]) -> Any:
    """Return the `known` float that differs from `value` only by having 32 or 64 bits.

    So 0.1 matches 0.10000000149..., and the reverse, and a level or a key is still found after a
    change of precision. Any other value is returned as it is.
    """
    if not isinstance(value, float) or value in known:
        return value
    if not math.isfinite(value) or value % 1 == 0:
        return value

    as_float32 = np.float32(value)
    equivalents = (float(as_float32), float(str(as_float32)))
    # A value with more digits than 32 bits hold is another number, and has no equivalent.
    if value in equivalents:
        for equivalent in equivalents:
            if equivalent in known:
                return equivalent
    return value


def as_text(column: Any, texts: Collection[str]) -> Any:
    """Turn a Series back into text, where pandas has read that text as numbers or booleans.

    `texts` are the column's values in training, so 7 becomes "007" if that is among them. A value
    with no sure spelling is refused. The index must count the rows from 0.
    """
    if pd.api.types.infer_dtype(column) == "string":
        return column

    texts_by_number = defaultdict(list)
    for text in texts:
        if is_number(text) and "," not in text:
            number = int(text) if text.isdigit() else float(text)
            texts_by_number[number].append(text)
    text_by_lower_case = {text.lower(): text for text in texts}

    def spelling_of(value: Any) -> str | None:
        """Return the text that a value was read from, or None if that is in doubt."""
        if isinstance(value, str):
            return value
        if isinstance(value, bool | np.bool_):
            return text_by_lower_case.get(str(value).lower(), str(value))
        if not _is_exact_number(value) or not texts:
            return None
        # A number that training never had is written plainly: `text_of` leaves out any ".0".
        matches = texts_by_number.get(known_float(value, texts_by_number), [text_of(value)])
        # The number 1.1 may have been a new 1.1 just as well as the known 1.10.
        is_unsure = len(matches) > 1 or (value % 1 != 0 and matches[0].endswith("0"))
        return None if is_unsure else matches[0]

    values = column.astype(object)
    spellings = {value: spelling_of(value) for value in values.dropna().unique()}
    spelled = values.map(spellings).astype(object)
    is_spelled = spelled.notna() | values.isna()
    _require(is_spelled, column, "was text in training; read the column as text")
    return spelled


def _is_exact_number(value: Any) -> bool:
    """Whether a value is an integer, or a float that is too small to have lost digits."""
    if isinstance(value, float | np.floating):
        return abs(float(value)) <= MAX_EXACT
    return isinstance(value, int | np.integer)


def refuse_zones(name: Hashable, row: int, had_zone: bool) -> NoReturn:
    """Raise for a time that lacks a zone where training `had_zone`, or has one where it had none.

    A time with no zone could be in any, so it is never compared with one that has a zone.
    """
    if had_zone:
        problem = "this time has no time zone, and those of training had one; add it"
    else:
        problem = "this time has a time zone, and those of training had none; remove it"
    raise InputError(f'column "{name}", data row {row}: {problem}, as with pandas\' tz_localize')


def _kind_of(values: Any) -> Kind:
    """Return what a Series or an Index holds: by its dtype or, for objects, by its values."""
    if values.dtype.kind in _KINDS:
        return _KINDS[values.dtype.kind]
    return _KINDS_OF_OBJECTS.get(pd.api.types.infer_dtype(values), "other")


def _needs_no_conversion(dtype: Any, trained_dtype: Any) -> bool:
    """Whether a column's dtype alone shows that it is as it was in training."""
    if dtype == "category" and trained_dtype == "category":  # `==` ignores the levels' order.
        return bool(dtype == trained_dtype and dtype.categories.equals(trained_dtype.categories))
    return bool(dtype == trained_dtype and dtype != np.dtype(object))  # Objects may be of any type.


def _as_trained_values(column: Any, trained: TrainedColumn) -> Any:
    """Convert a Series to the type that a column's values, or its levels, had in training."""
    dtype = trained.value_dtype
    holds_objects = dtype == np.dtype(object)
    if holds_objects and column.dtype == dtype and _kind_of(column) == trained.kind:
        return column
    if trained.kind == "text":
        text = as_text(column, trained.texts)
        return text.astype(dtype).where(text.notna())
    # Booleans or numbers that were objects take pandas' nullable types, which can hold gaps.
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
    """Convert a Series to a type that only pandas may know how to make, such as a period.

    If that can't be done, the only values accepted are missing ones and, for the dtype `object`,
    those that are neither text nor numbers.
    """
    values = column.astype(object)
    if dtype != np.dtype(object):
        with suppress(TypeError, ValueError):
            return values.astype(dtype)
    is_text_or_number = values.map(lambda value: isinstance(value, str | int | float)).astype(bool)
    is_good = values.isna() | (~is_text_or_number & (dtype == np.dtype(object)))
    _require(is_good, column, "can't be converted to the type that the column had in training")
    return values


def _as_category(column: Any, trained: TrainedColumn, keeps_unseen: bool) -> Any:
    """Convert a Series to a category whose levels have the codes that they had in training.

    With `keeps_unseen`, a new value becomes a further level, or is refused if the levels are
    ordered. Otherwise it is missing. The index must count the rows from 0.
    """
    levels = trained.dtype.categories
    is_ordered = trained.dtype.ordered
    code_of = {level: code for code, level in enumerate(levels)}
    # A file has an interval, say, as its text.
    level_by_text = {str(level): level for level in levels}

    values = _as_trained_values(column.dropna(), trained).dropna()
    positions, distinct = pd.factorize(values)
    distinct = [known_float(value, code_of) for value in distinct]
    distinct = [
        value if value in code_of else level_by_text.get(value, value) for value in distinct
    ]

    unseen = [value for value in distinct if value not in code_of]
    if unseen and keeps_unseen:
        if is_ordered:
            _require(~values.isin(unseen), column, "has no place in the order")
        code_of |= {value: code for code, value in enumerate(unseen, start=len(levels))}
        levels = levels.append(pd.Index(unseen))

    distinct_codes = np.array([code_of.get(value, -1) for value in distinct], int)
    row_codes = np.full(len(column), -1)
    row_codes[values.index] = distinct_codes[positions]
    return pd.Series(pd.Categorical.from_codes(row_codes, levels, is_ordered))


def _as_numbers(column: Any, dtype: Any) -> Any:
    """Convert a Series to a dtype of numbers or booleans, and refuse a value that is neither.

    It becomes floats instead if it has gaps or fractions that `dtype` can't hold.
    """
    numbers = column
    if column.dtype.kind not in "biuf":
        values = _with_blanks_as_nan(column)
        if dtype.kind == "b":
            values = values.map(lambda value: _TRUTHS.get(str(value).lower(), value))
        numbers = pd.to_numeric(values, errors="coerce")
        holds_times = column.dtype.kind in "mM"
        is_read = values.isna() | (numbers.notna() & (not holds_times))
        _require(is_read, column, "is not a number, as the column's values were in training")

    if dtype.kind == "b":
        is_boolean = numbers.isna() | numbers.astype(float).isin((0, 1))
        _require(is_boolean, column, "is neither true nor false")
    if dtype.kind == "f":
        return numbers.astype(dtype)

    with suppress(TypeError, ValueError), np.errstate(invalid="ignore"):
        converted = numbers.astype(dtype)
        if converted.astype(float).equals(numbers.astype(float)):  # No value has changed.
            return converted

    if column.dtype.kind != "f":
        is_exact = numbers.isna() | (numbers.astype(float).abs() <= MAX_EXACT)
        _require(is_exact, column, "would lose digits as a float, which a gap in its column needs")
    return numbers.astype(float)


def _as_times(column: Any, dtype: Any) -> Any:
    """Convert a Series to a dtype of datetimes or durations. Both or neither must have a zone."""
    zone = getattr(pd.Series([], dtype=dtype).dt, "tz", None)
    times = column if column.dtype.kind == dtype.kind else _parsed_times(column, dtype, zone)
    if times.isna().all():
        return pd.Series(pd.NaT, column.index, dtype)

    is_zoned = getattr(times.dt, "tz", None) is not None
    if is_zoned != (zone is not None):
        refuse_zones(column.name, times.first_valid_index() + 1, had_zone=zone is not None)
    if is_zoned:
        times = times.dt.tz_convert(zone)
    return times.astype(dtype)


def _parsed_times(column: Any, dtype: Any, zone: Any) -> Any:
    """Parse a Series of text as durations or as ISO 8601 times, whichever `dtype` holds.

    Each time must name a zone if training had a `zone`, and must name none if that is None.
    """
    are_durations = dtype.kind == "m"
    values = _with_blanks_as_nan(column)
    texts = values.map(str, na_action="ignore").astype(object)
    if are_durations:
        times = pd.to_timedelta(texts, errors="coerce")
        example = "1 days 06:00:00"
    else:
        times = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
        example = "2024-01-31 18:00"

    # A number could count days or seconds, from any start.
    is_not_number = pd.to_numeric(texts, errors="coerce").isna()
    is_read = values.isna() | (times.notna() & is_not_number)
    _require(is_read, column, f"is not written as in {example}; convert the column with pandas")
    if are_durations:
        return times

    had_zone = zone is not None
    for row, text in texts.dropna().items():
        if has_zone(text) != had_zone:
            refuse_zones(column.name, row + 1, had_zone)
    return times if had_zone else times.dt.tz_localize(None)


def _with_blanks_as_nan(column: Any) -> Any:
    """Return a Series as objects, with NaN for each missing value and each text such as "n/a"."""
    values = column.astype(object)
    is_blank = values.map(lambda value: isinstance(value, str) and value.strip().lower() in MISSING)
    return values.where(~is_blank.astype(bool) & values.notna(), np.nan)


def _require(is_good: Any, column: Any, problem: str) -> None:
    """Raise an `InputError` that quotes a column's first row where `is_good` is false, if any."""
    if not is_good.all():
        row = is_good.index[~is_good.to_numpy(bool)][0]
        value = str(column[row])[:200]
        raise InputError(f'column "{column.name}", data row {row + 1}: "{value}" {problem}')

"""Decides what a column holds, and refuses one that would be misread in silence.

One stray word in a column of numbers would turn it into thousands of one-hot features. Every
decision looks at the column's distinct values only.
"""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any, Literal, NoReturn

import numpy as np
import pandas as pd
from msgspec.structs import replace
from pandas.tseries.api import guess_datetime_format

from throughput.data.columns import Values, folded
from throughput.data.remedies import Setting, UnclearData
from throughput.data.text_columns import distinct_texts, plain_numbers
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.records.run import ColumnType

# What a column must be read as. A "label" is inferred, with further checks on its classes.
Kind = ColumnType | Literal["label"] | None

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n")
_BOOLEANS = ({"true": 1, "false": 0, "t": 1, "f": 0}, {"yes": 1, "no": 0, "y": 1, "n": 0})
# Among numbers or dates these can only mean "missing". Among words they may be a category.
_BLANKS = ("none", "nat", "-", "--", "–", "—", ".")
# With more distinct values than this, a column is hardly a list of categories.
_MANY = 20
_MAX_OFFERED_CHARACTERS = 200
_MAX_SHOWN_CHARACTERS = 60

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
# Each mark between groups of digits, with a decimal mark that it goes with.
_MARKS = ((",", "."), (".", ","), (" ", "."), (" ", ","), ("'", "."), ("'", ","))
_GROUPS = r"(?:[.,'\u2019_\s]\d{3}|,\d\d(?=,))*"
_DIGITS = rf"[-+−(]?\s?(?:\d+{_GROUPS}(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?[-)]?"
_DECORATED_NUMBER = re.compile(
    rf"['=\"]*[-(]?(?:[A-Z]{{3}}\s|[$€£¥]\s?)?{_DIGITS}(?:\s?[%$€£¥]|\s[A-Z]{{3}})?\"?"
)
_NUMBER_WITH_UNIT = re.compile(rf"{_DECORATED_NUMBER.pattern}|{_DIGITS}\s?[^\W\d_][\w/²³°]{{0,5}}")

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(?:[T ,] ?(.*))?"
)
TIME = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?i: ?([ap])m)?")
DOTTED_TIME = "%H.%M.%S"
_DOTTED_TIME = re.compile(r"([01]\d|2[0-3])\.[0-5]\d\.[0-5]\d")


def read_column(name: str, cells: Any, spec: DataSpec, kind: Kind = None) -> Values:
    """Type a column of a `RawTable`. Read as "categorical", "NA" is a category like any other."""
    may_be_number = kind in (None, "label", "number")
    may_be_number &= not re.fullmatch(r"(%\w)+", spec.date_format or "")
    if isinstance(cells, list):
        if may_be_number and (numbers := plain_numbers(cells, spec.decimal)) is not None:
            return Values(name, "number", numbers, decimal=spec.decimal)
        return _Distinct(name, *distinct_texts(cells), spec).read(kind)

    cells = cells.infer_objects()
    own = type_of(cells)
    if own == "date" and kind != "categorical":
        is_zoned = None if cells.dtype.kind == "m" else getattr(cells.dt, "tz", None) is not None
        return Values(name, "date", days(cells), has_zone=is_zoned)
    if own in ("number", "boolean") and (may_be_number or kind == "boolean"):
        numbers = cells.to_numpy(float, na_value=np.nan)
        if cells.dtype.kind == "f" or not (np.abs(numbers) > 2**53).any():
            return Values(name, own, numbers)
    codes, texts = pd.factorize(cells.map(text_of, "ignore") if cells.dtype == object else cells)
    return _Distinct(name, codes, list(map(text_of, texts)), spec).read(kind)


def type_of(series: Any) -> ColumnType:
    kinds: dict[str, ColumnType] = {"b": "boolean", "M": "date", "m": "date"}
    return "number" if series.dtype.kind in "iuf" else kinds.get(series.dtype.kind, "categorical")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def has_zone(date: str) -> bool:
    return bool(re.search(r"\d:\d\d.*(Z|UTC|GMT|[-+]\d\d?(:?\d\d)?)$", date))


def decimal_mark(cells: Sequence[str], separator: str, spec: DataSpec) -> str | None:
    """Return the mark that the options, or all the numbers among a file's first cells, settle."""
    if spec.decimal or spec.thousands in (".", ","):
        return spec.decimal or ("," if spec.thousands == "." else ".")
    # 1.200 may be in the thousands, except between commas, where a point is the usual mark.
    unsure = rf"[-+]?[1-9]\d{{0,2}}{',' if separator == ',' else '[.,]'}\d{{3}}"
    sure = [cell for cell in set(cells) if is_number(cell) and not re.fullmatch(unsure, cell)]
    marks = {mark for cell in sure for mark in ".," if mark in cell}
    return marks.pop() if len(marks) == 1 else None


def text_of(value: object) -> str:
    """pandas turns whole numbers into floats in a column that has gaps."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _numbers(texts: Collection[str], thousands: str, decimal: str) -> dict[str, float]:
    """Return the value of each text that is a number with these marks."""
    group = "['\u2019]" if thousands == "'" else f"[{thousands}]"
    middle = "2,3" if thousands == "," else "3"  # India writes 12,34,567.
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d{{{middle}}})*{group}\d{{3}}|\d+|(?=[{decimal}]\d)"
    digits = rf"(?:{whole})(?:[{decimal}]\d*)?"
    number = re.compile(rf"(?i)[-+−]?(?:{digits}(?:e[-+]?\d+| ?%)?|inf(inity)?)")
    plain = str.maketrans({thousands: "", "\u2019": "", decimal: ".", "−": "-"})
    return {text: _value(text.translate(plain)) for text in texts if number.fullmatch(text)}


def _value(number: str) -> float:
    """A percentage is the fraction that a spreadsheet holds for it."""
    return float(Decimal(number[:-1]) / 100 if number.endswith("%") else number)


def _missing(texts: list[str], understood: Collection[str]) -> list[Setting]:
    """Return the setting that would blank the other texts, if they are few and short enough."""
    strays = [text for text in texts if text not in understood]
    is_short = len(strays) <= _MANY and sum(map(len, strays)) <= _MAX_OFFERED_CHARACTERS
    return [Setting("missing", strays)] if strays and is_short else []


class _Distinct:
    """A column as its distinct texts, and for each row the position of its text, or -1."""

    def __init__(self, name: str, codes: Any, texts: Collection[str], spec: DataSpec) -> None:
        self._name, self._codes, self._spec = name, codes, spec
        self._texts = list(map(tidy, texts))
        self._counts = Counter[str]()
        for text, rows in zip(self._texts, np.bincount(codes + 1)[1:].tolist(), strict=True):
            self._counts[text] += rows
        for text in ("", *spec.missing):
            del self._counts[tidy(text)]

    def read(self, kind: Kind) -> Values:
        if kind == "categorical":
            return self._categories(self._counts)
        words = [text for text in self._counts if text.lower() not in MISSING]
        texts = [text for text in words if text.lower() not in _BLANKS]
        if not words or (not texts and kind in ("number", "date", "boolean")):
            return self._typed("number", {})
        for meanings in _BOOLEANS:
            if all(word.lower() in meanings for word in words):
                values = {word: float(meanings[word.lower()]) for word in words}
                return self._typed("boolean", values, spelled=True)
        if texts and (column := self._dates(texts, kind) or self._number_column(texts, kind)):
            return column
        if "NA" in self._counts and all(re.fullmatch("[A-Z]{2}", word) for word in words):
            return self._categories([*words, "NA"])  # Namibia, or North America.
        if kind == "label" and "NA" in self._counts:
            missing = Setting("missing", ["NA"])
            self._refuse(["NA"], f'may be a class; if it means "no value", set {missing}', missing)
        if kind == "label":
            usual = {folded(word): word for word in sorted(words, key=self._counts.__getitem__)}
            if variants := [word for word in words if usual[folded(word)] != word]:
                other = usual[folded(self._first(variants)[1])]
                self._refuse(variants, f'differs from "{other}" only in case; spell them alike')
        return self._categories(words)

    def _number_column(self, texts: list[str], kind: Kind) -> Values | None:
        spec, readings = self._spec, dict[str, dict[str, float]]()
        marks = [(spec.thousands, mark) for mark in ".,"] if spec.thousands else _MARKS
        for thousands, decimal in marks:
            if spec.decimal in (None, decimal) and thousands != decimal:
                found = _numbers(texts, thousands, decimal)
                readings[decimal] = max(readings.get(decimal, {}), found, key=len)
        decimal, numbers = max(readings.items(), key=lambda pair: len(pair[1]))
        # "36 months" and "60 months" are categories; 900 weights in kg are not.
        numeric = _NUMBER_WITH_UNIT if len(texts) > _MANY else _DECORATED_NUMBER
        decorated = [text for text in texts if text not in numbers and numeric.fullmatch(text)]
        if kind != "number" and not self._mostly([*numbers, *decorated], texts):
            return None
        if decorated:
            self._refuse(decorated, "is not a plain number; save the column as plain numbers")
        bare = [text for text, value in numbers.items() if value and not text.endswith("%")]
        if bare and any(text.endswith("%") for text in numbers):
            self._refuse(bare, "has no % sign, unlike other rows; give one to all, or to none")
        rivals = [reading for reading in readings.values() if len(reading) == len(numbers)]
        if unsure := [text for text in numbers if rivals[-1].get(text) != numbers[text]]:
            mark = "," if "," in unsure[0] else "."
            remedy = f"set {Setting('thousands', mark)} or {Setting('decimal', mark)}"
            problem = f"may be in the thousands or a fraction; {remedy}"
            likelier = "decimal" if all("." in text for text in numbers) else "thousands"
            self._refuse(unsure, problem, Setting(likelier, mark), *_missing(texts, numbers))
        self._require_all(texts, numbers, "a number")
        codes = {text: numbers[text] for text in texts if text.isdigit()}
        if kind != "number" and len(set(codes.values())) < len(codes):
            return None  # As numbers, 007 and 7 would be merged, and so would 20-digit codes.
        padded = len(codes) == len(texts) and any(re.match(r"0\d", text) for text in codes)
        column = self._typed("number", numbers, spelled=padded)
        return replace(column, decimal=decimal if len(rivals) == 1 else None)

    def _dates(self, texts: list[str], kind: Kind) -> Values | None:
        given = self._spec.date_format
        if _are_dotted_times(texts) and (given == DOTTED_TIME or not _short_date_formats(texts)):
            times = {text: time_of_day(*text.split(".")) for text in texts}
            return replace(self._typed("date", times), date_format=DOTTED_TIME)
        if given and len(parsed := parse_dates(texts, given)) == len(texts):
            return self._typed_dates(parsed, given)
        if column := self._times(texts):
            return column
        if not self._mostly(dated := list(filter(DATE.fullmatch, texts)), texts):
            return None

        # The given format may be meant for another column, unless this one is known to hold dates.
        is_given = given and (kind == "date" or parse_dates(dated, given))
        forms = ["ISO8601", *([given] if given and is_given else guess_formats(dated))]
        readings = {form: parse_dates(dated, form) for form in forms}
        form, parsed = max(readings.items(), key=lambda pair: len(pair[1]))
        if unread := [text for text in dated if text not in parsed]:
            dotted = [DOTTED_TIME] if _are_dotted_times(dated) else []
            self._refuse_dates(unread, [*_short_date_formats(dated), *dotted])
        self._require_all(texts, parsed, "a date")
        for other, theirs in readings.items():
            if len(theirs) == len(parsed) and theirs != parsed:
                self._refuse_dates(dated, [form, other])
        return self._typed_dates(parsed, form if "%" in form else None)

    def _times(self, texts: list[str]) -> Values | None:
        times = {text: time for text in texts if (time := TIME.fullmatch(text))}
        if not self._mostly(times, texts):
            return None
        self._require_all(texts, times, "a time")
        short = [text for text, time in times.items() if not time[3] and not time[4]]
        if short and any(time[3] for time in times.values()):
            self._refuse(short, "may be hours or minutes; write every time as in 0:59:59")
        return self._typed("date", {text: time_of_day(*times[text].groups()) for text in times})

    def _refuse_dates(self, texts: list[str], fitting_formats: list[str]) -> NoReturn:
        """A file has one `date_format`, so none is offered once that is set."""
        problem = "is not a date with one reading"
        if not fitting_formats or self._spec.date_format:
            self._refuse(texts, f"{problem}; write it as in 1955-01-31")
        first, *others = fitting_formats
        setting = Setting("date_format", first)
        choices = " or ".join([str(setting), *(f'"{other}"' for other in others)])
        century = " (%y is 1969 to 2068)" if "%y" in first else ""
        self._refuse(texts, f"{problem}; set {choices}{century}", setting)

    def _typed_dates(self, parsed: dict[str, float], date_format: str | None) -> Values:
        zoned = set(filter(has_zone, parsed))
        unzoned = [text for text in parsed if ":" in text and text not in zoned]
        if zoned and unzoned:
            self._refuse(
                unzoned, "has no time zone, unlike other rows; give one to all, or to none"
            )
        return replace(self._typed("date", parsed), date_format=date_format, has_zone=bool(zoned))

    def _require_all(self, texts: list[str], understood: Collection[str], what: str) -> None:
        strays = [text for text in texts if text not in understood]
        if not strays:
            return
        offered = _missing(texts, understood)
        remedy = "correct it and the others like it"
        if offered:
            remedy = f'if it means "no value", set {offered[0]}'
        if self._first(strays)[0] == 1:
            remedy += "; if that row holds units, delete it, or if names, set header = true"
        self._refuse(strays, f"is not {what} like the others; {remedy}", *offered)

    def _refuse(self, strays: Collection[str], problem: str, *needed: Setting) -> NoReturn:
        row, text = self._first(strays)
        as_text = Setting("text", [self._name])
        raise UnclearData(
            f'column "{self._name}", data row {row}: "{text[:_MAX_SHOWN_CHARACTERS]}" {problem}; '
            f"or keep the column as categories with {as_text}",
            needed or [as_text],
            [as_text] if needed else [],
        )

    def _first(self, texts: Collection[str]) -> tuple[int, str]:
        """Return the first row that has one of these texts, counted from 1, and that text."""
        wanted = set(texts)
        is_wanted = np.array([*(text in wanted for text in self._texts), False])
        row = int(is_wanted[self._codes].argmax())
        return row + 1, self._texts[self._codes[row]]

    def _mostly(self, some: Collection[str], texts: Collection[str]) -> bool:
        """Judge by rows and by distinct values, since most rows may hold one word for missing."""
        rows, all_rows = (sum(self._counts[text] for text in group) for group in (some, texts))
        return rows > all_rows / 2 or (len(texts) > _MANY and len(some) > 0.9 * len(texts))

    def _categories(self, texts: Collection[str]) -> Values:
        positions = {level: position for position, level in enumerate(sorted(texts))}
        lookup = np.array([*(positions.get(text, -1) for text in self._texts), -1], np.int32)
        return Values(self._name, "categorical", lookup[self._codes], list(positions))

    def _typed(self, kind: ColumnType, values: dict[str, float], spelled: bool = False) -> Values:
        """With `spelled`, keep the commonest text for each value."""
        lookup = np.array([*(values.get(text, np.nan) for text in self._texts), np.nan])
        by_use = sorted(values, key=self._counts.__getitem__) if spelled else []
        return Values(self._name, kind, lookup[self._codes], (), {values[t]: t for t in by_use})


def days(moments: Any) -> np.ndarray:
    """Return a Series of durations as days, or of datetimes as days since 1970, in UTC."""
    if moments.dtype.kind == "m":
        return np.asarray(moments / pd.Timedelta(days=1))
    utc = pd.to_datetime(moments, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.asarray((utc - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def parse_dates(texts: Sequence[str], form: str) -> dict[str, float]:
    """Return the days of each date in this form, which any time of day may follow."""
    # pandas would read UTC+2 as POSIX does, which is two hours behind.
    cells = pd.Series(texts, dtype=object).str.replace(r"(UTC|GMT)(?=[-+])", "", regex=True)
    try:
        moments = pd.to_datetime(cells, format=form, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f'date_format: {error}; write one like "%d/%m/%Y"') from None
    if np.isnan(values := days(moments)).any():
        parts = cells.str.extract(f"^{DATE.pattern}$")
        dates = pd.to_datetime(parts[0], format=form, errors="coerce", utc=True)
        clocks = "1970-01-01 " + parts[1].fillna("00:00")
        times = pd.to_datetime(clocks, format="mixed", errors="coerce", utc=True)
        values = np.where(np.isnan(values), days(dates) + days(times), values)
    return {text: day for text, day in zip(texts, values, strict=True) if not np.isnan(day)}


def guess_formats(texts: Sequence[str]) -> list[str]:
    """Return each format that dates could be in. There is none for a year of two digits."""
    if all(re.match(rf"(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?,?)[- ]\d{{4}}", text) for text in texts):
        return ["mixed"]  # A month's name leaves no doubt.
    date = DATE.sub(r"\1", texts[0], count=1)
    with warnings.catch_warnings(action="ignore"):  # It warns when only one order is possible.
        guesses = [guess_datetime_format(date, dayfirst) for dayfirst in (True, False)]
    return [form for form in dict.fromkeys(guesses) if form and not re.match("%Y.%d", form)]


def _short_date_formats(texts: Sequence[str]) -> list[str]:
    """Return each format with a year of two digits that all of some dates fit."""
    mark = re.search(r"[-/. ]", texts[0])
    orders = ("%d %m %y", "%m %d %y", "%y %m %d", "%d %b %y", "%d %B %y")
    formats = [order.replace(" ", mark[0]) for order in orders] if mark else []
    return [form for form in formats if len(parse_dates(texts, form)) == len(texts)]


def _are_dotted_times(texts: Sequence[str]) -> bool:
    return all(map(_DOTTED_TIME.fullmatch, texts))


def time_of_day(hours: str, minutes: str, seconds: str | None, half: str | None = None) -> float:
    """Return a fraction of a day. `half` is the "a" or the "p" of a 12-hour clock."""
    hour = float(hours)
    if half:
        hour = hour % 12 + 12 * (half.lower() == "p")
    return (hour * 3600 + float(minutes) * 60 + float(seconds or 0)) / 86400

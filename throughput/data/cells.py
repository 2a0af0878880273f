"""Decides what a column holds, and refuses one that would be misread in silence.

One stray word in a column of numbers would turn it into thousands of one-hot features. Every
decision looks at the column's distinct values only. The result is a `Values`, which has a float or
a category's code for each row. `spec` is the user's `[data]` settings. To refuse is to raise
`UnclearData`, with any `Setting` of `[data]` that would settle the doubt.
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

# What a column must be read as, or None to infer that. A "label" is inferred too, with further
# checks on its classes.
Kind = ColumnType | Literal["label"] | None

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n")
_BOOLEANS = ({"true": 1, "false": 0, "t": 1, "f": 0}, {"yes": 1, "no": 0, "y": 1, "n": 0})
# Among numbers or dates these can only mean "missing". Among words they may be a category.
_BLANKS = ("none", "nat", "-", "--", "–", "—", ".")
# With more distinct values than this, a column is hardly a list of categories.
_MANY = 20
# The most text that an error offers as a `missing` setting, and that it quotes of one cell.
_MAX_OFFERED_CHARACTERS = 200
_MAX_SHOWN_CHARACTERS = 60
# Larger integers are not all distinct as floats.
MAX_EXACT = 2**53
_SECONDS_PER_DAY = 86_400

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
# Each mark between groups of digits, with a decimal mark that it goes with.
_MARKS = ((",", "."), (".", ","), (" ", "."), (" ", ","), ("'", "."), ("'", ","))
_GROUPS = r"(?:[.,'\u2019_\s]\d{3}|,\d\d(?=,))*"
_DIGITS = rf"[-+−(]?\s?(?:\d+{_GROUPS}(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?[-)]?"
# A number that may have quotes, brackets, a currency or a percent sign.
_DECORATED_NUMBER = re.compile(
    rf"['=\"]*[-(]?(?:[A-Z]{{3}}\s|[$€£¥]\s?)?{_DIGITS}(?:\s?[%$€£¥]|\s[A-Z]{{3}})?\"?"
)
_NUMBER_WITH_UNIT = re.compile(rf"{_DECORATED_NUMBER.pattern}|{_DIGITS}\s?[^\W\d_][\w/²³°]{{0,5}}")

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# The groups are the date, and any time of day that follows it.
DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(?:[T ,] ?(.*))?"
)
# The groups are the hours, the minutes, any seconds, and any "a" or "p" of a 12-hour clock.
TIME = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?i: ?([ap])m)?")
DOTTED_TIME = "%H.%M.%S"
_DOTTED_TIME = re.compile(r"([01]\d|2[0-3])\.[0-5]\d\.[0-5]\d")


def read_column(name: str, cells: Any, spec: DataSpec, kind: Kind = None) -> Values:
    """Decide a raw column's type and convert its cells, or raise `UnclearData` if in doubt.

    `cells` is a Series, or a file's column as a list of parts, each with some rows' text. `kind` is
    what it must be read as, if that is known. Read as "categorical", "NA" is a category like any
    other.
    """
    dates_look_like_numbers = re.fullmatch(r"(%\w)+", spec.date_format or "")  # As with %Y%m%d.
    may_be_number = kind in (None, "label", "number") and not dates_look_like_numbers

    if isinstance(cells, list):
        numbers = plain_numbers(cells, spec.decimal) if may_be_number else None
        if numbers is not None:
            return Values(name, "number", numbers, decimal=spec.decimal)
        return _TextColumn(name, *distinct_texts(cells), spec).read(kind)

    cells = cells.infer_objects()
    stored_type = type_of(cells)
    if stored_type == "date" and kind != "categorical":
        is_duration = cells.dtype.kind == "m"
        is_zoned = None if is_duration else getattr(cells.dt, "tz", None) is not None
        return Values(name, "date", days(cells), has_zone=is_zoned)
    if stored_type in ("number", "boolean") and (may_be_number or kind == "boolean"):
        floats = cells.to_numpy(float, na_value=np.nan)
        # Integers that a float would change go on to be read as text.
        if cells.dtype.kind == "f" or not (np.abs(floats) > MAX_EXACT).any():
            return Values(name, stored_type, floats)

    if cells.dtype == object:
        cells = cells.map(text_of, na_action="ignore")
    codes, distinct = pd.factorize(cells)
    return _TextColumn(name, codes, list(map(text_of, distinct)), spec).read(kind)


def type_of(series: Any) -> ColumnType:
    """Return the column type that a Series's dtype stands for. A duration counts as a date."""
    dtype_kind = series.dtype.kind
    if dtype_kind in "iuf":
        return "number"
    if dtype_kind == "b":
        return "boolean"
    if dtype_kind in "mM":
        return "date"
    return "categorical"


def is_number(text: str) -> bool:
    """Whether a text is a plain number, with a point or a comma as any decimal mark."""
    return bool(_NUMBER.fullmatch(text))


def has_zone(date: str) -> bool:
    """Whether a written date ends with a time and its zone, such as "Z" or "+02:00"."""
    return bool(re.search(r"\d:\d\d.*(Z|UTC|GMT|[-+]\d\d?(:?\d\d)?)$", date))


def decimal_mark(cells: Sequence[str], separator: str, spec: DataSpec) -> str | None:
    """Return a file's decimal mark, "." or ",", or None if that is in doubt.

    The user's options decide. Without those, the numbers among the file's first `cells` must agree.
    """
    if spec.decimal:
        return spec.decimal
    if spec.thousands in (".", ","):
        return "," if spec.thousands == "." else "."

    # 1.200 may be in the thousands, except between commas, where a point is the usual mark.
    doubtful_mark = "," if separator == "," else "[.,]"
    doubtful_number = rf"[-+]?[1-9]\d{{0,2}}{doubtful_mark}\d{{3}}"
    clear_numbers = [
        cell for cell in set(cells) if is_number(cell) and not re.fullmatch(doubtful_number, cell)
    ]
    marks = {mark for cell in clear_numbers for mark in ".," if mark in cell}
    return marks.pop() if len(marks) == 1 else None


def text_of(value: object) -> str:
    """Return a value as text, with no ".0": pandas makes floats of whole numbers beside a gap."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def tidy(text: str) -> str:
    """Return a text with its Unicode composed, its ends stripped, and single spaces inside.

    Texts that look the same then count as one value.
    """
    return " ".join(unicodedata.normalize("NFC", text).split())


def _parse_numbers(texts: Collection[str], thousands: str, decimal: str) -> dict[str, float]:
    """Return the value of each text that is a number with these thousands and decimal marks."""
    mark = "['\u2019]" if thousands == "'" else f"[{thousands}]"
    middle_digits = "2,3" if thousands == "," else "3"  # India writes 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}(?:{mark}\d{{{middle_digits}}})*{mark}\d{{3}}"
    whole_part = rf"{grouped}|\d+|(?=[{decimal}]\d)"
    digits = rf"(?:{whole_part})(?:[{decimal}]\d*)?"
    number = re.compile(rf"(?i)[-+−]?(?:{digits}(?:e[-+]?\d+| ?%)?|inf(inity)?)")

    to_plain = str.maketrans({thousands: "", "\u2019": "", decimal: ".", "−": "-"})
    return {text: _to_float(text.translate(to_plain)) for text in texts if number.fullmatch(text)}


def _to_float(number: str) -> float:
    """Parse a plain number. A percentage becomes the fraction that a spreadsheet holds for it."""
    return float(Decimal(number[:-1]) / 100 if number.endswith("%") else number)


def _offer_as_missing(texts: list[str], understood: Collection[str]) -> list[Setting]:
    """Return the `missing` setting that would blank the texts that are not `understood`.

    The list is empty if there are no such texts, or too many or too long to show.
    """
    strays = [text for text in texts if text not in understood]
    is_short = len(strays) <= _MANY and sum(map(len, strays)) <= _MAX_OFFERED_CHARACTERS
    return [Setting("missing", strays)] if strays and is_short else []


class _TextColumn:
    """A column of text that is yet to be typed, held as its distinct texts.

    `codes` has each row's position in `texts`, or -1 where the row is missing. Each lookup table
    below has one extra entry at its end, which that -1 selects.
    """

    def __init__(self, name: str, codes: Any, texts: Collection[str], spec: DataSpec) -> None:
        self._name = name
        self._codes = codes
        self._spec = spec
        self._texts = list(map(tidy, texts))
        self._has_fixed_type = False

        # How many rows have each text, except the empty one and those that the user calls missing.
        self._counts = Counter[str]()
        rows_by_code = np.bincount(codes + 1)[1:].tolist()
        for text, rows in zip(self._texts, rows_by_code, strict=True):
            self._counts[text] += rows
        for text in ("", *spec.missing):
            del self._counts[tidy(text)]

    def read(self, kind: Kind) -> Values:
        """Return the column as the first type that fits: booleans, dates, numbers or categories.

        `kind` is what the column must be read as, or None to infer that.
        """
        if kind == "categorical":
            return self._as_categories(self._counts)
        self._has_fixed_type = kind in ("number", "date", "boolean")

        words = [text for text in self._counts if text.lower() not in MISSING]
        non_blank = [word for word in words if word.lower() not in _BLANKS]
        if not words or (not non_blank and self._has_fixed_type):
            return self._as_floats("number", {})  # Every row is missing.

        for meanings in _BOOLEANS:
            if all(word.lower() in meanings for word in words):
                values = {word: float(meanings[word.lower()]) for word in words}
                return self._as_floats("boolean", values, keep_spellings=True)

        if non_blank:
            column = self._read_dates(non_blank, kind) or self._read_numbers(non_blank, kind)
            if column:
                return column

        if "NA" in self._counts and all(re.fullmatch("[A-Z]{2}", word) for word in words):
            return self._as_categories([*words, "NA"])  # Namibia, or North America.
        if kind == "label":
            self._require_clear_classes(words)
        return self._as_categories(words)

    def _require_clear_classes(self, classes: list[str]) -> None:
        """Refuse a target that has "NA", or two classes that differ only in case."""
        if "NA" in self._counts:
            missing = Setting("missing", ["NA"])
            self._refuse(["NA"], f'may be a class; if it means "no value", set {missing}', missing)

        rarest_first = sorted(classes, key=self._counts.__getitem__)
        commonest_spelling = {folded(name): name for name in rarest_first}
        variants = [name for name in classes if commonest_spelling[folded(name)] != name]
        if variants:
            _, variant = self._first_row_with(variants)
            usual = commonest_spelling[folded(variant)]
            self._refuse(variants, f'differs from "{usual}" only in case; spell them alike')

    def _read_numbers(self, texts: list[str], kind: Kind) -> Values | None:
        """Return the column as numbers, or None if it is better kept as categories.

        A column that is mostly numbers is refused if any of its `texts` is not clearly one.
        """
        readings = self._number_readings(texts)
        decimal = max(readings, key=lambda mark: len(readings[mark]))
        numbers = readings[decimal]

        # "36 months" and "60 months" are categories; 900 weights in kg are not.
        number_like = _NUMBER_WITH_UNIT if len(texts) > _MANY else _DECORATED_NUMBER
        decorated = [text for text in texts if text not in numbers and number_like.fullmatch(text)]
        if kind != "number" and not self._are_most([*numbers, *decorated], texts):
            return None
        if decorated:
            self._refuse(decorated, "is not a plain number; save the column as plain numbers")

        # Zero is the same with or without the sign.
        no_percent = [text for text, value in numbers.items() if value and not text.endswith("%")]
        if no_percent and any(text.endswith("%") for text in numbers):
            self._refuse(
                no_percent, "has no % sign, unlike other rows; give one to all, or to none"
            )

        best_readings = [reading for reading in readings.values() if len(reading) == len(numbers)]
        self._require_same_numbers(texts, numbers, best_readings[-1])
        self._require_all(texts, numbers, "a number")

        integers = {text: numbers[text] for text in texts if text.isdigit()}
        if kind != "number" and len(set(integers.values())) < len(integers):
            return None  # As numbers, 007 and 7 would be merged, and so would 20-digit codes.
        are_all_integers = len(integers) == len(texts)
        is_zero_padded = are_all_integers and any(re.match(r"0\d", text) for text in integers)
        # The decimal mark is kept for reading new rows, but only if the cells have shown it.
        column = self._as_floats("number", numbers, keep_spellings=is_zero_padded)
        return replace(column, decimal=decimal if len(best_readings) == 1 else None)

    def _number_readings(self, texts: list[str]) -> dict[str, dict[str, float]]:
        """For each decimal mark that the options allow, return the value of each text that fits it.

        Each decimal mark is paired with the thousands mark that lets the most texts be read.
        """
        spec = self._spec
        mark_pairs = [(spec.thousands, mark) for mark in ".,"] if spec.thousands else _MARKS
        readings: dict[str, dict[str, float]] = {}
        for thousands, decimal in mark_pairs:
            if spec.decimal in (None, decimal) and thousands != decimal:
                numbers = _parse_numbers(texts, thousands, decimal)
                readings[decimal] = max(readings.get(decimal, {}), numbers, key=len)
        return readings

    def _require_same_numbers(
        self, texts: list[str], numbers: dict[str, float], other_reading: dict[str, float]
    ) -> None:
        """Refuse the column if two equally good readings differ on a text, as on "1,200"."""
        doubtful = [text for text in numbers if other_reading.get(text) != numbers[text]]
        if not doubtful:
            return
        mark = "," if "," in doubtful[0] else "."
        remedy = f"set {Setting('thousands', mark)} or {Setting('decimal', mark)}"
        problem = f"may be in the thousands or a fraction; {remedy}"
        likelier_key = "decimal" if all("." in text for text in numbers) else "thousands"
        settings = [Setting(likelier_key, mark), *_offer_as_missing(texts, numbers)]
        self._refuse(doubtful, problem, *settings)

    def _read_dates(self, texts: list[str], kind: Kind) -> Values | None:
        """Return the column as dates or times of day, or None unless most `texts` are those."""
        users_format = self._spec.date_format
        # 10.11.12 could be a date too, unless the user has said that it is a time.
        if _are_dotted_times(texts) and (
            users_format == DOTTED_TIME or not _short_date_formats(texts)
        ):
            times = {text: time_of_day(*text.split(".")) for text in texts}
            return replace(self._as_floats("date", times), date_format=DOTTED_TIME)

        if users_format:
            parsed = parse_dates(texts, users_format)
            if len(parsed) == len(texts):
                return self._as_dates(parsed, users_format)

        times_column = self._read_times(texts)
        if times_column:
            return times_column

        date_like = [text for text in texts if DATE.fullmatch(text)]
        if not self._are_most(date_like, texts):
            return None
        # The user's format may be meant for another column, unless this one is known to hold dates.
        if users_format and (kind == "date" or parse_dates(date_like, users_format)):
            formats = [users_format]
        else:
            formats = guess_formats(date_like)
        return self._dates_in_best_format(texts, date_like, ["ISO8601", *formats])

    def _dates_in_best_format(
        self, texts: list[str], date_like: list[str], formats: list[str]
    ) -> Values:
        """Read the column in the format that fits most of the `date_like` ones among its `texts`.

        Refuse it if any text is left unread, or if another format fits as well with other dates.
        """
        readings = {date_format: parse_dates(date_like, date_format) for date_format in formats}
        best_format = max(readings, key=lambda date_format: len(readings[date_format]))
        parsed = readings[best_format]

        unread = [text for text in date_like if text not in parsed]
        if unread:
            dotted = [DOTTED_TIME] if _are_dotted_times(date_like) else []
            self._refuse_dates(unread, [*_short_date_formats(date_like), *dotted])
        self._require_all(texts, parsed, "a date")
        for other_format, other_reading in readings.items():
            if len(other_reading) == len(parsed) and other_reading != parsed:
                self._refuse_dates(date_like, [best_format, other_format])

        # "ISO8601" and "mixed" are modes of pandas, and not formats to keep.
        return self._as_dates(parsed, best_format if "%" in best_format else None)

    def _read_times(self, texts: list[str]) -> Values | None:
        """Return a column of times, such as "9:30 pm", as fractions of a day. Otherwise, None."""
        times = {}
        for text in texts:
            match = TIME.fullmatch(text)
            if match:
                times[text] = match.groups()
        if not self._are_most(times, texts):
            return None
        self._require_all(texts, times, "a time")

        # Beside 1:02:03, the time 59:30 may be minutes and seconds.
        short = [text for text, (_, _, seconds, half) in times.items() if not seconds and not half]
        if short and any(seconds for _, _, seconds, _ in times.values()):
            self._refuse(short, "may be hours or minutes; write every time as in 0:59:59")
        return self._as_floats("date", {text: time_of_day(*parts) for text, parts in times.items()})

    def _refuse_dates(self, texts: list[str], fitting_formats: list[str]) -> NoReturn:
        """Raise for dates that have no single reading, and offer the formats that would fit.

        A file has one `date_format`, so none is offered once that is set.
        """
        problem = "is not a date with one reading"
        if not fitting_formats or self._spec.date_format:
            self._refuse(texts, f"{problem}; write it as in 1955-01-31")

        first, *others = fitting_formats
        setting = Setting("date_format", first)
        choices = " or ".join([str(setting), *(f'"{other}"' for other in others)])
        century = " (%y is 1969 to 2068)" if "%y" in first else ""
        self._refuse(texts, f"{problem}; set {choices}{century}", setting)

    def _as_dates(self, parsed: dict[str, float], date_format: str | None) -> Values:
        """Build a date column from each text's days since 1970. All times or none need a zone.

        `date_format` is kept with the column, so that new rows can be read in the same way.
        """
        zoned = {text for text in parsed if has_zone(text)}
        unzoned = [text for text in parsed if ":" in text and text not in zoned]
        if zoned and unzoned:
            problem = "has no time zone, unlike other rows; give one to all, or to none"
            self._refuse(unzoned, problem)
        column = self._as_floats("date", parsed)
        return replace(column, date_format=date_format, has_zone=bool(zoned))

    def _require_all(self, texts: list[str], understood: Collection[str], what: str) -> None:
        """Refuse the column unless all its `texts` were `understood` as `what`, as in "a date"."""
        strays = [text for text in texts if text not in understood]
        if not strays:
            return

        offered = _offer_as_missing(texts, understood)
        if offered:
            remedy = f'if it means "no value", set {offered[0]}'
        else:
            remedy = "correct it and the others like it"
        row, _ = self._first_row_with(strays)
        if row == 1:
            remedy += "; if that row holds units, delete it, or if names, set header = true"
        self._refuse(strays, f"is not {what} like the others; {remedy}", *offered)

    def _refuse(self, strays: Collection[str], problem: str, *needed: Setting) -> NoReturn:
        """Raise `UnclearData` about the first row that has one of the `strays`.

        `needed` are the settings of the likeliest remedy. Reading the column as categories is
        offered too, unless its type is fixed, as that of a trained model's column is.
        """
        row, text = self._first_row_with(strays)
        shown = text[:_MAX_SHOWN_CHARACTERS]
        message = f'column "{self._name}", data row {row}: "{shown}" {problem}'
        if self._has_fixed_type:
            raise UnclearData(message, needed)

        as_text = Setting("text", [self._name])
        raise UnclearData(
            f"{message}; or keep the column as categories with {as_text}",
            needed=needed or [as_text],
            others=[as_text] if needed else [],
        )

    def _first_row_with(self, texts: Collection[str]) -> tuple[int, str]:
        """Return the first row that has one of these texts, counted from 1, and that text."""
        wanted = set(texts)
        is_wanted = np.array([*(text in wanted for text in self._texts), False])
        row = int(is_wanted[self._codes].argmax())
        return row + 1, self._texts[self._codes[row]]

    def _are_most(self, some: Collection[str], texts: Collection[str]) -> bool:
        """Whether `some` of the `texts` fill over half their rows, or are over 90% of many texts.

        The second test is for a column in which most rows hold one word for "missing".
        """
        rows = sum(self._counts[text] for text in some)
        all_rows = sum(self._counts[text] for text in texts)
        if rows > all_rows / 2:
            return True
        return len(texts) > _MANY and len(some) > 0.9 * len(texts)

    def _as_categories(self, texts: Collection[str]) -> Values:
        """Build a categorical column with these texts as levels. Any other text is missing."""
        positions = {level: position for position, level in enumerate(sorted(texts))}
        lookup = np.array([*(positions.get(text, -1) for text in self._texts), -1], np.int32)
        return Values(self._name, "categorical", lookup[self._codes], list(positions))

    def _as_floats(
        self, kind: ColumnType, values: dict[str, float], keep_spellings: bool = False
    ) -> Values:
        """Build a column from the value of each text. Any other text is missing.

        With `keep_spellings`, the column remembers the commonest text for each value, so that a
        label such as "Y" or "007" can be given back as it was written.
        """
        lookup = np.array([*(values.get(text, np.nan) for text in self._texts), np.nan])
        spellings = {}
        if keep_spellings:
            rarest_first = sorted(values, key=self._counts.__getitem__)
            spellings = {values[text]: text for text in rarest_first}
        return Values(self._name, kind, lookup[self._codes], spellings=spellings)


def days(moments: Any) -> np.ndarray:
    """Return a Series of durations as days, or of datetimes as days since 1970, in UTC."""
    if moments.dtype.kind == "m":
        return np.asarray(moments / pd.Timedelta(days=1))
    utc = pd.to_datetime(moments, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.asarray((utc - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def parse_dates(texts: Sequence[str], form: str) -> dict[str, float]:
    """Return the days since 1970 of each text that is a date in the format `form`.

    A time of day may follow the date, even if the format has none. Other texts are left out.
    """
    # pandas would read UTC+2 as POSIX does, which is two hours behind.
    cells = pd.Series(texts, dtype=object).str.replace(r"(UTC|GMT)(?=[-+])", "", regex=True)
    try:
        moments = pd.to_datetime(cells, format=form, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f'date_format: {error}; write one like "%d/%m/%Y"') from None

    values = days(moments)
    if np.isnan(values).any():  # Try again, with the date and the time of day read apart.
        parts = cells.str.extract(f"^{DATE.pattern}$")
        dates = pd.to_datetime(parts[0], format=form, errors="coerce", utc=True)
        clocks = "1970-01-01 " + parts[1].fillna("00:00")
        times = pd.to_datetime(clocks, format="mixed", errors="coerce", utc=True)
        values = np.where(np.isnan(values), days(dates) + days(times), values)
    return {text: day for text, day in zip(texts, values, strict=True) if not np.isnan(day)}


def guess_formats(texts: Sequence[str]) -> list[str]:
    """Return each format that some dates could be in. There is none for a year of two digits.

    The texts all match `DATE`. "mixed" has pandas work out each date by itself.
    """
    with_named_month = rf"(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?,?)[- ]\d{{4}}"
    if all(re.match(with_named_month, text) for text in texts):
        return ["mixed"]  # A month's name leaves no doubt.

    first_date = DATE.sub(r"\1", texts[0], count=1)  # Without its time of day.
    with warnings.catch_warnings(action="ignore"):  # It warns when only one order is possible.
        guesses = [guess_datetime_format(first_date, dayfirst) for dayfirst in (True, False)]
    # A day between the year and the month is no order that is in use.
    return [guess for guess in dict.fromkeys(guesses) if guess and not re.match("%Y.%d", guess)]


def _short_date_formats(texts: Sequence[str]) -> list[str]:
    """Return each format with a year of two digits that fits all of these dates."""
    separator = re.search(r"[-/. ]", texts[0])
    if not separator:
        return []
    orders = ("%d %m %y", "%m %d %y", "%y %m %d", "%d %b %y", "%d %B %y")
    formats = [order.replace(" ", separator[0]) for order in orders]
    return [form for form in formats if len(parse_dates(texts, form)) == len(texts)]


def _are_dotted_times(texts: Sequence[str]) -> bool:
    """Whether every text could be a time of day that is written as in 18.30.00."""
    return all(map(_DOTTED_TIME.fullmatch, texts))


def time_of_day(hours: str, minutes: str, seconds: str | None, half: str | None = None) -> float:
    """Return a time as a fraction of a day. `half` is the "a" or the "p" of a 12-hour clock."""
    hour = float(hours)
    if half:
        hour %= 12
        if half.lower() == "p":
            hour += 12
    return (hour * 3600 + float(minutes) * 60 + float(seconds or 0)) / _SECONDS_PER_DAY

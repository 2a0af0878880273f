"""Decides what a column of text holds, and refuses one that would be misread in silence.

One stray word in a column of numbers would turn it into thousands of one-hot features, and so
time a different workload. Every decision looks at the column's distinct values only.
"""

import re
import unicodedata
import warnings
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from throughput.data.columns import Values
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.records.manifest import ColumnType

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n")
# Among numbers or dates these can only mean "missing". Among words they may be a category.
_BLANKS = ("none", "nat", "-", "--", "–", "—", ".")
_BOOLEANS = {"true": 1, "false": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "t": 1, "f": 0}

_DIGITS = r"[-+−(]?\s?(?:\d[\d.,'’_\s]*|[.,]\d+)(?:[eE][-+]?\d+)?[-)]?"
_DECORATED_NUMBER = (
    rf"['=\"]*[-(]?(?:[A-Z]{{3}}\s|[$€£¥]\s?)?{_DIGITS}(?:\s?[%$€£¥]|\s[A-Z]{{3}})?\"?"
)
_NUMBER_WITH_UNIT = rf"{_DIGITS}\s?[^\W\d_][\w/²³°]{{0,5}}"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(?:[T ,].*)?"
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
_EPOCH = pd.Timestamp(0, tz="UTC")


def read_cells(name: str, cells: Any, spec: DataSpec, as_text: bool = False) -> Values:
    """Type a pandas Categorical of strings."""
    column = _Distinct(name, cells, spec)
    return column.as_text() if as_text else column.inferred()


def days(moments: Any) -> np.ndarray:
    """Return datetimes as days since 1970."""
    return np.asarray((pd.to_datetime(moments, utc=True) - _EPOCH) / pd.Timedelta(days=1), float)


class _Distinct:
    """A column's distinct texts, with the missing ones taken out."""

    def __init__(self, name: str, cells: Any, spec: DataSpec) -> None:
        self._name, self._spec = name, spec
        self._codes = np.asarray(cells.codes)
        texts = pd.Series(
            [unicodedata.normalize("NFC", str(text).strip()) for text in cells.categories],
            dtype=object,
        )
        self._counts = pd.Series(
            np.bincount(self._codes + np.int64(1), minlength=len(texts) + 1)[1:]
        )
        absent = texts.str.lower().isin(MISSING) | texts.isin(spec.missing) | (self._counts == 0)
        self._texts = texts[~absent]

    def as_text(self) -> Values:
        codes, levels = pd.factorize(self._texts, sort=True)
        array = self._by_row(pd.Series(codes, self._texts.index), np.int32(-1))
        return Values(self._name, "categorical", array, list(levels))

    def inferred(self) -> Values:
        texts = self._texts[~self._texts.str.lower().isin(_BLANKS)]
        if self._texts.empty:
            return self._typed("number", pd.Series(dtype=float))
        if (truth := self._texts.str.lower().map(_BOOLEANS)).notna().all():
            return self._typed("boolean", truth)
        if texts.empty:
            return self.as_text()
        if (dates := self._dates(texts)) is not None:
            return self._typed("date", dates)
        numbers = self._numbers(texts)
        if numbers.notna().all():
            return self._typed("number", numbers)
        numeric = numbers.notna() | texts.str.fullmatch(_DECORATED_NUMBER)
        if len(texts) > 20:  # "36 months" and "60 months" are categories; 900 weights are not.
            numeric |= texts.str.fullmatch(_NUMBER_WITH_UNIT)
        if self._mostly(numeric):
            self._refuse_numbers(texts[numbers.isna()])
        return self.as_text()

    def _numbers(self, texts: Any) -> Any:
        texts = texts.str.replace("−", "-")
        if mark := self._spec.thousands:
            group = {" ": r"\s", "'": "['’]"}.get(mark, re.escape(mark))
            texts = texts.str.replace(rf"(?<=\d){group}(?=\d\d)", "", regex=True)
        if self._spec.decimal == ",":
            texts = texts.mask(texts.str.contains(".", regex=False), "").str.replace(",", ".")
        return pd.to_numeric(texts, errors="coerce")

    def _dates(self, texts: Any) -> Any:
        """Return days since 1970 for a column of dates, or None for any other column."""
        if texts.str.fullmatch(_TIME).all():
            clock = texts.where(texts.str.count(":") == 2, texts + ":00")
            return pd.to_timedelta(clock, errors="coerce") / pd.Timedelta(days=1)
        given = [self._spec.date_format] if self._spec.date_format else []
        if given and (moments := self._parse_dates(texts, given[0])).notna().all():
            return pd.Series(days(moments), texts.index)
        if not self._mostly(dated := texts.str.fullmatch(_DATE)):
            return None

        example = texts[dated].iloc[0]
        orders = [False] if re.match(r"\d{4}", example) else [False, True]
        with warnings.catch_warnings(action="ignore"):  # It warns when it overrules `dayfirst`.
            guesses = [guess_datetime_format(example, dayfirst=order) for order in orders]
        formats = dict.fromkeys(["ISO8601", *(given or filter(None, guesses))])
        readings = {form: self._parse_dates(texts, form) for form in formats}
        whole = {form: days(read) for form, read in readings.items() if read.notna().all()}
        if not whole:
            closest = min(readings.values(), key=lambda read: read.isna().sum())
            self._refuse(
                texts[closest.isna()],
                "is not a date in the form of the others",
                'set date_format, as in "%d/%m/%y", or list the value in missing',
            )
        first, *others = whole.values()
        if any(not np.array_equal(first, other) for other in others):
            choices = " or ".join(f'"{form}"' for form in whole)
            self._refuse(
                texts, "may have its day or its month first", f"set date_format = {choices}"
            )
        return pd.Series(first, texts.index)

    @staticmethod
    def _parse_dates(texts: Any, form: str) -> Any:
        try:
            return pd.to_datetime(texts, format=form, errors="coerce", utc=True)
        except (ValueError, re.error) as error:
            raise InputError(f'date_format: {error}; write one like "%d/%m/%Y"') from None

    def _refuse_numbers(self, strays: Any) -> NoReturn:
        row, text = self._first(strays)
        if grouped := re.fullmatch(r"[-+]?\d{1,3}([,.'\s])\d{3}(\1\d{3})*([.,]\d+)?", text):
            mark = " " if grouped[1].isspace() else grouped[1]
            remedy = f'set thousands = "{mark}"'
            if mark == "," and not (grouped[2] or grouped[3]):
                remedy += ' or decimal = ","'
            elif mark != "," and "," in text:
                remedy += ' and decimal = ","'
        elif re.fullmatch(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?", text):
            remedy = 'set decimal = ","' if "," in text else "use one decimal mark throughout"
        elif row == 1 and self._counts[strays.index].sum() == 1:
            remedy = (
                "if that is a row of units, delete it, or pass it and the header with "
                f"skip_rows = {self._spec.skip_rows + 2} and header = false; if it means "
                f'"no value", set missing = ["{text}"]'
            )
        elif re.search(r"\d", text):
            remedy = "save the column as plain numbers"
        else:
            remedy = f'if it means "no value", set missing = ["{text}"]'
        self._refuse(strays, "is not a plain number, in a column of mostly numbers", remedy)

    def _refuse(self, strays: Any, problem: str, remedy: str) -> NoReturn:
        row, text = self._first(strays)
        raise InputError(
            f'column "{self._name}", data row {row}: "{text[:60]}" {problem}; {remedy}; '
            f'or keep the column as categories with text = ["{self._name}"]'
        )

    def _first(self, texts: Any) -> tuple[int, str]:
        row = int(np.isin(self._codes, texts.index).argmax())
        return row + 1, texts[int(self._codes[row])]

    def _mostly(self, matches: Any) -> bool:
        counts = self._counts[matches.index]
        return bool(counts[matches.astype(bool)].sum() > counts.sum() / 2)

    def _typed(self, kind: ColumnType, values: Any) -> Values:
        return Values(self._name, kind, self._by_row(values, np.float64("nan")))

    def _by_row(self, values: Any, missing: np.generic) -> np.ndarray:
        lookup = np.full(len(self._counts) + 1, missing)  # The spare last place serves code -1.
        lookup[values.index.to_numpy(int)] = values.to_numpy(lookup.dtype)
        return np.asarray(lookup[self._codes])

"""Decides what a column of text holds, and refuses one that would be misread in silence.

One stray word in a column of numbers would turn it into thousands of one-hot features, and so
time a different workload. Every decision looks at the column's distinct values only.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from throughput.data import dates
from throughput.data.columns import Values
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.records.manifest import ColumnType

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n")
# Among numbers or dates these can only mean "missing". Among words they may be a category.
_BLANKS = ("none", "nat", "-", "--", "–", "—", ".")
_BOOLEANS = ({"true": 1, "false": 0, "t": 1, "f": 0}, {"yes": 1, "no": 0, "y": 1, "n": 0})
# With more distinct values than this, a column is hardly a list of categories.
_MANY = 20

_GROUPS = r"(?:[.,'\u2019_\s]\d{3}|,\d\d(?=,))*"
_DIGITS = rf"[-+−(]?\s?(?:\d+{_GROUPS}(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?[-)]?"
_DECORATED_NUMBER = (
    rf"['=\"]*[-(]?(?:[A-Z]{{3}}\s|[$€£¥]\s?)?{_DIGITS}(?:\s?[%$€£¥]|\s[A-Z]{{3}})?\"?"
)
_NUMBER_WITH_UNIT = rf"{_DIGITS}\s?[^\W\d_][\w/²³°]{{0,5}}"


def read_cells(name: str, cells: Any, spec: DataSpec, as_text: bool = False) -> Values:
    """Type a pandas Categorical of strings. Kept as text, "NA" is a category like any other."""
    if as_text:
        return _Distinct(name, cells, spec, missing=[""]).as_text()
    return _Distinct(name, cells, spec, MISSING).inferred()


def _tidy(text: object) -> str:
    # DuckDB leaves the quotes on a cell that has several spaces before them.
    bare = re.sub(r'^  +"(.*)" *$', r"\1", str(text))
    return " ".join(unicodedata.normalize("NFC", bare).split())


class _Distinct:
    """A column's distinct texts, with the missing ones taken out."""

    def __init__(self, name: str, cells: Any, spec: DataSpec, missing: Sequence[str]) -> None:
        self._name, self._spec = name, spec
        self._codes = np.asarray(cells.codes)
        texts = pd.Series([_tidy(text) for text in cells.categories], dtype=object)
        self._counts = pd.Series(
            np.bincount(self._codes + np.int64(1), minlength=len(texts) + 1)[1:]
        )
        absent = texts.str.lower().isin(missing) | texts.isin([*map(_tidy, spec.missing)])
        self._texts = texts[~absent & (self._counts > 0)]

    def as_text(self) -> Values:
        codes, levels = pd.factorize(self._texts, sort=True)
        array = self._by_row(pd.Series(codes, self._texts.index), np.int32(-1))
        return Values(self._name, "categorical", array, list(levels))

    def inferred(self) -> Values:
        if self._texts.empty:
            return self._typed("number", pd.Series(dtype=float))
        lower = self._texts.str.lower()
        for words in _BOOLEANS:
            if lower.isin(words).all():
                return self._typed("boolean", lower.map(words))
        if (texts := self._texts[~lower.isin(_BLANKS)]).empty:
            return self.as_text()
        if (days := self._dates(texts)) is not None:
            return self._typed("date", days)
        numbers = self._numbers(texts)
        if numbers.notna().all():
            return self._typed("number", numbers)
        numeric = numbers.notna() | texts.str.fullmatch(_DECORATED_NUMBER)
        if len(texts) > _MANY:  # "36 months" and "60 months" are categories; 900 weights are not.
            numeric |= texts.str.fullmatch(_NUMBER_WITH_UNIT)
        if self._mostly(numeric):
            self._refuse_numbers(texts[numbers.isna()])
        return self.as_text()

    def _numbers(self, texts: Any) -> Any:
        texts = texts.str.replace("−", "-")
        if mark := self._spec.thousands:
            group = "['\u2019]" if mark == "'" else re.escape(mark)
            grouped = (
                rf"[-+]?[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}(?!{group})(?:[.,]\d*)?"
            )
            texts = texts.mask(
                texts.str.fullmatch(grouped), texts.str.replace(group, "", regex=True)
            )
        if self._spec.decimal == ",":
            texts = texts.mask(texts.str.contains(".", regex=False), "").str.replace(",", ".")
        return pd.to_numeric(texts, errors="coerce")

    def _dates(self, texts: Any) -> Any:
        """Return days since 1970 for a column of dates, or None for any other column."""
        given = [self._spec.date_format] if self._spec.date_format else []
        if given and (days := dates.parse_dates(texts, given[0])).notna().all():
            return days
        if self._mostly(timed := texts.str.fullmatch(dates.TIME)):
            if not timed.all():
                self._refuse(texts[~timed], "is not a time like the others", "list it in missing")
            return dates.parse_times(texts)
        if not self._mostly(dated := texts.str.fullmatch(dates.DATE)):
            return None

        formats = ["ISO8601", *given, *dates.formats_of(self._first(texts[dated])[1])]
        readings = {form: dates.parse_dates(texts.where(dated), form) for form in formats}
        whole = {form: days for form, days in readings.items() if days.notna().all()}
        if not whole:
            closest = min(readings.values(), key=lambda days: days.isna().sum())
            self._refuse(
                texts[closest.isna()],
                "is not a date in the form of the others",
                'set date_format, as in "%d/%m/%y", or list the value in missing',
            )
        first, *others = whole.values()
        if any(not first.equals(other) for other in others):
            choices = " or ".join(f'"{form}"' for form in whole)
            self._refuse(
                texts, "may have its day or its month first", f"set date_format = {choices}"
            )
        return first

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
            remedy = f'if it means "no value", set missing = ["{text}"]; ' + (
                "if that is the header, remove header = false"
                if self._spec.header is False
                else "if that is a row of units, delete it, or pass it and the header with "
                f"skip_rows = {self._spec.skip_rows + 2} and header = false"
            )
        elif re.search(r"\d", text):
            remedy = "save the column as plain numbers"
        else:
            remedy = f'if it means "no value", set missing = ["{text}"]'
        self._refuse(strays, "is not a plain number, in a column of mostly numbers", remedy)

    def _refuse(self, strays: Any, problem: str, remedy: str) -> NoReturn:
        row, text = self._first(strays)
        raise InputError(
            f'column "{self._name}", data row {row}: "{text}" {problem}; {remedy}; '
            f'or keep the column as categories with text = ["{self._name}"]'
        )

    def _first(self, texts: Any) -> tuple[int, str]:
        row = int(np.isin(self._codes, texts.index).argmax())
        return row + 1, texts[int(self._codes[row])][:200]

    def _mostly(self, matches: Any) -> bool:
        """Judge by rows and by distinct values, since most rows may hold one word for missing."""
        counts, matches = self._counts[matches.index], matches.astype(bool)
        by_values = len(matches) > _MANY and matches.mean() > 0.9
        return bool(by_values or counts[matches].sum() > counts.sum() / 2)

    def _typed(self, kind: ColumnType, values: Any) -> Values:
        return Values(self._name, kind, self._by_row(values, np.float64("nan")))

    def _by_row(self, values: Any, missing: np.generic) -> np.ndarray:
        lookup = np.full(len(self._counts) + 1, missing)  # The spare last place serves code -1.
        lookup[values.index.to_numpy(int)] = values.to_numpy(lookup.dtype)
        return np.asarray(lookup[self._codes])

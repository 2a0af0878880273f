"""Finds a delimited file's header and its separator, from the first lines."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise, product
from statistics import mode

from throughput.data.cells import is_number
from throughput.data.remedies import Setting, UnclearData
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

MAX_COLUMNS = 20_000
# In order of preference: decimal commas make "," look right in a file that uses ";".
_SEPARATORS = "\t;|, "
_MAX_TITLE_LINES = 100
_MIN_YEARS = 3


def find_header(
    sample: Sequence[str], spec: DataSpec, is_known_name: Callable[[str], bool]
) -> tuple[int, str]:
    """Return how many lines stand above the table, and its separator."""
    given = "\t" if spec.separator in ("tab", "\\t") else spec.separator
    given = "\t" if given is None and spec.format == "tsv" else given
    filled = [number for number, line in enumerate(sample) if line.strip(_SEPARATORS + "\n")]
    if not filled:
        raise InputError("the file is empty")
    starts = filled[:_MAX_TITLE_LINES] if spec.header is not False else []
    for separator, start in product(given or _SEPARATORS, starts):
        with _closed_quotes():
            names = next(csv.reader(sample[start:], delimiter=separator, skipinitialspace=True))
        if any(map(is_known_name, names)):
            names, *rows = sample_rows(sample[start:], separator)
            # A title, or a row of data, may happen to hold a known name too.
            fits = (
                rows
                and mode(map(len, rows)) > 1
                and width_of_row(names) >= mode(map(width_of_row, rows))
            )
            known = filter(is_known_name, names)
            if fits and any(_is_heading(name, names, rows) for name in known):
                above = sample_rows(sample[:start], separator)
                if any(
                    width_of_row(row) >= width_of_row(names) and any(map(is_number, row))
                    for row in above
                ):
                    raise InputError("rows of data stand above the header; move it, or skip_rows")
                return start, separator
    sniffer, first = csv.Sniffer(), filled[0]
    sniffer.preferred = list(_SEPARATORS)
    top = "".join(sample[first : first + (20 if spec.header is False else 1)])
    if not given and not is_known_name(top):
        with suppress(csv.Error):  # There is one column.
            given = sniffer.sniff(re.sub(r'"[^"]*"|["\']', "x", top), _SEPARATORS).delimiter
    return first, given or ","


def _is_heading(cell: str, first: list[str], rows: Sequence[list[str]]) -> bool:
    return cell in _years_in(first) or not _is_value(cell, first, rows)


def _years_in(row: Sequence[str]) -> list[str]:
    """Return a row's numbers if they are evenly spaced years, as the names of columns may be."""
    numbers = list(filter(is_number, row))
    if len(numbers) < _MIN_YEARS or not all(re.fullmatch(r"(1[89]|2[01])\d\d", n) for n in numbers):
        return []
    steps = {int(later) - int(earlier) for earlier, later in pairwise(numbers)}
    return numbers if len(steps) == 1 and 0 not in steps else []


def _is_value(cell: str, first: list[str], rows: Sequence[list[str]]) -> bool:
    """Whether a cell of the first row is a number, or recurs in its column."""
    column = first.index(cell)
    recurs = any(row[column : column + 1] == [cell] and row != first for row in rows)
    return bool(cell) and (recurs or is_number(cell))


def sample_rows(lines: Sequence[str], separator: str) -> list[list[str]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    with _closed_quotes():
        return [row for cells in reader if any(row := [cell.strip() for cell in cells])]


@contextmanager
def _closed_quotes() -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise InputError(f"a quote near the top is never closed ({error})") from None


def width_of_row(row: Sequence[str]) -> int:
    """Count the cells up to the last that is not empty."""
    from_the_end = range(len(row), 0, -1)
    return next((width for width in from_the_end if row[width - 1].strip()), 0)


def column_names(
    rows: Sequence[list[str]], spec: DataSpec, is_known_name: Callable[[str], bool], line: int
) -> list[str]:
    if (width := mode(map(len, rows or [[]]))) > MAX_COLUMNS:
        raise InputError(f"{width:,} columns, and the limit is {MAX_COLUMNS:,}; save it as libsvm")
    if spec.header is False:
        return [str(number) for number in range(1, width + 1)]
    if len(rows) < 2:
        raise InputError("the file has a header, but no rows")
    names, *rows = rows
    if len(names) < (filled := mode(map(width_of_row, rows))):
        raise InputError(
            f"line {line} names {width_of_row(names)} columns, but the rows have {filled}; name "
            "every column or, if it is a title, set skip_rows; if numbers have decimal commas, use "
            "another separator"
        )
    known = filter(is_known_name, names)
    is_named = any(not is_number(name) or name in _years_in(names) for name in known)
    if spec.header is None and not is_named and any(_is_value(n, names, rows) for n in names):
        no, yes = Setting("header", False), Setting("header", True)
        remedy = f"set {no} and give the target's number, counted from 1, or set {yes}"
        raise UnclearData(f"line {line} looks like data, not column names; {remedy}", [no], [yes])
    return names[: max(width_of_row(names), *map(width_of_row, rows))]
